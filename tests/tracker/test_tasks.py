"""Scores are ranked only against those of their own task, and each env has its own model."""

import copy
from dataclasses import replace
from pathlib import Path

import pytest

from rl_tracking import ArgumentError, learning_curves, list_models, promote
from rl_tracking.delivery.journal._journal import find_journals
from rl_tracking.registry._ranking import leading_best
from rl_tracking.registry._versions import read_versions
from tests.support.journals import drain, send
from tests.support.sweeps import (
    finish,
    open_tracker,
    report,
    report_scores,
    runs,
    scores,
    trial,
    warnings,
    weights,
    write_sweep,
)
from tests.support.tune_folders import run_import, scored, write_trial

JOURNALS = Path("journals")
ENVS = {"Acrobot-v1": [-400, -90, -200], "ALE/Pong-v5": [20, 500, 30]}


def sweep(store, *configs_and_scores, **options):
    """A trial for each config, which reports its scores."""
    infos = [trial(f"t{n}", config) for n, (config, _) in enumerate(configs_and_scores)]
    tracker = open_tracker(store, infos[0], **{"metric": "score"} | options)
    for info, (_, values) in reversed(list(zip(infos, configs_and_scores, strict=True))):
        tracker.start_trial(info)
        report_scores(tracker, values, info.id)
    finish(tracker)
    return tracker.journal


def over_envs(store, **options):
    trials = [({"env": env}, values) for env, values in ENVS.items()]
    return sweep(store, *trials, keep_top_k=1, **options)


def lake(size, evaluation=None, **more):
    config = {"env": "FrozenLake-v1", "env_config": {"map_name": size, **more}}
    return config | {"evaluation_config": {"env_config": evaluation or {}}}


def staged(store, name="toy"):
    return weights(f"models:/{name}/Staging", store)["score"]


@pytest.mark.oldest
@pytest.mark.parametrize(
    ("options", "first", "second"),
    [
        ({"experiment_name": None}, "Acrobot-v1", "ALE-Pong-v5"),
        ({"experiment_name": "Acrobot-v1"}, "Acrobot-v1", "Acrobot-v1-ALE-Pong-v5"),
        ({"experiment_name": None, "model_name": "ppo"}, "ppo", "ppo-ALE-Pong-v5"),
    ],
)
def test_each_env_gets_a_model_a_top_k_and_a_stage(store, client, caplog, options, first, second):
    drain(over_envs(store, **options), draw=True)
    assert {model.name for model in client.search_registered_models()} == {first, second}
    assert (scores(client, first), staged(store, first)) == ([-90], -90)
    assert (scores(client, second), staged(store, second)) == ([500], 500)
    (parent,) = runs(client, "Acrobot-v1", "sweep")
    assert parent.data.metrics["best_score"] == -90
    assert all(text in parent.data.tags["mlflow.note.content"] for text in ("Pong", "500", "-90"))
    assert warnings(caplog) == []


def test_an_experiment_that_is_named_at_sync_names_the_models(store, client):
    journal = over_envs(store, experiment_name=None)
    drain(journal, destination=replace(journal.destination(), experiment_name="mine"))
    assert (staged(store, "mine"), staged(store, "mine-ALE-Pong-v5")) == (-90, 500)


def test_a_restored_sweep_keeps_each_env_in_its_model(store, client):
    first, second = (trial(name, {"env": name}) for name in "ab")
    tracker = open_tracker(store, first, metric="score", keep_top_k=1)
    tracker.start_trial(second)
    report_scores(tracker, [1], "a")
    report_scores(tracker, [50], "b")
    saved = copy.deepcopy(tracker.state())
    tracker.close("KILLED")
    send(JOURNALS)
    client.delete_registered_model_alias("toy-b", "staging")

    tracker = open_tracker(store, second, saved, metric="score", keep_top_k=1)
    tracker.start_trial(first)
    report_scores(tracker, [2], "a", first_iteration=2)
    report_scores(tracker, [40, 60], "b", first_iteration=2)
    finish(tracker)
    send(JOURNALS)
    assert (scores(client), scores(client, "toy-b")) == ([2], [60])
    assert (staged(store), staged(store, "toy-b")) == (2, 60)


def test_a_named_task_keeps_a_sweeps_envs_apart_and_unites_sweeps(store, caplog):
    drain(over_envs(store, task="new reward"))
    assert (staged(store), staged(store, "toy-ALE-Pong-v5")) == (-90, 500)
    assert set(learning_curves("toy", tracking_uri=store).env) == set(ENVS)
    drain(sweep(store, ({"env": "Acrobot-v2"}, [-80]), task="new reward"))
    assert (staged(store), warnings(caplog)) == (-80, [])


def test_envs_behind_one_env_and_a_named_task_rank_as_one(store, client, caplog):
    trials = [({"env": "suite", "env_config": {"id": env}}, own) for env, own in ENVS.items()]
    drain(sweep(store, *trials, task="suite", keep_top_k=1))
    assert [model.name for model in client.search_registered_models()] == ["toy"]
    assert (staged(store), warnings(caplog)) == (500, [])


def test_no_warning_suggests_uniting_two_envs(store, caplog):
    drain(sweep(store, ({"env": "a"}, [1]), model_name="mine"))
    drain(sweep(store, ({"env": "b"}, [2]), model_name="mine"))
    (message,) = warnings(caplog)
    assert "env differs ('a' and 'b')" in message and "its own model_name" in message
    assert "task=" not in message and "promote" not in message
    assert list(list_models("mine", tracking_uri=store).score) == [1, 2]


def test_an_import_says_that_it_maximises_instruments_metric(store):
    results = [result | {"rl_tracking": {"metric": "score"}} for result in scored([1, 2])]
    write_trial(Path("old/train_abcde_00000_0"), results)
    one = "--keep-top-k", "1"
    assert "--mode min" in run_import("old", store, *one)
    assert "--mode min" not in run_import("old", store, *one, "--mode", "min", experiment="low")
    assert (staged(store), staged(store, "low")) == (2, 1)


def test_an_imported_sweep_over_envs_is_split_too_and_only_once(store, client):
    def write(number, env, values):
        results = scored(values, f"abcde_0000{number}")
        write_trial(Path(f"old/train_abcde_0000{number}_{number}"), results, {"env": env})

    write(0, "a", [1, 2])
    write(1, "b", [70, 50])
    assert "registered: 4" in run_import("old", store, "--metric", "score")
    promote("toy-b", "Staging", version=2, tracking_uri=store)
    write(0, "a", [1, 2, 3])
    assert "registered: 5" in run_import("old", store, "--metric", "score")
    assert (staged(store), staged(store, "toy-b")) == (3, 50)


def test_a_holder_of_another_task_stays_and_the_warnings_fix_works(store, caplog):
    drain(sweep(store, (lake("8x8", seed=1), [0.6])))
    drain(sweep(store, (lake("4x4", seed=2), [0.7])))
    assert staged(store) == 0.6
    (message,) = warnings(caplog)
    assert 'env_config differs in map_name ("8x8" and "4x4").' in message
    assert len(set(learning_curves("toy", tracking_uri=store).task)) == 2

    drain(sweep(store, (lake("4x4"), [0.8]), task=message.split("task='")[1].split("'")[0]))
    assert staged(store) == 0.8


def test_sweeps_that_differ_in_a_seed_a_port_or_their_training_alone_compare(store, caplog):
    drain(sweep(store, (lake("8x8", seed=1, port=5005, log_dir="a"), [0.6])))
    drain(sweep(store, (lake("4x4", {"map_name": "8x8"}, seed=2, port=5006), [0.7])))
    assert staged(store) == 0.7
    assert promote("toy", "Production", tracking_uri=store).version == 2
    assert warnings(caplog) == []


def test_a_training_score_belongs_to_the_training_config(store, caplog):
    for size, value in (("8x8", 0.6), ("4x4", 0.7)):
        tracker = open_tracker(store, trial(config=lake(size, {"map_name": "8x8"})))
        report(tracker, {"training_iteration": 1, "episode_return_mean": value, "score": value})
        finish(tracker)
        send(JOURNALS)
    assert staged(store) == 0.6


def test_a_named_task_parts_sweeps_after_a_change_of_the_reward(store, caplog):
    drain(write_sweep(store, [1]))
    drain(write_sweep(store, [100], task="doubled reward"))
    assert staged(store) == 1
    (message,) = warnings(caplog)
    assert "task differs ('default' and 'doubled reward')" in message


@pytest.mark.parametrize("evaluation", [None, {"map_name": "8x8"}])
def test_a_search_over_env_config_is_one_ranking(store, caplog, evaluation):
    drain(sweep(store, (lake("8x8", evaluation), [0.6]), (lake("4x4", evaluation), [0.7])))
    assert staged(store) == 0.7
    assert promote("toy", "Production", tracking_uri=store)
    expected = [] if evaluation else [True]
    assert [
        "map_name" in text and "evaluation_config" in text for text in warnings(caplog)
    ] == expected


@pytest.mark.parametrize("smoke_test_first", [False, True])
def test_a_smoke_test_is_never_promoted_or_loaded_as_the_best(
    store, client, caplog, smoke_test_first
):
    config = {"evaluation_interval": 1, "evaluation_parallel_to_training": False}
    real = config, {"evaluation": {"episode_return_mean": 500}, "score": 500}
    smoke = {}, {"episode_return_mean": 20, "score": 20}
    for config, result in (smoke, real) if smoke_test_first else (real, smoke):
        tracker = open_tracker(store, trial(config=config))
        report(tracker, result | {"training_iteration": 1})
        finish(tracker)
        send(JOURNALS)

    with pytest.raises(ArgumentError, match=r"--version(.|\n)*has 500(.|\n)*has 20"):
        promote("toy", "Production", tracking_uri=store)
    assert "production" not in client.get_registered_model("toy").aliases
    assert list(list_models("toy", tracking_uri=store).score) == [500, 20]
    assert leading_best(read_versions(client, "toy"), "toy").score == 500
    assert "cannot be compared" in warnings(caplog)[-1] and "has 20" in warnings(caplog)[-1]
    promote("toy", "Production", version="Staging", tracking_uri=store)
    assert weights("models:/toy/Production", store)["score"] == staged(store)
    assert not find_journals(JOURNALS)
