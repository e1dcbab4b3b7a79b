import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner

from rl_tracking import learning_curves
from rl_tracking.cli import main
from rl_tracking.report import rerun_lines
from tests.support.journals import send
from tests.support.recorded import real_results
from tests.support.report_data import HOSTILE, answers, sections, write_seeds
from tests.support.sweeps import finish, open_tracker, report, report_scores, runs, trial


def opening():
    return answers()[-1][0]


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
    best, other = page["Configurations"][1]
    assert best[1].startswith("rate=10, note=<img")
    assert best[2:-1] == ["41", "3", "best", "", "38.52 to 43.48", "42", "4,002", HOSTILE]
    assert best[-1].endswith("s=2 (rate, note) #r10s2")
    assert other == [
        *("2", "rate=1, note=b", "5", "3", "worse", "< 0.001"),
        *("2.516 to 7.484", "6", "4,002", "b", "1 b s=2 (rate, note) #r1s2"),
    ]
    assert "41 at 4,000 env steps (3 seeds), and beats rate=1, note=b" in opening()
    assert "<img src=x" not in Path("page.html").read_text("utf-8")
    assert {"env steps", "2. rate=1, note=b (3 seeds)"} <= set(page["Learning curves"][2])
    assert {"rate", "note"} <= set(page["Score against hyperparameters"][2])
    assert "red" in page["Agents"][2]
    assert any(text.startswith("blue") for text in page["Agents"][2])
    assert {"Training actions: move", "Training actions: throttle"} <= set(page["Actions"][2])
    assert {"raw", "shaped"} <= set(page["Raw and shaped reward"][2])
    assert [row[1:3] for row in page["Checkpoints"][1]] == [["Staging", "42"], ["", "41"]]
    assert page["Failed trials"][1] == [["rate=5 #broken", f"ValueError: {HOSTILE}"]]


def test_a_population_shows_where_the_best_weights_came_from(known_store):
    page = sections(known_store, "population")
    assert list(page) == ["Learning curves", "Configurations", "PBT ancestry"]
    assert page["PBT ancestry"][1] == [
        ["0", "a", "rate=1"],
        ["2,000", "b", "rate=2"],
        ["4,000", "c", "rate=3"],
    ]
    assert "the order may be luck" in opening()


def test_another_metric_and_mode_turn_the_ranking(known_store):
    page = sections(known_store, "population", "--metric", "score", "--mode", "min")
    assert [row[-1][-1] for row in page["Configurations"][1]] == ["a", "b", "c"]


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
    assert [row[-1].partition("#")[2] for row in rows] == [f"t{n}" for n in reversed(range(20))]
    assert "<summary>5 more" in text
    assert {"12 more", "iteration"} <= set(page["Learning curves"][2])


def test_a_smoke_test_stands_apart_and_a_default_is_no_difference(store):
    def write(name, scores, config, searched=()):
        info = trial(name, config, searched=searched, defaults={"lr": 0.5, "_gamma": 1})
        tracker = open_tracker(store, info, metric="score", keep_top_k=0)
        report_scores(tracker, scores, name)
        finish(tracker)

    config = {"lr": 0.5, "_gamma": 1, "seed": 1}
    write("smoke", [21, 21], config | {"log_dir": "a"})
    write("full", [500] * 10, config | {"log_dir": "b"}, searched=["lr", "_gamma"])
    write("other", [90] * 10, config | {"lr": 0.1})
    send("journals")

    page = sections(store, "toy")

    assert opening().startswith("lr=0.5 has the highest score, 500 at iteration 10 (1 seed)")
    assert [row[1:4] for row in page["Configurations"][1]] == [
        ["lr=0.5", "500", "1"],
        ["lr=0.1", "90", "1"],
    ]
    assert page["Shorter trials"][1] == [
        ["lr=0.5", "2", "21", "500", "1", "finished", "trial_smoke"]
    ]
    curves = learning_curves("toy", tracking_uri=store)
    assert set(zip(curves["configuration"], curves["mean"], curves["seeds"], strict=True)) == {
        ("lr=0.5", 500, 1),
        ("lr=0.1", 90, 1),
        ("lr=0.5 (to iteration 2)", 21, 1),
    }
    shutil.rmtree("mlruns")  # Without its config, a trial's value is not known.
    assert "default" in set(learning_curves("toy", tracking_uri=store)["params.lr"])


def test_a_sweep_over_envs_gets_one_ranking(store):
    small, large = {1: [1, 2, 3], 2: [8, 9, 10]}, {1: [100, 200, 300], 2: [800, 900, 1000]}
    write_seeds(store, "suite", "all", {"Small": small | {3: [1, 1, 1]}, "Large": large})

    best, other = sections(store, "suite")["Over all envs"][1]

    assert opening() == (
        "Over 2 envs, lr=2 leads with an interquartile mean of 0.90, and beats lr=1 (p < 0.05)."
    )
    assert (best[1:4], other[1:4], other[6]) == (
        ["lr=2", "0.90", "best"],
        ["lr=1", "0.20", "worse"],
        "1.00",
    )


def test_a_sweeps_report_rests_on_its_reruns(store, client):
    write_seeds(store, "toy", "first", {"Maze": {1: [30, 31, 32], 2: [20, 25, 33], 3: [1, 2, 3]}})
    sections(store, "toy")
    assert answers()[-1][-1] == "rl-tracking rerun toy --top 2"
    originals = {run.data.params["lr"]: run.info.run_id for run in runs(client)}
    for lr, finals in ((1, [9, 10, 11]), (2, [19, 20, 21])):
        tags = {"rerun_of": originals[str(lr)]}
        write_seeds(store, "toy", "again", {"Maze": {lr: finals}}, first_seed=10, tags=tags)

    rows = sections(store, "toy", "--sweep", "first")["Configurations"][1]

    assert answers()[-1] == [
        "On the new seeds alone, lr=2 has the highest score, 20 at iteration 2 (3 seeds), and "
        "beats lr=1 (p < 0.05).",
        "On its first 3 seeds it had 26. lr=3 was not rerun, and had 2.",
    ]
    assert [row[1:5] for row in rows] == [
        ["lr=2", "20", "3 new", "best"],
        ["lr=1", "10", "3 new", "worse"],
        ["lr=3", "2", "3", "not rerun"],
    ]
    curves = learning_curves("toy", tracking_uri=store)
    assert dict(zip(curves["configuration"], curves["seeds"], strict=True)) == {
        "lr=2": 6,
        "lr=1": 6,
        "lr=3": 3,
    }


@pytest.mark.parametrize(("again", "words"), [(5, "#Maze1s0 repeat"), (6, "do not repeat")])
def test_a_rerun_on_its_own_seed_says_whether_it_repeats(store, client, again, words):
    write_seeds(store, "toy", "first", {"Maze": {1: [5]}})
    (run,) = runs(client)
    write_seeds(store, "toy", "again", {"Maze": {1: [again]}}, tags={"rerun_of": run.info.run_id})
    (line,) = rerun_lines(client, run.info.experiment_id, "again")
    assert words in line


def test_trials_without_a_score_give_a_page_that_says_so(store):
    tracker = open_tracker(store)
    tracker.log_result("a", {"training_iteration": 1, "loss": 1.0})
    finish(tracker)
    send("journals")
    assert sections(store, "toy") == {}
    assert opening() == "No trial has a score."


def test_a_missing_folder_is_named_before_anything_is_read():
    outcome = CliRunner().invoke(main, ["report", "grid", "--output", "nowhere/page.html"])
    assert (outcome.exit_code, "There is no folder nowhere" in outcome.output) == (1, True)
