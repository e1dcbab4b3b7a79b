"""A loaded policy against the actions that RLlib's own env runner gave the env."""

import copy
import pickle

import numpy as np
import pytest
import torch
import tree

from rl_tracking import ArgumentError
from rl_tracking.evaluation import EvaluationOptions
from rl_tracking.evaluation._playing import Playing
from rl_tracking.evaluation.episodes._env_groups import SeparateEnvs
from rl_tracking.policy import Policy, _history, load_inference, load_policy
from rl_tracking.runtime import stack
from tests.support.acting_cases import (
    CASES,
    NEED_RAY,
    OF_OTHER_PRECISION,
    assert_same,
    replay,
    taken,
)
from tests.support.acting_envs import STEPS

OLDEST = ("filter", "multi-agent", "stacked frames", "a long past")
LOCAL = [name for name in CASES if name not in NEED_RAY]


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=pytest.mark.oldest) if n in OLDEST else n for n in LOCAL]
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


def slowly(policy):
    return Policy(policy._inference.through_connectors())


@pytest.mark.parametrize("name", [name for name in LOCAL if "multi-agent" not in name])
def test_the_fast_path_gives_the_connectors_very_bits(trained, name):
    """In batches whose rows restart on their own, and get rewards with first observations too."""
    fast, diary, _ = trained(name)
    assert fast._inference.is_fast == (name not in ("filter subclass", "half", "trail"))
    slow, chance, states = slowly(fast), np.random.default_rng(0), [None, None]
    for step in range(10):
        seen = stack(fast.observation_space, [diary[row][1] for row in chance.choice(36, 3)])
        starts, rewards = chance.random(3) < (0.2 if step else 1), chance.normal(0, 3, 3)
        actions, states = zip(
            *(
                p.predict(seen, s, starts, reward=rewards)
                for p, s in zip((fast, slow), states, strict=True)
            ),
            strict=True,
        )
        tree.map_structure(np.testing.assert_array_equal, *actions)
        assert tree.map_structure(lambda rows: rows[0], actions[0]) in fast.action_space
    assert (states[0] is None) == (states[1] is None)


@pytest.mark.parametrize("name", NEED_RAY)
def test_both_hold_for_the_asynchronous_algorithms(ray_session, trained, name):
    test_greedy_actions_are_rllibs(trained, name)
    test_the_fast_path_gives_the_connectors_very_bits(trained, name)


@pytest.mark.parametrize(
    "name",
    [
        "filter",
        "a long past",
        "stacked frames",
        "every space",
        *(n for n in CASES if "multi" in n and "trails" not in n),
    ],
)
def test_evaluation_plays_the_same_episodes_on_the_fast_path(trained, name):
    fast, played = trained(name)[0]._inference, []
    assert fast.is_fast
    config = CASES[name]()
    for inference in (fast, fast.through_connectors()):
        envs = [config.env(copy.deepcopy(config.env_config)) for _ in range(3)]
        group = SeparateEnvs(envs, close=lambda: None)
        playing = Playing(inference, group, EvaluationOptions(opening_moves=0))
        assert len(list(playing.play(group, range(3), slots=3))) == 3
        played.append([taken(env.entries) for env in envs])
    assert [len(actions) for actions in played[0]] == [STEPS] * 3
    assert_same(*played)


@pytest.mark.parametrize("name", OF_OTHER_PRECISION)
def test_evaluation_plays_a_module_of_another_precision(recorded, name):
    checkpoint, diary, _ = recorded(name)
    config = CASES[name]()
    env = config.env(copy.deepcopy(config.env_config))
    seen = iter([observation for _, observation, *_ in diary[: STEPS + 1]])
    env.observation_space = copy.deepcopy(env.observation_space)
    env.observation_space.sample = lambda: next(seen)
    group = SeparateEnvs([env], close=lambda: None)
    playing = Playing(load_inference(checkpoint), group, EvaluationOptions(opening_moves=0))
    assert len(list(playing.play(group, range(1), slots=1))) == 1
    assert_same(taken(env.entries), taken(diary[:STEPS]))


def test_a_policy_and_its_state_can_be_pickled(trained):
    policy, diary, _ = trained("a long past")
    _, state = policy.predict(diary[0][1])
    policy, state = pickle.loads(pickle.dumps((policy, state)))
    assert policy.predict(diary[1][1], state, reward=diary[1][2])[0] == diary[1][3]


def test_a_state_is_advanced_in_place_and_shares_nothing_with_the_caller(trained):
    policy, diary, _ = trained("stacked frames")
    buffer = diary[0][1].copy()  # An env may write each observation into one array.
    _, state = policy.predict(buffer)
    for _, observation, _, expected in diary[1:STEPS]:
        buffer[:] = observation
        assert_same(policy.predict(buffer, state)[0], expected)
    with pytest.raises(ArgumentError, match="what predict"):
        trained("lstm")[0].predict(np.zeros(3), state)


def test_the_filter_stays_frozen(trained):
    policy, diary, _ = trained("filter")
    policy.predict(np.full((500, 3), -1000.0))
    assert_same(replay(policy, diary), taken(diary))


@pytest.mark.parametrize("name", ["ppo", "dict spaces", "discrete observations", "multi-agent"])
def test_a_batch_gets_each_rows_action(trained, name):
    policy, diary, _ = trained(name)
    batch = stack(policy.observation_space, [observation for _, observation, *_ in diary])
    assert_same(policy.predict(batch)[0], stack(policy.action_space, taken(diary)))


def test_a_list_of_dict_observations_is_a_batch(trained):
    policy, diary, _ = trained("every space")
    rows = [observation for _, observation, *_ in diary]
    assert_same(policy.predict(rows)[0], stack(policy.action_space, taken(diary)))
    with pytest.raises(ArgumentError, match=r"observation\['grid'\] in row 1 has shape \(3,\)"):
        policy.predict([rows[0], rows[1] | {"grid": np.zeros(3)}])


def test_a_list_of_tuples_is_a_batch_and_a_list_of_parts_is_one_observation(trained):
    fast, diary, _ = trained("tuple")
    first, second = (observation for _, observation, *_ in diary[:2])
    for policy in (fast, slowly(fast)):
        assert_same(list(policy.predict([first, second])[0]), taken(diary[:2]))
        assert_same(policy.predict([tuple(part) for part in first])[0], diary[0][3])


def test_a_teams_rewards_may_be_none_and_come_by_agent(trained):
    policy, diary, _ = trained("multi-agent past")
    seen = diary[0][1]
    _, state = policy.predict(seen)
    paid_nothing = policy.predict(seen, copy.deepcopy(state), reward={"red": 0})[0]
    assert policy.predict(seen, state, reward={"red": None})[0] == paid_nothing
    with pytest.raises(ArgumentError, match="dict by agent id"):
        policy.predict(seen, state, reward=1.0)


def test_a_copy_of_a_filtered_team_acts_for_agents_that_have_not_acted_yet(recorded):
    checkpoint, diary, _ = recorded("multi-agent")
    assert_same(replay(copy.deepcopy(load_policy(checkpoint)), diary), taken(diary))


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
    policy = slowly(fast)
    assert_same(replay(policy, diary), taken(diary))
    state = None
    for _, observation, *_ in diary:
        _, state = policy.predict(observation, state, reward={} if policy.is_multi_agent else 0)
    assert len(state.histories[0].episode) < 4


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("ppo", [np.zeros(4)], r"shape \(4,\); the policy takes \(3,\)"),
        ("ppo", [(np.zeros(3), {})], r"reset\(\) returns"),
        ("ppo", [np.zeros((0, 3))], "empty"),
        ("ppo", [np.zeros((2, 3)), None, [True] * 3], "episode_start has 3 entries for 2"),
        ("discrete observations", [9], r"value 9, which Discrete\(9\) cannot hold"),
        ("lstm", [np.zeros(3), "state"], "what predict"),
        ("dict spaces", [{"at": np.zeros(3)}], r"observation\['more'\]\[0\], which is missing"),
        ("multi-agent", [{"green": np.zeros(3)}], "'red'.*got .'green'"),
        ("multi-agent", [np.zeros(3)], "dict by agent id"),
    ],
)
def test_bad_input_says_what_is_expected(trained, name, arguments, message):
    with pytest.raises(ValueError, match=message):
        trained(name)[0].predict(*arguments)
