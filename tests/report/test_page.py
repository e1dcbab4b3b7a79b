import base64
import html
import re
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest
from click.testing import CliRunner

from rl_tracking.cli import main
from tests.support.journals import send
from tests.support.recorded import real_results
from tests.support.report_data import HOSTILE
from tests.support.sweeps import finish, open_tracker, report, trial


def sections(store, experiment, *arguments):
    """For each heading: its HTML, its table's rows, and the texts in its charts."""
    command = ["report", experiment, "--output", "page.html", "--tracking-uri", store, *arguments]
    outcome = CliRunner().invoke(main, command, catch_exceptions=False)
    assert outcome.exit_code == 0, outcome.output
    found = {}
    for section in Path("page.html").read_text("utf-8").split("<section")[1:]:
        rows = [re.findall(r"<td.*?>(.*?)</td>", row) for row in section.split("<tr>")[2:]]
        charts = [base64.b64decode(data) for data in re.findall(r'base64,(.*?)"', section)]
        texts = [t.strip() for svg in charts for t in ElementTree.fromstring(svg).itertext()]
        title = re.search("<h2>(.*)</h2>", section)[1]
        found[title] = section, [[html.unescape(c) for c in row] for row in rows if row], texts
    return found


@pytest.mark.oldest
def test_a_grid_over_seeds(known_store):
    page = sections(known_store, "grid")

    assert list(page) == [
        "Learning curves",
        "Configurations",
        "Score against hyperparameters",
        "Agents",
        "Actions",
        "Raw and shaped reward",
        "Checkpoints",
        "Failed trials",
    ]
    note, ranking, _ = page["Configurations"]
    assert ranking == [
        ["1", "10", HOSTILE, "3", "41", "38.52 to 43.48", "42", "4,002", "r10s2"],
        ["2", "1", "b", "3", "5", "2.516 to 7.484", "6", "4,002", "r1s2"],
    ]
    assert "overlaps no other" in note
    assert {"env steps", "2. rate=1, note=b (3 seeds)"} <= set(page["Learning curves"][2])
    assert {"rate", "note"} <= set(page["Score against hyperparameters"][2])
    assert "red" in page["Agents"][2]
    assert any(text.startswith("blue") for text in page["Agents"][2])
    assert {"Training actions: move", "Training actions: throttle"} <= set(page["Actions"][2])
    assert {"raw", "shaped"} <= set(page["Raw and shaped reward"][2])
    assert [row[1:3] for row in page["Checkpoints"][1]] == [["staging", "42"], ["", "41"]]
    assert page["Failed trials"][1] == [["trial_broken", f"ValueError: {HOSTILE}"]]


def test_a_population_shows_where_the_best_weights_came_from(known_store):
    page = sections(known_store, "population")
    assert list(page) == ["Learning curves", "Configurations", "PBT ancestry"]
    assert page["PBT ancestry"][1] == [
        ["0", "a", "rate=1"],
        ["2,000", "b", "rate=2"],
        ["4,000", "c", "rate=3"],
    ]
    assert "the order may be luck" in page["Configurations"][0]


def test_another_metric_and_mode_turn_the_ranking(known_store):
    page = sections(known_store, "population", "--metric", "score", "--mode", "min")
    assert [row[-1] for row in page["Configurations"][1]] == ["a", "b", "c"]


@pytest.mark.parametrize("name", ["ppo_multiagent_cartpole", "oldstack_ppo_multiagent"])
def test_rllibs_own_agent_metrics_are_drawn(store, name):
    tracker = open_tracker(store, include=["*return*", "*reward*"], keep_top_k=0)
    for result in real_results(name)[:2]:
        tracker.log_result("a", result)
    finish(tracker)
    send("journals")
    assert any("Training return by" in text for text in sections(store, "toy")["Agents"][2])


def test_many_trials_fold_and_lost_artifacts_do_no_harm(store):
    infos = [trial(f"t{n}", {"lr": 10 ** (-n / 5)}, searched=["lr"]) for n in range(20)]
    tracker = open_tracker(store, infos[0], metric="score", keep_top_k=0)
    for score, info in enumerate(infos):
        tracker.start_trial(info)
        report(tracker, {"training_iteration": 1, "score": score}, info.id)
    finish(tracker)
    send("journals")
    shutil.rmtree("mlruns")

    page = sections(store, "toy")

    text, rows, _ = page["Configurations"]
    assert [row[-1] for row in rows] == [f"t{n}" for n in reversed(range(20))]
    assert "<summary>5 more" in text
    assert {"12 more", "iteration"} <= set(page["Learning curves"][2])


def test_the_winner_is_doubted_if_any_interval_reaches_it(store):
    tracker = open_tracker(store, metric="score", keep_top_k=0)
    for lr, scores in {1: (10, 10.1), 2: (7, 7.1), 3: (0, 9)}.items():
        for seed, score in enumerate(scores):
            tracker.start_trial(trial(f"{lr}-{seed}", {"lr": lr, "seed": seed}))
            report(tracker, {"training_iteration": 1, "score": score}, f"{lr}-{seed}")
    finish(tracker)
    send("journals")
    assert "overlaps 1 other" in sections(store, "toy")["Configurations"][0]


def test_trials_without_a_score_give_a_page_that_says_so(store):
    tracker = open_tracker(store)
    tracker.log_result("a", {"training_iteration": 1, "loss": 1.0})
    finish(tracker)
    send("journals")
    assert sections(store, "toy") == {}
    assert "No trial has a score" in Path("page.html").read_text("utf-8")


def test_a_missing_folder_is_named_before_anything_is_read():
    outcome = CliRunner().invoke(main, ["report", "grid", "--output", "nowhere/page.html"])
    assert (outcome.exit_code, "There is no folder nowhere" in outcome.output) == (1, True)
