"""Trains the runs that health.py scores, and records their metrics in health_runs/.

A case plants one fault or none. Its cure is the same case with the finding's advice followed.
Recordings that exist are kept. All of them take about 50 minutes of one core.
"""

import argparse
import gzip
import json
import re
import time
import traceback
import zlib
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path

import ray
from _health_envs import RockPaperScissors, TwoAgents, make
from ray import tune
from ray.rllib.algorithms.registry import ALGORITHMS
from ray.rllib.connectors.env_to_module import FlattenObservations, MeanStdFilter
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig

from rl_tracking import instrument, shape_rewards
from rl_tracking.results import Flattener, PlainConfig, fresh_metrics, param_text, select_params
from rl_tracking.rllib import attach_to_algorithm
from rl_tracking.tracking.media._load import LoadSampler
from rl_tracking.utils.notices import Notices

FOLDER = Path(__file__).with_name("health_runs")
KEPT = re.compile(
    r"training_iteration|fault_tolerance/.*|system/.*memory.*|replay_buffer/num_env_steps_[^/]*"
    r"|learners/[^_][^/]*/[^/]*|env_runners/(episodes|modules|scale|not_finite|actions)/.*"
    r"|env_runners/(episode_(return|len)_.*|num_episodes|num_env_steps_sampled)"
)
BATCH = "train_batch_size_per_learner"
ASYNC = {"lr": 0.002, BATCH: 480, "vf_loss_coeff": 0.05, "entropy_coeff": 0.005}
REPLAY = {
    BATCH: 64,
    "num_steps_sampled_before_learning_starts": 500,
    "replay_buffer_config": {"type": "EpisodeReplayBuffer", "capacity": 50_000},
}
# Each algorithm's envs on a runner, steps in an iteration, and settings
BASES = {
    "PPO": (16, 1600, {"lr": 0.001, BATCH: 1600, "minibatch_size": 320, "num_epochs": 6}),
    "APPO": (16, 2400, ASYNC),
    "IMPALA": (16, 2400, ASYNC),
    "DQN": (8, 480, REPLAY | {"lr": 0.001, "epsilon": [[0, 1.0], [4000, 0.03]], "n_step": 3}),
    "SAC": (8, 320, REPLAY | {"actor_lr": 0.002, "critic_lr": 0.003, "alpha_lr": 0.003}),
}
BASES["DQN"][2]["target_network_update_freq"] = 200
BASES["SAC"][2].update(tau=0.02, initial_alpha=0.2, gamma=0.95)


@dataclass
class Case:
    name: str
    algorithm: str
    env: str
    fault: str | None = None  # The kind of finding that names it
    settings: dict = field(default_factory=dict)
    env_config: dict = field(default_factory=dict)
    iterations: int = 22
    runners: int = 0
    agents: bool = False  # Two copies of the env, each with a module
    second_module: dict = field(default_factory=dict)
    filtered: bool = False
    shaping: object = None
    unrecorded: int = 0  # Iterations before the first that is recorded, as before a restore
    cure: dict | None = None
    cures: str | None = None


def scaled(factor):
    return lambda episode: [reward * factor for reward in episode.get_rewards()]


def progress(episode):
    places = [float(seen[0]) for seen in episode.get_observations()]
    return [10 * (after - before) for before, after in pairwise(places)]


def rising(before, after, step):
    return [[0, before], [step, before], [step + 1, after]]


POLE, SWING, ARM, CAR = "CartPole-v1", "Pendulum-v1", "Acrobot-v1", "MountainCar-v0"
NO_CLIP, USUAL_LR = {"vf_clip_param": float("inf")}, {"lr": 0.0003}
SWUNG = {"gamma": 0.9, "lambda_": 0.9, "num_epochs": 10, "lr": 0.002}
SHORT = {"gamma": 0.9, "lambda_": 0.8}
STEERED = {"gamma": 0.8, "lr": 0.001, "vf_loss_coeff": 0.5}
SAC_RATES = ("actor_lr", "critic_lr")
UNSTABLE = {"double_q": False, "target_network_update_freq": 1, "n_step": 1, "gamma": 0.999}
CASES = [
    # Without a fault
    *(Case("plain", name, POLE) for name in ("PPO", "APPO", "IMPALA")),
    Case("plain", "DQN", POLE, settings={"training_intensity": 32, "gamma": 0.97}, iterations=30),
    *(Case("plain", name, "Reach", settings=STEERED) for name in ("APPO", "IMPALA")),
    Case("plain", "SAC", "Reach", settings={"gamma": 0.9}),
    *(Case("plain", name, "Shop", settings={"gamma": 0.8}) for name in ("APPO", "IMPALA", "DQN")),
    *(Case("plain", name, "Corridor") for name in ("PPO", "DQN")),
    Case("plain", "PPO", "Shop", settings=SHORT),
    Case("plain", "PPO", ARM, settings=NO_CLIP | {"lambda_": 0.9}, iterations=30),
    Case("slow", "PPO", POLE, settings={"lr": 5e-5}),
    Case("no KL", "PPO", POLE, settings={"use_kl_loss": False}, iterations=40),
    Case("solved", "PPO", "Corridor", unrecorded=15, iterations=15),
    Case("solved", "PPO", POLE, env_config={"limit": 60}, unrecorded=15, iterations=15),
    Case("two modules", "PPO", POLE, agents=True, iterations=14),
    Case("self-play", "PPO", "RockPaperScissors", iterations=14),
    Case("remote", "PPO", POLE, runners=1, iterations=30),
    Case("remote", "IMPALA", POLE, runners=1),
    # Facts
    *(
        Case("NaN reward", name, env, "not_finite", {}, {"fault": "reward", "at": 150}, 6)
        for name, env in [("PPO", POLE), ("IMPALA", "Reach"), ("SAC", "Reach")]
    ),
    *(
        Case("odd observation", name, env, "not_finite", {}, planted, 6)
        for name, env, planted in [
            ("DQN", POLE, {"fault": "observation", "value": float("nan"), "at": 150}),
            ("PPO", SWING, {"fault": "observation", "value": float("nan"), "at": 250}),
            ("APPO", POLE, {"fault": "observation", "value": float("inf"), "at": 350}),
        ]
    ),
    Case("overflow", "PPO", "Reach", "not_finite", NO_CLIP, {"rewards": 1e30}, 4),
    Case("crash", "PPO", POLE, "lost_runners", {}, {"fault": "exit", "at": 250}, 5, 1),
    Case("error", "APPO", POLE, "lost_runners", {}, {"fault": "error", "at": 400}, 5, 1),
    Case("leak", "PPO", POLE, "memory_growth", {}, {"leak": 20_000}, 40, 1),
    Case("leak", "IMPALA", "Reach", "memory_growth", STEERED, {"leak": 5_000}, 70),
    # Symptoms
    Case("endless", "PPO", "Reach", "no_episodes", SHORT | NO_CLIP, {"endless": True},
         cure={"env_config": {"limit": 20}}),
    Case("endless", "DQN", "Shop", "no_episodes", {}, {"endless": True}, 20),
    Case("sparse", "PPO", "Corridor", "no_reward", SHORT, {"length": 20},
         cure={"shaping": progress}),
    Case("sparse", "APPO", CAR, "no_reward"),
    Case("sparse", "DQN", CAR, "no_reward", iterations=20),
    Case("tiny rewards", "IMPALA", POLE, "no_reward", {}, {"rewards": 1e-5},
         cure={"shaping": scaled(1e5)}),
    *(
        Case("raw units", name, env, "observation_scale", settings, planted,
             cure={"filtered": True})
        for name, env, settings, planted in [
            ("PPO", POLE, {}, {"offset": 5000}),
            ("APPO", POLE, {}, {"offset": 300}),
            ("IMPALA", "Reach", STEERED, {"observations": 20, "offset": 1000}),
            ("PPO", "Reach", SHORT | NO_CLIP, {"observations": 1e-5}),
        ]
    ),
    Case("raw units", "DQN", "Shop", "observation_scale", {"gamma": 0.8}, {"offset": 2000}),
    Case("raw units", "SAC", "Reach", "observation_scale", {}, {"offset": 500}),
    *(
        Case(name, "PPO", env, "value_clipping", settings, {"rewards": unit}, iterations,
             cure=factor and {"settings": NO_CLIP, "shaping": scaled(factor)})
        for name, env, settings, unit, iterations, factor in [
            ("clipped", SWING, SWUNG | {"gamma": 0.98}, 1, 60, 0.1),
            ("clipped, in cents", SWING, SWUNG | {"gamma": 0.95}, 100, 45, 0.001),
            ("RLlib's defaults", SWING, {"lr": 5e-5}, 1, 30, None),
            ("clipped", ARM, {"lambda_": 0.5}, 20, 25, 0.1),
        ]
    ),
    *(
        Case("high lr", name, env, "large_updates", more | {"lr": lr}, cure={"settings": USUAL_LR})
        for name, env, lr, more in [
            ("PPO", POLE, 0.5, {}),
            ("PPO", "Reach", 0.1, SHORT | NO_CLIP),
            ("APPO", POLE, 0.2, {}),
            ("IMPALA", "Reach", 0.1, STEERED),
            ("DQN", "Shop", 0.3, {"gamma": 0.8}),
        ]
    ),
    Case("high lr", "SAC", "Reach", "large_updates", dict.fromkeys(SAC_RATES, 0.3)),
    *(
        Case("low lr", name, env, "small_updates", more | {"lr": lr}, cure=cure)
        for name, env, lr, more, cure in [
            ("PPO", "Shop", 1e-7, SHORT, {"settings": USUAL_LR}),
            ("APPO", POLE, 1e-6, {}, {"settings": USUAL_LR}),
            ("IMPALA", "Shop", 1e-7, {}, None),
            ("DQN", "Corridor", 1e-8, {}, None),
        ]
    ),
    Case("low lr", "SAC", "Reach", "small_updates", dict.fromkeys(SAC_RATES, 1e-7),
         cure={"settings": dict.fromkeys(SAC_RATES, 0.0003)}),
    Case("tight clip", "PPO", POLE, "small_updates", {"grad_clip": 1e-12},
         cure={"settings": {"grad_clip": None}}),
    *(
        Case("large bonus", name, env, "entropy", more | {"entropy_coeff": bonus}, cure=cure)
        for name, env, bonus, more, cure in [
            ("PPO", POLE, 5.0, {}, {"settings": {"entropy_coeff": 0.001}}),
            ("PPO", "Reach", 1.0, SHORT | NO_CLIP, {"settings": {"entropy_coeff": 0.001}}),
            ("APPO", "Shop", 10.0, {"gamma": 0.8}, {"settings": {"entropy_coeff": 0.001}}),
            ("IMPALA", "Reach", 5.0, STEERED, None),
        ]
    ),
    Case("high target", "SAC", "Reach", "entropy", {"target_entropy": 5.0, "alpha_lr": 0.02},
         cure={"settings": {"target_entropy": "auto"}}),
    Case("no target net", "DQN", "Shop", "q_divergence", UNSTABLE | {"gamma": 1.0, "lr": 0.005},
         cure={"settings": {"double_q": True, "target_network_update_freq": 500, "gamma": 0.99}}),
    Case("no discount", "DQN", ARM, "q_divergence", UNSTABLE | {"gamma": 1.0, "lr": 0.005}),
    Case("no discount", "SAC", "Reach", "q_divergence", {"gamma": 1.0, "tau": 1.0, "twin_q": False},
         cure={"settings": {"gamma": 0.99, "tau": 0.005, "twin_q": True}}),
    *(
        Case("lr jumps", name, env, "collapse", more | {"lr": rising(0.002, lr, step)}, {}, 30,
             cure=cure)
        for name, env, lr, step, more, cure in [
            ("PPO", "Reach", 0.1, 24_000, SHORT | NO_CLIP, {"settings": USUAL_LR}),
            ("PPO", POLE, 0.5, 24_000, {}, None),
            ("APPO", POLE, 0.3, 36_000, {}, {"settings": USUAL_LR}),
            ("IMPALA", "Shop", 0.5, 36_000, {"gamma": 0.8}, None),
        ]
    ),
    Case("too long", "IMPALA", "Reach", "collapse", STEERED, {}, 70, cure={"settings": USUAL_LR}),
    Case("no bonus", "IMPALA", "Reach", "entropy", STEERED | {"entropy_coeff": 0.0}, {}, 70,
         cure={"settings": {"entropy_coeff": 0.05}}),
    Case("one module's lr", "PPO", POLE, "small_updates", agents=True, second_module={"lr": 1e-8},
         iterations=14),
]  # fmt: skip


def with_repeats(cases):
    """Every second case again, with another seed. Those are kept aside."""
    return cases + [replace(case, name=f"{case.name}, aside") for case in cases[1::2]]


def with_cures(cases):
    for case in cases:
        yield case
        if case.cure:
            changes = {
                name: getattr(case, name) | value if isinstance(value, dict) else value
                for name, value in case.cure.items()
            }
            yield replace(
                case, name=f"{case.name}, cured", fault=None, cures=title(case), **changes
            )


def title(case):
    return f"{case.algorithm} {case.env} {case.name}"


def config_of(case):
    envs, steps, settings = BASES[case.algorithm]
    activation = "relu" if case.algorithm in ("DQN", "SAC") else "tanh"
    model = DefaultModelConfig(
        fcnet_hiddens=[64, 64], fcnet_activation=activation, vf_share_layers=False
    )
    pieces = [FlattenObservations] * (case.env == "Shop") + [MeanStdFilter] * case.filtered
    config = (
        ALGORITHMS[case.algorithm]()[1]
        .environment("faulty", env_config={"name": case.env} | case.env_config)
        .env_runners(num_env_runners=case.runners, num_envs_per_env_runner=envs)
        .env_runners(env_to_module_connector=lambda *_, **__: [piece() for piece in pieces])
        .learners(num_learners=0)
        .rl_module(model_config=model)
        .training(**settings | case.settings)
        .reporting(min_time_s_per_iteration=0, min_sample_timesteps_per_iteration=steps)
        .debugging(
            seed=zlib.crc32((case.cures or title(case)).encode()) % 1000, log_sys_usage=False
        )
    )
    if case.algorithm in ("APPO", "IMPALA"):
        config.env_runners(rollout_fragment_length=30)
    if case.agents or case.env == "RockPaperScissors":
        env = TwoAgents if case.agents else RockPaperScissors
        config.environment(env, env_config={"num_agents": 2}).multi_agent(
            policies={"p0", "p1"},
            policy_mapping_fn=lambda agent, *_, **__: f"p{agent}",
            algorithm_config_overrides_per_module={"p1": config.overrides(**case.second_module)},
        )
    return instrument(shape_rewards(config, case.shaping) if case.shaping else config)


def record(case):
    """What tracking would log of a case: its params, and its metrics in the order of their time."""
    config, rows, error = config_of(case), [], None

    def note(step, metrics):
        kept = {key: float(f"{x:.5g}") for key, x in metrics.items() if KEPT.fullmatch(key)}
        rows.append([round(time.monotonic() - began, 1), step, kept])

    algo, flatten, clues = config.build_algo(), Flattener(), {}
    attach_to_algorithm(algo, metric=None, notices=Notices(), alarm=clues.update)
    for _ in range(case.unrecorded):
        algo.train()
    began, sampler = time.monotonic(), LoadSampler(lambda item: note(None, item.value), algo)
    try:
        for _ in range(case.iterations):
            result = algo.train()
            note(int(result["num_env_steps_sampled_lifetime"]), fresh_metrics(result, flatten))
    except Exception:
        error = re.sub(r'File ".*/', 'File "', traceback.format_exc())  # Without any folder
    sampler.stop()
    algo.stop()
    plain = (PlainConfig(each.to_dict()).data for each in (config, algo.get_default_config()))
    params = {name: param_text(value) for name, value in select_params(*plain, ()).items()}
    facts = {"name": title(case), "algorithm": case.algorithm, "env": case.env, "fault": case.fault}
    rewards = case.env_config.get("rewards", 1)
    facts |= {"cures": case.cures, "reward_factor": rewards, "error": error, "clues": clues}
    return facts | {"params": params, "rows": rows}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="of the cases' names")
    pattern = parser.parse_args().pattern
    ray.init(num_cpus=2, include_dashboard=False)
    tune.register_env("faulty", make)
    for case in with_cures(with_repeats(CASES)):
        file = FOLDER / f"{re.sub(r'[^a-z0-9]+', '_', title(case).lower())}.json.gz"
        if re.search(pattern, title(case)) and not file.exists():
            file.touch()  # So that a second process takes another case
            began = time.monotonic()
            run = json.dumps(record(case), separators=(",", ":"))
            file.write_bytes(gzip.compress(run.encode(), mtime=0))
            print(f"{title(case)}: {time.monotonic() - began:.0f} s", flush=True)
