"""What to deploy, in the report and on MLflow's pages."""

import re

import pytest

from rl_tracking import load_checkpoint, promote
from rl_tracking.registry import add_measurements, read_versions
from rl_tracking.report import illustrate
from rl_tracking.report.plots import _run_pictures
from rl_tracking.scores import Contest, Measurement
from tests.support.journals import send
from tests.support.report_data import answers, sections
from tests.support.sweeps import finish, open_tracker, report, runs, trial, write_sweep


@pytest.fixture
def crashed(store):
    """The best checkpoint is from lr=2, which crashed. Only lr=1 got far."""
    infos = [trial(f"t{lr}", {"lr": lr}, searched=["lr"]) for lr in (1, 2)]
    tracker = open_tracker(store, infos[0], metric="score", keep_top_k=2)
    tracker.start_trial(infos[1])
    agents = {"env_runners": {"agents": {"0": {"return_mean": 1}, "1": {"return_mean": 2}}}}
    for name, scores in (("t1", range(10)), ("t2", [5, 135])):
        for iteration, score in enumerate(scores, 1):
            report(tracker, {"training_iteration": iteration, "score": score, **agents}, name)
    tracker.run_of("t2").add_error("Traceback\nValueError: the pole broke")
    tracker.end_trial("t2", "FAILED")
    finish(tracker)
    send("journals", draw=True)


def test_a_version_of_a_crashed_trial_is_explained_everywhere(store, client, crashed, monkeypatch):
    (staged,) = [each for each in read_versions(client, "toy") if each.aliases]
    sections(store, "toy")
    (deploy, details, line), (winner, *_) = answers()
    (sweep,) = runs(client, kind="sweep")
    description = re.sub(r"\\|&#58;", "", sweep.data.tags["mlflow.note.content"])
    drawn = {}
    monkeypatch.setattr(_run_pictures, "_log", lambda client, run_id, every: drawn.update(every))
    illustrate(client, sweep.info.run_id, "sweep")

    assert deploy == (
        f"Deploy version {staged.number} of toy, which holds Staging. It scored 135 in training."
    )
    assert winner.startswith("lr=1 scores 9 at iteration 10")
    for text in (details, description):
        assert "It is from the run lr=2 #t2, at iteration 2. That run crashed later" in text
        assert "the pole broke" in text and "It did not reach iteration 10" in text
    assert deploy in description and winner in description
    assert "from [lr=2 #t2]" in description.partition("\n")[0]
    assert "Best trial" not in description
    assert "is from lr=2 #t2, which crashed" in drawn["agents.png"].get_suptitle()
    legend = drawn["agents.png"].axes[0].get_legend().get_texts()
    assert [text.get_text() for text in legend] == ["agent 0", "agent 1"]
    ring, dot = drawn["hyperparameters.png"].axes[0].collections[0].get_facecolors()
    assert (ring[3], dot[3] > 0) == (0, True)

    loaded = {}
    exec(f"import rl_tracking\n{line}", loaded)
    expected = load_checkpoint("models:/toy/Staging", tracking_uri=store)
    assert loaded["checkpoint"].get_metadata() == expected.get_metadata()
    assert f"'models:/toy/{staged.number}'" in line


def test_a_playoffs_score_leads_and_says_how_sure_it_is(store, client, crashed):
    (staged,) = [each for each in read_versions(client, "toy") if each.aliases]
    contest = Contest("c", 1, 1, staged.evidence.ranking, ties=2, is_fresh=True)
    played = Measurement(455, staged.evidence.objective, "playoff", 90, "greedy", 440, 470, contest)
    add_measurements(client, staged, [played], ends_wait=True)

    table, rows, _ = sections(store, "toy")["Checkpoints"]
    deploy, details, _ = answers()[0]

    assert deploy.endswith("Expect a score of 455 (95% interval: 440 to 470).")
    assert "over 90 episodes with greedy actions" in details
    assert "which could not rule out 2 others. In training it had 135" in details
    assert rows[0][1:] == [
        *("Staging", "455", "440 to 470", "playoff: 90 episodes with greedy actions"),
        *("135", "lr=2 #t2, iteration 2"),
    ]
    assert "too high" not in table


def test_a_holder_from_another_sweep_and_a_better_version_without_a_stage_are_named(store, client):
    write_sweep(store, [9], keep_top_k=1)
    send("journals")
    write_sweep(store, [5], keep_top_k=1, experiment_name="later", model_name="toy")
    send("journals")

    sections(store, "later")
    deploy, details, _ = answers()[0]
    assert deploy.startswith("Deploy version 1 of toy, which holds Staging.")
    assert "not from these trials, whose best is version 2, with 5." in details

    promote("toy", "Staging", version=2, tracking_uri=store)
    sections(store, "later")
    deploy, details, _ = answers()[0]
    assert deploy.startswith("Deploy version 2 ")
    assert "Version 1 ranks higher, with 9, but holds no stage." in details


def test_nothing_beyond_a_limit_is_recommended(store):
    tracker = open_tracker(store, metric="score", require={"cost": "<= 1"})
    report(tracker, {"training_iteration": 1, "score": 5, "cost": 3})
    finish(tracker)
    send("journals")
    sections(store, "toy")
    deploy, *rest = answers()[0]
    assert deploy.startswith("Deploy nothing of toy") and "load_" not in " ".join(rest)
