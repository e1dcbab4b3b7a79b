"""`sync`, a restarted sender and a restore, each in a new interpreter, cut at seeded points."""

import itertools
import os
import random
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from rl_tracking.delivery import Journal
from rl_tracking.registry._versions import read_versions
from rl_tracking.store import connect
from tests.support.journals import command, send, senders
from tests.support.proxy import DROP, LOSE_REPLY, Reply
from tests.support.servers import wait_for
from tests.support.sweeps import history, runs, scores, snapshot, sweep_of_three, weights

JOURNALS = Path("journals")
SEEDS = range(int(os.getenv("RECOVERY_SEEDS", 1)))  # RECOVERY_SEEDS=50 tries more of them.

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def whole(new_store, tmp_path_factory):
    """What MLflow holds after a sweep that nothing disturbed."""
    folder = tmp_path_factory.mktemp("calm")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        sweep_of_three(store := new_store(folder), "toy")
        send(JOURNALS)
        return snapshot(connect(store, store), "toy")


@pytest.mark.oldest
@pytest.mark.parametrize("seed", SEEDS)
def test_sync_sends_the_rest_of_a_half_sent_journal(store, client, whole, seed):
    chance, results = random.Random(seed), itertools.count(1)
    cuts = set(chance.sample(range(1, 18), chance.randint(1, 2)))

    def send_at_the_cuts():
        if next(results) in cuts:
            cursors = {path: path.read_bytes() for path in JOURNALS.glob("*/runs.cursor")}
            send(JOURNALS)
            for path, earlier in cursors.items():
                if chance.random() < 0.5:  # The sender died before it could note its progress.
                    path.write_bytes(earlier)

    sweep_of_three(store, "toy", send_at_the_cuts)
    assert "events are in" in command("sync", JOURNALS)
    assert snapshot(client, "toy") == whole
    assert not list(JOURNALS.iterdir())


@pytest.mark.parametrize("seed", SEEDS)
def test_a_restarted_sender_finds_a_backlog_in_both_lanes(proxy, remote, name, whole, seed):
    fatal, requests = random.Random(seed).randint(12, 40), itertools.count(1)

    def kill_once(request):
        if next(requests) == fatal:
            senders()[0].kill()
            return LOSE_REPLY

    proxy.rule = kill_once
    sweep_of_three(proxy.url, name, offline=False)
    assert next(requests) > fatal
    assert snapshot(remote, name) == whole
    assert not list(JOURNALS.iterdir())


def test_random_faults_and_kills_end_like_a_run_without_any(proxy, remote, name, whole):
    chance, struck = random.Random(7), []
    faults = [Reply(500), Reply(503), Reply(429), DROP, LOSE_REPLY, LOSE_REPLY, LOSE_REPLY]
    # Right after a write is stored is the worst moment to die, or to lose the reply.
    kills = {"runs/create": 2, "model-versions/create": 1, "model-versions/delete": 1}
    counts = dict.fromkeys(kills, 0)

    def misbehave(request):
        for endpoint, nth in kills.items():
            if request.path.endswith(endpoint):
                counts[endpoint] += 1
                if counts[endpoint] == nth:
                    senders()[0].kill()
                    return LOSE_REPLY
        if chance.random() < 0.06:
            struck.append(chance.choice(faults))
            return struck[-1]

    def let_the_sender_keep_up():
        (folder,) = JOURNALS.iterdir()
        if not counts["model-versions/delete"]:
            wait_for(lambda: Journal(folder).is_delivered("files"))

    proxy.rule = misbehave
    sweep_of_three(proxy.url, name, let_the_sender_keep_up, offline=False, drain_timeout=200)
    assert all(counts[endpoint] >= nth for endpoint, nth in kills.items())
    assert LOSE_REPLY in struck
    assert snapshot(remote, name) == whole
    assert not list(JOURNALS.iterdir())
    assert not senders()


# After a restore the scores are lower, so the weights of an iteration differ from the first ones.
DRIVER = """
import sys
from pathlib import Path
import ray
from ray import tune
from rl_tracking import MLflowRLCallback
from tests.support import sweeps, trainables

address, store, journal_dir, stale_at, killed_at = sys.argv[1:]
folder, is_restore = Path.cwd(), Path("tune").exists()

class Trainable(trainables.Scripted):
    def step(self):
        if self.iteration == int(killed_at) and not is_restore:
            (folder / "ready").touch()
            trainables.wait_for(folder / "never")
        result = super().step()
        self.score = result["eval"]["score"] = self.score - 100 * is_restore
        return result

class StaleState(tune.Callback):
    def on_trial_result(self, result, **info):
        if result["training_iteration"] == int(stale_at) + 1 and not is_restore:
            from rl_tracking.callback._tune_internals import _controller
            _controller().checkpoint(force=True, wait=True)

ray.init(address)
if is_restore:
    tuner = tune.Tuner.restore(str(folder / "tune/sweep"), Trainable)
else:
    options = {"journal_dir": journal_dir, "offline": journal_dir != "journals", "keep_top_k": 3}
    callback = MLflowRLCallback(store, experiment_name="toy", metric="eval/score", **options)
    tuner = sweeps.tuner(Trainable, {"scores": list(range(1, 13))}, callback, also=[StaleState()])
assert not tuner.fit().errors
"""


@pytest.fixture
def kill_and_restore(ray_session, store, monkeypatch):
    """Tune's saved state stays at one iteration, and a few later driver and sender are killed."""
    import ray

    def run(journal_dir, stale_at, killed_at, between=lambda: None):
        monkeypatch.setenv("TUNE_GLOBAL_CHECKPOINT_S", "1000000000")
        address = ray.get_runtime_context().gcs_address
        line = [sys.executable, "-c", DRIVER, address, store, journal_dir, stale_at, killed_at]
        with subprocess.Popen(list(map(str, line))) as driver:
            try:
                wait_for(Path("ready").exists)
            finally:
                for process in [*senders(driver.pid), psutil.Process(driver.pid)]:
                    process.kill()
        between()
        subprocess.run(list(map(str, line)), check=True)

    return run


def assert_whole(client, store, killed_at):
    (run,), (parent,) = runs(client), runs(client, kind="sweep")
    assert run.info.status == parent.info.status == "FINISHED"
    assert {step for step, _ in history(client, run, "eval/score")} == set(range(1, 13))
    assert sorted(scores(client)) == [killed_at - 2, killed_at - 1, killed_at]
    assert parent.data.tags["best_score"] == f"{killed_at}.0"
    for version in read_versions(client, "toy"):
        assert weights(version.uri, store)["score"] == version.score
    assert weights("models:/toy/Staging", store)["score"] == killed_at


@pytest.mark.parametrize("seed", SEEDS)
def test_a_restore_from_stale_state_sends_the_killed_sweeps_backlog(
    kill_and_restore, client, store, seed
):
    chance = random.Random(seed)
    stale_at = chance.randint(1, 5)
    killed_at = stale_at + chance.randint(3, 5)
    kill_and_restore("journals", stale_at, killed_at)
    assert_whole(client, store, killed_at)
    assert len(history(client, runs(client)[0], "eval/score")) == 12
    assert not list(JOURNALS.iterdir())


def test_two_spare_journals_sent_in_the_wrong_order(kill_and_restore, client, store, monkeypatch):
    Path("file").touch()
    Path("spare").mkdir()
    monkeypatch.setenv("TMPDIR", str(Path("spare").absolute()))

    def hide_the_first():
        (first,) = Path("spare").glob("rl-tracking-*")
        first.rename("first")

    kill_and_restore("file/journals", 2, 5, between=hide_the_first)
    send(Path("spare"))
    send(Path("first"))
    assert_whole(client, store, 5)
