"""Whose metric and mode rank a sweep, and the state that keeps them through a restore."""

import copy
import pickle

import pytest

from rl_tracking import FormatError, MLflowRLCallback
from rl_tracking.scores import best_scores
from rl_tracking.tracking._options import checked_options
from rl_tracking.tracking._state import SweepState
from tests.support.journals import drain
from tests.support.sweeps import finish, open_tracker, report, runs, trial, warnings, weights

LOSS, RETURN = ("loss", "min"), "episode_return_mean"
RLLIB = {"num_training_step_calls_per_iteration": 1}
INSTRUMENTED = {"rl_tracking": {"metric": "coins"}}


def results(*keys, **more):
    """Each metric peaks, and bottoms out, at an iteration of its own."""
    columns = {"loss": [9, 1, 5, 5, 5], "coins": [2, 2, 7, 2, 0], RETURN: [3, 3, 3, 8, 1]}
    return [
        {"training_iteration": n + 1, **{key: columns[key][n] for key in keys}, **more}
        for n in range(5)
    ]


def staged_iteration(store, reported, first=None, **options):
    tracker = open_tracker(store, first, keep_top_k=1, **options)
    for result in reported:
        report(tracker, result)
    finish(tracker)
    drain(tracker.journal)
    return weights("models:/toy/Staging", store)["iteration"]


@pytest.mark.parametrize(
    ("reported", "options", "iteration"),
    [
        (results("loss"), {"tunes": LOSS}, 2),
        (results("loss"), {"tunes": LOSS, "mode": "max"}, 1),
        (results("loss", RETURN), {"tunes": LOSS}, 4),
        (results("loss", "coins"), {"tunes": LOSS, "metric": "coins"}, 3),
        (results("loss", RETURN), {"tunes": LOSS, "metric": "loss"}, 2),
        (results("loss", "coins", RETURN, **INSTRUMENTED), {"tunes": LOSS}, 3),
        (results("coins", RETURN, **INSTRUMENTED), {"tunes": ("latest_score", "min")}, 5),
        (results("loss", "coins", **INSTRUMENTED), {"metric": "loss"}, 1),
    ],
)
def test_ours_leads_then_instruments_then_the_return_then_tunes(
    store, reported, options, iteration
):
    assert staged_iteration(store, reported, **options) == iteration


def test_rllib_waits_for_its_first_episode_unless_it_learns_offline(store, new_store, tmp_path):
    reported = [*results("loss", **RLLIB)[:3], *results("loss", RETURN, **RLLIB)[3:]]
    assert staged_iteration(store, reported, trial(is_rllib=True), tunes=LOSS) == 3
    offline = trial(config={"input": ["data.parquet"]}, is_rllib=True)
    assert staged_iteration(new_store(tmp_path / "b"), reported, offline, tunes=LOSS) == 2


@pytest.mark.parametrize("results_before_saving", [0, 2])
def test_a_restored_sweep_keeps_its_objective(store, client, caplog, results_before_saving):
    reported = results("loss", "coins")
    tracker = open_tracker(store, tunes=LOSS, keep_top_k=1)
    states = [copy.deepcopy(tracker.state())]
    for result in reported[:2]:
        report(tracker, result)
        states.append(copy.deepcopy(tracker.state()))
    tracker.close("KILLED")

    later = {"tunes": ("coins", "max"), "metric": "coins"} if results_before_saving else {}
    saved = states[results_before_saving]
    assert staged_iteration(store, reported[2:], state=saved, **{"tunes": LOSS} | later) == 2
    for run in (*runs(client), *runs(client, kind="sweep")):
        assert (run.data.tags["score_mode"], run.data.metrics["best_score"]) == ("min", 1)
    assert any("keeps its way of scoring" in text for text in warnings(caplog)) == bool(later)


def test_a_released_state_keeps_its_top_k_its_mode_and_its_one_ranking():
    released = {
        "key": "abc",
        "curves": {"a": {"run": "r", "name": "a", "step": 4}},
        "shelf": [[-1.0, "k1", "s1"], [-3.0, "k2", "s2"], [None, "new", "s3"], [None, "old", "s4"]],
        "steps": 4,
        "best": 1.0,
    }
    state = SweepState.from_saved(released, checked_options(metric="loss", mode="min"))
    (ranking,) = state.rankings
    kept = [(each.score and each.score.value, each.key) for each in ranking.kept]
    assert kept == [(1, "k1"), (3, "k2"), (None, "old"), (None, "new")]
    assert (state.metric, state.mode, state.is_settled, state.splits_by_env) == (*LOSS, True, False)
    assert (ranking.best.value, state.trials["a"].step) == (1, 4)
    assert SweepState.from_saved(state.to_saved(), checked_options()) == state
    assert SweepState.from_saved(released, checked_options()).mode == "max"


def test_a_state_with_bare_scores_keeps_their_mode_and_their_opponents():
    kept = [
        {"score": 1.0, "key": "old opponents", "staged": "s1", "era": 0, "recency": 0},
        {"score": 7.0, "key": "new opponents", "staged": "s2", "era": 1, "recency": 0},
        {"score": 9.0, "key": "worse", "staged": "s3", "era": 1, "recency": 0},
        {"score": None, "key": "unscored", "staged": "s4", "era": 0, "recency": 0},
    ]
    released = {
        "version": 2,
        "metric": "loss",
        "mode": "min",
        "rankings": [{"env": None, "best": 7.0, "era": 1, "kept": kept}],
        "trials": {"a": {"run": "r", "name": "a", "best": 1.0, "best_saved": None}},
    }
    state = SweepState.from_saved(released, checked_options())
    (ranking,) = state.rankings
    in_order = [each.key for each in best_scores(ranking.kept, None, lambda each: each.score)]
    assert in_order == ["new opponents", "worse", "old opponents", "unscored"]
    assert (ranking.best.value, ranking.best.era) == (7, 1)
    assert (state.trials["a"].best.merit, state.trials["a"].best_saved) == (-1, None)
    assert SweepState.from_saved(state.to_saved(), checked_options()) == state


def test_saved_state_names_no_class_and_a_newer_one_costs_no_training(store, caplog):
    tracker = open_tracker(store, metric="loss")
    report(tracker, results("loss")[0])
    saved = tracker.state()
    finish(tracker)
    assert b"rl_tracking." not in pickle.dumps(saved)

    with pytest.raises(FormatError, match="Upgrade"):
        SweepState.from_saved(saved | {"version": 99}, checked_options())
    callback = MLflowRLCallback()
    callback.set_state(saved | {"version": 99})
    callback.setup()
    assert "Upgrade" in warnings(caplog)[-1]
