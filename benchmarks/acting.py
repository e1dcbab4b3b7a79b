"""Time `predict` beside RLlib's bare module, the slow path and a bare `session.run`.

The bare ones get their inputs ready-made. The module stops at its logits, and is timed with
RLlib's wrapper, which sets eval mode at each call, and without ("unwrapped"). All take turns in
each round, and a figure is the median of the rounds. --profile NAME shows where the time goes.
"""

import argparse
import cProfile
import pstats
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnxruntime
import torch
import tree
from gymnasium import spaces
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.connectors.env_to_module import FlattenObservations, MeanStdFilter

from rl_tracking import Policy, export_policy, load_model
from rl_tracking.runtime import stack

ROUNDS, SECONDS_PER_TURN, STARTS = 15, 0.04, 5
FIRST_ACTION = """
import sys, numpy, rl_tracking
rl_tracking.load_model(sys.argv[1]).predict(numpy.zeros(3))
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0], flush=True)
"""
BARE_FIRST_ACTION = FIRST_ACTION.replace("rl_tracking.load_model", "onnxruntime.InferenceSession")
BARE_FIRST_ACTION = BARE_FIRST_ACTION.replace("rl_tracking", "onnxruntime").replace(
    "predict(numpy.zeros(3))", "run(None, {'obs': numpy.zeros((1, 3), 'f')})"
)


def cart_in_parts(_):
    box = spaces.Box(-np.inf, np.inf, (2,))
    return gym.wrappers.TransformObservation(
        gym.make("CartPole-v1"),
        lambda seen: {"cart": seen[:2], "pole": seen[2:], "side": int(seen[0] > 0)},
        spaces.Dict(cart=box, pole=box, side=spaces.Discrete(2)),
    )


CASES = {  # The env, its connector, and more of the model's config
    "plain": ("CartPole-v1", None, {}),
    "filter": ("Pendulum-v1", MeanStdFilter, {}),
    "dict": ("cart-in-parts", FlattenObservations, {}),
    "lstm": ("CartPole-v1", None, {"use_lstm": True}),
}


def train(name: str, folder: Path) -> Path:
    from ray import tune

    tune.register_env("cart-in-parts", cart_in_parts)
    env, connector, model = CASES[name]
    algo = (
        PPOConfig()
        .environment(env)
        .env_runners(
            num_env_runners=0, env_to_module_connector=connector and (lambda *_: connector())
        )
        .rl_module(model_config={"fcnet_hiddens": [64, 64], "max_seq_len": 20, **model})
        .training(train_batch_size_per_learner=400, num_epochs=1)
        .build_algo()
    )
    algo.train()
    algo.save_to_path(folder / name)
    algo.stop()
    export_policy(folder / name, folder / f"{name}.onnx")
    return folder / name


def stepper(policy, observation):
    state = None

    def step():
        nonlocal state
        _, state = policy.predict(observation, state)

    return step


def bare_module(module, forward, rows: int):
    shape = (rows, *[1] * module.is_stateful(), *module.observation_space.shape)
    batch = {"obs": torch.randn(shape)}
    if module.is_stateful():
        first = module.get_initial_state()
        batch["state_in"] = tree.map_structure(lambda s: torch.zeros(rows, *s.shape), first)

    def step():
        with torch.no_grad():
            forward(batch)

    return step


def bare_session(file: Path, rows: int):
    session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
    kinds = {"tensor(float)": np.float32, "tensor(int64)": np.int64}
    inputs = {i.name: np.ones((rows, *i.shape[1:]), kinds[i.type]) for i in session.get_inputs()}
    return lambda: session.run(None, inputs)


def methods(checkpoint: Path, rows: int) -> dict:
    policy, file = load_model(checkpoint), checkpoint.with_suffix(".onnx")
    space = policy.observation_space
    seen = space.sample() if rows == 1 else stack(space, [space.sample() for _ in range(rows)])
    return {
        "module": bare_module(policy.module, policy.module.forward_inference, rows),
        "unwrapped": bare_module(policy.module, policy.module._forward_inference, rows),
        "predict": stepper(policy, seen),
        "slow path": stepper(Policy(policy._inference.through_connectors()), seen),
        "session.run": bare_session(file, rows),
        "exported": stepper(load_model(file), seen),
    }


def microseconds(steps: dict) -> dict[str, float]:
    times = {name: [] for name in steps}
    for _ in range(ROUNDS):
        for name, step in steps.items():
            time.sleep(0.05)  # The threads of the one before are still spinning.
            step()
            calls, start = 0, time.perf_counter()
            while (spent := time.perf_counter() - start) < SECONDS_PER_TURN:
                step()
                calls += 1
            times[name].append(1e6 * spent / calls)
    return {name: statistics.median(each) for name, each in times.items()}


def first_action(program: str, path: Path) -> tuple[float, float]:
    """A new process's peak megabytes, and the seconds from its start to its first action."""
    start = time.perf_counter()
    with subprocess.Popen([sys.executable, "-c", program, path], stdout=subprocess.PIPE) as child:
        return int(child.stdout.readline()) * 1024 / 1e6, time.perf_counter() - start


def print_first_actions(checkpoint: Path) -> None:
    file = checkpoint.with_suffix(".onnx")
    starts = {
        "checkpoint": (FIRST_ACTION, checkpoint),
        "exported": (FIRST_ACTION, file),
        "bare session": (BARE_FIRST_ACTION, file),
    }
    rounds = [[first_action(*each) for each in starts.values()] for _ in range(STARTS)]
    medians = np.median(rounds, axis=0)
    for name, (megabytes, seconds) in zip(starts, medians, strict=True):
        sooner = medians[0][1] / seconds
        print(
            f"First action, {name:12} {seconds:5.2f} s {sooner:5.1f} x sooner {megabytes:4.0f} MB"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--profile", choices=CASES)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        names = [arguments.profile] if arguments.profile else CASES
        checkpoints = {name: train(name, Path(folder)) for name in names}
        import ray

        ray.shutdown()
        if arguments.profile:
            for name, step in methods(checkpoints[arguments.profile], 1).items():
                if name in ("predict", "exported"):
                    with cProfile.Profile() as profile:
                        for _ in range(5000):
                            step()
                    pstats.Stats(profile).strip_dirs().sort_stats("tottime").print_stats(20)
            return
        for name, checkpoint in checkpoints.items():
            for rows in (1, 256):
                us = microseconds(methods(checkpoint, rows))
                print(
                    f"{name:6} x {rows:3}: " + ", ".join(f"{k} {v:.0f} us" for k, v in us.items()),
                    f"| predict/module {us['predict'] / us['module']:.2f}",
                    f"| predict/unwrapped {us['predict'] / us['unwrapped']:.2f}",
                    f"| slow path/predict {us['slow path'] / us['predict']:.1f}",
                    f"| exported/session.run {us['exported'] / us['session.run']:.2f}",
                )
        print_first_actions(checkpoints["filter"])


if __name__ == "__main__":
    main()
