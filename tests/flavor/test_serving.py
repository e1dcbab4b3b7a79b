"""Policies through pyfunc and MLflow's server, against the actions that RLlib took."""

import json
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import pytest
import requests
import torch
import tree
from gymnasium import spaces
from mlflow.pyfunc import scoring_server
from ray.rllib.algorithms.bc import BCConfig
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.connectors.env_to_module import FlattenObservations
from ray.rllib.core.rl_module import RLModule, RLModuleSpec

from rl_tracking import ArgumentError, load_model, log_model, save_model
from rl_tracking.runtime import plain
from tests.support.acting_cases import (
    LEVERS,
    NOT_HELD,
    assert_same,
    taken,
    through,
    train_and_watch,
)
from tests.support.acting_checkpoints import ppo, save, trained_on
from tests.support.acting_envs import STEPS, VECTOR, Diary, Rewriting, TeamDiary, Trail
from tests.support.servers import ROOT, free_port, running

WITH_MEMORY = [
    *("lstm", "a long past", "stacked frames", "first state is not zero", "trail", "half"),
    *("multi-agent past", "multi-agent turns with lstm", "multi-agent trails"),
]
OLDEST = ("lstm", "trail", "multi-agent past", "every space")
BEGIN = {"episode_start": True}


def cases(names):
    return [pytest.param(name, marks=[pytest.mark.oldest] * (name in OLDEST)) for name in names]


def model_of(checkpoint):
    save_model(checkpoint, "model", save_code=False)
    return mlflow.pyfunc.load_model("model")


def post(model, request):
    """What MLflow's server does with a request's body."""
    schema = model.metadata.get_input_schema()
    reply = scoring_server.invocations(json.dumps(request), "application/json", model, schema)
    return json.loads(reply.response)["predictions"]


def named(value):
    """An observation or an action, as a request or a reply has it."""
    if not isinstance(value, dict | tuple):
        return plain(value)
    return {"/".join(map(str, path)): plain(part) for path, part in tree.flatten_with_path(value)}


def row_of(actions, row):
    if not isinstance(actions, dict):
        return actions[row]
    return {name: column[row] for name, column in actions.items() if column[row] is not None}


def play(send, diaries):
    """Each client's steps go in one request, as its rows. Checks each action."""
    states = [None] * len(diaries)
    for steps in zip(*diaries, strict=True):
        starts, observations, rewards, expected = map(list, zip(*steps, strict=True))
        params = {"episode_start": starts, "state": states, "reward": rewards}
        reply = send({"inputs": list(map(named, observations)), "params": params})
        states = reply["state"]
        assert {type(each) for each in tree.flatten(states)} <= {int, float}
        for row, action in enumerate(expected):
            assert_same(row_of(reply["action"], row), named(action))


@pytest.mark.parametrize("name", cases(WITH_MEMORY))
def test_each_row_has_its_own_memory_and_the_model_keeps_none(recorded, name):
    checkpoint, diary, _ = recorded(name)
    models = [model_of(checkpoint), mlflow.pyfunc.load_model("model")]

    def send(request):
        models.reverse()
        return post(models[0], request)

    play(send, [diary[: 2 * STEPS], diary[:5] + diary[STEPS : 3 * STEPS - 5]])

    inputs = [named(diary[0][1])]
    for params in ({}, {"episode_start": False}, {"state": [None]}):
        with pytest.raises(mlflow.MlflowException, match="neither episode_start") as refusal:
            send({"inputs": inputs, "params": params})
    assert refusal.value.get_http_status_code() == 400
    example = json.loads(refusal.value.message.rpartition("begins an episode: ")[2])
    first = send(example)
    assert_same(row_of(first["action"], 0), named(diary[0][3]))
    again = send({"inputs": inputs, "params": BEGIN | {"state": first["state"]}})
    assert again["action"] == first["action"]


@pytest.mark.parametrize(
    "name", cases(["every space", "filter subclass", "half space", "bfloat16", "multi-agent"])
)
def test_a_policy_without_memory_needs_no_params_and_gives_only_actions(recorded, name):
    checkpoint, diary, _ = recorded(name)
    _, observation, _, expected = diary[5]
    reply = post(model_of(checkpoint), {"inputs": [named(observation)]})
    assert_same(row_of(reply, 0), named(expected))


@pytest.mark.oldest
def test_the_server_does_not_make_a_value_fit(recorded):
    checkpoint, diary, _ = recorded("every space")
    model = model_of(checkpoint)
    for key, value in NOT_HELD:
        with pytest.raises(ArgumentError, match=rf"observation\['{key}'\] in row 0") as refusal:
            post(model, {"inputs": [plain(diary[0][1] | {key: value})]})
        assert refusal.value.get_http_status_code() == 400


@pytest.mark.parametrize("name", ["a long past", "trail", "multi-agent past"])
def test_a_changed_state_is_refused(recorded, name):
    checkpoint, diary, _ = recorded(name)
    model, inputs = model_of(checkpoint), [named(diary[0][1])]
    (state,) = post(model, {"inputs": inputs, "params": BEGIN})["state"]

    def with_floats(value):
        return tree.map_structure(lambda x: value if isinstance(x, float) else x, state)

    changed = ["gASV", [1.0], {"arrays": [[0.0]]}, *map(with_floats, (np.nan, None, "1", [0, 0]))]
    for wrong in changed:
        params = {"state": [wrong], "reward": [diary[1][2]]}
        with pytest.raises(ArgumentError, match="state of row 0 is not one that this policy gave"):
            post(model, {"inputs": inputs, "params": params})
    with pytest.raises(ArgumentError, match="an entry for each of the 1 row"):
        post(model, {"inputs": inputs, "params": {"state": [state, state]}})


def test_a_connector_sees_the_actions_that_were_sampled(recorded, monkeypatch):
    model, episodes = model_of(recorded("trail")[0]), []
    rewritten = Trail.rewritten
    monkeypatch.setattr(Trail, "rewritten", lambda c, e: episodes.append(e) or rewritten(c, e))
    params, given = BEGIN, []
    for _ in range(4):
        reply = model.predict(np.zeros((1, 3)), params | {"deterministic": False})
        params = {"state": reply["state"], "reward": 0}
        given.append(reply["action"][0])
    box = LEVERS["actions"]
    scaled = box.low + (np.clip(episodes[-1].get_actions(), -1, 1) + 1) * (box.high - box.low) / 2
    np.testing.assert_allclose(scaled, given[:3], atol=1e-5)
    # Many, since two samples may be clipped to one corner of the box.
    firsts = model.predict(np.zeros((30, 3)), BEGIN | {"deterministic": False})["action"]
    assert len(np.unique(firsts, axis=0)) > 1


@pytest.mark.parametrize("name", ["lstm", "trail", "multi-agent past"])
def test_another_models_state_is_refused(recorded, tmp_path, name):
    checkpoint, diary, _ = recorded(name)
    later = trained_on(checkpoint, tmp_path / "later")
    save_model(later, "other", save_code=False)
    inputs = [named(diary[0][1])]
    state = mlflow.pyfunc.load_model("other").predict(inputs, BEGIN)["state"]
    with pytest.raises(ArgumentError, match="from another model"):
        model_of(checkpoint).predict(inputs, {"state": state, "reward": [diary[1][2]]})


@pytest.mark.oldest
@pytest.mark.parametrize("name", ["dict spaces", "tuple", "multi-agent"])
def test_observations_may_be_nested_as_the_env_gives_them(recorded, name):
    checkpoint, diary, _ = recorded(name)
    model, rows = model_of(checkpoint), [observation for _, observation, *_ in diary[:2]]
    replies = [model.predict(rows)]
    if name != "dict spaces":  # MLflow's server cannot parse a Tuple whose parts differ in shape.
        replies.append(post(model, {"inputs": plain(rows)}))
    if name != "tuple":
        batch = tree.map_structure(lambda *parts: np.array(parts), *rows)
        replies += [model.predict(batch), model.predict(pd.DataFrame(rows))]
    for reply in replies:
        for row in range(2):
            assert_same(plain(row_of(reply, row)), named(diary[row][3]))


@pytest.mark.oldest
def test_the_server_takes_a_dict_within_a_dict(tmp_path):
    space = spaces.Dict(at=VECTOR, n=spaces.Dict(ok=spaces.Discrete(2), t=VECTOR))
    config = through(ppo(Diary, {"observations": space} | LEVERS), FlattenObservations)
    diary = train_and_watch(config, tmp_path / "nested")[0][:2]
    model, rows = model_of(tmp_path / "nested"), [plain(seen) for _, seen, *_ in diary]
    for form in ("inputs", "instances", "dataframe_records"):
        np.testing.assert_allclose(post(model, {form: rows}), taken(diary), atol=1e-5)


class Budget(Rewriting):
    def rewritten(self, episode):
        spent = sum(info.get("cost", 0) for info in episode.get_infos())
        return episode.get_observations(-1) - np.float32(spent)


def test_a_connector_gets_the_infos_of_earlier_requests(tmp_path):
    model = model_of(save(through(ppo(Diary, LEVERS), Budget), tmp_path / "budget"))
    params = BEGIN
    for cost in (1, 2):
        reply = post(model, {"inputs": [[0, 0, 0]], "params": params | {"info": [{"cost": cost}]}})
        params = {"state": reply["state"]}
    assert (
        reply["action"]
        == post(model, {"inputs": [[-3, -3, -3]], "params": BEGIN | {"info": {}}})["action"]
    )


@pytest.mark.parametrize("name", ["a long past", "trail", "multi-agent trails"])
def test_a_step_without_the_reward_that_the_policy_reads_is_refused(recorded, name):
    checkpoint, diary, _ = recorded(name)
    model, inputs = model_of(checkpoint), [named(diary[0][1])]
    state = model.predict(inputs, BEGIN)["state"]
    with pytest.raises(ArgumentError, match="reads its past rewards"):
        model.predict(inputs, {"state": state})


def test_seats_that_an_episode_has_drawn_stay(tmp_path):
    config = ppo(TeamDiary, {"alike": True}).multi_agent(
        policies={"a", "b"}, policy_mapping_fn=lambda _, episode: "ab"[hash(episode.id_) % 2]
    )
    model = model_of(save(config, tmp_path / "league"))
    seen = np.random.default_rng(0).uniform(-5, 5, (30, 3))
    of = {name: model.predict({"red": seen}, {"module": name})["red"] for name in "ab"}
    telling = {"red": [seen[np.argmax(of["a"] != of["b"])]] * 40}
    first = model.predict(telling, BEGIN)
    assert len(set(first["action"]["red"])) == 2
    second = model.predict({"blue": telling["red"]}, {"state": first["state"]})
    assert list(second["action"]["blue"]) == list(first["action"]["red"])
    with pytest.raises(ArgumentError, match="began with module="):
        model.predict(telling, {"state": first["state"], "module": "red=a"})


class Lengths(ConnectorV2):
    def recompute_output_observation_space(self, observation_space, action_space):
        return VECTOR

    def __call__(self, *, batch, episodes, **_):
        for episode in self.single_agent_episode_iterator(episodes):
            seen = episode.get_observations(-1)
            numbers = np.float32([len(seen["word"]), len(seen["cards"]), sum(seen["cards"])])
            self.add_batch_item(batch, "obs", numbers, episode)
        return batch


def test_spaces_that_are_no_arrays(tmp_path):
    space = spaces.Dict(word=spaces.Text(9), cards=spaces.Sequence(spaces.Discrete(3)))
    checkpoint = save(
        through(ppo(Diary, {"observations": space} | LEVERS), Lengths), tmp_path / "c"
    )
    policy, model = load_model(checkpoint), model_of(checkpoint)
    rows = [{"word": "go", "cards": (1, 2, 2)}, {"word": "stop", "cards": ()}]
    reply = post(model, {"inputs": {"word": ["go", "stop"], "cards": [[1, 2, 2], []]}})
    np.testing.assert_allclose(reply, [policy.predict(row)[0] for row in rows], atol=1e-5)
    with pytest.raises(ArgumentError, match=r"value 1\.5"):
        post(model, {"inputs": {"word": ["go"], "cards": [[1.5]]}})


@pytest.mark.slow
def test_a_policy_that_was_learned_without_an_env(ray_session, tmp_path):
    seen = np.random.default_rng(0).uniform(-5, 5, (32, 3)).astype(np.float32)
    steps = {"eps_id": list(map(str, range(32))), "obs": seen.tolist(), "new_obs": seen.tolist()}
    ends = {"actions": 0, "rewards": 1.0, "terminateds": True, "truncateds": False}
    pd.DataFrame(steps | ends).to_parquet("steps.parquet")
    config = BCConfig().environment(observation_space=VECTOR, action_space=spaces.Discrete(4))
    config.offline_data(input_=[str(tmp_path / "steps.parquet")], dataset_num_iters_per_learner=1)
    checkpoint = save(config, tmp_path / "cloned")
    module = RLModule.from_checkpoint(checkpoint / "learner_group/learner/rl_module/default_policy")
    logits = module.forward_inference({"obs": torch.from_numpy(seen)})["action_dist_inputs"]
    model = model_of(checkpoint)
    assert model.metadata.signature.inputs.inputs[0].shape == (-1, 3)
    assert post(model, {"inputs": seen.tolist()}) == logits.argmax(-1).tolist()
    # This is the signature that c0fba49 gave it.
    model.metadata.signature = mlflow.models.infer_signature(*[pd.DataFrame({"input": [""]})] * 2)
    assert post(model, {"inputs": seen.tolist()}) == logits.argmax(-1).tolist()


def test_a_recurrent_version_of_c0fba49_does_not_begin_an_episode_by_default():
    """That commit saved it, and the steps are those of RLlib's runner. Never regenerate it."""
    shutil.unpack_archive(ROOT / "tests/data/model_format_1_recurrent.zip")
    steps = json.loads(Path("steps.json").read_text())
    model = mlflow.pyfunc.load_model("model")
    assert {p.name: p.default for p in model.metadata.get_params_schema()}["episode_start"] is True
    with pytest.raises(ArgumentError, match="neither episode_start"):
        model.predict([steps[0][0]])
    diary = [(not n, np.array(seen), 0, np.array(action)) for n, (seen, action) in enumerate(steps)]
    play(lambda request: post(model, request), [diary])


OWN_MODULE = """
import pettingzoo
from ray.rllib.algorithms.ppo.torch.default_ppo_torch_rl_module import DefaultPPOTorchRLModule

class Own(DefaultPPOTorchRLModule): pass
"""


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_two_workers_serve_a_version_with_packed_code_and_refuse_with_400(project, store, tmp_path):
    """With ENV_MANAGER=virtualenv, MLflow builds its environment. That takes pyenv, and minutes."""
    project.write(f"{project.name}/own.py", OWN_MODULE)
    project.show()
    space = spaces.Dict(at=VECTOR, cell=spaces.Discrete(5))
    config = ppo(Diary, {"observations": space} | LEVERS, use_lstm=True, max_seq_len=4)
    config.rl_module(rl_module_spec=RLModuleSpec(import_module(f"{project.name}.own").Own))
    diary, _ = train_and_watch(through(config, FlattenObservations), tmp_path / "checkpoint")
    log_model(tmp_path / "checkpoint", registered_model_name="served", tracking_uri=store)
    shutil.rmtree(project.folder)
    url, log = f"http://127.0.0.1:{(port := free_port())}", tmp_path / "serve.log"
    command = f"-m mlflow models serve -m models:/served/1 -h 127.0.0.1 -p {port} -w 2"
    command += f" --env-manager {os.environ.get('ENV_MANAGER', 'local')}"

    def send(request):
        return requests.post(
            f"{url}/invocations",
            data=json.dumps(request),
            headers={"Content-Type": "application/json"},
        )

    def client(episode):
        play(lambda request: send(request).json()["predictions"], [episode])

    def are_both_up():
        return log.read_text().count("startup complete") == 2

    env = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": str(ROOT / "tests/support/startup"),
        "MLFLOW_TRACKING_URI": store,
    }
    with running([sys.executable, *command.split()], log, are_both_up, env=env):
        with ThreadPoolExecutor(6) as clients:
            list(clients.map(client, [diary[n * STEPS :][:STEPS] for n in range(3)] * 2))
        good = {name: [value] for name, value in named(diary[0][1]).items()}
        refusal = send({"inputs": good})
        assert refusal.status_code == 400
        example = json.loads(refusal.json()["message"].rpartition("begins an episode: ")[2])
        assert_same(send(example).json()["predictions"]["action"][0], list(taken(diary)[0]))
        for name, value in (
            ("cell", 3.7),
            ("cell", -1),
            ("at", [0, None, 0]),
            ("at", [np.nan] * 3),
        ):
            for form in (
                {"inputs": good | {name: [value]}},
                {"dataframe_records": [named(diary[0][1]) | {name: value}]},
            ):
                refusal = send(form | {"params": BEGIN})
                assert refusal.status_code == 400
                assert f"observation['{name}'] in row 0" in refusal.json()["message"]
