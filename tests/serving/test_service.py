"""The service on a real Ray Serve."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
import requests
import yaml
from click.testing import CliRunner

from rl_tracking import ArgumentError, RLTrackingError, promote, rollback, serve_app
from rl_tracking.cli import main
from tests.support.marked import SEEN, Model
from tests.support.proxy import DROP, proxy_to
from tests.support.servers import free_port, mlflow_server, running, wait_for


@contextmanager
def serving(app, **options):
    from ray import serve

    port = free_port()
    serve.start(http_options={"host": "127.0.0.1", "port": port})
    try:
        serve.run(app, **options)
        yield f"http://127.0.0.1:{port}"
    finally:
        serve.shutdown()


def replicas():
    from ray import serve

    return serve.status().applications["default"].deployments["Policy"].replica_states


def play_until(done, url, length, served):
    """Episodes of one length, each checked by arithmetic."""
    with requests.Session() as session:
        while not done.is_set():
            state, first = None, None
            for step in range(1, length + 1):
                reply = session.post(
                    f"{url}/predict", json={"obs": SEEN, "state": state}, timeout=60
                )
                assert reply.status_code == 200, reply.text
                answer = reply.json()
                state, first = answer["state"], first or answer["version"]
                assert (answer["version"], answer["action"]) == (first, [first, first * step])
                served.append(first)
                time.sleep(0.02)


@contextmanager
def steady_requests(url, lengths):
    """Yields the versions that have answered so far."""
    done, served = threading.Event(), []
    with ThreadPoolExecutor(len(lengths)) as pool:
        clients = [pool.submit(play_until, done, url, length, served) for length in lengths]
        try:
            yield served
        finally:
            done.set()
            for client in clients:
                client.result()


def health(url):
    """Of each replica, all but surely."""
    return [requests.get(f"{url}/health", timeout=60).json() for _ in range(16)]


@pytest.fixture
def registry(new_store, tmp_path):
    """A proxy in front of a server that has the store's files."""
    store = new_store(tmp_path / "registry")
    with mlflow_server(tmp_path, store) as url, proxy_to(url) as proxy:
        yield store, proxy


@pytest.mark.oldest
def test_twenty_moves_and_an_outage_fail_no_request(ray_session, registry, tmp_path, built_once):
    store, proxy = registry
    model = Model(store, "marked", tmp_path, built_once)
    for number in range(1, 13):
        model.add("tally", mark=-1 if number == 7 else None)
    promote("marked", "Production", version=1, tracking_uri=store)
    app = serve_app("marked", "Production", every=0.3, num_replicas=2, tracking_uri=proxy.url)
    moves = [2, 3, None, 4, 5, 6, None, None, 7, None, 8, 9, None, 10, 11, 12, None, None, 3, None]
    with serving(app) as url, steady_requests(url, [1, 5, 40, 300]) as served:
        assert replicas() == {"RUNNING": 2}
        for count, number in enumerate(moves):
            if number:
                promote("marked", "Production", version=number, tracking_uri=store)
            else:
                number = rollback("marked", "Production", tracking_uri=store).version
            if number == 7:
                wait_for(lambda: all("NaN" in str(each["problem"]) for each in health(url)))
                continue
            start = len(served)
            wait_for(lambda: number in served[start:], 60)  # noqa: B023
            if count == 11:  # At once, so that the other replica may not have this version yet
                proxy.rule = lambda request: DROP
                wait_for(lambda: all("not answering" in str(h["problem"]) for h in health(url)))
                wait_for(lambda: len(served) > start + 300)  # noqa: B023
                assert {each["version"] for each in health(url)} == {number}
                proxy.rule = lambda request: None
        wait_for(lambda: {(h["version"], h["problem"]) for h in health(url)} == {(number, None)})
    assert set(served) == set(range(1, 13)) - {7}


def test_a_new_replica_starts_with_the_working_version_while_the_registry_is_down(
    ray_session, registry, tmp_path, built_once
):
    store, proxy = registry
    model = Model(store, "marked", tmp_path, built_once)
    model.move(model.add("tally"))
    scaling = {"min_replicas": 1, "max_replicas": 2, "target_ongoing_requests": 0.001}
    scaling |= {"upscale_delay_s": 0, "look_back_period_s": 2, "metrics_interval_s": 0.1}
    app = serve_app(
        "marked", "Production", every=0.2, autoscaling_config=scaling, tracking_uri=proxy.url
    )
    with serving(app, route_prefix="/tally") as root:
        url = f"{root}/tally"
        model.move(model.add("wide"))
        wait_for(lambda: "other spaces" in str(requests.get(f"{url}/health").json()["problem"]))
        proxy.rule = lambda request: DROP
        with steady_requests(url, [5] * 8) as served:
            wait_for(lambda: replicas() == {"RUNNING": 2})
            start = len(served)
            wait_for(lambda: len(served) > start + 200)
    assert set(served) == {1}


def test_serve_batches_requests_up_to_the_size_given(ray_session, model, store):
    model.move(model.add("crowded"))
    options = {"max_batch_size": 4, "max_ongoing_requests": 16, "tracking_uri": store}
    with (
        serving(serve_app("marked", "Production", **options)) as url,
        ThreadPoolExecutor(16) as pool,
    ):
        replies = pool.map(lambda _: requests.post(f"{url}/predict", json={"obs": SEEN}), range(48))
        assert max(reply.json()["action"][1] for reply in replies) == 4


def listening(process):
    family = [process, *process.children(recursive=True)]
    found = (each for member in family for each in member.net_connections())
    return {each.laddr.ip.removeprefix("::ffff:") for each in found if each.status == "LISTEN"}


@pytest.mark.slow
@pytest.mark.oldest
def test_the_command_listens_only_on_this_machine_and_ends_cleanly(model, store, tmp_path):
    model.move(model.add("tally"))
    port, log = free_port(), tmp_path / "serve.log"
    url = f"http://127.0.0.1:{port}"
    command = [sys.executable, "-m", "rl_tracking", "serve", "marked", "Production", "--port", port]
    command += ["--every", 0.2, "--max-body-mb", 1, "--tracking-uri", store]
    env = {name: value for name, value in os.environ.items() if "OSX_CLUSTER" not in name}
    with running(command, log, lambda: f"{url}/predict" in log.read_text(), env=env) as service:
        assert listening(psutil.Process(service.pid)) == {"127.0.0.1"}
        model.move(model.add("tally"))
        wait_for(lambda: requests.post(f"{url}/predict", json={"obs": SEEN}).json()["version"] == 2)
        for body in (b" " * 30_000_000, iter([b" " * 600_000] * 4)):
            assert requests.post(f"{url}/predict", data=body).status_code == 413
        second = subprocess.run(list(map(str, command)), capture_output=True, text=True)
        assert second.returncode == 1 and "Choose another --port" in second.stderr

        def slowly():
            yield b'{"obs": '
            time.sleep(0.5)
            os.killpg(service.pid, signal.SIGTERM)  # As systemd does, to Ray's processes too
            time.sleep(1.5)
            yield json.dumps(SEEN).encode() + b"}"

        children = psutil.Process(service.pid).children(recursive=True)
        assert requests.post(f"{url}/predict", data=slowly()).json()["action"] == [2, 2]
        assert service.wait(60) == 0
        wait_for(lambda: all(not c.is_running() or c.status() == "zombie" for c in children), 10)
    assert "Traceback" not in log.read_text()


@pytest.mark.slow
def test_the_command_says_why_it_cannot_begin(model, store):
    command = [sys.executable, "-m", "rl_tracking", "serve", "marked", "Production", "--port", "0"]
    for cause in ("No version of 'marked' is in stage", "computes NaN"):
        ended = subprocess.run(command, capture_output=True, text=True)
        assert ended.returncode == 1 and cause in ended.stderr.splitlines()[-1]
        model.move(model.add(mark=-1))


@pytest.mark.services
def test_serve_deploy_runs_it_on_a_cluster(model, store, tmp_path):
    model.move(model.add("tally"))
    Path("service.py").write_text(
        "from rl_tracking import serve_app\napp = serve_app('marked', 'Production', every=0.2)\n"
    )
    port, dashboard = free_port(), free_port()
    variables = {
        "MLFLOW_TRACKING_URI": store,
        "PYTHONPATH": f"{tmp_path}:{os.environ['PYTHONPATH']}",
    }
    application = {
        "name": "marked",
        "import_path": "service:app",
        "runtime_env": {"env_vars": variables},
        "deployments": [{"name": "Policy", "num_replicas": 2}],
    }
    config = {"http_options": {"host": "127.0.0.1", "port": port}, "applications": [application]}
    Path("service.yaml").write_text(json.dumps(config))
    (tmp_path / "head").mkdir()
    head = f"import ray, time; ray.init(num_cpus=2, dashboard_port={dashboard}); time.sleep(3600)"
    address, url = f"http://127.0.0.1:{dashboard}", f"http://127.0.0.1:{port}"

    def version():
        try:
            return requests.post(f"{url}/predict", json={"obs": SEEN}).json()["action"][0]
        except (OSError, KeyError):
            return None

    def running_replicas():
        printed = subprocess.check_output(["serve", "status", "--address", address])
        status = yaml.safe_load(printed)["applications"]["marked"]
        assert status["status"] != "DEPLOY_FAILED", status["message"]
        return status["status"] == "RUNNING" and status["deployments"]["Policy"]["replica_states"]

    log = tmp_path / "head/log"
    with running([sys.executable, "-c", head], log, lambda: "Started" in log.read_text()):
        subprocess.run(["serve", "deploy", "service.yaml", "--address", address], check=True)
        wait_for(lambda: version() == 1, 180)
        model.move(model.add("tally"))
        wait_for(lambda: version() == 2)

        model.move(model.add("tally", mark=-1))  # An update must not forget what works.
        application["deployments"] = [
            {
                "name": "Policy",
                "autoscaling_config": {"min_replicas": 3, "max_replicas": 3},
                "ray_actor_options": {"num_cpus": 0},
            }
        ]
        Path("service.yaml").write_text(json.dumps(config))
        subprocess.run(["serve", "deploy", "service.yaml", "--address", address], check=True)
        wait_for(lambda: running_replicas() == {"RUNNING": 3}, 180)
        assert {version() for _ in range(30)} == {2}


def test_without_ray_serve_the_error_names_the_extra(store, monkeypatch):
    monkeypatch.delattr("ray.serve", raising=False)
    monkeypatch.setitem(sys.modules, "ray.serve", None)
    with pytest.raises(RLTrackingError, match=r"rl-tracking\[serve\]"):
        serve_app("marked", "Production", tracking_uri=store)


def test_wrong_options_name_the_fix(store):
    for wrong, fix in (
        ({"replicas": 2}, "such as num_replicas"),
        ({"max_body_mb": "10MB"}, "number of megabytes"),
        ({"every": -1}, "above 0"),
    ):
        with pytest.raises(ArgumentError, match=fix):
            serve_app("marked", "Production", tracking_uri=store, **wrong)
    assert "[default: 127.0.0.1]" in CliRunner().invoke(main, ["serve", "--help"]).output
