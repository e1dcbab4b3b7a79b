"""The code of a sweep's versions, on its way through the journal."""

import shutil
import threading
from pathlib import Path

import pytest

from rl_tracking import load_best_model, load_checkpoint, load_model
from rl_tracking.delivery.journal._journal import find_journals
from rl_tracking.packing import Packer
from rl_tracking.tracking._options import checked_options
from tests.support.journals import drain, following, send
from tests.support.proxy import INVALID
from tests.support.sweeps import Recorded, finish, trial, warnings


def start(store, **options):
    defaults = {"experiment_name": "toy", "journal_dir": "journals", "metric": "score"}
    options = checked_options(tracking_uri=store, offline=True, **defaults | options)
    return Recorded(options, trial(), "sweep", tags={}, is_live=True)


def report(tracker, checkpoint, trials="a"):
    for score, name in enumerate(trials):
        tracker.start_trial(trial(name))
        tracker.log_result(name, {"training_iteration": 1, "score": score})
        tracker.add_checkpoint(name, lambda to: shutil.copytree(checkpoint, to, dirs_exist_ok=True))


def model_folder(uri, store):
    return Path(load_checkpoint(uri, tracking_uri=store).path).parent


def test_a_sweep_packs_once_also_offline_and_as_the_code_was_when_it_began(
    project, store, caplog, capsys
):
    checkpoint = project.checkpoint()
    Path("extra").mkdir()
    Path("extra/level.txt").write_text("#..#")
    Path("extra/settings.yaml").write_text("db:\n  password: hunter2\n")
    tracker = start(store, code_paths=["extra"])
    tracker.recording.packer._thread.submit(int).result()
    project.write(f"{project.name}/network.py", "raise NotImplementedError('the next idea')")
    report(tracker, checkpoint, "abc")
    finish(tracker)
    assert len(list(tracker.journal.folder.rglob("network.py"))) == 1
    assert capsys.readouterr().err.count("Models carry") == 1
    (edit,) = warnings(caplog)
    assert "network.py changed after training began" in edit

    project.hide()
    shutil.rmtree(project.folder)
    send(Path(shutil.move("journals", "elsewhere")))
    for number in (1, 2, 3):
        assert load_model(f"models:/toy/{number}", tracking_uri=store).predict([0, 0])[0] == 1
    model = model_folder("models:/toy/1", store)
    assert (model / "code/extra/level.txt").read_text() == "#..#"
    assert "password: <withheld:" in (model / "code/extra/settings.yaml").read_text()
    assert "extra/settings.yaml:2" in caplog.text
    assert "tenacity==" in (model / "requirements.txt").read_text()


def test_no_hook_waits_for_the_packing_but_the_sender_does(project, store, monkeypatch):
    checkpoint, go_on, pack = project.checkpoint(), threading.Event(), Packer.pack
    monkeypatch.setattr(Packer, "pack", lambda *given: go_on.wait(60) and pack(*given))
    tracker = start(store)
    with following(tracker.journal):
        report(tracker, checkpoint)
        assert not list(tracker.journal.folder.glob("packs/*.json"))
        while not list(tracker.journal.folder.glob("staged/*.sending")):
            go_on.wait(0.05)
        threading.Timer(0.3, go_on.set).start()
        finish(tracker)
    assert (model_folder("models:/toy/1", store) / "packed.json").exists()


@pytest.mark.parametrize("fault", ["packing fails", "file is lost", "turned off"])
def test_a_version_is_registered_even_without_its_code(project, store, caplog, monkeypatch, fault):
    if fault == "packing fails":
        monkeypatch.setattr(Packer, "pack", lambda *_: 1 / 0)
    tracker = start(store, save_code=fault != "turned off")
    report(tracker, project.checkpoint())
    finish(tracker)
    if fault == "file is lost":
        next(tracker.journal.folder.rglob("habit.py")).unlink()
    send(Path("journals"))
    assert not (model_folder("models:/toy/Staging", store) / "packed_code").exists()
    assert ("is registered without" in caplog.text) == (fault != "turned off")


def test_a_checkpoint_that_is_set_aside_keeps_its_code(project, proxy, remote, name):
    tracker = start(proxy.url, experiment_name=name)
    report(tracker, project.checkpoint())
    finish(tracker)
    project.hide()
    proxy.rule = lambda request: INVALID if "model-versions/create" in request.path else None
    drain(tracker.journal)
    assert [journal.is_set_aside for journal in find_journals(Path("journals"))] == [True]
    proxy.rule = lambda request: None
    send(Path("journals"))
    assert load_best_model(name, tracking_uri=remote.tracking_uri).predict([0, 0])[0] == 1
