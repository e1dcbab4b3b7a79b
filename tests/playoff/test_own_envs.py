"""Playoffs on envs that are not toys, and the check of our episodes against RLlib's."""

import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from ray.rllib.connectors.env_to_module import MeanStdFilter

from rl_tracking import MLflowRLCallback, evaluate_checkpoints, instrument, list_models, promote
from tests.support.journals import command, send
from tests.support.known_envs import tiny
from tests.support.playoffs import (
    QUICK,
    Battery,
    Cliff,
    Pulling,
    Seasons,
    loop,
    problems,
    pulling,
    staged_arm,
)
from tests.support.servers import wait_for
from tests.support.sweeps import tuner

slow = pytest.mark.slow
in_one_process = pytest.mark.usefixtures("ray_session", "local_worker")


@in_one_process
def test_all_recorded_days_count(store, caplog):
    config = pulling([0, 1], Battery).evaluation(evaluation_duration=8)
    best = loop(config, store, 2, confirm=QUICK).iloc[0]
    assert (staged_arm(store), best.score, best.eval_mean) == (1, 3, 3)
    assert best.eval_ci_low < 3 < best.eval_ci_high and not problems(caplog)


@in_one_process
@pytest.mark.parametrize("interval", [None, 1])
def test_the_check_allows_for_rllibs_env_being_on_later_days(store, caplog, interval):
    config = pulling([0, 1, *[0] * 10], Seasons)
    loop(config.evaluation(evaluation_interval=interval, evaluation_duration=10), store, 12)
    assert staged_arm(store) == 1 and not problems(caplog)


@in_one_process
@pytest.mark.parametrize("confirm", ["auto", False])
@pytest.mark.parametrize("by_tune", [True, False])
def test_a_run_that_collapses_stages_the_weights_that_earned_its_peak(
    store, caplog, confirm, by_tune
):
    config = pulling([0, 1, 2, 3, 3], Cliff).evaluation(evaluation_interval=None)
    if by_tune:
        options = {"model_name": "Arms", "journal_dir": "journals", "offline": True}
        callback = MLflowRLCallback(store, confirm=confirm, **options)
        assert not tuner(Pulling, config, callback, stop={"training_iteration": 5}).fit().errors
        send(Path("journals"))
    else:
        loop(config, store, 5, confirm=confirm)
    table = list_models("Arms", tracking_uri=store)
    best = table.iloc[0]
    assert (staged_arm(store), best.stage, best.training_iteration) == (2, "Staging", 3)
    scores = dict(zip(table.training_iteration, table.score.round(1), strict=True))
    assert scores.items() >= {1: -9.5, 2: -25.2, 3: -4.8}.items()
    assert (best.eval_mean == pytest.approx(-4.8, abs=0.01)) == bool(confirm)
    assert not problems(caplog)


@in_one_process
@pytest.mark.parametrize(("name", "built_in"), [("length", 1), ("return", 10), ("win_rate", None)])
def test_an_own_metric_with_a_built_in_name_ranks_the_playoff_and_the_gate(store, name, built_in):
    """Arm 2 has the lower return, the same length, and the higher value of the own metric."""
    arm = {name: lambda episode: 3 * episode.get_actions(0)}
    config = instrument(pulling([1, 2, 1]), episode_metrics=arm)
    key = f"evaluation/env_runners/custom_metrics/{name}_mean"
    table = loop(config, store, 3, metric=key, confirm=QUICK | {"budget": 40})
    best, other = table.iloc[0], table.iloc[1]
    assert (staged_arm(store), best.eval_mean, other.eval_mean) == (2, 6, 3)
    assert best.eval_metric == f"custom_metrics/{name}"

    def gate(**options):
        promote("Arms", "Production", version=int(other.version), tracking_uri=store)
        options |= {"version": int(best.version), "episodes": 10, "tracking_uri": store}
        return promote("Arms", "Production", **options)

    own = gate()
    assert own and (own.evidence["challenger_mean"], own.evidence["holder_mean"]) == (6, 3)
    if built_in:
        assert gate(metric=name).evidence["challenger_mean"] == built_in


@in_one_process
@pytest.mark.parametrize(("mode", "worse", "better"), [("max", 2, 1), ("min", 1, 2)])
def test_weights_without_a_score_are_ranked_by_their_sweeps_objective(store, mode, worse, better):
    """Arm 1 pays 70 and arm 2 pays 10. No episode is played with the weights of one iteration."""
    for arm in (worse, better, worse):
        config = pulling([]).evaluation(evaluation_interval=None)
        config.algo_class = type("Pulling", (Pulling,), {"arms": [arm]})
        table = loop(config, store, 1, confirm=False, mode=mode)
    assert table.score.isna().all()
    promote("Arms", "Gated", version=1, tracking_uri=store)
    assert promote("Arms", "Gated", version=2, episodes=10, tracking_uri=store)

    evaluate_checkpoints("models:/Arms", mode=mode, tracking_uri=store).publish()
    assert list_models("Arms", tracking_uri=store).version[0] == 2
    assert promote("Arms", "Production", tracking_uri=store).version == 2


def held_out_level(algo, group):
    group.local_env_runner.env.unwrapped.envs[0].unwrapped.config = {"level": 1}
    episodes = group.local_env_runner.sample(num_episodes=4, explore=False)
    metrics = group.local_env_runner.get_metrics()
    algo.metrics.aggregate([metrics], key=("evaluation", "env_runners"))
    return algo.metrics.peek("evaluation"), len(episodes), len(episodes)


@in_one_process
def test_a_custom_evaluation_function_decides_and_leaderboards_warn(store, caplog):
    config = pulling([1, 2]).evaluation(custom_evaluation_function=held_out_level)
    table = loop(config, store, 2)
    assert (staged_arm(store), table.score[0]) == (2, 500) and table.eval_mean.isna().all()
    (line,) = problems(caplog)
    assert "custom_evaluation_function" in line and "confirm={'env': ...}" in line
    evaluate_checkpoints("models:/Arms", tracking_uri=store)
    assert "may differ from RLlib's" in problems(caplog)[1]


def ease_by_hand(algo):
    algo.eval_env_runner.env.unwrapped.envs[0].unwrapped.config = {"level": 1}


@in_one_process
def test_where_we_get_other_numbers_rllibs_stand_and_the_gate_warns(store, caplog):
    config = pulling([1, 2, 2]).evaluation(evaluation_duration=10)
    table = loop(config, store, 3, ease_by_hand, confirm=QUICK)
    assert (staged_arm(store), table.score[0]) == (2, 500) and table.eval_mean.isna().all()
    (line,) = problems(caplog)
    assert "RLlib gave trial " not in line  # It names the run.
    assert "a return of 500" in line and "gave 10," in line and "confirm={'env': ...}" in line
    assert not list(Path("journals").iterdir())

    uri = {"tracking_uri": store}
    promote("Arms", "Production", **uri)
    steady = int(table.query("score == 70").version.iloc[0])
    promote("Arms", "Production", version=steady, episodes=10, **uri)
    evaluate_checkpoints("models:/Arms", **uri)
    evaluate_checkpoints("models:/Arms", env_config={"level": 9}, **uri)
    assert sum("may not be the env" in line for line in problems(caplog)) == 2


@in_one_process
def test_a_leaderboard_far_from_a_versions_score_warns_without_a_playoff(store, caplog):
    config = pulling([2]).evaluation(evaluation_duration=10, evaluation_config={"explore": False})
    loop(config, store, 1, ease_by_hand, confirm=False)
    evaluate_checkpoints("models:/Arms", tracking_uri=store)
    (line,) = problems(caplog)
    assert "scores 10 here, and RLlib gave it 500" in line


@in_one_process
def test_a_confirm_that_names_the_env_goes_on_regardless(store, caplog):
    config = pulling([1, 2, 2]).evaluation(evaluation_duration=10)
    table = loop(config, store, 3, ease_by_hand, confirm=QUICK | {"env_config": {"level": 9}})
    assert (staged_arm(store), table.eval_mean[0]) == (1, 70) and not problems(caplog)


@slow
@in_one_process
@pytest.mark.parametrize("evaluates", [True, False])
@pytest.mark.parametrize(
    ("algorithm", "env", "filters"),
    [("PPO", "CartPole-v1", True), ("DQN", "CartPole-v1", False), ("SAC", "Pendulum-v1", False)],
)
def test_the_check_passes_real_training(store, caplog, algorithm, env, filters, evaluates):
    config = tiny(algorithm, env, batch=400, envs=4, fragment=100 if filters else 10)
    config.env_runners(env_to_module_connector=lambda *_: [MeanStdFilter()] * filters)
    config.training(lr=None if algorithm == "SAC" else 3e-3)
    config.evaluation(evaluation_interval=1 if evaluates else None, evaluation_duration=8)
    table = loop(config, store, 6, confirm=QUICK | {"budget": 40, "seed": 0})
    assert table.eval_ranks[0] and "has no winner" not in caplog.text


TERMINATED = """
import os, sys
from pathlib import Path
import ray
from rl_tracking import MLflowRLCallback
from tests.support.playoffs import Arms, Pulling, pulling
from tests.support.sweeps import tuner

class Stalling(Arms):
    def reset(self, **options):
        while "playing" in self.config and not Path(self.config["playing"], "go").exists():
            Path(self.config["playing"], "stalls").touch()
            __import__("time").sleep(0.1)
        return super().reset(**options)

ray.init(sys.argv[2])
confirm = {"timeout": 200, "budget": 60, "env_config": {"level": 9, "playing": os.getcwd()}}
callback = MLflowRLCallback(sys.argv[1], model_name="Arms", journal_dir="journals", confirm=confirm)
config = pulling([2, 1], Stalling, level=1)
tuner(Pulling, config, callback, stop={"training_iteration": 2}).fit()
Path("went on").touch()
"""


@slow
@pytest.mark.oldest
def test_sigterm_ends_the_process_and_the_printed_command_finishes_its_playoff(ray_session, store):
    import ray

    Path("train.py").write_text(TERMINATED)
    program = [sys.executable, "train.py", store, ray.get_runtime_context().gcs_address]
    with Path("said").open("w") as said, subprocess.Popen(program, stderr=said) as process:
        try:
            wait_for(Path("stalls").exists, 300)
            process.terminate()
            assert process.wait(60) in (-signal.SIGTERM, signal.SIGTERM, 128 + signal.SIGTERM)
        finally:
            process.kill()
    assert not Path("went on").exists() and staged_arm(store) == 2

    Path("go").touch()
    advice = Path("said").read_text().partition("To finish the playoff, run: rl-tracking ")[2]
    command(*shlex.split(advice.splitlines()[0]))
    best = list_models("Arms", tracking_uri=store).iloc[0]
    assert (staged_arm(store), best.eval_mean, best.provisional) == (1, 70, False)
    assert not list(Path("journals").iterdir())
