"""What the check lets through, and what is refused."""

import pickle
import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnx
import pytest
import torch
from click.testing import CliRunner
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec
from ray.rllib.core.rl_module import MultiRLModule, MultiRLModuleSpec, RLModuleSpec

from rl_tracking import ArgumentError, CheckpointError, export_policy, load_model
from rl_tracking.cli import main
from rl_tracking.evaluation._export import _has_stock_env
from rl_tracking.packing import Code
from rl_tracking.policy import _connectors
from tests.support.acting_cases import (
    CASES,
    JUMBLE,
    NOT_HELD,
    assert_same,
    replay,
    taken,
)
from tests.support.acting_checkpoints import WEIGHTS, ppo, save
from tests.support.acting_envs import Diary, HandMade, TeamDiary, module_of

pytestmark = pytest.mark.slow


class Quirky(HandMade):
    """Its habit is a function of the logits, which each test sets."""

    habit = None

    def _forward(self, batch, **_):
        return {"action_dist_inputs": Quirky.habit(self.layer(batch["obs"]))}


@pytest.fixture(scope="module")
def quirky(tmp_path_factory):
    config = ppo(Diary).rl_module(rl_module_spec=RLModuleSpec(Quirky))
    return save(config, tmp_path_factory.mktemp("quirky"))


def only_when_traced(change):
    return lambda logits: change(logits) if torch.compiler.is_exporting() else logits


@pytest.mark.parametrize(
    ("habit", "message"),
    [
        (lambda x: x if x.sum() > 0 else -x, r"Quirky: it branches.*at test_check.py:\d+"),
        (lambda x: torch.from_numpy(x.numpy() * 2), "Quirky: it computes in NumPy"),
        (lambda x: torch.stack([2 * row for row in x]), "Quirky.* fixes the size of the batch"),
        (lambda x: x + torch.randn_like(x), "Quirky draws random numbers"),
        (lambda x: x + torch.tensor(9 * np.random.randn(4)), "Quirky does not always give one"),
        (only_when_traced(torch.neg), r"Quirky chose \d at step 1 of episode 1, where the policy"),
        (only_when_traced(lambda x: x.flip(0)), r"Quirky chose \d in row \d+ of a batch"),
    ],
)
def test_a_module_that_a_graph_gets_wrong_is_refused_by_name(quirky, habit, message, capfd):
    Quirky.habit = habit
    Path("policy.onnx").write_text("the robot's policy")
    capfd.readouterr()
    with pytest.raises(CheckpointError, match=message):
        export_policy(quirky, "policy.onnx")
    assert [file.read_text() for file in Path().iterdir()] == ["the robot's policy"]
    assert capfd.readouterr() == ("", "")


def counting(module, counter, use, batch):
    if not hasattr(module, "calls"):
        if counter == "buffer":
            module.register_buffer("calls", torch.zeros(()))
        else:
            module.calls = 0
    module.calls += 1
    return {"action_dist_inputs": use(module.layer(batch["obs"]), module.calls)}


@pytest.mark.parametrize("counter", ["number", "buffer"])
@pytest.mark.parametrize(
    "use",
    [
        lambda logits, calls: logits if calls < 10**6 else -logits,
        lambda logits, calls: logits + (calls > 10**6) * torch.arange(4),
        lambda logits, calls: logits.mul_(1 - 2 * (calls > 10**6)),
    ],
)
def test_a_counter_that_matters_only_after_the_check_is_refused(quirky, monkeypatch, counter, use):
    monkeypatch.setattr(Quirky, "_forward", lambda m, batch, **_: counting(m, counter, use, batch))
    with pytest.raises(CheckpointError, match=r"Quirky\.calls changes at each step"):
        export_policy(quirky, "policy.onnx")


def test_a_module_may_use_distributions_and_count_for_itself(quirky, monkeypatch):
    def use(logits, _):
        return torch.distributions.Categorical(logits=logits).logits

    def forward(module, batch, **_):
        module.steps = getattr(module, "steps", 0) + 1
        return counting(module, "buffer", use, batch)

    monkeypatch.setattr(Quirky, "_forward", forward)
    assert export_policy(quirky, "policy.onnx").description["check"]["passed"]
    with pytest.raises(ValueError, match="scale"):  # Validation is on again.
        torch.distributions.Normal(0.0, -1.0)


def test_a_tie_that_rounding_decides_is_counted_and_passes(quirky, tmp_path):
    checkpoint = shutil.copytree(quirky, tmp_path / "tied")
    weights = pickle.loads((checkpoint / WEIGHTS).read_bytes())
    for name in ("layer.weight", "layer.bias"):
        weights[name][1] = weights[name][0]
    (checkpoint / WEIGHTS).write_bytes(pickle.dumps(weights))
    Quirky.habit = only_when_traced(lambda x: x + x.abs() * torch.tensor([0, 2e-7, 0, 0]))
    check = export_policy(checkpoint, "policy.onnx").description["check"]
    assert 0 < check["ties"] < check["steps"]


def test_a_fault_of_the_compiled_policy_is_not_its_own_judge(recorded, monkeypatch):
    """Only later steps show it, and the fast path has it too."""
    monkeypatch.setattr(_connectors.PastSteps, "remember", lambda *_: None)
    with pytest.raises(CheckpointError, match=r"at step (?!1 )\d+ of episode"):
        export_policy(recorded("past actions and rewards")[0], "policy.onnx")


@pytest.mark.oldest
def test_a_filtered_lstm_is_a_plain_graph_with_the_agreed_names(recorded, exported):
    (_, diary, _), (file, description) = recorded("a long past"), exported("a long past")
    assert_same(replay(load_model(file), diary), taken(diary))
    assert load_model(file).description == description
    assert description["check"]["cut_episodes"] == 1

    model, count = onnx.load(file), len(description["state"])
    inputs, outputs = ([v.name for v in side] for side in (model.graph.input, model.graph.output))
    assert inputs == ["obs", "reward", *(f"state_in/{i}" for i in range(count))]
    assert outputs == ["action", *(f"state_out/{i}" for i in range(count))]
    assert [(each.domain, each.version) for each in model.opset_import] == [("", 18)]
    assert onnx.TensorProto.DOUBLE not in {each.data_type for each in model.graph.initializer}
    assert b"site-packages" not in file.read_bytes()


def test_a_float32_filter_keeps_a_large_offset_precise(tmp_path):
    config = CASES["filter"]().environment(
        env_config={"observations": spaces.Box(1e5, 1e5 + 1, (3,))}
    )
    export = export_policy(save(config, tmp_path / "offset", train=True), "policy.onnx", env=False)
    assert export.description["check"]["env"] is None
    assert export.description["check"]["largest_difference"] < 1e-5


def test_an_env_that_fails_when_it_was_asked_for_is_an_error(players, tmp_path):
    checkpoint = players.stubborn(tmp_path / "breaks the env", action=2)
    with pytest.raises(ArgumentError, match=r"the simulator broke.*env=False"):
        export_policy(checkpoint, "policy.onnx", env_config={"steps": 3})
    assert not Path("policy.onnx").exists()


class Robot(Diary):
    def __init__(self, config):
        Path("moved").touch()
        super().__init__(config)


def test_only_a_stock_env_is_made_unasked(tmp_path, monkeypatch):
    monkeypatch.setitem(gym.registry, "Robot-v0", EnvSpec("Robot-v0", lambda: Robot({})))
    hooked = ppo("Pendulum-v1").callbacks(on_environment_created=lambda **_: Path("moved").touch())
    for name, config in {"id": ppo("Robot-v0"), "hook": hooked, "class": ppo(Robot)}.items():
        checkpoint = save(config, tmp_path / name)
        Path("moved").unlink()
        assert not _has_stock_env(checkpoint, Code({})) and not Path("moved").exists()
    check = export_policy(checkpoint, "policy.onnx").description["check"]
    assert check["env"] is None and check["steps"] >= 300 and not Path("moved").exists()
    said = CliRunner().invoke(main, ["export", "class", "policy.onnx", "--play"]).output
    assert "episodes on tests.export.test_check.Robot" in said and Path("moved").exists()

    save(ppo("Pendulum-v1"), tmp_path / "stock")
    for flags, place in (([], "Pendulum-v1"), (["--no-env"], "sampled observations")):
        said = CliRunner().invoke(main, ["export", "stock", "policy.onnx", *flags]).output
        assert f"episodes on {place}" in said


def test_an_export_refuses_what_its_space_cannot_hold_and_never_gives_nan(exported):
    policy, good = load_model(exported("every space")[0]), JUMBLE.sample()
    for key, value in NOT_HELD:
        with pytest.raises(ArgumentError, match=rf"observation\['{key}'\] (has the value|is None)"):
            policy.predict(good | {key: value})
    assert policy.predict(good | {"age": 1e9})[0] in policy.action_space
    with pytest.raises(CheckpointError, match="computes NaN"):
        policy.predict(good | {"grid": [[np.inf, -np.inf], [np.inf, np.inf]]})
    bare = {f"obs/{key}": np.array([value]) for key, value in good.items()}
    with pytest.raises(Exception, match="is NaN"):
        policy.session.run(None, bare | {"obs/age": np.float32([np.nan])})
    for key, value in (("zone", -1), ("tilt", -2), ("lamps", [0, 2]), ("dials", [0, -1])):
        outsider = {f"obs/{key}": np.array([value], JUMBLE[key].dtype)}
        with pytest.raises(Exception, match="outside its space"):
            policy.session.run(None, bare | outsider)


def test_half_precision_is_exported_or_refused_by_name(recorded):
    with pytest.raises(CheckpointError, match="the connector ToHalf"):
        export_policy(recorded("half")[0], "policy.onnx")
    checkpoint, diary, _ = recorded("half space")
    export_policy(checkpoint, "policy.onnx")
    assert_same(replay(load_model("policy.onnx"), diary), taken(diary))


def test_a_version_is_checked_with_the_code_and_the_env_that_it_carries(project):
    model = project.model()
    project.hide()
    export = export_policy(model, "policy.onnx", env=True)
    assert export.description["check"]["env"]
    assert load_model("policy.onnx").predict([0.0, 0.0])[0] == 1


class Encoded(MultiRLModule):
    """Its modules share a step, as with a shared encoder."""

    def _forward_inference(self, batch, **_):
        return super()._forward_inference({m: {"obs": -own["obs"]} for m, own in batch.items()})


def test_a_module_takes_along_what_its_container_does(tmp_path):
    specs = {name: RLModuleSpec() for name in ("warm", "cold")}
    config = ppo(TeamDiary).multi_agent(policies=set(specs), policy_mapping_fn=module_of)
    config.rl_module(
        rl_module_spec=MultiRLModuleSpec(multi_rl_module_class=Encoded, rl_module_specs=specs)
    )
    checkpoint = save(config, tmp_path / "shared")
    export = export_policy(checkpoint, "warm.onnx", module="warm", env=False)
    assert export.description["agents"] == ["red", "rose"]
    seen, policy = np.random.default_rng(0).normal(size=(40, 3)), load_model("warm.onnx")
    assert_same(policy.predict(seen)[0], load_model(checkpoint).predict({"red": seen})[0]["red"])
    with pytest.raises(ArgumentError, match="one agent's observation"):
        policy.predict({"red": seen})
