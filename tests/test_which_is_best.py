"""Real sweeps whose best is easy to get wrong: several envs, tasks, and metrics."""

from pathlib import Path

import pytest
from click.testing import CliRunner
from ray import tune
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search import ConcurrencyLimiter, Repeater

from rl_tracking import (
    ArgumentError,
    MLflowRLCallback,
    instrument,
    list_models,
    load_best_model,
    log_model,
    promote,
    start_run,
)
from rl_tracking.cli import main
from tests.support.acting_checkpoints import players  # noqa: F401
from tests.support.acting_envs import Guesses
from tests.support.journals import send
from tests.support.known_envs import tiny
from tests.support.sweeps import tuner, warnings, weights
from tests.support.trainables import Scripted, scripted_function

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("ray_session")]


class OneGuess(tune.search.Searcher):
    def suggest(self, trial_id):
        return {}

    def on_trial_complete(self, *args, **kwargs):
        pass

    def save(self, path):
        Path(path).touch()


def evaluated(config):
    return config.evaluation(evaluation_interval=1, evaluation_duration=2)


def train(config, store, iterations=1, **options):
    algo = config.build_algo()
    with start_run(algo, store, journal_dir="journals", offline=True, **options) as run:
        for _ in range(iterations):
            run.log(algo.train())
    algo.stop()
    send(Path("journals"))


def staged_score(store, scores, tune_config=None, metric="eval/score", **run_options):
    """The sweep is offline and sent from here, which spares each case a sender process."""
    options = {"journal_dir": "j", "model_name": "toy", "metric": metric, "offline": True}
    callback = MLflowRLCallback(store, **options)
    tuner(Scripted, {"scores": scores}, callback, tune_config, **run_options).fit()
    send(Path("j"))
    return weights("models:/toy/Staging", store)["score"]


def test_a_grid_over_envs_stages_a_policy_for_each(store):
    envs = ["Acrobot-v1", "CartPole-v1"]
    config = evaluated(tiny("PPO", tune.grid_search(envs)))
    callback = MLflowRLCallback(store, journal_dir="journals", keep_top_k=1)
    assert not tuner("PPO", config, callback, stop={"training_iteration": 2}).fit().errors
    for env, size in zip(envs, (6, 4), strict=True):
        assert list(list_models(env, tracking_uri=store).task) == [env]
        policy = load_best_model(env, "Staging", tracking_uri=store)
        assert policy.observation_space.shape == (size,)


def test_an_easier_config_and_a_smoke_test_take_nothing(store, caplog):
    train(evaluated(tiny("PPO", Guesses, pay=1)), store)
    train(evaluated(tiny("PPO", Guesses, pay=100)), store, confirm=False)
    train(tiny("PPO", Guesses, pay=1), store)
    table = list_models("Guesses", tracking_uri=store)
    assert (list(table.version), list(table.stage)) == ([1, 2, 3], ["Staging", "", ""])
    assert table.score[1] > table.score[0]
    assert any("env_config differs in pay (1 and 100)" in line for line in warnings(caplog))

    refused = CliRunner().invoke(
        main, ["promote", "Guesses", "Production", "--tracking-uri", store]
    )
    assert refused.exit_code == 1 and refused.output.count("\n- version") == 3
    load_best_model("Guesses", tracking_uri=store)
    assert "Version 1, the best of the first group" in warnings(caplog)[-1]


@pytest.mark.parametrize("trainable", [Scripted, scripted_function])
def test_tunes_metric_and_mode_rank_results_without_a_return(store, caplog, trainable):
    space = {"scores": tune.grid_search([[5, 1, 4], [9, 8, 7]])}
    callback = MLflowRLCallback(store, journal_dir="journals", model_name="toy")
    tuner(trainable, space, callback, tune.TuneConfig(metric="eval/score", mode="min")).fit()
    assert weights("models:/toy/Staging", store) == {"score": 1, "iteration": 2}
    assert warnings(caplog) == []


@pytest.mark.oldest
@pytest.mark.parametrize("holder", ["scheduler", "search_alg"])
def test_a_schedulers_or_searchers_mode_counts_as_tunes(store, holder):
    kind = {"scheduler": ASHAScheduler, "search_alg": OneGuess}[holder]
    tune_config = tune.TuneConfig(**{holder: kind(metric="eval/score", mode="min")})
    assert staged_score(store, [5, 1, 4], tune_config) == 1


def two_objectives(scores_mode="min"):
    return OneGuess(metric=["time_total_s", "eval/score"], mode=["max", scores_mode])


def set_up_late():
    """As Ax does, the searcher learns its objective after it was wrapped."""
    wrapped = ConcurrencyLimiter(Repeater(inner := OneGuess(), set_index=False), 1)
    inner.__init__(metric="eval/score", mode="min")
    return wrapped


@pytest.mark.parametrize(
    ("searcher", "scheduler", "metric", "staged"),
    [
        (two_objectives(), None, "eval/score", 1),
        (ConcurrencyLimiter(two_objectives(), 1), None, "eval/score", 1),
        (two_objectives("obs"), None, "eval/score", 5),
        (OneGuess(["time_total_s", "eval/score"], ["obs", "min"]), None, None, 1),
        (OneGuess("eval/score", "min"), ASHAScheduler(metric="done", mode="max"), "eval/score", 1),
        (set_up_late(), None, None, 1),
    ],
)
def test_each_of_tunes_metrics_has_its_own_mode(store, searcher, scheduler, metric, staged):
    tune_config = tune.TuneConfig(search_alg=searcher, scheduler=scheduler)
    assert staged_score(store, [4, 1, 5, 3], tune_config, metric) == staged


def test_the_order_of_tunes_checkpoints_is_a_mode_too(store):
    keep = tune.CheckpointConfig(None, "eval/score", "min")
    assert staged_score(store, [4, 1, 5], checkpoint_config=keep) == 1


def test_checkpoint_score_stands_for_instruments_metric(store):
    metric = "env_runners/custom_metrics/debt_mean"
    config = instrument(tiny("PPO", Guesses), episode_metrics={"debt": lambda _: -7}, metric=metric)
    train(config, store, 2, metric="checkpoint_score", confirm=False)
    assert list(list_models("Guesses", tracking_uri=store).score) == [-7]


def test_instruments_metric_ranks_the_sweep_and_its_gate(store):
    metric = "evaluation/env_runners/custom_metrics/mistakes_mean"
    config = instrument(
        evaluated(tiny("PPO", Guesses)),
        episode_metrics={"mistakes": lambda episode: len(episode) - episode.get_return()},
        metric=metric,
    )
    callback = MLflowRLCallback(store, journal_dir="journals")
    tuner("PPO", config, callback, stop={"training_iteration": 3}).fit()
    table = list_models("Guesses", tracking_uri=store)
    assert set(table.score_metric) == {metric} and table.stage[0] == "Staging"

    options = {"episodes": 10, "seed": 0, "max_concurrent": 1, "tracking_uri": store}
    own = promote("Guesses", "a", **options).evidence
    returns = promote("Guesses", "b", metric="return", **options).evidence
    assert (own["metric"], own["mode"]) == ("mistakes", "max")
    assert own["challenger_mean"] == pytest.approx(10 - returns["challenger_mean"])
    line = "evaluate models:/Guesses/Staging --metric mistakes --episodes 2 --max-concurrent 1"
    done = CliRunner().invoke(main, [*line.split(), "--tracking-uri", store])
    assert done.exit_code == 0 and "mistakes" in done.output


@pytest.fixture
def gate(players, store):  # noqa: F811
    """Lets a poor player challenge a good one, both scored by this metric and mode."""

    def challenge(scored_by, direction, **options):
        for accuracy in (0.95, 0.1):
            tags = {"score": 0, "score_metric": scored_by, "score_mode": direction}
            logged = log_model(
                players.skilled(Path("scratch"), accuracy),
                registered_model_name="signs",
                tags=tags | {"score_source": "evaluation"},
                tracking_uri=store,
            )
            options_now = options | {"episodes": 10, "max_concurrent": 1} if accuracy < 0.5 else {}
            version = logged.registered_model_version
            outcome = promote(
                "signs", "Production", version=version, tracking_uri=store, **options_now
            )
        return outcome

    return challenge


def test_the_gate_minimises_for_versions_that_do(gate, store):
    lowest = "evaluation/env_runners/episodes/return_mean", "min"
    outcome = gate(*lowest)
    assert outcome.verdict == "promoted" and "return (lower is better)" in str(outcome)
    assert gate(*lowest, mode="max").verdict == "worse"

    line = "evaluate models:/signs --episodes 5 --promote low --gate-episodes 10 --max-concurrent 1"
    said = CliRunner().invoke(main, [*line.split(), "--tracking-uri", store]).output
    assert "lower is better" in said and "Version 2 of signs now holds low" in said
    as_released = line.replace("low", "high") + " --metric return --mode max"
    said = CliRunner().invoke(main, [*as_released.split(), "--tracking-uri", store]).output
    assert "Version 1 of signs now holds high" in said


def test_the_gate_never_swaps_a_metric_that_it_cannot_measure_for_the_return(gate):
    metric = "evaluation/env_runners/crashes_mean"
    with pytest.raises(ArgumentError, match=r"crashes_mean.*no stage moved.*metric='return'"):
        gate(metric, "max")
    crashes = {"crashes": lambda episode: len(episode) - episode.get_return()}
    assert gate(metric, "max", episode_metrics=crashes).verdict == "promoted"
    assert gate(metric, "min", metric="return").verdict == "worse"
