"""A loaded policy against the actions that RLlib's own env runner gave the env."""

import copy
import shutil

import numpy as np
import pytest
import torch
import tree

from rl_tracking.policy import Policy, _history, load_policy
from rl_tracking.runtime import stack
from tests.support.acting_cases import CASES
from tests.support.acting_checkpoints import WEIGHTS
from tests.support.acting_envs import STEPS

OLDEST = ("ppo", "filter", "lstm", "multi-agent", "stacked frames", "a long past")


@pytest.fixture(scope="module")
def trained(ray_session, tmp_path_factory):
    """From a case's name to its loaded policy, and RLlib's greedy and sampled steps."""
    known = {}

    def get(name):
        if name not in known:
            known[name] = _train(CASES[name](), tmp_path_factory.mktemp("checkpoint"))
        return known[name]

    return get


def _train(config, folder):
    algo = config.build_algo()
    algo.train()
    algo.save_to_path(folder)
    runner = algo.env_runner
    # IMPALA and APPO go on learning on a thread, so the saved weights are the only fixed ones.
    saved = (folder / WEIGHTS).parent
    runner.module.restore_from_path(saved.parent if config.is_multi_agent else saved)
    for connector in runner._env_to_module.connectors:
        connector._update_stats = False
    env, diaries = runner.env.unwrapped.envs[0].unwrapped, []
    for explore in (False, True):
        env.entries = []
        torch.manual_seed(7)
        runner.sample(num_episodes=3 - 2 * explore, explore=explore)
        diaries.append(env.entries)
    algo.stop()
    policy = load_policy(folder)
    shutil.rmtree(folder)
    return policy, *diaries


def replay(policy, diary, deterministic=True):
    state, actions = None, []
    for start, observation, reward, _ in diary:
        action, state = policy.predict(observation, state, start, deterministic, reward=reward)
        actions.append(action)
    return actions


def assert_same(actions, expected):
    tree.map_structure(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), actions, expected)


def taken(diary):
    return [action for *_, action in diary]


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.oldest] * (name in OLDEST)) for name in CASES],
)
def test_greedy_actions_are_rllibs(trained, name):
    policy, diary, _ = trained(name)
    assert len(diary) == 3 * STEPS
    assert len({str(action) for action in taken(diary)}) > 1
    assert_same(replay(policy, diary), taken(diary))


@pytest.mark.parametrize("name", ["ppo", "dqn", "sac", "scaled actions", "filter", "lstm"])
def test_sampled_actions_are_rllibs(trained, name):
    policy, _, diary = trained(name)
    torch.manual_seed(7)
    sampled = replay(policy, diary, deterministic=False)
    assert_same(sampled, taken(diary))
    assert str(sampled) != str(replay(policy, diary))


def test_the_filter_stays_frozen(trained):
    policy, diary, _ = trained("filter")
    policy.predict(np.full((500, 3), -1000.0))
    assert_same(replay(policy, diary), taken(diary))


@pytest.mark.parametrize("name", ["ppo", "dict spaces", "discrete observations", "multi-agent"])
def test_a_batch_gets_each_rows_action(trained, name):
    policy, diary, _ = trained(name)
    batch = stack(policy.observation_space, [observation for _, observation, *_ in diary])
    assert_same(policy.predict(batch)[0], stack(policy.action_space, taken(diary)))


def test_a_list_of_multi_agent_observations_gets_a_list(trained):
    policy, diary, _ = trained("multi-agent")
    actions, _ = policy.predict([observation for _, observation, *_ in diary])
    assert_same(actions, taken(diary))


def test_each_row_of_a_recurrent_batch_restarts_on_its_own(trained):
    policy, diary, _ = trained("lstm")
    rows = diary[: 2 * STEPS], diary[:5] + diary[STEPS : 3 * STEPS - 5]
    state = None
    for steps in zip(*rows, strict=True):
        starts, observations, _, expected = zip(*steps, strict=True)
        actions, state = policy.predict(np.array(observations), state, np.array(starts))
        assert_same(list(actions), list(expected))


def test_the_state_carries_the_memory_and_can_be_copied(trained):
    policy, diary, _ = trained("lstm")
    (_, first, *_), (_, second, _, expected) = diary[:2]
    _, state = policy.predict(first)
    branch = copy.deepcopy(state)
    assert_same(policy.predict(second, state)[0], expected)
    assert_same(policy.predict(second, branch)[0], expected)
    assert not np.allclose(policy.predict(second)[0], expected)


def test_a_policy_without_memory_has_no_state(trained):
    policy, diary, _ = trained("filter")
    assert policy.predict(diary[0][1])[1] is None


@pytest.mark.parametrize(
    "name", ["lstm", "past actions and rewards", "multi-agent turns with lstm"]
)
def test_an_endless_episode_is_cut_without_changing_actions(trained, name, monkeypatch):
    monkeypatch.setattr(_history, "_STEPS_KEPT", 4)
    fast, diary, _ = trained(name)
    policy = Policy(fast._inference.through_connectors())
    assert_same(replay(policy, diary), taken(diary))
    state = None
    for _, observation, *_ in diary:
        _, state = policy.predict(observation, state)
    assert len(state.histories[0].episode) < 4


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("ppo", [np.zeros(4)], r"shape \(4,\); the policy takes \(3,\)"),
        ("ppo", [(np.zeros(3), {})], r"reset\(\) returns"),
        ("ppo", [np.zeros((0, 3))], "empty"),
        ("ppo", [np.zeros((2, 3)), None, [True] * 3], "episode_start has 3 entries for 2"),
        ("lstm", [np.zeros(3), "state"], "what predict"),
        ("dict spaces", [{"at": np.zeros(3)}], r"observation\['more'\]\[0\], which is missing"),
        ("multi-agent", [{"green": np.zeros(3)}], "'red'.*got .'green'"),
        ("multi-agent", [np.zeros(3)], "dict by agent id"),
    ],
)
def test_bad_input_says_what_is_expected(trained, name, arguments, message):
    with pytest.raises(ValueError, match=message):
        trained(name)[0].predict(*arguments)
