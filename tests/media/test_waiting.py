"""What waits on its way to the journal: for how long, where, and what a kill leaves of it."""

import os
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest
import ray
from ray import tune
from ray.tune.schedulers import FIFOScheduler

from rl_tracking import log_artifact
from rl_tracking.tracking.media import _items, _transport
from tests.media.test_trials import fit, folder_of, images
from tests.support.journals import send
from tests.support.media_trials import open_a_stray_run, shade
from tests.support.servers import wait_for
from tests.support.sweeps import files_under, runs, warnings

pytestmark = pytest.mark.slow

KILLED_LOOP = """
import os, signal, sys
import numpy as np
from pathlib import Path
from ray.rllib.algorithms.ppo import PPOConfig
from rl_tracking import log_artifact, start_run
from tests.support.servers import wait_for

class Algo:
    config, iteration, get_default_config = PPOConfig().environment("CartPole-v1"), 7, PPOConfig
    train = None

options = {"journal_dir": "journals", "experiment_name": "toy", "offline": True}
with start_run(Algo(), sys.argv[1], keep_top_k=0, instrument=False, **options) as run:
    log_artifact("view", np.full((3, 4, 4), 1, np.uint8))
    run.log({"training_iteration": 7, "episode_return_mean": 1.0})
    log_artifact("view", np.full((3, 4, 4), 2, np.uint8))
    for _ in range(2):
        log_artifact("clip", np.zeros((1, 2, 3, 16, 16), np.uint8))
    log_artifact("notes.md", "before a long iteration")
    # The run's record, and the five values
    wait_for(lambda: next(Path("journals").glob("*/files-*")).read_text().count("\\n") == 6, 60)
    os.kill(os.getpid(), signal.SIGKILL)
"""


def test_a_loops_values_need_no_result_to_survive_a_kill(store, client):
    assert subprocess.run([sys.executable, "-c", KILLED_LOOP, store]).returncode == -9
    send(Path("journals"))

    (run,) = runs(client)
    files = list(files_under(client, run))
    assert "notes.md" in files
    assert [re.search(r"step\W(\d+)", name)[1] for name in files if ".png" in name] == ["7", "7"]
    clips = sorted(Path(name).stem for name in files if name.startswith("videos/clip/"))
    assert clips == ["step_000000000007", "step_000000000007_2"]


@pytest.mark.usefixtures("ray_session")
def test_what_a_function_logs_between_and_after_its_results(store, client, caplog):
    journals = Path("journals").absolute()

    def train(config):
        log_artifact("view", shade(1))
        tune.report({"score": 1, "timesteps_total": 100})
        time.sleep(0.5)  # A long iteration has begun.
        log_artifact("view", shade(2))
        wait_for(lambda: len(list(journals.glob("*/staged/*/images/*.png"))) == 2, 60)
        for step, skew in ((200, -3600), (300, 3600)):  # As from a node with a wrong clock
            item = _items.item_of("skewed", shade(step // 100))
            item.time += skew
            _transport.post(item)
            tune.report({"score": 1, "timesteps_total": step})
            time.sleep(2)
        tune.report({"score": 1, "timesteps_total": 400})
        open_a_stray_run(config)

    assert not fit(train, {"store": store}, store).errors
    (run,) = runs(client)
    views = folder_of(run).glob("images/view*.png")
    assert [re.search(r"step\W(\d+)", path.name)[1] for path in views] == ["100", "100"]
    assert images(run, "skewed") == {200: 2, 300: 3}
    assert sum("rl_tracking.log_artifact(name, value)" in each for each in warnings(caplog)) == 1


@pytest.mark.usefixtures("ray_session")
def test_workers_of_ray_train_are_told_at_once_and_leave_nothing(store, client, caplog):
    def work():
        log_artifact("from_a_worker", "lost")
        assert not [each for each in _transport.look()[1] if each.kind is _items.Kind.FILES]

    def train(config):
        os.environ["RAY_TRAIN_HEALTH_CHECK_INTERVAL_S"] = "0.1"
        from ray.train import RunConfig, ScalingConfig
        from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

        settings = {"scaling_config": ScalingConfig(num_workers=1)}
        DataParallelTrainer(work, **settings, run_config=RunConfig(storage_path=Path.cwd())).fit()
        log_artifact("own", "kept")

    assert not fit(train, {}, store).errors
    (message,) = (each for each in warnings(caplog) if "Offline" not in each)
    assert "'from_a_worker'" in message and "Ray Train" in message
    assert "own.txt" in files_under(client, *runs(client))


@pytest.mark.usefixtures("ray_session")
def test_what_no_trial_claims_takes_none_of_a_trials_room(store, client, caplog):
    def fill():
        _transport.LARGEST_BACKLOG, most = 1000, _transport.LARGEST_BACKLOG
        log_artifact("filling", "x" * 900)
        _transport.LARGEST_BACKLOG = most

    group = ray.util.placement_group([{"CPU": 1}])  # Like those of Tune, it is the driver's.
    beside = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(group)

    def train(config):
        ray.get(ray.remote(fill).options(scheduling_strategy=beside).remote())
        fill()

    assert not fit(train, {}, store).errors
    ray.util.remove_placement_group(group)
    assert "filling.txt" in files_under(client, *runs(client))
    (message,) = (each for each in warnings(caplog) if "Offline" not in each)
    assert "Some artifacts are lost" in message


class Signed(tune.Trainable):
    def reset_config(self, config):
        return True

    def step(self):
        log_artifact(f"by_{self.config['name']}_{self.iteration}", "text")
        return {"score": 1, "done": self.iteration == 1}

    def save_checkpoint(self, folder):
        return {"some": "state"}

    def load_checkpoint(self, state):
        pass


class TakingTurns(FIFOScheduler):
    def on_trial_result(self, tune_controller, trial, result):
        return self.PAUSE

    def choose_trial_to_run(self, tune_controller):
        waiting = [each for each in tune_controller.get_trials() if each.status == "PAUSED"]
        return min(waiting, key=lambda t: t.last_result["training_iteration"], default=None)


@pytest.mark.usefixtures("ray_session")
def test_a_paused_trials_values_do_not_go_to_the_next_on_its_actor(store, client):
    settings = tune.TuneConfig(reuse_actors=True, scheduler=TakingTurns())
    whole_cluster = tune.with_resources(Signed, {"cpu": 6})
    results = fit(whole_cluster, {"name": tune.grid_search(["a", "b"])}, store, settings)

    assert not results.errors
    for run, name in zip(runs(client), "ab", strict=True):
        logged = sorted(each for each in files_under(client, run) if each.startswith("by_"))
        assert logged == [f"by_{name}_{iteration}.txt" for iteration in range(2)]
