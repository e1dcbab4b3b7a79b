"""Everything below the given folder is imported or named, and what a warning advises works."""

import gzip
import os
import pickle
import shutil

import pytest

from rl_tracking import log_model
from rl_tracking.importer import LeftOut, find_experiments
from rl_tracking.importer._folders import read_experiment
from rl_tracking.utils.notices import Notices
from tests.support.sweeps import weights
from tests.support.tune_folders import run_import, scored, write_trial


def read(root):
    """The trials by their folders' names, and the warnings as one text."""
    left_out, trials = LeftOut(), {}
    for folder, paths in find_experiments(root, left_out).items():
        found = read_experiment(folder, paths, Notices(), left_out, lambda: None)
        trials |= {trial.path.name: trial for trial in found}
    return trials, "\n".join(left_out.warnings())


def put(path, content=b"x"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


@pytest.fixture
def sweep(tmp_path):
    write_trial(tmp_path / "sweep" / "a", scored([1, 2]), files=["result.json", "progress.csv"])
    return tmp_path / "sweep"


def test_an_ordinary_folder_gets_no_warning(sweep):
    for name in ("tuner.pkl", ".validate_storage_marker", "basic-variant-state-2024.json"):
        put(sweep / name)
    put(sweep / "callback-states-2024.pkl")
    for name in ("params.pkl", "events.out.tfevents.1.host", "checkpoint_000000/model.zip"):
        put(sweep / "a" / name)
    (sweep / "latest").symlink_to(sweep / "a")
    trials, said = read(sweep)
    assert (list(trials), said) == (["a"], "")


ROW = b"training_iteration,score\n1,2\n"


@pytest.mark.parametrize(
    ("file", "content", "warning"),
    [
        ("b/params.json", b"{}", "no result.json or progress.csv with it: params.json"),
        ("b/.DS_Store", b"", "no result.json or progress.csv with it: b"),
        ("b/events.out.tfevents.1", b"", "TensorBoard's files are not read: events.out"),
        ("b/checkpoint_000003/w", b"", "no results beside it: checkpoint_000003"),
        ("best/rllib_checkpoint.json", b"{}", "no results beside it: best"),
        ("b/result.json", b"", "holds no results: result.json"),
        ("b/progress.csv", ROW[:25], "holds no results: progress.csv"),
        ("old.tar.gz", b"", "packed: old.tar.gz"),
        ("a/checkpoint_000005.ZIP", b"", "packed: checkpoint_000005.ZIP"),
        ("a/progress (1).csv", ROW, "another place than Tune's: progress (1).csv"),
        ("seed1.csv", ROW, "another place than Tune's: seed1.csv"),
        ("a/checkpoint_000005/w", b"", "not traceable to one result: checkpoint_000005"),
        ("a/checkpoint_tmp1f2e/w", b"", "not traceable to one result: checkpoint_tmp1f2e"),
        ("a/kept/checkpoint_000001/w", b"", "no results beside it: checkpoint_000001"),
        ("mlruns/0/1/artifacts/progress.csv", ROW, "MLflow's own copy of results: mlruns"),
        ("a/videos/1.mp4", b"", "neither results nor checkpoints: 1.mp4"),
    ],
)
def test_what_is_not_imported_is_named_with_its_cause(sweep, file, content, warning):
    put(sweep / file, content)
    (said,) = read(sweep)[1].splitlines()
    assert warning in said


def test_many_trials_with_one_fault_make_one_short_warning(sweep):
    for number in range(40):
        put(sweep / f"b{number}" / "params.json")
    (said,) = read(sweep)[1].splitlines()
    assert said.count("params.json") == 1 and "and 35 more" in said


def test_trials_are_found_inside_trials_behind_links_and_by_their_error_alone(sweep, tmp_path):
    write_trial(sweep / "a" / "inner" / "b", scored([1]))
    write_trial(sweep / "checkpoint_1" / "c", scored([1]))
    (sweep / "d").symlink_to(write_trial(tmp_path / "elsewhere", scored([1])))
    for name in ("error.txt", "error.pkl"):
        put(sweep / "e" / name)
    trials, said = read(sweep)
    assert (sorted(trials), trials["e"].status, said) == (list("abcde"), "FAILED", "")


def test_a_checkpoint_is_found_under_the_name_that_its_result_gives(sweep):
    write_trial(sweep / "b", [scored([1])[0] | {"checkpoint_dir_name": "epoch-1"}])
    trials, said = read(sweep)
    assert (trials["b"].checkpoints[0].name, said) == ("epoch-1", "")


def test_a_hidden_folder_is_imported_by_its_own_path(sweep):
    write_trial(sweep / ".old" / "b", scored([1]))
    assert "hidden, though it holds results: .old" in read(sweep)[1]
    assert list(read(sweep / ".old")[0]) == ["b"]


def test_a_packed_file_is_imported_once_unpacked(sweep):
    packed = put(sweep / "b" / "progress.csv.gz", gzip.compress(ROW))
    assert "put its contents in its place" in read(sweep)[1]
    packed.with_suffix("").write_bytes(gzip.decompress(packed.read_bytes()))
    assert len(read(sweep)[0]["b"].results.marks) == 1


def test_the_longer_csv_is_read_once_result_json_is_moved_away(sweep):
    lines = sweep / "a" / "result.json"
    lines.write_text(lines.read_text().splitlines(keepends=True)[0])
    assert "more results than the result.json beside it: progress.csv" in read(sweep)[1]
    lines.unlink()
    trials, said = read(sweep)
    assert (len(trials["a"].checkpoints), said) == (2, "")


def test_loose_checkpoints_of_early_ray_are_paired_once_they_have_folders(tmp_path):
    trial = write_trial(tmp_path / "a", [{"training_iteration": n} for n in (1, 2, 3)])
    files = [put(trial / name) for name in ("checkpoint-2", "checkpoint-2.tune_metadata")]
    assert "into checkpoint_N/" in read(trial)[1]
    (trial / "checkpoint_2").mkdir()
    for file in files:
        shutil.move(file, trial / "checkpoint_2")
    trials, said = read(trial)
    assert (trials["a"].checkpoints, said) == ({1: trial / "checkpoint_2"}, "")


def test_an_old_function_that_numbered_its_own_checkpoints(tmp_path):
    trial = write_trial(tmp_path / "a", [{"training_iteration": n} for n in (1, 2, 3)])
    put(trial / "checkpoint_000001" / ".is_checkpoint")
    put(trial / "checkpoint_000001" / ".tune_metadata", pickle.dumps({"iteration": 2}))
    assert read(trial)[0]["a"].checkpoints == {1: trial / "checkpoint_000001"}


def test_broken_links_are_named_and_spoil_nothing_else(sweep):
    (sweep / "b").symlink_to("gone")
    (sweep / "a" / "checkpoint_000001" / "more").symlink_to("gone")
    trials, said = read(sweep)
    assert "links to nothing: checkpoint_000001, b" in said
    assert list(trials["a"].checkpoints) == [0]


@pytest.mark.skipif(os.geteuid() == 0, reason="root can read everything")
def test_unreadable_folders_are_named(sweep):
    locked = [write_trial(sweep / "b", scored([1])), sweep / "a" / "checkpoint_000001"]
    for folder in locked:
        folder.chmod(0)
    said = read(sweep)[1]
    for folder in locked:
        folder.chmod(0o700)
    assert "cannot be read: checkpoint_000001, b" in said


def test_checkpoints_without_results_are_named_and_log_model_takes_them(tmp_path, store):
    path = put(tmp_path / "sweep" / "a" / "checkpoint_000000" / "weights.json", b"7").parent
    said = run_import(tmp_path / "sweep", store, exit_code=1)
    assert f"checkpoint_000000 (in {path.parent}). rl_tracking.log_model(PATH, registered" in said
    log_model(path, registered_model_name="lone", tracking_uri=store)
    assert weights("models:/lone/1", store) == 7
