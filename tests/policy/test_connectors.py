"""A user's connector gets all that it uses, or the step is refused, in `predict` and in pyfunc."""

import copy
import threading

import mlflow
import numpy as np
import pytest
import torch
from ray.rllib.connectors.env_to_module.observation_preprocessor import (
    MultiAgentObservationPreprocessor,
    SingleAgentObservationPreprocessor,
)

from rl_tracking import ArgumentError, load_model, save_model
from tests.support.acting_cases import LEVERS, assert_same, through
from tests.support.acting_checkpoints import ppo, save
from tests.support.acting_envs import Diary, Rewriting, TeamDiary, module_of

pytestmark = pytest.mark.oldest
SEEN = np.float32([0.1, 0.2, 0.3])
ALARM = np.float32([9, 0, 0])  # Beyond the space, so no sample has it
BEGIN = {"episode_start": True}


class Ruled(Rewriting):
    def rewritten(self, episode):
        return np.float32(self.rule(episode, episode.get_observations(-1)))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("connectors")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Ruled, "rule", lambda _, episode, seen: seen, raising=False)
        checkpoint = save(through(ppo(Diary, LEVERS), Ruled), folder / "checkpoint")
        save_model(checkpoint, folder / "model", save_code=False)
    return folder / "model"


@pytest.fixture
def load(folder, monkeypatch):
    """From a connector's rule to its policy, its pyfunc, and the action for what a rule gives."""

    def load(rule):
        monkeypatch.setattr(Ruled, "rule", rule, raising=False)
        policy = load_model(folder)

        def action_for(seen):
            outputs = policy.module.forward_inference({"obs": torch.tensor(np.float32([seen]))})
            mean, box = outputs["action_dist_inputs"][0, :2].detach().numpy(), LEVERS["actions"]
            return box.low + (mean.clip(-1, 1) + 1) * (box.high - box.low) / 2

        return policy, mlflow.pyfunc.load_model(folder), action_for

    return load


def smooth(self, episode, seen):
    self.mean = (getattr(self, "mean", seen) + seen) / 2
    return self.mean


def latch(self, episode, seen):
    if seen[0] > 8:
        self.sign = -1
    return seen * getattr(self, "sign", 1)


@pytest.mark.parametrize(
    "rule",
    [
        lambda _, e, seen: -seen if e.t >= 300 else seen,
        lambda _, e, seen: -seen if len(e) >= 300 else seen,
        lambda _, e, seen: -seen if e.get_rewards(-1, fill=0.0) < -50 else seen,
        lambda _, e, seen: -seen if e.get_actions(-1, fill=0.0)[0] > 99 else seen,
        lambda _, e, seen: -seen if e.get_observations(-2, fill=0.0)[0] > 99 else seen,
        lambda _, e, seen: -seen if e.observations[0][0] > 99 else seen,
        lambda _, e, seen: -seen if e.custom_data.get("alarm") else seen,
        lambda _, e, seen: -seen if "alarm" in e.extra_model_outputs else seen,
        lambda _, e, seen: -seen if copy.deepcopy(e).t > 300 else seen,
        smooth,
    ],
)
def test_any_use_of_the_past_is_memory(load, rule):
    policy, model, _ = load(rule)
    with pytest.raises(ArgumentError, match="has memory"):
        model.predict([SEEN], {"info": {}})
    with pytest.raises(ArgumentError, match="has memory"):
        policy.predict(SEEN, episode_start=False, info={})


@pytest.mark.parametrize(
    "rule",
    [
        lambda _, e, seen: -seen,
        lambda _, e, seen: -e.observations[-1],
        lambda _, e, seen: -e.get_observations(indices=[-1])[0],
    ],
)
def test_the_latest_observation_is_no_memory(load, rule):
    policy, model, action_for = load(rule)
    assert_same(model.predict([SEEN])[0], action_for(-SEEN))
    assert_same(policy.predict(SEEN, episode_start=False)[0], action_for(-SEEN))


class Halved(SingleAgentObservationPreprocessor):
    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        self.lock = threading.Lock()  # It cannot be copied.

    def preprocess(self, observation, episode):
        return observation / 2


class AllHalved(MultiAgentObservationPreprocessor):
    def preprocess(self, observations, episode):
        return {agent: seen / 2 for agent, seen in observations.items()}


def test_rllibs_base_classes_have_no_memory(tmp_path):
    team = ppo(TeamDiary).multi_agent(policies={"warm", "cold"}, policy_mapping_fn=module_of)
    for config, seen in (
        (through(ppo(Diary), Halved), SEEN),
        (through(team, AllHalved), {"red": SEEN}),
    ):
        policy = load_model(save(config, tmp_path / type(seen).__name__))
        assert policy.predict(seen, episode_start=False)[0] == policy.predict(seen)[0]


def test_a_missing_info_is_refused(load):
    policy, model, action_for = load(lambda _, e, seen: seen * e.get_infos(-1).get("gain", 1))
    for act in (
        lambda **info: policy.predict(SEEN, **info)[0],
        lambda **info: model.predict([SEEN], BEGIN | info)["action"][0],
    ):
        with pytest.raises(ArgumentError, match="`info`"):
            act()
        assert_same(act(info={}), action_for(SEEN))
        assert_same(act(info={"gain": 3}), action_for(3 * SEEN))


@pytest.mark.parametrize("least", [-9, 8], ids=["always", "rarely"])
def test_a_missing_reward_is_refused(load, least):
    def rule(_, e, seen):
        return seen + e.get_rewards(-1) if len(e) and seen[0] > least else seen

    policy, model, action_for = load(rule)
    with pytest.raises(ArgumentError, match="`reward`"):
        policy.predict(ALARM, policy.predict(SEEN)[1])
    assert_same(policy.predict(ALARM, policy.predict(SEEN)[1], reward=-8)[0], action_for(ALARM - 8))
    params = {"state": model.predict([SEEN], BEGIN)["state"]}
    with pytest.raises(ArgumentError, match="`reward`"):
        model.predict([ALARM], params)
    assert_same(model.predict([ALARM], params | {"reward": -8})["action"][0], action_for(ALARM - 8))


def test_each_state_has_its_own_connector(load):
    policy, _, action_for = load(smooth)
    starts = np.float32([[1, 1, 1], [-1, 0, 1]])
    states = [policy.predict(start)[1] for start in starts]
    for start, state in zip(starts, states, strict=True):
        for each in (copy.deepcopy(state), state):
            assert_same(policy.predict(SEEN, each)[0], action_for((start + SEEN) / 2))
    actions, _ = policy.predict([SEEN, SEEN], policy.predict(starts)[1])
    assert_same(list(actions), [action_for((start + SEEN) / 2) for start in starts])


def test_a_memory_that_only_a_rare_observation_shows(load):
    policy, model, action_for = load(latch)
    calm, alarmed = policy.predict(SEEN)[1], policy.predict(ALARM)[1]
    assert_same(policy.predict(SEEN, calm)[0], action_for(SEEN))
    assert_same(policy.predict(SEEN, alarmed)[0], action_for(-SEEN))
    with pytest.raises(ArgumentError, match="rows of this batch"):
        load(latch)[0].predict([ALARM, SEEN])

    assert_same(model.predict([SEEN])[0], action_for(SEEN))
    with pytest.raises(ArgumentError, match=r'has memory.*"state": \[null\]'):
        model.predict([ALARM])
    state = model.predict([ALARM], BEGIN | {"state": [None]})["state"]
    other_worker = load(latch)[1]
    assert_same(other_worker.predict([SEEN], {"state": state})["action"][0], action_for(-SEEN))
