"""`notify=`, with a function and with a webhook on this machine."""

import json
import logging
import math
import pickle
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from rl_tracking import ArgumentError, MLflowRLCallback
from rl_tracking.tracking import _notifier
from tests.support.leaks import leaks
from tests.support.sick import SOUND, results
from tests.support.sweeps import finish, open_tracker, trial, warnings

HOOK = "T0b7/" + "madeUp5Qx81LmZ"
KEY = "xQ9zLm" + "7731config"


@pytest.fixture
def webhook():
    """It answers with each of its `statuses` in turn, and then with 200."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            status = server.statuses.pop(0) if server.statuses else 200
            if status == 200:
                server.received.append(body)
            self.send_response(status)
            self.send_header("Location", "/elsewhere")
            self.end_headers()

        def log_message(self, *arguments):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.received, server.statuses = [], []
    server.url = f"http://127.0.0.1:{server.server_port}/hooks/{HOOK}"
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def sweep(store, notify, failures=1):
    first = trial(config={"api_key": KEY})
    tracker = open_tracker(store, first, notify=notify, keep_top_k=0, is_live=True)
    for result in results([1], SOUND | {"total_loss": math.nan}):
        tracker.log_result("a", result)
    for name in map(str, range(failures)):
        tracker.start_trial(trial(name))
        tracker.run_of(name).add_error(f"OSError: <!channel> @all refused {KEY}")
        tracker.end_trial(name, "FAILED")
    finish(tracker)


def troubles(caplog):
    return [line for line in warnings(caplog) if "notify" in line]


def test_a_function_gets_findings_failures_and_the_outcome(store):
    notices = []
    sweep(store, notices.append)
    assert [each["event"] for each in notices] == ["finding", "failure", "outcome"]
    assert (notices[0]["kind"], notices[0]["trial"]) == ("not_finite", "trial_a")
    assert notices[1]["text"] == "toy, sweep: trial_0 failed: OSError: <!channel> @all refused ***"
    assert "1 of 2 trials is sick, and 1 failed" in notices[2]["text"]


def test_a_webhook_gets_text_that_alerts_nobody_also_after_a_hiccup(store, webhook):
    webhook.statuses = [503]
    sweep(store, f"{webhook.url}\n")
    assert [each["event"] for each in webhook.received] == ["finding", "failure", "outcome"]
    assert webhook.received[1]["text"].endswith("&lt;!channel&gt; @\u200ball refused ***")


def test_a_flood_is_joined_and_the_outcome_still_comes_last(store):
    notices = []
    sweep(store, notices.append, failures=40)
    assert len(notices) <= 7 and notices[-1]["failed"] == 40
    assert notices[-2]["event"] == "several" and "more." in notices[-2]["text"]


@pytest.mark.parametrize("status", [404, 302])
def test_a_refusal_warns_once_without_the_url(store, webhook, caplog, status):
    caplog.set_level(logging.DEBUG)
    webhook.statuses = [status] * 9
    sweep(store, webhook.url)
    [warning] = troubles(caplog)
    assert f"status {status}" in warning and HOOK not in caplog.text


def test_a_function_that_raises_or_hangs_holds_nothing_up(store, caplog, monkeypatch):
    sweep(store, lambda notice: sys.exit(f"no {KEY}"))
    monkeypatch.setattr(_notifier, "_LAST_WAIT_S", 0.05)
    release = threading.Event()
    sweep(store, lambda notice: release.wait())
    release.set()
    raised, hung = troubles(caplog)
    assert "SystemExit: no ***" in raised and "has not answered" in hung


@pytest.mark.parametrize("given", ["hooks.example/" + HOOK, "file:///x", "http://", 5, ["a"]])
def test_what_is_neither_is_refused_without_showing_it(given):
    with pytest.raises(ArgumentError, match="begins with https://") as error:
        MLflowRLCallback(notify=given)
    assert HOOK not in str(error.value)


def test_a_pickle_has_neither_and_a_copy_in_this_process_finds_them(webhook):
    unpicklable = threading.Lock().acquire
    for given in (webhook.url, unpicklable):
        pickled = pickle.dumps(MLflowRLCallback(notify=given))
        assert HOOK.encode() not in pickled and pickle.loads(pickled)._options.notify == given


def test_a_process_that_lacks_the_url_warns_or_reads_its_variable(
    store, webhook, caplog, monkeypatch
):
    monkeypatch.setattr("rl_tracking.tracking._options._put_notify_away", lambda _: "elsewhere")
    sweep(store, webhook.url)
    [warning] = troubles(caplog)
    assert "RL_TRACKING_SECRET_NOTIFY" in warning and webhook.received == []
    monkeypatch.setenv("RL_TRACKING_SECRET_NOTIFY", webhook.url)
    sweep(store, webhook.url)
    assert len(webhook.received) == 3


PROGRAM = """
import gymnasium as gym, ray
from ray import tune
from rl_tracking import MLflowRLCallback
from tests.support.known_envs import tiny

URL = "{url}"

class Pole(gym.Wrapper):
    def __init__(self, config):
        super().__init__(gym.make("CartPole-v1"))
        self.url = URL

ray.init(num_cpus=2, include_dashboard=False)
callback = MLflowRLCallback("{store}", notify=URL, save_code=True, confirm=False, journal_dir="j")
run = tune.RunConfig(stop={{"training_iteration": 2}}, callbacks=[callback], storage_path="{tune}")
tune.Tuner("PPO", param_space=tiny("PPO", Pole), run_config=run).fit()
"""


@pytest.mark.slow
def test_the_url_in_a_script_and_on_its_command_line_reaches_no_store(store, webhook):
    Path("train.py").write_text(
        PROGRAM.format(url=webhook.url, store=store, tune=Path("tune").absolute())
    )
    done = subprocess.run([sys.executable, "train.py", webhook.url], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    [outcome] = webhook.received
    assert "Staging of 'Pole' is version" in outcome["text"]
    assert list(Path("mlruns").rglob("train.py")) and HOOK not in done.stderr
    assert leaks([HOOK], "mlruns", store.removeprefix("sqlite:///")) == {}
