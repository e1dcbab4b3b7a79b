"""What `predict` refuses, on the fast path and through RLlib's connectors."""

import copy
import pickle
import shutil

import numpy as np
import pytest
import torch
from gymnasium import spaces

from rl_tracking import ArgumentError, CheckpointError, load_model
from rl_tracking.evaluation import EvaluationOptions
from rl_tracking.evaluation._playing import Playing
from rl_tracking.evaluation.episodes._env_groups import SeparateEnvs
from rl_tracking.policy import Policy
from rl_tracking.runtime import stack
from tests.support.acting_cases import NOT_HELD, assert_same, taken
from tests.support.acting_checkpoints import WEIGHTS, trained_on
from tests.support.acting_envs import Diary


def both_paths(policy):
    return policy, Policy(policy._inference.through_connectors())


@pytest.mark.parametrize(("key", "value"), NOT_HELD)
def test_a_value_that_its_space_cannot_hold_is_named(trained, key, value):
    fast, diary, _ = trained("every space")
    good = diary[0][1]
    bad = good | {key: value}
    columns = {name: [good[name], bad[name]] for name in good}
    for policy in both_paths(fast):
        with pytest.raises(ArgumentError, match=rf"observation\['{key}'\] (has the value|is None)"):
            policy.predict(bad)
        for batch in ([good, bad], columns):
            with pytest.raises(ArgumentError, match=rf"observation\['{key}'\] in row 1 "):
                policy.predict(batch)


def test_whole_numbers_of_any_type_and_floats_beyond_the_bounds_pass(trained):
    fast, diary, _ = trained("every space")
    seen = stack(fast.observation_space, [observation for _, observation, *_ in diary])
    floats = {key: np.float64(column) for key, column in seen.items()}
    for policy in both_paths(fast):
        assert_same(policy.predict(floats)[0], stack(fast.action_space, taken(diary)))
        assert policy.predict(diary[0][1] | {"age": -1e6})[0] in fast.action_space


def test_a_nan_in_a_large_batch_or_of_an_agent_is_named(trained):
    seen = np.zeros((99, 3))
    seen[70, 1] = np.nan
    with pytest.raises(ArgumentError, match="observation in row 70 has the value nan"):
        trained("ppo")[0].predict(seen)
    team = trained("multi-agent")[0]
    for batch in ({"rose": seen}, [{"rose": row} for row in seen]):
        with pytest.raises(ArgumentError, match=r"observation\['rose'\] in row 70 has"):
            team.predict(batch)


@pytest.mark.parametrize("name", ["a long past", "multi-agent past"])
def test_a_missing_or_nan_reward_is_refused_and_the_episode_goes_on(trained, name):
    fast, diary, _ = trained(name)
    nan = {"red": np.nan} if fast.is_multi_agent else np.nan
    for policy in both_paths(fast):
        _, state = policy.predict(diary[0][1])
        for _, observation, reward, expected in diary[1:9]:
            with pytest.raises(ArgumentError, match="reads its past rewards"):
                policy.predict(observation, state)
            with pytest.raises(ArgumentError, match=r"reward.* in row 0 is nan"):
                policy.predict(observation, state, reward=nan)
            action, state = policy.predict(observation, state, reward=reward)
            assert action == expected


def test_a_nan_state_is_named(trained):
    policy = trained("lstm")[0]
    _, state = policy.predict(np.zeros(3))
    state.arrays[0][:] = np.nan
    with pytest.raises(ArgumentError, match="state has NaN"):
        policy.predict(np.zeros(3), state)


@pytest.mark.parametrize("name", ["ppo", "sac", "scaled actions"])
def test_infinite_inputs_give_no_nan_action(trained, name):
    for policy in both_paths(trained(name)[0]):
        with pytest.raises(CheckpointError, match="computes NaN"):
            policy.predict([[np.inf, np.inf, np.inf], [np.inf, -np.inf, np.inf]])


@pytest.mark.parametrize("name", ["ppo", "dqn", "scaled actions"])
def test_nan_weights_give_no_action(recorded, tmp_path, name):
    checkpoint = shutil.copytree(recorded(name)[0], tmp_path / "diverged")
    weights = pickle.loads((checkpoint / WEIGHTS).read_bytes())
    (checkpoint / WEIGHTS).write_bytes(pickle.dumps({k: v * np.nan for k, v in weights.items()}))
    for policy in both_paths(load_model(checkpoint)):
        with pytest.raises(CheckpointError, match="diverged"):
            policy.predict(np.zeros(3))


def test_evaluation_plays_an_env_that_leaves_its_space_as_rllib_does(trained):
    """A runner casts to the space's dtype, so -0.5 is 0, and -1 counts from the end."""
    fast = trained("discrete observations")[0]
    actions = copy.deepcopy(fast.action_space)
    env = Diary({"observations": spaces.Box(-1.9, 8.9, ()), "actions": actions})
    for policy in both_paths(fast):
        group, env.entries = SeparateEnvs([env], close=lambda: None), []
        playing = Playing(policy._inference, group, EvaluationOptions(opening_moves=0))
        assert len(list(playing.play(group, range(3), slots=1))) == 3
        cells = [int(observation) % 9 for _, observation, *_ in env.entries]
        assert_same(taken(env.entries), list(fast.predict(cells)[0]))


@pytest.mark.parametrize("name", ["lstm", "trail", "multi-agent turns with lstm"])
def test_only_its_own_state_goes_on_with_an_episode(recorded, tmp_path, name):
    checkpoint, diary, _ = recorded(name)
    later = trained_on(checkpoint, tmp_path / "later")
    (_, first, _, begun), (_, second, reward, expected) = diary[:2]
    policy, foreign = load_model(checkpoint), load_model(later).predict(first)[1]
    for state, start in ((None, False), (foreign, None)):
        with pytest.raises(ArgumentError, match="has memory"):
            policy.predict(second, state, start, reward=reward)
    assert_same(policy.predict(first, foreign, True)[0], begun)
    state = load_model(checkpoint).predict(first)[1]
    assert_same(policy.predict(second, state, False, reward=reward)[0], expected)


@pytest.mark.parametrize("name", ["ppo", "multi-agent"])
def test_a_policy_without_memory_goes_on_without_a_state(trained, name):
    policy, diary, _ = trained(name)
    assert_same(policy.predict(diary[1][1], episode_start=False)[0], diary[1][3])


def test_a_tensor_that_requires_grad_is_named(trained):
    for policy in both_paths(trained("ppo")[0]):
        with pytest.raises(ArgumentError, match=r"observation.*detach"):
            policy.predict(torch.zeros(3, requires_grad=True))
        with pytest.raises(ArgumentError, match="reward"):
            policy.predict(np.zeros(3), reward=torch.zeros((), requires_grad=True))
