"""Following through a server, in other processes, and as an export."""

import os
import subprocess
import sys

import pytest

from rl_tracking import export_policy, follow, load_best_model, promote, rollback
from rl_tracking.registry import give_stage_to_export, resolve
from tests.support.marked import SEEN, Model
from tests.support.proxy import DROP, Reply, proxy_to
from tests.support.servers import mlflow_server
from tests.support.sweeps import warnings

pytestmark = pytest.mark.slow


def test_a_look_is_cheap_and_an_outage_warns_once_and_ends_at_once(
    store, tmp_path, built_once, caplog
):
    model = Model(store, "marked", tmp_path, built_once)
    model.move(model.add())
    with (
        mlflow_server(tmp_path, store) as url,
        proxy_to(url) as proxy,
        follow("marked", "Production", every=3600, tracking_uri=proxy.url) as policy,
    ):
        for count, fault in enumerate((DROP, Reply(503)), 1):
            proxy.rule, proxy.requests = lambda request, fault=fault: fault, []
            model.move(model.add())
            for _ in range(3):
                policy._follower.look()
            assert len(proxy.requests) == 3  # MLflow's own retries would have taken minutes.
            assert policy.predict(SEEN)[0][0] == count == len(warnings(caplog))
            proxy.rule = lambda request: None
            policy._follower.look()
            assert (policy.version, policy.problem) == (count + 1, None)
        proxy.requests = []
        policy._follower.look()
        routes = [each.path.split("?")[0].split("/")[-1] for each in proxy.requests]
        assert routes == ["get", "alias", "alias"]  # Whether it answers; each spelling of the stage


FORKING = """
import os, sys, time
from rl_tracking import follow, promote

policy = follow("marked", "Production", every=0.05)
if child := os.fork():
    sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
promote("marked", "Production", version=2)
assert policy.predict([1, 0, 0])[0][0] == 2
promote("marked", "Production", version=1)
while policy.version != 1:
    time.sleep(0.01)
"""


def test_a_forked_worker_goes_on_following(model):
    model.move(model.add()), model.add()
    subprocess.run([sys.executable, "-c", FORKING], check=True, timeout=120)


ROBOT = """
import sys, time
sys.modules.update(ray=None, torch=None, gymnasium=None)
from rl_tracking import follow

policy = follow("marked-onnx", "Production", every=0.05)
action, state = policy.predict([1, 0, 0])
print(policy.uri, action.tolist(), flush=True)
while policy.version == 1:
    time.sleep(0.01)
print(policy.predict([1, 0, 0], state)[0].tolist(), policy.predict([1, 0, 0])[0].tolist())
"""


def test_an_export_takes_its_stage_and_reaches_a_robot_without_ray_or_torch(model, store, caplog):
    from tests.serving.test_requests import Replica

    def export(uri):
        return export_policy(uri, "policy.onnx", register=True, env=False, tracking_uri=store)

    promote("marked", "Production", version=model.add("tally"), tracking_uri=store)
    assert export("models:/marked/Production").stage == "Production"
    served = Replica(follow("marked-onnx", "Production", every=3600, tracking_uri=store))
    state = served.post({"obs": SEEN})["state"]
    env = os.environ | {"MLFLOW_ALLOW_PICKLE_DESERIALIZATION": "false"}
    command = [sys.executable, "-c", ROBOT]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=env) as robot:
        try:
            assert robot.stdout.readline() == "models:/marked-onnx/1 [1.0, 1.0]\n"
            promote("marked", "Production", version=model.add("tally"), tracking_uri=store)
            assert export("models:/marked@production").model_uri == "models:/marked-onnx/2"
            assert robot.communicate(timeout=60)[0] == "[1.0, 2.0] [2.0, 2.0]\n"
        finally:
            robot.kill()

    served.policy._follower.look()
    reply = served.post({"obs": [SEEN] * 2, "state": [state, None]})
    assert (reply["action"], reply["version"]) == ([[1, 2], [2, 2]], [1, 2])
    assert served.post({"obs": SEEN, "state": state | {"arrays": []}})["status"] == 400
    assert served.post({"obs": SEEN, "deterministic": False})["status"] == 400

    assert export("models:/marked/1").stage is None
    assert load_best_model("marked-onnx", "Production", tracking_uri=store).version == 2
    assert warnings(caplog) == []
    rollback("marked", "Production", tracking_uri=store)
    assert "rl-tracking rollback marked-onnx Production" in warnings(caplog)[0]
    late, source = (resolve(model.client, f"models:/{u}") for u in ("marked-onnx/3", "marked/2"))
    assert not give_stage_to_export(model.client, late, source, "Production")
