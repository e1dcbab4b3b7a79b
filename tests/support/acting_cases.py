"""Configs for each kind of policy that can act, and the actions that RLlib's own runner takes."""

import pickle
import shutil
from functools import cache, partial

import numpy as np
import pytest
import torch
import tree
from gymnasium import spaces
from ray.rllib.algorithms.appo import APPOConfig
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.impala import IMPALAConfig
from ray.rllib.algorithms.sac import SACConfig
from ray.rllib.connectors.env_to_module import (
    FlattenObservations,
    MeanStdFilter,
    PrevActionsPrevRewards,
)
from ray.rllib.connectors.env_to_module.frame_stacking import FrameStackingEnvToModule
from ray.rllib.connectors.learner.frame_stacking import FrameStackingLearner
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.examples.rl_modules.classes.action_masking_rlm import ActionMaskingTorchRLModule

from rl_tracking.policy import load_policy
from tests.support.acting_checkpoints import WEIGHTS, ppo, small, team, with_ray_if_needed
from tests.support.acting_envs import (
    VECTOR,
    Converting,
    Diary,
    HandMade,
    Impatient,
    TeamDiary,
    TightFilter,
    ToHalf,
    Trail,
    TwoMemories,
    module_of,
)

LEVERS = {"actions": spaces.Box(np.float32([10, -1]), np.float32([20, 0]))}
OFFSET = {"observations": spaces.Box(995, 1005, (3,), np.float32)}
NESTED = spaces.Dict(at=VECTOR, more=spaces.Tuple([spaces.Discrete(3), VECTOR]))
MIXED = spaces.Dict(button=spaces.Discrete(3), lever=LEVERS["actions"])
HALF_BY_NOW = [[0, 1.0], [10, 0.5], [1000, 0.5], [1001, 0.0]]
LSTM = {"use_lstm": True, "lstm_cell_size": 8, "max_seq_len": 6}

DOUBLES = {"observations": spaces.Box(1e9, 1e9 + 1, (3,), np.float64)}
SCREEN = {"observations": spaces.Box(-1, 1, (6, 6, 1), np.float32)}
MASKED = spaces.Dict(observations=VECTOR, action_mask=spaces.Box(0, 1, (4,), np.int8))
# Its keys are not in the order in which RLlib flattens them.
JUMBLE = spaces.Dict(
    zone=spaces.Discrete(300),
    lamps=spaces.MultiBinary(2),
    dials=spaces.MultiDiscrete([2, 3]),
    tilt=spaces.Discrete(3, start=-1),
    grid=spaces.Box(-1, 1, (2, 2), np.float64),
    pixels=spaces.Box(0, 3, (2, 2, 1), np.uint8),
    age=spaces.Box(0, 1, (), np.float32),
)
NOT_HELD = [  # By the parts of JUMBLE
    *(("zone", value) for value in (3.7, -1, 300, None, np.nan, np.inf)),
    *(("tilt", value) for value in (-2, 2)),
    *(("lamps", value) for value in ([0, 2], [0.5, 1], [257, 0])),
    *(("dials", value) for value in ([2, 0], [0, -1], [1, 1.5])),
    *(("pixels", np.full((2, 2, 1), value)) for value in (0.5, 256, -1)),
    *(("age", value) for value in (None, np.nan)),
    ("grid", [[0, None], [0, 0]]),
]
CONTROLS = spaces.Tuple(
    [spaces.MultiDiscrete([2, 4], np.int32), MIXED, spaces.Box(-np.inf, np.inf, (1,))]
)


def through(config, *connectors):
    return config.env_runners(env_to_module_connector=lambda *_: [make() for make in connectors])


def replaying(config, env_config=None):
    config.training(train_batch_size_per_learner=8, num_steps_sampled_before_learning_starts=8)
    return small(config, Diary, env_config).env_runners(rollout_fragment_length=24)


def queued(config):
    config.training(train_batch_size_per_learner=24).learners(num_learners=0)
    return small(config, Diary).env_runners(rollout_fragment_length=24)


def stacked():
    config = ppo(Diary, SCREEN | LEVERS, conv_filters=[[2, 3, 2]], conv_activation="tanh")
    config.training(learner_connector=lambda *_: FrameStackingLearner(num_frames=3))
    return through(config, partial(FrameStackingEnvToModule, num_frames=3))


def remembering_team():
    config = ppo(TeamDiary, {"turns": True, "alike": True, "pays_all": True})
    config.multi_agent(policies={"warm", "cold"}, policy_mapping_fn=module_of)
    past = partial(PrevActionsPrevRewards, multi_agent=True, n_prev_actions=2, n_prev_rewards=2)
    return through(config, past, partial(FlattenObservations, multi_agent=True))


def converted(config, dtype):
    """Only the runner's module is converted, as in RLlib's mixed-precision example."""

    def convert(algorithm, **_):
        algorithm.env_runner.module.to(dtype)

    return config.callbacks(on_algorithm_init=convert)


def converting(precision):
    spec = RLModuleSpec(Converting, model_config={"precision": precision})
    return converted(ppo(Diary).rl_module(rl_module_spec=spec), getattr(torch, precision))


def team_with_trails():
    config = ppo(TeamDiary, {"turns": True, "pays_all": True})
    return through(
        config.multi_agent(policies={"warm", "cold"}, policy_mapping_fn=module_of), Trail
    )


HALVES = {"observations": spaces.Box(-5, 5, (3,), np.float16)}
OF_OTHER_PRECISION = {
    "half": lambda: converted(through(ppo(Diary, LEVERS), ToHalf), torch.float16),
    "half space": lambda: converted(ppo(Diary, HALVES), torch.float16),
    "bfloat16": lambda: converting("bfloat16"),
    "double": lambda: converting("float64"),
}
NEED_RAY = ("appo", "impala")  # Their episodes go through its object store.
CASES = OF_OTHER_PRECISION | {
    "trail": lambda: through(ppo(Diary, LEVERS, **LSTM), Trail),
    "multi-agent trails": team_with_trails,
    "ppo": lambda: ppo(Diary),
    "appo": lambda: queued(APPOConfig()),
    "impala": lambda: queued(IMPALAConfig()),
    "dqn": lambda: replaying(DQNConfig().training(epsilon=HALF_BY_NOW)),
    "sac": lambda: replaying(SACConfig(), LEVERS),
    "scaled actions": lambda: ppo(Diary, LEVERS),
    "clipped actions": lambda: ppo(Diary, {"actions": spaces.Box(-0.3, 0.3, (2,))}).environment(
        normalize_actions=False, clip_actions=True
    ),
    "dict spaces": lambda: through(
        ppo(Diary, {"observations": NESTED, "actions": MIXED}), FlattenObservations
    ),
    "discrete observations": lambda: through(
        ppo(Diary, {"observations": spaces.Discrete(9), **LEVERS}), FlattenObservations
    ),
    "tuple": lambda: through(
        ppo(Diary, {"observations": spaces.Tuple([VECTOR] * 2), **LEVERS}), FlattenObservations
    ),
    "filter": lambda: through(ppo(Diary, OFFSET | LEVERS), MeanStdFilter),
    "filter subclass": lambda: through(ppo(Diary, OFFSET | LEVERS), lambda: TightFilter(2)),
    "lstm": lambda: ppo(Diary, LEVERS, **LSTM),
    "past actions and rewards": lambda: through(
        ppo(Diary), PrevActionsPrevRewards, FlattenObservations
    ),
    "a long past": lambda: through(
        ppo(Diary, **LSTM),
        partial(PrevActionsPrevRewards, n_prev_actions=2, n_prev_rewards=3),
        FlattenObservations,
        MeanStdFilter,
    ),
    "stacked frames": stacked,
    "action mask": lambda: ppo(Diary, {"observations": MASKED}).rl_module(
        rl_module_spec=RLModuleSpec(ActionMaskingTorchRLModule)
    ),
    "every space": lambda: through(
        ppo(Diary, {"observations": JUMBLE, "actions": CONTROLS}), FlattenObservations
    ),
    "doubles, free_log_std": lambda: through(
        ppo(Diary, DOUBLES | LEVERS, free_log_std=True), MeanStdFilter
    ),
    "first state is not zero": lambda: ppo(Diary, LEVERS).rl_module(
        rl_module_spec=RLModuleSpec(Impatient, model_config={"max_seq_len": 4})
    ),
    "own recurrent layers": lambda: ppo(Diary, LEVERS).rl_module(
        rl_module_spec=RLModuleSpec(TwoMemories, model_config={"max_seq_len": 4})
    ),
    "multi-agent past": remembering_team,
    "custom module": lambda: ppo(Diary).rl_module(rl_module_spec=RLModuleSpec(HandMade)),
    "multi-agent": team,
    "multi-agent turns with lstm": lambda: team(turns=True, **LSTM),
}


def train_and_watch(config, folder):
    """Save a checkpoint, and return the diaries of its greedy and of its sampled steps."""
    with with_ray_if_needed(config):
        algo = config.build_algo()
        if not config.callbacks_on_algorithm_init:  # Learning in those precisions takes a GPU.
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
    return diaries


@pytest.fixture(scope="session")
def recorded(built_once):
    """From a case's name to its checkpoint, and RLlib's greedy and sampled steps."""

    def build(name, folder):
        diaries = train_and_watch(CASES[name](), folder / "checkpoint")
        (folder / "diaries.pkl").write_bytes(pickle.dumps(diaries))

    def get(name):
        folder = built_once(f"acting {name}", partial(build, name))
        return folder / "checkpoint", *pickle.loads((folder / "diaries.pkl").read_bytes())

    return get


@pytest.fixture(scope="session")
def trained(recorded, tmp_path_factory):
    """The same with the loaded policy, whose files are gone."""

    @cache
    def get(name):
        checkpoint, *diaries = recorded(name)
        copy = shutil.copytree(checkpoint, tmp_path_factory.mktemp("copy") / "checkpoint")
        policy = load_policy(copy)
        shutil.rmtree(copy)
        return policy, *diaries

    return get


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
