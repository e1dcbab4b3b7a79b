"""The metrics as Tune, MLflowRLCallback and start_run see them."""

import json
from pathlib import Path

import pytest
from ray import tune
from ray.rllib.algorithms.ppo import PPO
from ray.tune.schedulers import ASHAScheduler, PopulationBasedTraining

from rl_tracking import MLflowRLCallback, instrument, list_models, shape_rewards, start_run
from tests.support.journals import send
from tests.support.known_envs import (
    Bandit,
    CrashesOnce,
    Ledger,
    ReusablePPO,
    Schedule,
    scheduled,
    tiny,
)
from tests.support.sweeps import tuner, warnings

pytestmark = pytest.mark.usefixtures("ray_session")
COUNT, RETURN = "env_runners/episodes/count", "env_runners/episodes/return_mean"


def fit(trainable, config, iterations, store, tune_config=None, callbacks=(), **run_options):
    """A sweep without a playoff, whose journal this process sends."""
    options = {"journal_dir": "journals", "offline": True, "confirm": False}
    run_config = tune.RunConfig(
        stop={"training_iteration": iterations},
        callbacks=[MLflowRLCallback(store, experiment_name="sweep", **options), *callbacks],
        storage_path=str(Path("results").resolve()),
        verbose=0,
        **run_options,
    )
    tuner = tune.Tuner(
        trainable, param_space=config, tune_config=tune_config, run_config=run_config
    )
    grid = tuner.fit()
    assert not grid.errors
    send(Path("journals"))
    return grid


class Witness(tune.Callback):
    """At a restart Tune replaces result.json with its last upload, which can lack rows."""

    def __init__(self):
        self.results = {}

    def on_trial_result(self, trial, result, **info):
        self.results.setdefault(trial.trial_id, []).append(result)


def troubles(caplog):
    return [line for line in warnings(caplog) if "Offline" not in line]


def rows(folder):
    return [json.loads(line) for line in Path(folder, "result.json").read_text().splitlines()]


def trial_runs(client):
    experiment = client.get_experiment_by_name("sweep").experiment_id
    runs = client.search_runs([experiment])
    return [run.info.run_id for run in runs if COUNT in run.data.metrics]


def history(client, run_id, key):
    points = client.get_metric_history(run_id, key)
    return [point.value for point in sorted(points, key=lambda point: point.step)]


def test_tunes_own_tools_keep_the_best_evaluated_checkpoint(tmp_path):
    analysis = tune.run(
        "IMPALA",
        config=instrument(scheduled([-7, -1, -5], interval=2, algorithm="IMPALA")),
        stop={"training_iteration": 7},
        metric="latest_score",
        mode="max",
        scheduler=ASHAScheduler(max_t=10),
        checkpoint_config=tune.CheckpointConfig(
            checkpoint_frequency=1, num_to_keep=1, checkpoint_score_attribute="checkpoint_score"
        ),
        storage_path=str(tmp_path),
        verbose=0,
    )

    best = analysis.get_best_checkpoint(analysis.best_trial, "checkpoint_score", "max")
    # Tune counts checkpoints from 0, and never deletes the latest.
    kept = sorted(path.name for path in Path(analysis.best_trial.path).glob("checkpoint_*"))
    assert kept == ["checkpoint_000003", "checkpoint_000006"]
    assert Path(best.path).name == "checkpoint_000003"
    assert analysis.best_result["latest_score"] == -5


@pytest.mark.parametrize(
    ("keep", "order", "earners"),
    [pytest.param(1, "max", [2], marks=pytest.mark.oldest), (2, "min", [4, 3])],
)
def test_without_evaluation_tune_keeps_the_checkpoint_that_earned_the_best_return(
    store, keep, order, earners
):
    # Iteration 3 pays most, and it is played by the weights that iteration 2 has saved.
    pays = [pay for pay in (5, 6, 9, 1, 2, 7) for _ in range(10)]
    keeping = tune.CheckpointConfig(
        checkpoint_frequency=1,
        num_to_keep=keep,
        checkpoint_score_attribute="checkpoint_score",
        checkpoint_score_order=order,
    )
    callback = MLflowRLCallback(store, journal_dir="journals", offline=True, confirm=False)
    config = tiny("PPO", Schedule, batch=10, pays=pays)
    stop = {"training_iteration": 6}
    (result,) = tuner("PPO", config, callback, stop=stop, checkpoint_config=keeping).fit()

    # Tune counts checkpoints from 0, and never deletes the latest.
    kept = {int(path.name[-6:]) + 1 for path in Path(result.path).glob("checkpoint_*")}
    assert kept == {*earners, 6}
    best = result.get_best_checkpoint("checkpoint_score", order)
    assert int(best.path[-6:]) + 1 == earners[-1]


@pytest.mark.oldest
def test_the_tune_callback_alone_attaches_and_again_after_a_restore(store, client, caplog):
    config = tiny("PPO", Ledger, lengths=[4]).callbacks(CrashesOnce)
    config.evaluation(evaluation_interval=2, evaluation_duration=2)

    witness, retry = Witness(), tune.FailureConfig(max_failures=1)
    [result] = fit("PPO", config, 4, store, callbacks=[witness], failure_config=retry)

    [results] = witness.results.values()
    assert [row["iterations_since_restore"] for row in results] == [1, 2, 1, 2]
    assert [row["latest_score"] for row in results[1:]] == [10, 10, 10]
    assert all(row["users_callback_ran"] for row in results)
    [run_id] = trial_runs(client)
    assert history(client, run_id, COUNT) == [15] * 4
    assert history(client, run_id, f"evaluation/{COUNT}") == [2, 2]
    assert not troubles(caplog)
    for path in Path(result.checkpoint.path).rglob("*.pkl"):
        assert b"rl_tracking." not in path.read_bytes()


def test_a_reused_actor_is_attached_afresh(store):
    config = tiny("PPO", Ledger, lengths=tune.grid_search([[4], [5]]))
    config.evaluation(evaluation_interval=2, evaluation_duration=1)
    reuse = tune.TuneConfig(reuse_actors=True, max_concurrent_trials=1)

    first, second = (rows(result.path) for result in fit(ReusablePPO, config, 2, store, reuse))

    assert first[0]["pid"] == second[0]["pid"]
    counts = [row["env_runners"]["episodes"]["count"] for row in first + second]
    assert counts == [15, 15, 12, 12]
    scores = [row["latest_score"] for row in first + second]
    assert scores == pytest.approx([float("nan"), 10, float("nan"), 15], nan_ok=True)


def test_every_result_under_population_based_training_has_the_metrics(store):
    config = tiny("PPO", Ledger, lengths=tune.grid_search([[4], [5]]))
    scheduler = PopulationBasedTraining(
        "training_iteration",
        "latest_score",
        "max",
        perturbation_interval=2,
        hyperparam_mutations={"lr": [1e-3, 1e-4]},
        quantile_fraction=0.5,
        synch=True,
    )

    witness = Witness()
    fit(PPO, config, 4, store, tune.TuneConfig(scheduler=scheduler), [witness])

    # The trial with the shorter episodes copies the other, env config included.
    returns = [[row["checkpoint_score"] for row in trial] for trial in witness.results.values()]
    assert sorted(returns) == [[10, 10, 15, 15], [15] * 4]


def test_the_last_iterations_clip_reaches_the_run_from_a_remote_runner(store, client, caplog):
    config = tiny("PPO", "CartPole-v1").evaluation(
        evaluation_interval=1, evaluation_duration=1, evaluation_num_env_runners=1
    )
    instrument(config, video_every=2, episode_metrics={"broken": lambda episode: 1 / 0})
    shape_rewards(config, lambda episode: 2 * episode.get_rewards())

    [result] = fit("PPO", config, 2, store)

    [run_id] = trial_runs(client)
    [clip] = client.list_artifacts(run_id, "videos")
    assert clip.path == "videos/iteration_000002.mp4"
    assert Path(client.download_artifacts(run_id, clip.path, ".")).read_bytes()[4:8] == b"ftyp"
    assert len(json.dumps(rows(result.path)[-1]["rl_tracking"])) < 500
    assert history(client, run_id, "learners/__all_modules__/shaping/shaped_reward_mean") == [2, 2]
    [trouble] = troubles(caplog)
    assert "'broken' failed" in trouble
    assert "invalid value" not in caplog.text  # What Tune's TensorBoard logger says of lists.


def test_a_plain_loop_logs_actions_and_ranks_by_raw_reward(build, store, client):
    config = tiny("PPO", Bandit, batch=64, fragment=64).training(lr=0.01, num_epochs=4)
    algo = build(shape_rewards(config, lambda episode: 5.0 * episode.get_actions()))

    options = {"journal_dir": "journals", "offline": True, "confirm": False}
    with start_run(algo, store, experiment_name="sweep", keep_top_k=1, **options) as run:
        for _ in range(4):
            run.log(algo.train())
    send(Path("journals"), draw=True)

    [run_id] = trial_runs(client)
    raw = history(client, run_id, RETURN)
    assert raw == history(client, run_id, "env_runners/actions/share/0")
    assert raw[-1] < max(raw)
    assert list_models("sweep", tracking_uri=store)["score"].tolist() == [max(raw[1:])]
    folder = Path(client.download_artifacts(run_id, "actions", "."))
    assert (folder / "actions.png").read_bytes()[1:4] == b"PNG"
    lines = [line for part in folder.glob("*.jsonl") for line in part.read_text().splitlines()]
    counts = {
        line["step"]: line["series"]["env_runners/actions"]["counts"]
        for line in map(json.loads, lines)
    }
    assert [counts[step][0] / 64 for step in (64, 128, 192, 256)] == raw
