import math
from collections import Counter

import numpy as np
import pytest
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.connectors.env_to_module import MeanStdFilter

from rl_tracking import ArgumentError, RLlibMetricsCallback, instrument
from tests.support.known_envs import Ledger, ledgers, tiny


def described(episodes):
    returns = [episode["return"] for episode in episodes]
    return {
        "count": len(episodes),
        "return_mean": np.mean(returns),
        "return_std": np.std(returns),
        "return_min": min(returns),
        "return_max": max(returns),
        "length_mean": np.mean([len(episode["actions"]) for episode in episodes]),
    }


def pooled(sections):
    """The totals of several iterations, as `totals` gives them for the env's own record."""
    sections = [section for section in sections if section["episodes"]["count"]]
    found = Counter()
    for section in sections:
        episodes, actions = section["episodes"], section["actions"]
        count = episodes["count"]
        found["episodes"] += count
        found["return"] += count * episodes["return_mean"]
        found["squares"] += count * (episodes["return_std"] ** 2 + episodes["return_mean"] ** 2)
        found["steps"] += count * episodes["length_mean"]
        found["whole"] += count * section["custom_metrics"]["whole_mean"]
        found["score"] += count * section["custom_metrics"]["score_mean"]
        found.update({key: share * actions["count"] for key, share in actions["share"].items()})
    found["min"] = min(section["episodes"]["return_min"] for section in sections)
    found["max"] = max(section["episodes"]["return_max"] for section in sections)
    return dict(found)


def totals(episodes):
    returns = np.array([episode["return"] for episode in episodes])
    actions = [action for episode in episodes for action in episode["actions"]]
    return {
        "episodes": len(episodes),
        "return": returns.sum(),
        "squares": np.square(returns).sum(),
        "steps": len(actions),
        "whole": returns.sum(),
        "score": 2 * len(actions),
        "min": returns.min(),
        "max": returns.max(),
    } | {str(action): actions.count(action) for action in range(3)}


@pytest.mark.parametrize(
    ("algorithm", "runners"),
    [
        *(pytest.param(name, 0, marks=pytest.mark.oldest) for name in ("PPO", "IMPALA", "DQN")),
        *(pytest.param(name, 2, marks=pytest.mark.slow) for name in ("PPO", "IMPALA")),
    ],
)
def test_metrics_equal_what_the_envs_did(build, algorithm, runners):
    config = instrument(
        tiny(algorithm, Ledger, runners=runners, envs=3),
        episode_metrics={"whole": lambda episode: episode.get_return()},
        info_keys=["score"],
    )
    algo = build(config)
    sections = [algo.train()["env_runners"] for _ in range(6)]
    if algorithm == "IMPALA":  # Its runners are ahead of its results: let them stand, and catch up.
        in_flight = algo.env_runner_group.fetch_ready_async_reqs(
            tags="sample_get_state_and_metrics", timeout_seconds=60
        )
        algo.metrics.aggregate([metrics for _, (*_, metrics) in in_flight], key="env_runners")
        algo.log_result(rest := algo.metrics.compile() | {"training_iteration": 7})
        sections.append(rest["env_runners"])

    by_runner = ledgers(algo.env_runner_group)
    assert len(by_runner) == max(runners, 1)
    episodes = [episode for episodes in by_runner for episode in episodes]
    assert pooled(sections) == pytest.approx(totals(episodes), rel=1e-12)


def test_each_result_covers_its_own_iteration_only(build):
    algo = build(tiny("PPO", Ledger).callbacks(RLlibMetricsCallback))
    seen = 0
    for _ in range(3):
        reported = algo.train()["env_runners"]["episodes"]
        [episodes] = ledgers(algo.env_runner_group)
        assert reported == pytest.approx(described(episodes[seen:]), rel=1e-12)
        seen = len(episodes)


def test_an_episode_cut_in_five_counts_exactly_its_fifty_steps(build):
    def whole(episode):
        assert [obs[0] for obs in episode.get_observations()] == list(range(51))
        assert episode.is_terminated and episode.get_infos(-1)["score"] == 100
        return sum(episode.get_actions())

    config = tiny("PPO", Ledger, batch=30, lengths=[50])
    config.env_runners(env_to_module_connector=lambda *_: MeanStdFilter())
    algo = build(instrument(config, episode_metrics={"whole": whole}))

    first, second = algo.train(), algo.train()

    assert first["env_runners"]["episodes"]["count"] == 0
    assert math.isnan(first["env_runners"]["episodes"]["return_mean"])
    assert math.isnan(first["env_runners"]["custom_metrics"]["whole_mean"])
    assert math.isnan(first["checkpoint_score"])
    [[episode]] = ledgers(algo.env_runner_group)
    section = second["env_runners"]
    assert section["episodes"]["return_mean"] == second["checkpoint_score"] == 50 * 51 / 2
    assert section["episodes"]["length_mean"] == section["actions"]["count"] == 50
    assert section["custom_metrics"]["whole_mean"] == sum(episode["actions"])


def test_bad_custom_metrics_warn_once_and_leave_the_others(build, caplog):
    metrics = {
        "broken": lambda episode: 1 / 0,
        "array": lambda episode: episode.get_rewards(),
        "long": lambda episode: len(episode) if len(episode) > 4 else None,
    }
    config = tiny("PPO", Ledger, batch=44, fragment=44)
    algo = build(instrument(config, episode_metrics=metrics, info_keys=["bonus", "scor", "word"]))

    first, second = algo.train(), algo.train()

    custom = second["env_runners"]["custom_metrics"]
    assert (custom["long_min"], custom["long_mean"], custom["long_max"]) == (13, 20, 27)
    assert custom["bonus_mean"] == 7
    assert math.isnan(custom["broken_mean"])
    assert len(first["rl_tracking"]["notices"]) == 4
    assert "notices" not in second["rl_tracking"]
    for words in ("'broken' failed", "'array' failed", "'word' as a", "'bonus', 'score', 'word'."):
        assert caplog.text.count(words) == 1


def test_instrument_keeps_other_callbacks_and_is_harmless_twice(build):
    class Mine(RLlibCallback):
        def on_episode_end(self, *, metrics_logger, **kwargs):
            metrics_logger.log_value(("custom_metrics", "mine"), 1, reduce="sum")

        def on_train_result(self, *, result, **kwargs):
            result["doubled"] = 2 * result["env_runners"]["episodes"]["return_mean"]

    config = tiny("PPO", Ledger, lengths=[4]).callbacks([Mine, RLlibMetricsCallback])
    instrument(config, episode_metrics={"steps": len}, actions=False, metric="doubled")
    assert instrument(config, info_keys=["score"]) is config

    result = build(config).train()

    section = result["env_runners"]
    assert section["episodes"]["count"] == section["custom_metrics"]["mine"] == 15
    assert section["custom_metrics"]["steps_mean"] == 4
    assert section["custom_metrics"]["score_mean"] == 8
    assert "actions" not in section
    assert result["checkpoint_score"] == result["latest_score"] == 20


def test_a_recreated_env_is_recorded_without_its_broken_episode(build):
    class BreaksOnce(Ledger):
        broken = False

        def step(self, action):
            if len(self.actions) == 2 and not BreaksOnce.broken:
                BreaksOnce.broken = True
                raise RuntimeError("the simulator crashed")
            return super().step(action)

    config = tiny("PPO", BreaksOnce).fault_tolerance(restart_failed_sub_environments=True)
    algo = build(instrument(config))

    reported = algo.train()["env_runners"]["episodes"]

    assert BreaksOnce.broken
    assert reported == pytest.approx(described(*ledgers(algo.env_runner_group)))


@pytest.mark.parametrize(
    ("options", "fix"),
    [
        ({"episode_metrics": [len]}, "map names to functions"),
        ({"episode_metrics": {"steps": 3}}, "map names to functions"),
        ({"info_keys": [1]}, "must list names"),
        ({"info_keys": None}, "must list names"),
        ({"info_keys": ["a"], "episode_metrics": {"a": len}}, "Rename"),
        ({"actions": "no"}, "True or False"),
        ({"video_every": 0}, "1 or more"),
        ({"video_every": True}, "1 or more"),
        ({"metric": len}, "a result key"),
    ],
)
def test_a_wrong_option_names_the_fix(options, fix):
    with pytest.raises(ArgumentError, match=fix):
        instrument(tiny("PPO", Ledger), **options)


def test_a_config_that_cannot_be_instrumented_names_the_fix():
    with pytest.raises(ArgumentError, match="update_from_dict"):
        instrument({"env": "CartPole-v1"})
    with pytest.raises(ArgumentError, match="copy_frozen=False"):
        instrument(tiny("PPO", Ledger).copy(copy_frozen=True))
    old = {"enable_rl_module_and_learner": False, "enable_env_runner_and_connector_v2": False}
    with pytest.raises(ArgumentError, match="new API stack"):
        instrument(tiny("PPO", Ledger).api_stack(**old))
