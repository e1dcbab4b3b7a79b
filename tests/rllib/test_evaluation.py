import math

import numpy as np
import pytest
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.connectors.env_to_module import MeanStdFilter

from rl_tracking import instrument
from tests.support.known_envs import Ledger, ledgers, scheduled, tiny

NAN = math.nan


def column(results, key):
    return pytest.approx([result[key] for result in results], nan_ok=True)


@pytest.mark.oldest
def test_only_an_iteration_that_evaluated_has_a_checkpoint_score(build):
    algo = build(instrument(scheduled([5, 3], interval=3)))

    results = [algo.train() for _ in range(7)]

    assert column(results, "checkpoint_score") == [NAN, NAN, 5, NAN, NAN, 3, NAN]
    assert column(results, "latest_score") == [NAN, NAN, 5, 5, 5, 3, 3]
    for iteration, result in enumerate(results, 1):
        series = result["rl_tracking"]["action_histograms"]
        evaluation = result.get("evaluation", {}).get("env_runners", {})
        assert ("episodes" in evaluation) == (iteration % 3 == 0)
        assert ("evaluation/env_runners/actions" in series) == (iteration % 3 == 0)
        assert result["env_runners"]["episodes"]["count"] == 10
        assert result["env_runners"]["episodes"]["return_max"] == 0


def test_a_custom_score_follows_its_weights_through_a_restore(build, tmp_path):
    metric = "evaluation/env_runners/custom_metrics/negated_mean"
    config = instrument(scheduled([5], interval=2), info_keys=["negated"], metric=metric)
    first, second = build(config), build(config)
    assert column([first.train(), first.train()], "checkpoint_score") == [NAN, -5]

    second.restore_from_path(first.save_to_path(tmp_path / "checkpoint"))
    result = second.train()

    assert result["latest_score"] == -5
    assert math.isnan(result["checkpoint_score"])


def test_evaluating_by_hand_leaves_training_numbers_alone(build):
    algo = build(instrument(tiny("PPO", Ledger, lengths=[4]).evaluation(evaluation_duration=3)))

    assert algo.evaluate()["env_runners"]["episodes"]["count"] == 3
    assert algo.train()["env_runners"]["episodes"]["count"] == 15


def test_an_episode_begun_by_earlier_weights_gives_no_score(build):
    config = tiny("PPO", Ledger, lengths=[15]).evaluation(
        evaluation_interval=1, evaluation_duration=10, evaluation_duration_unit="timesteps"
    )
    algo = build(instrument(config))

    assert column([algo.train(), algo.train()], "checkpoint_score") == [NAN, NAN]


@pytest.mark.parametrize(("lengths", "warnings"), [([3, 9], 1), ([5], 0)])
def test_vector_envs_that_favour_short_episodes_warn_once(build, caplog, lengths, warnings):
    config = tiny("PPO", Ledger, envs=2, lengths=lengths)
    algo = build(instrument(config.evaluation(evaluation_interval=1, evaluation_duration=4)))

    algo.train(), algo.train()

    assert caplog.text.count("favours short ones") == warnings


@pytest.mark.slow
def test_a_parallel_evaluation_is_pooled_exactly_and_scores_no_checkpoint(build):
    config = tiny("PPO", Ledger).evaluation(
        evaluation_interval=1,
        evaluation_duration=3,
        evaluation_num_env_runners=2,
        evaluation_parallel_to_training=True,
    )
    algo = build(instrument(config))

    result = algo.train()

    by_runner = ledgers(algo.eval_env_runner_group)
    assert sorted(map(len, by_runner)) == [1, 2]
    mean = np.mean([episode["return"] for episodes in by_runner for episode in episodes])
    assert result["evaluation"]["env_runners"]["episodes"]["count"] == 3
    assert result["latest_score"] == mean
    assert math.isnan(result["checkpoint_score"])


@pytest.mark.parametrize(
    ("algorithm", "runners", "evaluators", "local_runner"),
    [
        pytest.param("PPO", 0, 0, True, marks=pytest.mark.oldest),
        pytest.param("PPO", 1, 1, True, marks=pytest.mark.slow),
        pytest.param("PPO", 1, 0, False, marks=pytest.mark.slow),
        pytest.param("IMPALA", 1, 0, True, marks=pytest.mark.slow),
    ],
)
def test_evaluation_sees_what_the_checkpoints_filter_would_show(
    build, algorithm, runners, evaluators, local_runner
):
    class Witness(ConnectorV2):
        seen = ()

        def __call__(self, *, batch, episodes, **kwargs):
            self.seen += (float(episodes[0].get_observations(-1)[0]),)
            return batch

    config = tiny(algorithm, Ledger, runners=runners, offset=1000, lengths=[20])
    config.env_runners(
        env_to_module_connector=lambda *_: [MeanStdFilter(), Witness()],
        create_local_env_runner=local_runner,
    ).evaluation(
        evaluation_interval=3,
        evaluation_duration=1,
        evaluation_num_env_runners=evaluators,
        evaluation_config={"env_config": {"offset": 1010, "lengths": [3]}},
    )
    algo = build(instrument(config))

    *_, result = (algo.train() for _ in range(3))

    saved = algo.env_runner._env_to_module if local_runner else algo.env_to_module_connector
    stats = saved.connectors[0]._filters[None].running_stats
    assert stats.n >= 60
    *_, seen = algo.eval_env_runner_group.foreach_env_runner(
        lambda runner: runner._env_to_module.connectors[1].seen
    )
    assert seen == pytest.approx((np.arange(1010, 1014) - stats.mean) / stats.std, rel=1e-5)
    assert "notices" not in result["rl_tracking"]
