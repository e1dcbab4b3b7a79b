"""Links among `code_paths`."""

import importlib
from pathlib import Path

import numpy as np
import pytest

from rl_tracking import load_model
from rl_tracking.packing import read_code_paths
from rl_tracking.utils.files import link_tree
from tests.support.sweeps import warnings


def write(*paths):
    for path in map(Path, paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"content of {path}")


def contents(files):
    return sorted(data.decode() for data in files.values() if data.startswith(b"content"))


def test_no_link_brings_in_a_folder_above(tmp_path, caplog):
    write("project/lab/maps/a.bin", "project/mlruns/run", "project/lab/.git/config", "shared/b.py")
    links = {
        "project/lab/root": "..",
        "project/lab/maps/home": tmp_path,
        "project/lab/maps/lab": "..",
        "project/lab/itself": ".",
        "project/lab/common": tmp_path / "shared",
        "project/lab/nowhere": "nowhere",
        "shared/project": "../project",
    }
    for link, target in links.items():
        Path(link).symlink_to(target)
    files = read_code_paths([str(tmp_path / "project/lab")])
    assert sorted(files) == ["lab/common/b.py", "lab/maps/a.bin"]
    assert len(warnings(caplog)) == 5 and "lab/root in code_paths" in caplog.text


def test_folders_that_all_link_to_each_other_give_each_file_once(tmp_path):
    write(*(paths := [f"lab/{n}/data" for n in range(10)]))
    for one in range(10):
        for other in set(range(10)) - {one}:
            Path(f"lab/{one}/to_{other}").symlink_to(f"../{other}")
    files = read_code_paths([str(tmp_path / "lab")])
    assert contents(files) == [f"content of {path}" for path in paths] and len(files) < 1000


def test_a_checkpoints_link_to_its_trial_is_left_out():
    write("trial/checkpoint/weights", "trial/params.json", "elsewhere/table")
    Path("trial/checkpoint/trial").symlink_to("..")
    Path("trial/checkpoint/tables").symlink_to("../../elsewhere")
    link_tree(Path("trial/checkpoint"), Path("copy"))
    assert sorted(path.name for path in Path("copy").rglob("*")) == ["table", "tables", "weights"]


@pytest.mark.slow
def test_a_link_gives_a_module_its_name(project, tmp_path):
    package = project.folder / project.name
    package.rename(tmp_path / "second-try")
    package.symlink_to(tmp_path / "second-try")
    (package / "habit.py").rename(package / "envs/bias.py")
    (package / "habit.py").symlink_to("envs/bias.py")
    (package / "envs/map.bin").write_bytes(b"walls")
    (package / "alias").symlink_to("envs")
    (package / "root").symlink_to(project.folder)

    model = project.model(code_paths=[package], save_code=False)

    stored = [file.read_bytes() for file in (model / "code").rglob("*") if file.is_file()]
    assert stored.count(b"walls") == sum(b"BIAS = " in data for data in stored) == 1
    assert not any(b"PAY = " in data for data in stored)
    assert load_model(model).predict(np.zeros(2, np.float32))[0] == 1
    alias = importlib.import_module(f"{project.name}.alias")
    assert Path(alias.__file__).with_name("map.bin").read_bytes() == b"walls"
