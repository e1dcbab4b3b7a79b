"""What goes into a model, and what its author is told."""

import base64
import importlib
import json
import re
from importlib import metadata
from pathlib import Path

import gymnasium as gym
import pytest
from ray import tune

from rl_tracking import (
    ArgumentError,
    MLflowRLCallback,
    NotFoundError,
    load_checkpoint,
    load_model,
    save_model,
)
from tests.support.acting_checkpoints import ppo, save
from tests.support.sweeps import warnings

KEY = "9f8e7d6c5b4a3210ffee"


def packed(model, project):
    files = (file for file in (model / "packed_code").rglob("*") if file.is_file())
    paths = (file.relative_to(model / "packed_code").as_posix() for file in files)
    return {path.replace(project.name, "own") for path in paths}


def requirements(model):
    return (model / "requirements.txt").read_text().splitlines()


def everything_in(model):
    return b"".join(file.read_bytes() for file in model.rglob("*") if file.is_file())


@pytest.mark.oldest
def test_the_needed_packages_are_packed_and_installed_ones_are_pinned(project, caplog, capsys):
    name = project.name
    for path in (
        "plots.py",
        "test_shop.py",
        "notes.txt",
        ".hidden/a.py",
        "env/pyvenv.cfg",
        "env/b.py",
    ):
        project.write(f"{name}/{path}", "import jinja2")
    project.write(f"{name}_unrelated.py", "")
    project.write(
        f"{name}/__init__.py",
        f"from typing import TYPE_CHECKING\nif TYPE_CHECKING: import {name}_unrelated, rich\n"
        "try: import no_such_package\nexcept ImportError: pass\n",
    )
    model = project.model()
    assert packed(model, project) == {
        *("own/__init__.py", "own/network.py", "own/habit.py", "own/plots.py"),
        *("own/envs/__init__.py", "own/envs/shop.py", "own_rules.py"),
    }
    assert requirements(model)[5:-3] == [f"tenacity=={metadata.version('tenacity')}"]
    assert warnings(caplog) == []
    said = capsys.readouterr().err
    assert re.search(f"{name}, {name}_rules.py \\(7 file.*'{project.env}'.*save_code=False", said)


def test_code_that_is_pickled_by_value_leads_to_what_it_imports(project):
    config, name = project.config(), project.name
    project.write(f"{name}_lazy/deep.py", f"import click\nfrom {name}.envs.shop import Shop")
    project.write(f"{name}_module.py", "STEPS = 3")
    scope = {"__name__": "__main__", "module": importlib.import_module(f"{name}_module")}
    exec(
        f"def make(_):\n from {name}_lazy import deep\n return deep.Shop(steps=module.STEPS)", scope
    )
    tune.register_env(project.env, scope["make"])
    model = project.model(config)
    assert {"own_lazy/deep.py", "own_module.py", "own_rules.py"} <= packed(model, project)
    assert f"click=={metadata.version('click')}" in requirements(model)


def test_a_model_of_installed_parts_carries_nothing_and_says_nothing(tmp_path, caplog, capsys):
    save_model(save(ppo("CartPole-v1"), tmp_path / "checkpoint"), "model")
    assert not list(Path("model").glob("*code*")) + list(Path("model").glob("packed*"))
    assert "carry" not in capsys.readouterr().err and warnings(caplog) == []


def test_an_installed_env_is_pinned_and_never_copied(project, caplog, monkeypatch):
    site, name = project.folder / "site", f"{project.name}_sim"
    project.write(
        f"site/{name}.py", f"from {project.name}.envs.shop import Shop\nclass Sim(Shop): pass"
    )
    info = f"site/{name}-1.2.dist-info"
    project.write(f"{info}/METADATA", "Name: my-sim\nVersion: 1.2+cpu\n")
    project.write(f"{info}/RECORD", f"{name}.py,,\n")
    monkeypatch.syspath_prepend(site)
    config = project.config()
    gym.register(f"{name}-v0", f"{name}:Sim")
    checkpoint = project.checkpoint(config.environment(f"{name}-v0"))

    def saved(folder, source=None, **options):
        if source:
            project.write(f"{info}/direct_url.json", json.dumps(source))
        save_model(checkpoint, folder, **options)
        return [line for line in requirements(Path(folder)) if "sim" in line.lower()]

    assert saved("index") == ["my-sim==1.2"]
    assert saved("chosen", extra_pip_requirements=["My_Sim>=1"]) == ["My_Sim>=1"]
    assert "own_sim.py" not in packed(Path("index"), project)
    git = {"url": "https://example.com/sim", "vcs_info": {"vcs": "git", "commit_id": "abc"}}
    assert saved("git", git) == ["my-sim @ git+https://example.com/sim@abc"]
    assert warnings(caplog) == []
    assert saved("private", git | {"url": f"https://me:{KEY}@example.com/sim"}) == ["my-sim==1.2"]
    assert saved("folder", {"url": "file:///home/me/sim"}) == ["my-sim==1.2"]
    assert len(warnings(caplog)) == 2 and "installed from file:///home/me/sim" in caplog.text
    assert KEY not in caplog.text
    del gym.registry[f"{name}-v0"]


def test_secrets_in_sources_and_in_what_makes_the_env_are_replaced_and_named(project, caplog):
    name, other = project.name, KEY[::-1]
    project.write(f"{name}/account.py", f"# Ours\nWANDB_API_KEY = '{other}'\n")
    project.write(f"{name}/habit.py", f"BIAS = [0, 1, 0]\nlogin = dict(password='{KEY}')\n")
    Path("settings").mkdir()
    Path("settings/.env").write_text("LEVEL=3")
    Path("settings/sim.yaml").write_text("password: swordfish\nlevel: 3\n")
    config, shop = project.config(), importlib.import_module(f"{name}.envs.shop").Shop
    tune.register_env(project.env, lambda _: shop({"api_key": KEY}))
    model = project.model(config, code_paths=["settings"])
    factory = json.loads((model / "packed.json").read_text())["envs"][project.env]["factory"]
    stored = everything_in(model) + base64.b64decode(factory)
    assert not any(secret.encode() in stored for secret in (KEY, other, "swordfish"))
    assert [file.name for file in (model / "code/settings").iterdir()] == ["sim.yaml"]
    assert "level: 3" in (model / "code/settings/sim.yaml").read_text()
    left_out, replaced = warnings(caplog)
    assert "settings/.env" in left_out and f"{name}/account.py:2" in replaced
    assert KEY not in caplog.text
    project.hide()
    assert load_model(model).predict(load_model(model).observation_space.sample())


def test_sources_beyond_the_limit_are_named_and_the_needed_go_first(project, caplog):
    project.write(f"{project.name}/table.py", f"# {'0' * 10_000_000}")
    model = project.model()
    assert "own/table.py" not in packed(model, project) >= {"own/network.py", "own_rules.py"}
    assert re.fullmatch(r".*10 MB.*/table\.py, which no import leads to.*", *warnings(caplog))


def test_the_author_is_warned_of_what_would_not_load_elsewhere(project, caplog):
    name = project.name
    project.write(f"{name}/levels/first.txt", "#..#")
    project.write(f"{name}/envs/__init__.py", "LEVELS = __file__, '../levels'")
    project.write(f"{name}/results/old.txt", "")
    project.write(f"{name}/habit.py", "BIAS, KEY = [0, 1, 0], 'results'")
    Path("prices.csv").write_text("1")
    Path("cached.pyc").touch()  # A module that is pickled by value names its own.
    installed = str(Path(pytest.__file__).with_name("py.typed"))
    files = {"at": "prices.csv", "cached": "cached.pyc", "installed": installed}
    checkpoint = project.checkpoint(project.config().environment(env_config=files))
    save_model(checkpoint, "model")
    assert f"names {name}/levels, prices.csv, and only sources" in "".join(warnings(caplog))

    caplog.clear()
    save_model(checkpoint, "whole", code_paths=[project.folder / name])
    assert packed(Path("whole"), project) == {"own_rules.py"} and "levels" not in caplog.text
    assert Path("whole/code", name, "levels/first.txt").exists()

    Path(f"{name}.yaml").touch()  # It is no module of that name.
    save_model(checkpoint, "settings", code_paths=[f"{name}.yaml"])
    assert "own/network.py" in packed(Path("settings"), project)

    project.hide()
    save_model(checkpoint, "too late")
    assert f"needs {name}.network, of which no source" in caplog.text
    assert f"{project.env!r} is not registered in this program" in caplog.text


def test_code_can_be_left_out_and_a_model_that_is_saved_again_keeps_its_own(projects):
    first = projects(pay=1)
    assert not packed(first.model(save_code=False), first)
    model = first.model()
    projects(pay=2).config()
    save_model(model, "again")
    assert Path(f"again/packed_code/{first.name}_rules.py").read_text().strip() == "PAY = 1"
    assert requirements(Path("again")) == requirements(model)
    save_model(load_checkpoint(model), "by-its-checkpoint")
    assert packed(Path("by-its-checkpoint"), first) == packed(model, first)
    with pytest.raises(NotFoundError, match="Pass load_checkpoint"):
        save_model("models:/pay/Staging", "by-its-uri")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"save_code": "all"}, "give 'needed', True or False"),
        ({"code_paths": ["typo"]}, "typo, which does not exist"),
        ({"code_paths": 3}, "must list files or folders"),
        ({"code_paths": [""]}, "must list files or folders"),
    ],
)
def test_bad_options_are_refused_before_training(options, message):
    with pytest.raises(ArgumentError, match=message):
        MLflowRLCallback(**options)
