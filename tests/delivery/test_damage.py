"""A full disk or a damaged line costs only what is really gone."""

import errno
import json
import shutil
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import pytest

from rl_tracking.delivery.journal._journal import find_journals
from tests.support.journals import command_here, full_disk, send
from tests.support.sweeps import (
    files_under,
    finish,
    history,
    open_tracker,
    report_scores,
    runs,
    scores,
    warnings,
    weights,
    write_sweep,
)

JOURNALS = Path("journals")
THIRTY = [(step, step) for step in range(1, 31)]


def log_scores(tracker, first, last):
    for step in range(first, last + 1):
        tracker.log_result("a", {"training_iteration": step, "score": step})


@pytest.fixture
def quietly(monkeypatch):
    """pytest captures the log in a file, which cannot grow either. Gives what would be logged."""
    said = []
    monkeypatch.setattr(
        "rl_tracking.utils.notices.Notices._emit", lambda _, text, __: said.append(text)
    )
    return said


def test_a_disk_that_is_full_for_the_first_iteration(store, client, quietly):
    with full_disk():
        tracker = open_tracker(store, metric="score", keep_top_k=0)
        log_scores(tracker, 1, 1)
    log_scores(tracker, 2, 30)
    finish(tracker)
    send(JOURNALS)
    (run,) = runs(client)
    assert history(client, run, "score") == THIRTY
    assert list(files_under(client, run)) == ["config.json"]
    assert len(quietly) == 1


@pytest.mark.parametrize("last_with_space", [10, pytest.param(0, marks=pytest.mark.slow)])
def test_a_disk_that_is_full_to_the_end(server, remote, name, quietly, last_with_space):
    def start():
        options = {"experiment_name": name, "metric": "score", "keep_top_k": 0, "offline": False}
        return open_tracker(server, **options)

    if last_with_space:
        tracker = start()
        log_scores(tracker, 1, last_with_space)
    with full_disk():
        tracker = tracker if last_with_space else start()
        log_scores(tracker, last_with_space + 1, 30)
        finish(tracker)
    (run,) = runs(remote, name)
    assert (history(remote, run, "score"), run.info.status) == (THIRTY, "FINISHED")
    assert not find_journals(JOURNALS)


def test_an_offline_journal_on_a_disk_that_stays_full_moves_to_another(
    store, client, quietly, monkeypatch
):
    tracker = open_tracker(store, metric="score")
    report_scores(tracker, range(1, 11))
    tracker.recording.writer._lanes["runs"].close()
    monkeypatch.setattr(tracker.journal, "segment_path", lambda *_: Path("/dev/full"))
    log_scores(tracker, 11, 30)
    tracker.end_trial("a", "FINISHED")
    tracker.close("FINISHED")
    send(Path(quietly[-1].rpartition(" ")[2]))
    assert history(client, runs(client)[0], "score") == THIRTY
    assert weights("models:/toy/Staging", store)["score"] == 10
    assert not list(JOURNALS.iterdir())


def test_a_best_checkpoint_that_had_no_space_is_taken_from_tune_later(store, client, quietly):
    def fill(folder):
        (folder / "weights.json").write_text('{"score": 9}')

    tracker = open_tracker(store, metric="score")
    with full_disk():
        assert tracker.log_result("a", {"training_iteration": 1, "score": 9})
        tracker.add_checkpoint("a", fill, name="trial/checkpoint_000000")
    report_scores(tracker, [2], first_iteration=2)
    finish(tracker)
    send(JOURNALS)
    assert weights("models:/toy/Staging", store)["score"] == 9


@pytest.mark.parametrize("offline", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_best_checkpoint_that_never_gets_space_goes_through_another_folder(
    store, client, quietly, offline, monkeypatch
):
    def fill(folder):
        if folder.is_relative_to(JOURNALS.absolute()):
            raise OSError(errno.ENOSPC, "No space left on device")
        (folder / "weights.json").write_text('{"score": 9}')

    Path("spare").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(Path("spare").absolute()))
    tracker = open_tracker(store, metric="score", keep_top_k=2, offline=offline)
    report_scores(tracker, [1, 2])
    tracker.log_result("a", {"training_iteration": 3, "score": 9})
    tracker.add_checkpoint("a", fill, name="trial/checkpoint_000002")
    finish(tracker)
    if offline:
        send(JOURNALS)
        send(Path(quietly[-1].rpartition(" ")[2]))
    assert not find_journals(Path())
    assert scores(client) == [2, 9]
    assert weights("models:/toy/Staging", store)["score"] == 9
    assert len(runs(client)) == 1


def test_checkpoints_are_sent_from_a_full_disk_and_not_missed_afterwards(
    store, client, monkeypatch
):
    def write_bytes(path, content):
        if path.is_relative_to(JOURNALS.absolute()):
            raise OSError(errno.ENOSPC, "No space left on device")
        return original(path, content)

    tracker = open_tracker(store, metric="score", keep_top_k=2)
    report_scores(tracker, [1, 2, 3])
    original = Path.write_bytes
    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", write_bytes)
        patch.setattr(Path, "write_text", lambda p, text, *_, **__: write_bytes(p, text.encode()))
        send(JOURNALS)
    assert scores(client) == [2, 3]
    finish(tracker)
    send(JOURNALS)
    assert not list(JOURNALS.iterdir())


@pytest.mark.parametrize("spoil", [Path.unlink, lambda path: path.write_text("{")])
def test_a_checkpoint_that_was_not_copied_whole_is_not_registered(store, client, caplog, spoil):
    write_sweep(store, [1, 9])
    shutil.copytree(JOURNALS, "copy")
    spoil(next(path for path in Path("copy").rglob("weights.json") if "9" in path.read_text()))
    assert send(Path("copy"))[0].rejected == 1
    assert "copy it again" in warnings(caplog)[0]
    assert weights("models:/toy/Staging", store)["score"] == 1
    send(JOURNALS)
    assert weights("models:/toy/Staging", store)["score"] == 9


def test_the_rest_of_a_journal_that_goes_elsewhere_says_that_it_is_partial(store, caplog):
    tracker = open_tracker(store, metric="score")
    report_scores(tracker, [9])
    send(JOURNALS)
    report_scores(tracker, [1], first_iteration=2)
    finish(tracker)
    send(JOURNALS, destination=replace(tracker.journal.destination(), experiment_name="other"))
    assert "Only the rest arrives here" in warnings(caplog)[0]


def damage(journal, lane, holding, change):
    """Change the first line of the lane that holds the given bytes."""
    segment = journal.segment_path(lane, 1)
    lines = segment.read_bytes().splitlines(keepends=True)
    index = next(index for index, line in enumerate(lines) if holding in line)
    lines[index] = change(lines[index])
    segment.write_bytes(b"".join(lines))


def zeroed(line):
    return line[:20] + bytes(8) + line[28:]


@pytest.mark.parametrize(
    ("holding", "change", "steps"),
    [
        (b'"name":"sweep"', zeroed, [1, 2, 3]),
        (b'"name":"trial_a"', zeroed, [1, 2, 3]),
        (b'"Log"', lambda line: line.partition(b'"metrics"')[0] + b'"metrics":null}\n', [2, 3]),
        (b'"Log"', lambda line: line.replace(b'"step":1', b'"step":"x"'), [2, 3]),
        (b'"Best"', lambda line: line[:-8] + bytes(8), [1, 2, 3]),  # It runs into the next line.
    ],
)
def test_a_damaged_line_of_a_run_costs_only_itself(store, client, caplog, holding, change, steps):
    damage(write_sweep(store, [1, 2, 3]), "runs", holding, change)
    assert send(JOURNALS)[0].rejected == 0
    (run,), (parent,) = runs(client), runs(client, kind="sweep")
    assert [step for step, _ in history(client, run, "score")] == steps
    assert (parent.info.run_name, run.info.run_name) == ("sweep", "trial_a")
    assert run.data.tags["mlflow.parentRunId"] == parent.info.run_id
    assert run.info.status == parent.info.status == "FINISHED"
    assert scores(client) == [1, 2, 3]
    (message,) = warnings(caplog)
    assert "damaged line" in message


def test_a_damaged_checkpoint_line_keeps_its_files_and_the_next_best_is_staged(store, client):
    damage(write_sweep(store, [1, 3, 2]), "files", b'"score":"3.0"', zeroed)
    send(JOURNALS)
    assert weights("models:/toy/Staging", store)["score"] == 2
    (kept,) = JOURNALS.glob("*.rejected/staged/*/weights.json")
    assert json.loads(kept.read_text())["score"] == 3
    send(JOURNALS)
    assert kept.exists()


def test_files_that_were_overwritten_through_a_link_get_no_score(store, client, caplog):
    tracker = open_tracker(store, metric="score")
    report_scores(tracker, [1, 2])
    finish(tracker)
    (best,) = [path for path in JOURNALS.rglob("weights.json") if '"score": 2' in path.read_text()]
    time.sleep(0.05)  # A file's time moves in ticks.
    best.write_text('{"score": -5}')
    send(JOURNALS)
    assert scores(client) == [1]
    assert "were overwritten" in warnings(caplog)[0]


def test_a_journal_with_a_damaged_header_goes_where_it_is_told(store, client):
    (write_sweep(store, [1]).folder / "journal.json").write_bytes(bytes(100))
    assert "--tracking-uri and --experiment" in command_here("sync", JOURNALS, code=1)
    command_here("sync", JOURNALS, "--tracking-uri", store, "--experiment", "toy")
    assert scores(client) == [1]
