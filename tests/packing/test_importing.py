"""Which code a model runs."""

import importlib
import pickle
import sys

import mlflow
import numpy as np
import pytest
from gymnasium import register, registry
from ray import tune

from rl_tracking import (
    CheckpointError,
    evaluate_checkpoints,
    load_checkpoint,
    load_model,
    warm_start,
)
from rl_tracking.cli import main
from rl_tracking.packing import _importing
from tests.support.acting_checkpoints import ppo
from tests.support.sweeps import warnings

ZEROS = np.zeros(2, np.float32)
pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("local_worker")]


def action(policy):
    return policy.predict(ZEROS)[0]


def returns(models, *arguments, **options):
    board = evaluate_checkpoints(models, *arguments, episodes=2, progress=False, **options)
    means = board.to_pandas().set_index("checkpoint")["mean"]
    return [means[str(model)] for model in models]


def explicit(project):
    return {
        "code_paths": [project.folder / project.name, project.folder / f"{project.name}_rules.py"]
    }


@pytest.mark.oldest
def test_packed_code_stands_in_for_what_cannot_be_imported(project, caplog, capsys):
    model = project.model()
    assert returns([model]) == [5]
    assert not [name for name in sys.modules if name.startswith(project.name)]
    assert action(load_model(model)) == 1
    main(["play", str(model), "--episodes", "1"], standalone_mode=False)
    assert "Mean return: 5" in capsys.readouterr().out
    assert warnings(caplog) == []


@pytest.mark.parametrize("way", ["class", "path", "gymnasium", "inner id", "shadowed id"])
def test_an_env_travels_however_it_was_named(project, way):
    config, shop = project.config(), f"{project.name}.envs.shop"
    register(env_id := f"{project.name}-v0", f"{shop}:Shop", kwargs={"steps": 4})
    tune.register_env(project.env, lambda _: __import__("gymnasium").make(env_id))
    env = {"class": sys.modules[shop].Shop, "gymnasium": env_id}.get(way, project.env)
    if way == "path":
        env = f"{shop}:{env_id}"
        project.write(
            f"{project.name}/envs/__init__.py",
            f"import gymnasium\ngymnasium.register({env_id!r}, '{shop}:Shop')",
        )
    if way == "shadowed id":
        tune.register_env(env := "MountainCar-v0", lambda _: __import__("gymnasium").make(env_id))
    try:
        model = project.model(config.environment(env))
    finally:
        tune.registry._global_registry.unregister("env_creator", "MountainCar-v0")
    del registry[env_id]
    assert returns([model]) == [4]
    registry.pop(env_id, None)


@pytest.mark.parametrize("registry_of", ["tune", "gymnasium"])
def test_a_package_that_registers_its_env_replaces_neither_a_fix_nor_another_models(
    projects, registry_of
):
    models = []
    for steps in (2, 3):
        author = projects()
        config, name = author.config(), f"{author.name}-v0"
        function = "tune.register_env" if registry_of == "tune" else "gymnasium.register"
        author.write(
            f"{author.name}/envs/__init__.py",
            "import gymnasium\nfrom ray import tune\nfrom .shop import Shop\n"
            f"{function}({name!r}, lambda config=None: Shop(steps={steps}))",
        )
        importlib.reload(sys.modules[f"{author.name}.envs"])
        author.env = name
        models.append(author.model(config.environment(name)))
        registry.pop(name, None)
    assert returns(models) == returns(models, resume=False) == [2, 3]

    load_model(models[0])
    shop = importlib.import_module(f"{author.name}.envs.shop").Shop
    (tune.register_env if registry_of == "tune" else register)(
        name, lambda config=None: shop(steps=7)
    )
    assert returns(models) == [7, 7]
    registry.pop(name, None)


def test_a_scripts_own_objects_in_the_env_config_are_no_obstacle(project):
    scope = {"__name__": "__main__"}
    exec("class Level:\n  def __init__(self): self.size = 3", scope)
    config = project.config().environment(env_config={"level": scope["Level"]()})
    assert returns([project.model(config)]) == [5]


def test_a_module_that_can_be_imported_wins_with_a_warning_if_it_differs(project, caplog):
    model = project.model()
    project.write(f"{project.name}/plots.py", "# Nothing imports this.")
    project.show()
    assert returns([model]) == [5] and warnings(caplog) == []

    project.hide()
    project.set_pay(3)
    project.show()
    assert returns([model]) == [15]
    assert str(project.folder) in sys.modules[type(load_model(model).module).__module__].__file__
    (warning,) = warnings(caplog)
    assert f"other code than {project.folder / project.name}_rules.py" in warning


def test_a_folder_that_only_has_the_name_of_a_package_does_not_win(project, tmp_path, monkeypatch):
    project.write(f"{project.name}/__init__.py", "IS_OURS = True")
    model = project.model()
    (tmp_path / "data" / project.name).mkdir(parents=True)
    monkeypatch.syspath_prepend(tmp_path / "data")
    assert action(load_model(model)) == 1 and sys.modules[project.name].IS_OURS


def test_code_paths_go_before_what_can_be_imported(projects):
    author = projects(action=1)
    model = author.model(**explicit(author))
    projects(action=2).show()
    assert action(load_model(model)) == 1


@pytest.mark.parametrize(
    "load", [load_model, lambda m: mlflow.pyfunc.load_model(str(m)).get_raw_model()]
)
@pytest.mark.parametrize("is_explicit", [(False, False), (True, True), (True, False)])
def test_two_models_with_one_module_name_each_run_their_own(projects, load, is_explicit):
    authors = projects(action=1), projects(action=2)
    models = [
        a.model(**explicit(a) if e else {}) for a, e in zip(authors, is_explicit, strict=True)
    ]
    first, second = map(load, models)
    assert [action(each) for each in (first, second, first, load(models[0]), second)] == [
        1,
        2,
        1,
        1,
        2,
    ]
    assert returns(models) == [5, 10]


def test_models_that_bring_different_envs_say_so(projects, caplog):
    assert returns([projects(pay=1).model(), projects(pay=2).model()]) == [5, 10]
    assert "each plays" in "".join(warnings(caplog))


def test_a_checkpoint_without_code_gets_no_other_models_by_accident(projects):
    bare = projects(action=2).model(save_code=False)
    whole = projects(action=1).model()
    table = evaluate_checkpoints([whole, bare], episodes=2, progress=False).to_pandas()
    assert "cannot be imported" in table.set_index("checkpoint").error[str(bare)]
    policy = load_model(whole)
    with pytest.raises(CheckpointError, match="that another model has brought"):
        load_model(bare)
    assert action(policy) == 1


def test_a_pickled_policy_takes_its_code_along(project):
    pickled = pickle.dumps(load_model(project.model()))
    for code in list(_importing._active):
        code.deactivate()
    assert action(pickle.loads(pickled)) == 1


@pytest.mark.oldest
@pytest.mark.parametrize("name", ["PICKLE_DESERIALIZATION", "MODEL_CODE_EXECUTION"])
def test_mlflows_switches_are_honoured(project, monkeypatch, name):
    model = project.model()
    monkeypatch.setenv(switch := f"MLFLOW_ALLOW_{name}", "False")
    for use in (
        load_model,
        evaluate_checkpoints,
        lambda model: load_model(model / "checkpoint"),
        lambda model: warm_start(ppo("CartPole-v1"), model),
        lambda model: mlflow.pyfunc.load_model(str(model)),
    ):
        with pytest.raises((CheckpointError, mlflow.MlflowException), match=switch):
            use(model)
    assert project.name not in sys.modules
    assert load_checkpoint(model).path  # Files alone run nothing.
    monkeypatch.setenv(switch, "true")
    assert action(load_model(model)) == 1
