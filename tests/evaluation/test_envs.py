"""Which env is played and how, in this process."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from ray import tune
from ray.rllib.env.multi_agent_env import MultiAgentEnv

from rl_tracking import ArgumentError, evaluate_checkpoints, instrument
from rl_tracking.evaluation._options import EvaluationOptions
from rl_tracking.evaluation._watching import play
from tests.support import acting_envs
from tests.support.acting_checkpoints import ppo, save, team
from tests.support.acting_envs import STEPS, Diary, Signs
from tests.support.known_envs import sharing_a_module


@pytest.fixture
def perfect(players, tmp_path):
    return players.skilled(tmp_path / "perfect", 1.0)


def episodes(checkpoint, env=None, **options):
    return list(play(checkpoint, env, EvaluationOptions.of(**options), range(3), None, False))


def returns(*arguments, **options):
    return [episode.total_reward for episode in episodes(*arguments, **options)]


def keyword_signs(pay=1, render_mode=None):
    return Signs({"pay": pay, "steps": 4})


def test_env_config_overrides_only_its_own_keys(perfect):
    assert returns(perfect, env_config={"pay": 3}) == [30] * 3


@pytest.mark.oldest
def test_an_id_a_class_a_factory_or_an_import_path_overrides_the_env(perfect, monkeypatch):
    class Short(Signs):
        def __init__(self, config):
            super().__init__({"steps": 4, **config})

    monkeypatch.setitem(gym.registry, "S-v0", gym.envs.registration.EnvSpec("S-v0", keyword_signs))
    tune.register_env("short-signs", Short)
    for env in (Short, "short-signs", "S-v0", keyword_signs, f"{Signs.__module__}:Signs"):
        assert returns(perfect, env, env_config={"pay": 2, **_steps_for(env)}) == [8] * 3
    assert returns(perfect, lambda: Short({})) == [4] * 3


def _steps_for(env):
    return {"steps": 4} if isinstance(env, str) and ":" in env else {}


def test_an_env_that_is_not_known_here_is_asked_for(perfect, monkeypatch):
    monkeypatch.delattr(acting_envs, "Signs")
    with pytest.raises(ArgumentError, match=r"acting_envs\.Signs.*pass env="):
        returns(perfect)


def test_an_env_class_from_the_training_script_travels_in_the_checkpoint(no_cluster, tmp_path):
    class Local(Signs):
        def step(self, action):
            return super().step(action % 2)

    checkpoint = save(ppo(Local, {"steps": 6}), tmp_path / "local")
    assert [episode.length for episode in episodes(checkpoint)] == [6] * 3


def test_an_env_that_does_not_fit_says_how(perfect, players):
    with pytest.raises(ArgumentError, match=r"Discrete\(2\).*Discrete\(7\)"):
        returns(perfect, "CartPole-v1")
    with pytest.raises(ArgumentError, match="must be a MultiAgentEnv"):
        returns(players.team(), "CartPole-v1")
    with pytest.raises(ArgumentError, match=r"episode_metrics\['bad'\] failed: ZeroDivision"):
        returns(perfect, episode_metrics={"bad": lambda episode: 1 / 0})


def test_the_cap_cuts_episodes_and_says_so(perfect):
    (*_, cut), (*_, whole) = (episodes(perfect, max_episode_steps=cap) for cap in (4, 10))
    assert (cut.length, cut.capped, whole.length, whole.capped) == (4, True, 10, False)


def test_turns_are_played_and_metrics_see_raw_observations_and_env_actions(no_cluster, tmp_path):
    checkpoint = save(team(turns=True), tmp_path / "turns", train=True)
    metrics = {
        "seen": lambda episode: np.min(episode.agent_episodes["blue"].get_observations()),
        "pulled": lambda episode: np.min(episode.agent_episodes["blue"].get_actions()),
    }
    episode, *_ = episodes(checkpoint, episode_metrics=metrics)
    assert (episode.length, episode.agent_returns["blue"]) == (STEPS, 10 * STEPS / 3)
    assert episode.metrics["seen"] >= 995 and episode.metrics["pulled"] >= 10
    assert episodes(checkpoint, max_episode_steps=4)[0].capped


@pytest.mark.parametrize("actions", [spaces.Discrete(4), spaces.Box(10, 20, (2,))])
@pytest.mark.parametrize("deterministic", [True, False])
def test_the_shortcut_and_the_connectors_give_the_same_actions(no_cluster, actions, deterministic):
    checkpoint = save(ppo(Diary, {"actions": actions}), Path("plain").absolute())
    envs = []

    def make():
        envs.append(Diary({"actions": actions}))
        return envs[-1]

    episodes(checkpoint, make, deterministic=deterministic)
    episodes(checkpoint, make, deterministic=deterministic, episode_metrics={"length": len})
    shortcut, connectors = ([action for *_, action in env.entries] for env in envs)
    assert len(shortcut) >= STEPS
    np.testing.assert_array_equal(shortcut, connectors)


class Thrifty(gym.Env):
    """Reuses its observation, reward and info, and spoils its action and its config."""

    observation_space = spaces.Box(0, 9, (1,), np.float32)
    action_space = spaces.Box(1, 2, (1,), np.float32)

    def __init__(self, config):
        self.tip = config["tips"].pop() if config.get("pops") else 5
        self.now, self.pay, self.info = np.zeros(1, "f"), np.zeros(()), {"trail": []}

    def reset(self, *, seed=None, options=None):
        self.now[0] = self.info["time"] = 0
        self.info["trail"].clear()
        return self.now, self.info

    def step(self, action):
        action *= -1
        self.now += 1
        self.pay[()] = self.now[0] + self.tip
        self.info["time"] += 1
        self.info["trail"].append(0)
        return self.now, self.pay, self.now[0] == 3, False, self.info


class ThriftyTeam(MultiAgentEnv):
    def __init__(self, config):
        super().__init__()
        self.agents = self.possible_agents = ["solo"]
        self.inner, self.dicts = Thrifty(config), [{} for _ in range(5)]
        self.observation_spaces = {"solo": Thrifty.observation_space}
        self.action_spaces = {"solo": Thrifty.action_space}

    def reset(self, *, seed=None, options=None):
        return tuple({"solo": value} for value in self.inner.reset())

    def step(self, actions):
        observation, pay, *rest = self.inner.step(actions["solo"])
        for reused, value in zip(self.dicts, (observation, float(pay), *rest), strict=True):
            reused["solo"] = value
        self.dicts[2]["__all__"], self.dicts[3]["__all__"] = rest[:2]
        return tuple(self.dicts)


def own(episode):
    return getattr(episode, "agent_episodes", {"solo": episode})["solo"]


WITNESSES = {
    "seen": lambda episode: np.sum(own(episode).get_observations()),
    "paid": lambda episode: own(episode).get_return(),
    "forwards": lambda episode: np.min(own(episode).get_actions()) >= 1,
    "times": lambda episode: sum(info["time"] for info in own(episode).get_infos()),
    "trails": lambda episode: sum(len(info["trail"]) for info in own(episode).get_infos()),
}


@pytest.mark.parametrize("env", [Thrifty, ThriftyTeam])
def test_metrics_see_what_training_sees_whatever_the_env_reuses(no_cluster, tmp_path, env):
    config = instrument(ppo(env), episode_metrics=WITNESSES)
    algo = (sharing_a_module(config) if env is ThriftyTeam else config).build_algo()
    trained = algo.train()["env_runners"]["custom_metrics"]
    algo.save_to_path(tmp_path / "checkpoint")
    algo.stop()
    truth = {"seen": 6, "paid": 21, "forwards": 1, "times": 6, "trails": 6}
    assert {name: trained[f"{name}_mean"] for name in truth} == truth
    config = {"pops": True, "tips": [1, 5]}
    played = episodes(tmp_path / "checkpoint", episode_metrics=WITNESSES, env_config=config)
    assert [episode.metrics for episode in played] == [truth] * 3


def test_a_factory_with_only_one_env_plays_its_episodes_in_turn(players, tmp_path, local_worker):
    checkpoint, only = players.skilled(tmp_path / "fair", 0.7), Signs({})
    board = evaluate_checkpoints(checkpoint, lambda: only, episodes=3, batch_size=3)
    assert list(board.episodes_to_pandas()["return"]) == returns(checkpoint)
