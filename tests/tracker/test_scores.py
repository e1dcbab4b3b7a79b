"""Which checkpoints reach the registry, and with which scores."""

import math
import multiprocessing
import time
from pathlib import Path

import pytest

from rl_tracking import NotFoundError, list_models, promote
from rl_tracking.registry._versions import read_versions
from tests.support.journals import send
from tests.support.recorded import real_results
from tests.support.servers import wait_for
from tests.support.sweeps import (
    finish,
    history,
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

JOURNALS = Path("journals")


def replay(store, name, config, always_save=False, **options):
    tracker = open_tracker(store, trial(config=config, is_rllib=True), **options)
    for result in real_results(name):
        report(tracker, result, always_save=always_save)
    finish(tracker)
    send(JOURNALS)


@pytest.mark.oldest
def test_scores_compare_as_numbers(store, client):
    write_sweep(store, [9, 100, 20])
    send(JOURNALS)
    assert list(list_models("toy", tracking_uri=store).score) == [100, 20, 9]
    assert weights("models:/toy/Staging", store)["score"] == 100
    (parent,) = runs(client, kind="sweep")
    assert (parent.data.metrics["best_score"], parent.data.tags["best_trial_id"]) == (100, "a")
    assert history(client, runs(client)[0], "best_score") == [(1, 9), (2, 100), (3, 100)]


@pytest.mark.parametrize(("mode", "winner"), [("max", 3), ("min", 1)])
def test_nan_never_wins(store, client, mode, winner):
    write_sweep(store, [math.nan, 1, 3, 2], mode=mode)
    send(JOURNALS)
    assert scores(client) == [1, 3, 2]
    assert weights("models:/toy@staging", store)["score"] == winner


def test_all_nan_stages_nothing_and_says_why(store, caplog):
    write_sweep(store, [math.nan] * 3)
    send(JOURNALS)
    (message,) = warnings(caplog)
    assert "never a finite number" in message
    with pytest.raises(NotFoundError):
        list_models("toy", tracking_uri=store)


def test_a_misspelt_metric_gives_one_warning_with_the_nearest_keys(store, caplog):
    metric = "evaluation/env_runners/episode_retrun_mean"
    replay(store, "ppo_eval_interval3_two_remote", {"evaluation_interval": 3}, metric=metric)
    (message,) = warnings(caplog)
    assert "The nearest keys: evaluation/env_runners/episode_return_mean" in message


def test_no_key_is_called_near_to_a_metric_that_is_like_none(store, caplog):
    write_sweep(store, [1, 2, 3], metric="profit")
    assert "No key is close to it" in caplog.text and "nearest" not in caplog.text


def test_checkpoints_between_evaluations_carry_no_score(store, client):
    config = {"evaluation_interval": 2}
    replay(store, "ppo_multiagent_cartpole", config, always_save=True, keep_top_k=None)
    assert scores(client) == [None, 106, None]
    tags = read_versions(client, "toy")[1].tags
    assert {name: tags[name] for name in tags if name.startswith("score_")} == {
        "score_metric": "evaluation/env_runners/episode_return_mean",
        "score_mode": "max",
        "score_source": "evaluation",
        "score_episodes": "2",
    }
    assert (tags["training_iteration"], tags["env_steps"], tags["trial_id"]) == ("2", "400", "a")


def test_without_evaluation_training_return_ranks(store):
    replay(store, "ppo_mpe2_spread_shared", {}, keep_top_k=1)
    best = list_models("toy", tracking_uri=store).iloc[0]
    assert (best.score_source, best.training_iteration, best.stage) == ("training", 1, "Staging")


@pytest.mark.parametrize(
    ("keep", "expected"),
    [(5, {1: 1002, 3: 1005}), (None, {1: 1002, 2: None, 3: 1005, 4: None, 5: None})],
)
def test_a_parallel_evaluation_scores_the_weights_before_it(store, client, keep, expected):
    config = {"evaluation_interval": 2, "evaluation_parallel_to_training": True}
    replay(store, "ppo_eval_parallel", config, always_save=keep is None, keep_top_k=keep)
    versions = read_versions(client, "toy")
    assert {weights(v.uri, store)["iteration"]: v.score for v in versions} == expected


def test_pruning_spares_what_is_in_use_or_another_sweeps_and_removes_files(store, client):
    write_sweep(store, [0.5])
    send(JOURNALS)
    tracker = open_tracker(store, metric="score", keep_top_k=1)
    for score in range(1, 6):
        report_scores(tracker, [score], first_iteration=score)
        send(JOURNALS)
        if score == 1:
            client.set_registered_model_alias("toy", "baseline", "2")
        if score == 2:
            promote("toy", "Production", tracking_uri=store)
    finish(tracker)
    send(JOURNALS)
    versions = read_versions(client, "toy")
    assert [(v.score, v.stage) for v in versions] == [
        (0.5, None),
        (1, None),
        (2, "Production"),
        (5, "Staging"),
    ]
    assert len(list(Path("mlruns").rglob("weights.json"))) == 4


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({}, "has not beaten"),
        ({"mode": "min"}, "score_mode differs"),
        ({"metric": "training_iteration"}, "score_metric differs"),
    ],
)
def test_the_holder_stays_if_it_is_better_or_cannot_be_compared(store, caplog, options, reason):
    write_sweep(store, [7])
    send(JOURNALS)
    write_sweep(store, [3], **options)
    send(JOURNALS)
    assert weights("models:/toy/Staging", store)["score"] == 7
    (message,) = warnings(caplog)
    assert reason in message


def test_no_stage_moves_and_nothing_registers_when_so_asked(store, client):
    write_sweep(store, [1], stage=None)
    write_sweep(store, [2], keep_top_k=0)
    send(JOURNALS)
    assert [(v.score, v.aliases, v.stage) for v in read_versions(client, "toy")] == [(1, (), None)]


def test_with_nothing_to_rank_by_the_newest_checkpoints_register(store, client, caplog):
    tracker = open_tracker(store, keep_top_k=2)
    for iteration in (1, 2, 3):
        report(tracker, {"training_iteration": iteration}, always_save=True)
    finish(tracker)
    send(JOURNALS)
    assert [weights(v.uri, store)["iteration"] for v in read_versions(client, "toy")] == [2, 3]
    (message,) = warnings(caplog)
    assert "Pass metric=" in message


@pytest.mark.parametrize("sent_between", [True, False])
def test_a_restore_from_stale_state_repeats_no_point_and_keeps_the_best(
    store, client, sent_between
):
    import copy

    tracker = open_tracker(store, metric="score", keep_top_k=2)
    report_scores(tracker, [1, 2])
    saved = copy.deepcopy(tracker.state())
    report_scores(tracker, [9, 8], first_iteration=3)
    tracker.close("KILLED")
    if sent_between:
        send(JOURNALS)

    tracker = open_tracker(store, state=saved, metric="score", keep_top_k=2)
    report_scores(tracker, [3, 4, 5], first_iteration=3)
    finish(tracker)
    send(JOURNALS)
    (run,), (parent,) = runs(client), runs(client, kind="sweep")
    assert history(client, run, "score") == [(1, 1), (2, 2), (3, 9), (4, 8), (5, 5)]
    assert run.data.metrics["best_score"] == parent.data.metrics["best_score"] == 9
    assert parent.data.tags["best_score"] == "9.0"
    assert run.info.status == parent.info.status == "FINISHED"
    assert scores(client) == [9, 8]
    assert weights("models:/toy/Staging", store)["score"] == 9


def test_a_function_that_runs_rllib_is_paired_by_rllibs_config(store, client):
    config = {"evaluation_interval": 2, "evaluation_parallel_to_training": True}
    tracker = open_tracker(store, trial(config=config), keep_top_k=1)
    for result in real_results("ppo_eval_parallel"):
        report(tracker, result, always_save=True)
    finish(tracker)
    send(JOURNALS)
    assert weights("models:/toy/Staging", store)["iteration"] == 3


def test_an_evaluation_that_cannot_be_told_from_a_stale_one_gives_a_warning(store, caplog):
    tracker = open_tracker(store, trial(is_rllib=True))
    report(tracker, real_results("dqn_eval_interval2")[2])
    finish(tracker)
    (message,) = warnings(caplog)
    assert "result['test'] = algo.evaluate()" in message


@pytest.mark.slow
def test_a_model_that_is_deleted_during_the_sweep_is_made_again(store, client):
    tracker = open_tracker(store, metric="score", offline=False)
    report_scores(tracker, [1])
    wait_for(lambda: tracker.journal.is_delivered("files"))
    client.delete_registered_model("toy")
    # A forked child holds the sender's stdin open, which must not hold the end up.
    child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[300])
    child.start()
    try:
        report_scores(tracker, [2], first_iteration=2)
        finish(tracker)
    finally:
        child.kill()
    assert scores(client) == [2]
    assert not tracker.journal.exists()


def test_a_sweeps_traceback_is_masked_after_its_trials_have_ended(store):
    tracker = open_tracker(store, trial(config={"api_key": "hunter2"}))
    tracker.end_trial("a", "FAILED")
    tracker.close("FAILED", "it was hunter2")
    assert b"it was ***" in tracker.journal.segment_path("runs", 1).read_bytes()


def test_a_warning_quotes_no_secret(store, caplog):
    class Leaky(dict):
        def get(self, key, default=None):
            raise ConnectionError("hunter2 was refused by pg://me:hunter3@db")

    caplog.set_level("DEBUG", "rl_tracking")
    tracker = open_tracker(store, trial(config={"api_key": "hunter2"}), metric="score")
    report(tracker, {"training_iteration": 1, "score": 1, "rl_tracking": Leaky(notices=())})
    finish(tracker)
    assert "*** was refused by pg://me:***@db" in caplog.text
    assert "hunter" not in caplog.text


def test_tunes_storage_keeps_the_best_checkpoint_against_the_latest_opponents(store):
    config = {"policies": ["main", "old"], "policies_to_train": ["main"]}
    metric = "env_runners/module_episode_returns_mean/main"
    tracker = open_tracker(store, trial(config=config), metric=metric)
    for iteration, (score, opponent) in enumerate([(9, "weak"), (3, "strong"), (2, "strong")], 1):
        result = {
            "training_iteration": iteration,
            "env_runners": {"module_episode_returns_mean": {"main": score, "old": -score}},
            "rl_tracking": {"opponents": {"old": opponent}},
        }
        tracker.log_result("a", result)
        tracker.add_checkpoint("a", lambda folder: None, name=f"checkpoint {iteration}")
    assert tracker.best_checkpoint("a") == "checkpoint 2"
    finish(tracker)
