from pathlib import Path

import pytest
from pyarrow import fs
from ray import tune
from ray.tune import Checkpoint

from rl_tracking import ArgumentError, NotFoundError, log_model, save_model
from rl_tracking.evaluation._sources import Finder
from rl_tracking.evaluation.workers._batch import read_files
from rl_tracking.flavor import checkpoint_in, load_model_folder

NAMES = ["a/checkpoint_000002", "a/checkpoint_000010", "b[1]/step9", "b[1]/step10"]


@pytest.fixture
def sweep(players, tmp_path):
    for name in NAMES:
        players.skilled(tmp_path / "sweep" / name, 1.0)
    (tmp_path / "sweep/a/result.json").touch()
    return tmp_path / "sweep"


def labels(source, store=None):
    return [candidate.label for candidate in Finder(store, store).find(source)]


def test_paths_folders_globs_and_lists(sweep):
    paths = [str(sweep / name) for name in NAMES]
    assert labels("sweep") == labels(sweep) == labels(f"file://{sweep}") == paths
    assert labels("sweep/b[1]") == paths[2:]
    assert labels("sweep/*/checkpoint_*") == labels("**/a") == paths[:2]
    mixed = [paths[3], Checkpoint(paths[0]), (Path("sweep/a"),)]
    assert labels(mixed) == [paths[3], *paths[:2]]
    save_model(paths[0], "models/mine")
    assert labels("models") == [str(sweep.parent / "models/mine")]


def test_from_another_filesystem_only_what_acting_needs_is_fetched(sweep, tmp_path):
    remote = fs.SubTreeFileSystem(str(tmp_path), fs.LocalFileSystem())
    result = tune.Result({}, None, None, "sweep", _storage_filesystem=remote)
    found = Finder(None, None).find(result)
    assert [candidate.path for candidate in found] == [f"sweep/{name}" for name in NAMES]
    copy = found[0].fetch(tmp_path / "copy")
    assert read_files(copy) == read_files(sweep / NAMES[0])
    assert not (copy / "learner_group/learner/state.pkl").exists()
    assert load_model_folder(copy).predict([1, 0])[0] == 1


@pytest.mark.oldest
def test_what_tune_returns(ray_session, tmp_path):
    def train(config):
        for step in range(2):
            Path("files").mkdir(exist_ok=True)
            Path("files/state").write_text(str(step))
            tune.report({"step": step}, checkpoint=Checkpoint.from_directory("files"))

    analysis = tune.run(train, storage_path=str(tmp_path), name="run", verbose=0)
    grid = tune.ResultGrid(analysis)
    expected = [checkpoint.path for checkpoint, _ in grid[0].best_checkpoints]
    assert len(expected) == 2
    assert labels(analysis) == labels(grid) == labels(grid[0]) == expected
    assert labels(grid.experiment_path) == expected


def test_the_registry_and_runs(sweep, store, client, tmp_path):
    for name in NAMES[:2]:
        log_model(sweep / name, registered_model_name="signs", tracking_uri=store)
    logged = log_model(sweep / NAMES[1], tracking_uri=store)
    client.set_registered_model_alias("signs", "staging", "1")
    versions = ["models:/signs/1", "models:/signs/2"]
    assert labels("models:/signs", store) == labels("signs", store) == versions
    assert labels(["models:/signs@staging", "models:/signs/Staging"], store) == versions[:1]
    assert labels(client.get_model_version("signs", "2"), store) == versions[1:]
    for index, found in enumerate(Finder(store, store).find([versions[1], logged.model_uri])):
        (tmp_path / str(index)).mkdir()
        fetched = checkpoint_in(found.fetch(tmp_path / str(index)))
        assert read_files(fetched) == read_files(sweep / NAMES[1])
    with pytest.raises(NotFoundError, match="Registered models: signs"):
        labels("models:/sings", store)


@pytest.mark.parametrize("source", ["typo", "", "sweep/*/typo*", [], ["sweep", "typo"]])
def test_a_source_without_checkpoints_is_an_error(sweep, source):
    with pytest.raises(NotFoundError, match="no checkpoints in"):
        labels(source)
    assert not Path("mlflow.db").exists()


def test_a_source_of_the_wrong_kind_lists_the_right_ones():
    with pytest.raises(ArgumentError, match="a ResultGrid"):
        labels(5)
