import os
import subprocess
import sys
import time
from contextlib import suppress
from types import SimpleNamespace

import pytest
import ray
from ray.rllib.callbacks.callbacks import RLlibCallback

from rl_tracking import instrument
from rl_tracking.rllib import attach_to_algorithm, attach_to_trial
from rl_tracking.utils.notices import Notices
from tests.support.known_envs import Ledger, WithoutOurPackage, tiny


def attached(algo):
    attach_to_algorithm(algo, metric=None, notices=Notices())
    return algo


def counts(result):
    """Ours, and RLlib's."""
    return result["env_runners"]["episodes"]["count"], result["env_runners"]["num_episodes"]


@pytest.mark.oldest
def test_attaching_twice_or_over_instrument_counts_each_episode_once(build):
    config = tiny("PPO", Ledger, lengths=[4]).evaluation(evaluation_interval=1)

    plain = attached(attached(build(config))).train()
    custom = attached(build(instrument(config, info_keys=["score"]))).train()

    for result in (plain, custom):
        assert counts(result) == (15, 15)
        assert counts(result["evaluation"]) == (10, 10)
        assert result["checkpoint_score"] == 10
    assert custom["env_runners"]["custom_metrics"]["score_mean"] == 8


def test_attaching_midway_leaves_out_the_episode_under_way(build, caplog):
    algo = build(tiny("PPO", Ledger, lengths=[25]))
    algo.train()

    result = attached(algo).train()

    assert counts(result) == (1, 2)
    assert result["env_runners"]["episodes"]["length_mean"] == 25
    assert "rl_tracking:" not in caplog.text


@pytest.mark.slow
def test_a_restarted_runner_is_attached_again(build, caplog):
    algo = attached(build(tiny("PPO", Ledger, runners=1, lengths=[5])))
    group = algo.env_runner_group
    assert counts(algo.train()) == (12, 12)

    # It dies in a call, so RLlib notices, and announces its return.
    group.foreach_env_runner(lambda runner: os._exit(1), local_env_runner=False)
    [actor] = group._worker_manager.actors().values()
    wait_for(actor)
    assert counts(algo.train()) == (12, 12)
    assert "rl_tracking:" not in caplog.text

    # It dies and returns between calls. RLlib misses that, and the gap in the count gives it away.
    with suppress(ray.exceptions.RayActorError):
        ray.get(actor.apply.remote(lambda runner: os._exit(1)))
    wait_for(actor)
    assert "episodes" not in algo.train()["env_runners"]
    assert counts(algo.train()) == (12, 12)
    assert caplog.text.count("Some episodes were not recorded") == 1


def wait_for(actor):
    while True:
        try:
            return ray.get(actor.ping.remote())
        except ray.exceptions.RayActorError:
            time.sleep(0.2)


@pytest.mark.slow
def test_a_node_without_the_package_gives_one_warning_and_keeps_training(build, caplog):
    algo = attached(build(tiny("PPO", WithoutOurPackage, runners=2, lengths=[5])))

    results = [algo.train(), algo.train()]

    assert [counts(result) for result in results] == [(6, 12), (6, 12)]
    assert results[-1]["fault_tolerance"]["num_healthy_workers"] == 2
    assert caplog.text.count("rl_tracking:") == caplog.text.count("is not installed on") == 1


def test_the_old_stack_and_an_unreachable_trial_each_point_to_instrument(build, caplog):
    config = tiny("PPO", "CartPole-v1").api_stack(
        enable_rl_module_and_learner=False, enable_env_runner_and_connector_v2=False
    )
    assert attached(build(config.training(train_batch_size=60))).train()["training_iteration"] == 1
    assert caplog.text.count("instrument(config)") == 1

    notices = Notices()
    for _ in range(2):
        attach_to_trial(SimpleNamespace(), metric=None, notices=notices)
    assert caplog.text.count("instrument(config)") == 2


@pytest.mark.slow
def test_the_driver_side_imports_neither_rllib_nor_torch():
    code = (
        "import sys; from rl_tracking.rllib import _config, _options, _remote, _videos;"
        "sys.exit('ray.rllib' in sys.modules or 'torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_checkpoints_open_and_train_in_stock_rllib(ray_session, build, tmp_path):
    config = tiny("PPO", "CartPole-v1").evaluation(evaluation_interval=1, evaluation_duration=1)
    algos = {"attached": attached(build(config)), "instrumented": build(instrument(config))}
    for name, algo in algos.items():
        assert algo.train()["checkpoint_score"] > 0
        algo.save_to_path(tmp_path / name)

    code = f"""
import sys
sys.modules["rl_tracking"] = None
import ray
from ray.rllib.algorithms.algorithm import Algorithm
ray.init({ray.get_runtime_context().gcs_address!r})
for path in sys.argv[1:]:
    result = Algorithm.from_checkpoint(path).train()
    assert result["training_iteration"] == 2 and "episodes" not in result["env_runners"]
"""
    paths = [tmp_path / name for name in algos]
    subprocess.run([sys.executable, "-c", code, *paths], check=True)


def test_callbacks_that_are_set_later_join_those_of_instrument(build):
    class Noting(RLlibCallback):
        def on_train_result(self, *, result, **_):
            result["noted"] = list(result["env_runners"]["custom_metrics"])

    config = instrument(tiny("PPO", Ledger), episode_metrics={"steps": len}).callbacks(Noting)
    assert "steps_mean" in build(config.copy()).train()["noted"]
