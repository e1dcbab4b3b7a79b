import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from rl_tracking.registry._cards import add_measurements, model_card, update_card
from rl_tracking.registry._versions import read_versions
from rl_tracking.report import _sweep_page, illustrate
from rl_tracking.report.data._artifacts import read_distributions
from rl_tracking.report.plots import _run_pictures
from rl_tracking.scores import Contest, Measurement, Objective
from rl_tracking.store import connect
from rl_tracking.tracking._options import checked_options
from tests.support.journals import drain, following, send
from tests.support.proxy import Reply
from tests.support.servers import wait_for
from tests.support.sweeps import (
    Recorded,
    files_under,
    finish,
    open_tracker,
    report,
    report_scores,
    runs,
    trial,
    write_sweep,
)


def pictures(client, run):
    names = [name for name in files_under(client, run) if name.endswith(".png")]
    paths = {name: client.download_artifacts(run.info.run_id, name) for name in names}
    return {name: Path(path).read_bytes() for name, path in paths.items()}


@pytest.mark.oldest
def test_a_parent_has_the_main_pictures_and_drawing_again_changes_nothing(known_store):
    client = connect(known_store)
    (parent,) = runs(client, "grid", "sweep")
    before = pictures(client, parent)
    assert set(before) == {
        *("agents.png", "hyperparameters.png", "learning_curves.png", "reward_shaping.png")
    }
    assert all(content.startswith(b"\x89PNG") for content in before.values())
    description = parent.data.tags["mlflow.note.content"]
    assert re.search(r"It is from the run 10 .*#r10s2, at", description.replace("\\", ""))
    assert description.startswith("**Best version:**") and "It scored 42" in description

    illustrate(client, parent.info.run_id, "sweep")

    assert pictures(client, parent) == before
    assert client.get_run(parent.info.run_id).data.tags == parent.data.tags
    drawn = {run.data.tags["trial_id"]: list(pictures(client, run)) for run in runs(client, "grid")}
    assert {name: files for name, files in drawn.items() if files} == {
        "r10s2": ["actions/actions.png"]
    }
    (population,) = runs(client, "population", "sweep")
    assert set(pictures(client, population)) == {"learning_curves.png", "pbt_ancestry.png"}


def test_a_plain_loops_run_has_its_curve(store, client):
    options = checked_options(
        tracking_uri=store, experiment_name="toy", metric="score", offline=True, journal_dir="j"
    )
    tracker = Recorded(options, trial(), None, tags={})
    tracker.start_trial(trial())
    report_scores(tracker, [3])
    finish(tracker)
    send("j", draw=True)
    assert list(pictures(client, runs(client)[0])) == ["learning_curves.png"]


def test_of_a_large_sweep_only_the_best_trials_are_read(store, client, monkeypatch):
    monkeypatch.setattr(_sweep_page, "_MOST_TRIALS", 8)
    tracker = open_tracker(store, metric="score", mode="min", keep_top_k=0)  # "a" has no score.
    for score in range(10):
        tracker.start_trial(trial(f"t{score}", {"seed": score}))
        report_scores(tracker, [score], f"t{score}")
    finish(tracker)
    send("journals")
    drawn = []
    monkeypatch.setattr(
        _run_pictures, "_log", lambda client, run_id, figures: drawn.append(figures)
    )

    illustrate(client, runs(client, kind="sweep")[0].info.run_id, "sweep")

    legend = drawn[0]["learning_curves.png"].axes[0].get_legend().get_texts()
    assert [text.get_text() for text in legend] == [f"{n + 1}. trial_t{n}" for n in range(8)]


def test_histogram_parts_are_joined_and_a_torn_line_is_skipped(client):
    def line(step, counts):
        series = {"env_runners/actions": {"labels": list("abcdefghijkl"), "counts": counts * 6}}
        return json.dumps({"step": step, "series": series}) + "\n"

    run_id = client.create_run("0").info.run_id
    first = line(10, [1, 2]) + line(20, [3, 4]) + line(30, [5, 6])[:40]
    client.log_text(run_id, first, "actions/histograms-000010.jsonl")
    second = line(20, [9, 9]) + line(30, [0, 0]) + line(40, [7, 8])
    client.log_text(run_id, second, "actions/histograms-000020.jsonl")

    (distribution,) = read_distributions(client, run_id)
    illustrate(client, run_id, "actions")

    assert list(distribution.steps) == [10, 20, 40]
    assert distribution.counts[:, :2].tolist() == [[1, 2], [3, 4], [7, 8]]
    assert list(pictures(client, client.get_run(run_id))) == ["actions/actions.png"]


@pytest.mark.slow
def test_nothing_heavy_is_imported_before_it_is_needed():
    script = """
import sys
import rl_tracking.report
assert not {"matplotlib", "pandas", "torch", "ray"} & sys.modules.keys()
import rl_tracking.report._sweep_page
assert not {"matplotlib.pyplot", "pandas", "torch", "ray"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_model_card_leads_with_the_score():
    tags = {"algorithm": "PPO", "env": "Maze", "score": "12.5", "score_metric": "time"}
    tags |= {"score_mode": "min", "score_source": "evaluation", "score_episodes": "10"}
    assert model_card("maze", 3, tags, acts=True).splitlines() == [
        "Score 12.5: PPO on Maze",
        "",
        "- Metric: time (lower is better)",
        "- Evidence: 10 episodes from evaluation",
        "",
        "Load it:",
        "",
        "    policy = rl_tracking.load_model('models:/maze/3')",
    ]
    card = model_card("maze", 4, {}, acts=False)
    assert card.startswith("No score") and "load_checkpoint('models:/maze/4')" in card


def with_actions(uri, name):
    tracker = open_tracker(uri, metric="score", experiment_name=name, keep_top_k=0)
    histograms = {"env_runners/actions": {"labels": ["0", "1"], "counts": [3, 1]}}
    result = {"training_iteration": 1, "score": 1, "rl_tracking": {"action_histograms": histograms}}
    report(tracker, result)
    finish(tracker)
    return tracker.journal


def test_a_picture_waits_for_an_upload_that_fails_at_first(proxy, remote, name):
    failures = iter(range(6))

    def rule(request):
        is_data = request.method == "PUT" and "histograms" in request.path
        return Reply(503) if is_data and next(failures, None) is not None else None

    proxy.rule = rule
    assert drain(with_actions(proxy.url, name), draw=True).delivered
    assert list(pictures(remote, runs(remote, name)[0])) == ["actions/actions.png"]


def test_pictures_that_an_outage_prevents_are_drawn_by_the_next_sync(proxy, remote, name):
    journal = with_actions(proxy.url, name)
    proxy.rule = lambda request: Reply(503) if request.path.endswith(".png") else None
    assert not drain(journal, draw=True, stall_timeout=0.1).delivered
    proxy.rule = lambda request: None
    assert drain(journal, draw=True).delivered and not journal.exists()
    (run,), (parent,) = runs(remote, name), runs(remote, name, "sweep")
    assert [*pictures(remote, run), *pictures(remote, parent)] == [
        "actions/actions.png",
        "learning_curves.png",
    ]


def test_actions_are_drawn_while_other_trials_go_on(store, client):
    tracker = open_tracker(store, keep_top_k=0)
    tracker.start_trial(trial("b"))
    histograms = {"env_runners/actions": {"labels": ["0"], "counts": [3]}}
    report(tracker, {"training_iteration": 1, "rl_tracking": {"action_histograms": histograms}})
    tracker.end_trial("a", "FINISHED")
    with following(tracker.journal, draw=True):
        wait_for(lambda: tracker.journal.is_delivered("files"))
        assert list(pictures(client, runs(client)[0])) == ["actions/actions.png"]
        finish(tracker)


def test_a_new_measurement_joins_the_card_and_spares_the_users_text(store, client):
    drain(write_sweep(store, [3]))
    (version,) = read_versions(client, "toy")
    card = client.get_model_version("toy", "1").description
    client.update_model_version("toy", "1", f"- Ship this one\n\n{card}\n- Tested on the robot")
    for number, mean in enumerate((2.5, 2.75, 2.75)):
        contest = Contest(str(mean), time_ms=min(number, 1), place=None)
        played = Measurement(mean, Objective("return", env="Maze"), "", 20, "", 2, 3, contest)
        update_card(client, add_measurements(client, version, [played], ends_wait=False))
    lines = "".join(
        f"\n- Also measured: {mean} [2, 3] over 20 episodes (return on Maze; it does not decide "
        "which version is best)"
        for mean in (2.75, 2.5)
    )
    expected = card.replace("\n\nLoad it", f"{lines}\n\nLoad it")
    written = client.get_model_version("toy", "1").description
    assert written == f"- Ship this one\n\n{expected}\n- Tested on the robot"
