"""The formats that 0.2.0 adds, as it stored them."""

import json
from pathlib import Path

from rl_tracking.scores import Evidence
from tests.support.journals import send
from tests.support.sweeps import finish, history, open_tracker, report_scores, runs, scores

DATA = Path(__file__).parents[1] / "data"


def test_a_saved_state_goes_on_with_its_top_k_and_its_best(store, client):
    """Its trial had scored 5, 9 and 7, with a top 2."""
    saved = json.loads((DATA / "saved_state_3.json").read_text())
    tracker = open_tracker(store, state=saved, metric="score", keep_top_k=2)
    report_scores(tracker, [6, 8], first_iteration=4)
    finish(tracker)
    send(Path("journals"))
    (run,) = runs(client)
    assert scores(client) == [8] and history(client, run, "best_score") == [(4, 9), (5, 9)]


def test_a_versions_tags_keep_all_its_measurements():
    evidence = Evidence.from_tags(json.loads((DATA / "measurement_tags.json").read_text()))
    found = [
        (each.value, each.low, each.episodes, each.objective.task.name, each.contest.place)
        for each in evidence.strongest_first
    ]
    assert found == [(65, 60, 500, "Maze", 2), (70, 65, 60, "Maze", 1), (5, 0, 900, "Cave", None)]
    assert (evidence.headline.value, evidence.trained.value) == (65, 88)
