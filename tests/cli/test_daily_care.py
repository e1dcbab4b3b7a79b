"""rl-tracking status and prune"""

import json
import logging
from pathlib import Path

from click.testing import CliRunner

from rl_tracking import promote, rollback
from rl_tracking.cli import main
from rl_tracking.registry._versions import read_versions
from tests.support.journals import drain, send
from tests.support.proxy import INVALID, Reply
from tests.support.sweeps import (
    finish,
    open_tracker,
    report_scores,
    runs,
    scores,
    trial,
    weights,
    write_sweep,
)

JOURNALS = Path("journals")


def cli(*arguments, code=0):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False, color=True)
    assert result.exit_code == code, result.output
    return result


def status():
    return json.loads(cli("status", JOURNALS, "--json").stdout)


def test_status_follows_a_journal_from_training_to_its_end(proxy, name):
    assert "There is no folder" in cli("status", JOURNALS, code=1).output
    JOURNALS.mkdir()
    assert "Nothing waits" in cli("status", JOURNALS).output
    tracker = open_tracker(proxy.url, experiment_name=name, metric="score", keep_top_k=2)
    report_scores(tracker, [1, 2, 3])
    assert [(each["state"], each["checkpoints"]) for each in status()] == [("training", 2)]
    finish(tracker)
    text = cli("status", JOURNALS).output
    assert f"{tracker.journal.events_left()} events wait, 2 of them checkpoints" in text
    assert "offline=True" in text and "rl-tracking sync" in text and proxy.url in text

    for reply, why in (
        (Reply(401, "UNAUTHENTICATED"), "credentials"),
        (Reply(503), "not answering"),
    ):
        proxy.rule = lambda request, reply=reply: reply
        drain(tracker.journal, stall_timeout=0.5)
        (waiting,) = status()
        assert waiting["state"] == "waiting" and why in waiting["why"]

    proxy.rule = lambda request: INVALID if b'"trial_name"' in request.body else None
    drain(tracker.journal)
    (rejected,) = status()
    assert (rejected["state"], rejected["events"]) == ("rejected", 1)
    assert "the tag 'trial_name'" in rejected["why"]
    Path(rejected["folder"], "journal.json").write_text("{")
    assert [each["state"] for each in status()] == ["damaged"]


def test_prune_shows_first_and_spares_what_was_staged_copied_or_not_ours(store, client):
    send(write_sweep(store, [1, 2, 3, 4, 5, 6, 7], keep_top_k=None, stage=None).folder)
    other = {"first": trial(config={"env": "Other"}), "keep_top_k": None, "stage": None}
    send(write_sweep(store, [-1, -2], **other).folder)
    for version in (2, 1):
        promote("toy", "Production", version=version, tracking_uri=store)
    rollback("toy", "Production", tracking_uri=store)
    client.create_registered_model("theirs")
    client.create_model_version("theirs", "models:/toy/3")
    Path("foreign").mkdir()
    client.create_model_version("toy", str(Path("foreign").absolute()), tags={"score": "0"})
    prune = "prune", "toy", "--keep", 1, "--tracking-uri", store
    before = read_versions(client, "toy")

    shown = cli(*prune).output
    assert "Nothing was deleted" in shown
    assert " ".join(shown.split()[:8]) == "version created score from in training action why"
    assert "nothing to delete" in cli(*prune, "--older-than", 1, "--yes").output
    plan = json.loads(cli(*prune, "--yes", "--dry-run", "--json").stdout)
    assert {row["version"]: row["why"] for row in plan if row["why"]} == {
        1: "held production",
        2: "holds production",
        3: "was copied",
        7: "among the best",
        8: "among the best",
        10: "among the best",
    }
    assert read_versions(client, "toy") == before

    assert "Deleted 4 version(s)" in cli(*prune, "--yes").output
    assert scores(client) == [1, 2, 3, 7, -1, 0]
    assert (
        len(list(Path("mlruns").glob("*/models/*"))) == len(client.search_logged_models(["1"])) == 5
    )
    assert "not made by rl_tracking" in cli(*prune, "--keep", 0, "--yes").output
    assert scores(client) == [1, 2, 3, 0] and Path("foreign").is_dir()
    assert weights("models:/theirs/1", store)["score"] == 3
    notes = [
        run.data.tags["mlflow.note.content"]
        for kind in ("trial", "sweep")
        for run in runs(client, kind=kind)
    ]
    assert sum("versions/3?" in note for note in notes) == 2
    assert not any(f"versions/{number}?" in note for note in notes for number in (7, 8))


def test_prune_spares_a_sweeps_passing_holders_unless_told(store, client):
    for values in ([1, 2, 3], [4, 5]):
        tracker = open_tracker(store, experiment_name="toy", metric="score")
        for iteration, value in enumerate(values, 1):
            report_scores(tracker, [value], first_iteration=iteration)
            send(JOURNALS)
        finish(tracker)
        send(JOURNALS)
    prune = "prune", "toy", "--keep", 1, "--yes", "--tracking-uri", store
    assert "--outgrown" in cli(*prune).output
    assert scores(client) == [1, 2, 3, 5]  # The second sweep took the stage only at its end.
    cli(*prune, "--outgrown")
    assert scores(client) == [3, 5]


def test_a_read_only_store_is_named_without_a_traceback(store, caplog, monkeypatch):
    send(write_sweep(store, [1, 2, 3], stage=None).folder)
    file = store.removeprefix("sqlite:///")
    read_only = f"sqlite:///file:{file}?mode=ro&uri=true"  # File modes do not stop root.
    monkeypatch.setattr(logging.getLogger("mlflow"), "propagate", True)
    for arguments in (("promote", "toy", "Production"), ("prune", "toy", "--keep", 1, "--yes")):
        said = cli(*arguments, "--tracking-uri", read_only, code=1).stderr
        assert f"{read_only} is read-only. Make the file" in said and "[SQL" not in said
    assert "Traceback" not in caplog.text


def test_a_name_cannot_steer_the_terminal(store, client):
    name = "toy\x1b]0;title\x07"
    client.create_registered_model(name)
    for score in "12":
        client.create_model_version(name, "elsewhere", tags={"score": score})
    for arguments in (
        ("promote", name, "Production", "--version", 1),
        ("promote", name, "Production"),
        ("rollback", name, "Production"),
        ("prune", name),
    ):
        text = cli(*arguments, "--tracking-uri", store).output
        assert "\x1b" not in text and r"toy\x1b]0;title\x07" in text
