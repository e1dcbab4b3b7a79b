import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from rl_tracking import FormatError
from rl_tracking.delivery.journal import _writer
from rl_tracking.delivery.journal._destination import with_password
from rl_tracking.delivery.journal._journal import Journal
from tests.support.journals import drain, full_disk, send
from tests.support.recorded import DATA
from tests.support.sweeps import (
    files_under,
    finish,
    history,
    open_tracker,
    report_scores,
    runs,
    scores,
    snapshot,
    warnings,
    weights,
    write_sweep,
)

JOURNALS = Path("journals")


@pytest.mark.oldest
def test_the_frozen_journal_of_format_1_is_sent_whole(store, client):
    """Never regenerate this sample: users' journals look like it."""
    journal = Journal(Path(shutil.copytree(DATA / "journal_v1", "copy/sweep")))
    outcome = drain(journal, destination=replace(journal.destination(), tracking_uri=store))
    assert (outcome.delivered, outcome.rejected) == (True, 0)
    (run,), (parent,) = runs(client), runs(client, kind="sweep")
    assert history(client, run, "score") == [(1, 1), (2, 3), (3, 2)]
    assert (run.info.status, run.data.params) == ("FINISHED", {"lr": "0.1"})
    assert parent.data.metrics == {"best_score": 3, "1. Learning curves/sweep_best": 3}
    assert {"config.json", "actions/histograms-000000000001.jsonl"} <= set(files_under(client, run))
    assert scores(client) == [3, 2]
    assert weights("models:/toy/Staging", store) == {"score": 3, "iteration": 2}


def test_a_newer_format_is_refused_and_left_alone(store):
    journal = write_sweep(store, [1])
    header = journal.folder / "journal.json"
    header.write_text(json.dumps(json.loads(header.read_text()) | {"format": 2}))
    with pytest.raises(FormatError, match=r"format 2.*Upgrade"):
        drain(journal)
    assert journal.events_left()


def test_a_torn_or_damaged_line_costs_only_itself(store, client, caplog):
    journal = write_sweep(store, [1, 2, 3])
    segment = journal.segment_path("runs", 1)
    lines = segment.read_bytes().splitlines(keepends=True)
    logs = [index for index, line in enumerate(lines) if b'"checkpoint_score"' in line]
    lines[logs[0]] = b"\0\0\xff garbage\n"
    segment.write_bytes(b"".join(lines[: logs[2]]) + lines[logs[2]][:30])
    send(JOURNALS)
    (run,) = runs(client)
    assert (history(client, run, "score"), run.info.status) == ([(2, 2)], "KILLED")
    (message,) = warnings(caplog)
    assert "damaged line" in message
    assert b"garbage" in next(JOURNALS.glob("*.rejected/unreadable.txt")).read_bytes()


def test_sending_a_copy_again_changes_nothing(store, client):
    tracker = open_tracker(store, metric="score", keep_top_k=1)
    report_scores(tracker, [1])
    shutil.copytree(JOURNALS, "early")
    report_scores(tracker, [2], first_iteration=2)
    finish(tracker)
    shutil.copytree(JOURNALS, "whole")
    send(JOURNALS)
    once = snapshot(client, "toy")
    send(Path("early"))
    send(Path("whole"))
    assert snapshot(client, "toy") == once


def test_delivered_segments_and_files_go_while_the_sweep_runs(store, client, monkeypatch):
    monkeypatch.setattr(_writer, "_SEGMENT_BYTES", 200)
    tracker = open_tracker(store, metric="score")
    report_scores(tracker, range(8))
    assert len(tracker.journal.segments("runs")) > 4
    send(JOURNALS)
    assert len(tracker.journal.segments("runs")) == 1
    assert not list((tracker.journal.folder / "staged").iterdir())
    assert runs(client)[0].info.status == "RUNNING"
    finish(tracker)
    send(JOURNALS)
    assert len(history(client, runs(client)[0], "score")) == 8
    assert not list(JOURNALS.iterdir())


def test_a_full_disk_gives_one_warning_and_loses_nothing_once_there_is_space(store, client):
    tracker = open_tracker(store, metric="score", keep_top_k=0)
    said = []
    tracker._notices._emit = lambda message, cause: said.append(message)  # The log is a file too.
    size = tracker.journal.segment_path("runs", 1).stat().st_size
    with full_disk(size + 40):  # It ends within a line.
        report_scores(tracker, [1, 2])
    report_scores(tracker, [3], first_iteration=3)
    finish(tracker)
    send(JOURNALS)
    assert history(client, runs(client)[0], "score") == [(1, 1), (2, 2), (3, 3)]
    assert len(said) == 1
    assert "Training goes on" in said[0]


def test_a_journal_folder_that_cannot_be_made_is_replaced(store, client, caplog):
    Path("file").touch()
    journal = write_sweep(store, [1], journal_dir="file/journals")
    assert str(journal.folder) in warnings(caplog)[0]
    send(journal.folder)
    assert scores(client) == [1]


def test_a_deleted_experiment_or_run_loses_nothing(store, client, caplog):
    experiment = client.create_experiment("toy")
    client.delete_experiment(experiment)
    tracker = open_tracker(store, metric="score", keep_top_k=0)
    assert not drain(tracker.journal).delivered
    assert "mlflow experiments restore" in warnings(caplog)[0]
    client.restore_experiment(experiment)
    send(JOURNALS)
    client.delete_run(runs(client)[0].info.run_id)
    report_scores(tracker, [1, 2])
    finish(tracker)
    assert send(JOURNALS)[0].rejected
    assert runs(client, kind="sweep")[0].info.status == "FINISHED"


def test_a_masked_password_comes_from_the_environment(monkeypatch):
    assert with_password("postgresql://me:***@db/x", "URI") == "postgresql://me@db/x"
    assert with_password("https://me:***@host", "URI") == "https://host"
    monkeypatch.setenv("URI", "postgresql://me:pw@db/x")
    assert with_password("postgresql://me:***@db/x", "URI") == "postgresql://me:pw@db/x"
    assert with_password("postgresql://me:***@other/x", "URI") == "postgresql://me@other/x"
