"""Evaluate real Acrobot checkpoints four ways, on the same cores, seeds and episodes.

Each time includes the start of that method's worker processes, and their imports. With --filter the
policies have a MeanStdFilter, which the other methods apply by hand.
"""

import argparse
import multiprocessing
import os
import pickle
import statistics
import tempfile
import threading
import time
from pathlib import Path

import psutil

ENV = "Acrobot-v1"
EPISODES = 10
CORES = len(psutil.Process().cpu_affinity()) if hasattr(os, "sched_getaffinity") else os.cpu_count()
MODULE = "learner_group/learner/rl_module/default_policy"
FILTER = "env_runner/env_to_module_connector/MeanStdFilter/state.pkl"


def train(folder: Path, count: int, filtered: bool = False) -> list[str]:
    """One PPO run with RLlib's default network. It is kept for the next benchmark."""
    paths = [folder / f"checkpoint_{index:06d}" for index in range(count)]
    if not paths[-1].exists():
        from ray.rllib.algorithms.ppo import PPOConfig
        from ray.rllib.connectors.env_to_module import MeanStdFilter

        algo = (
            PPOConfig()
            .environment(ENV)
            .env_runners(num_env_runners=0, num_envs_per_env_runner=10)
            .env_runners(env_to_module_connector=lambda *_: [MeanStdFilter()] * filtered)
            .training(train_batch_size_per_learner=1000, minibatch_size=250, num_epochs=4)
            .training(lr=3e-4, lambda_=0.95, vf_clip_param=1e4, grad_clip=0.5)
            .debugging(seed=0)
            .build_algo()
        )
        for path in paths:
            algo.train()
            algo.save_to_path(path)
        algo.stop()
    return [str(path) for path in paths]


def standardizer(path: str):
    """The checkpoint's filter, if it has one, as a function of a batch."""
    from ray.rllib.utils.filter import RunningStat

    if not (file := Path(path, FILTER)).exists():
        return lambda batch: batch
    stats = RunningStat.from_state(pickle.loads(file.read_bytes())[None]["running_stats"][0])
    mean, scale = stats.mean, stats.std + 1e-6
    return lambda batch: ((batch - mean) / scale).clip(-10, 10).astype("float32")


def mean_return(path: str, side_by_side: int) -> float:
    """What a user writes by hand. It is right only for a policy with no other connectors."""
    import gymnasium as gym
    import numpy as np
    import torch
    from ray.rllib.core.rl_module import RLModule

    torch.set_num_threads(1)
    module = RLModule.from_checkpoint(f"{path}/{MODULE}")
    module.eval()
    total, standardize = 0.0, standardizer(path)
    for first in range(0, EPISODES, side_by_side):
        envs = [gym.make(ENV) for _ in range(side_by_side)]
        playing = {env: env.reset(seed=first + i)[0] for i, env in enumerate(envs)}
        while playing:
            outputs = module.forward_inference(
                {"obs": torch.from_numpy(standardize(np.stack(list(playing.values()))))}
            )
            actions = outputs["action_dist_inputs"].argmax(1).tolist()
            for env, action in zip(list(playing), actions, strict=True):
                playing[env], reward, terminated, truncated, _ = env.step(action)
                total += reward
                if terminated or truncated:
                    del playing[env]
    return total / EPISODES


def bare_loop(paths: list[str]) -> list[float]:
    with multiprocessing.get_context("spawn").Pool(CORES) as pool:
        return pool.starmap(mean_return, [(path, EPISODES) for path in paths], chunksize=1)


def tune_trials(paths: list[str], reuse_actors: bool) -> list[float]:
    from ray import tune

    def trial(config):
        return {"mean": mean_return(config["path"], side_by_side=1)}

    with tempfile.TemporaryDirectory() as storage:
        grid = tune.Tuner(
            trial,
            param_space={"path": tune.grid_search(paths)},
            tune_config=tune.TuneConfig(reuse_actors=reuse_actors),
            run_config=tune.RunConfig(storage_path=storage, verbose=0),
        ).fit()
        means = {result.config["path"]: result.metrics["mean"] for result in grid}
    return [means[path] for path in paths]


def ours(paths: list[str]) -> list[float]:
    from rl_tracking import evaluate_checkpoints

    with tempfile.TemporaryDirectory() as work_dir:
        board = evaluate_checkpoints(paths, episodes=EPISODES, work_dir=work_dir)
    return board.to_pandas().set_index("checkpoint").loc[paths, "mean"].tolist()


def timed(method, *arguments) -> tuple[float, list[float]]:
    time.sleep(2)  # The previous method's workers are still exiting.
    start = time.perf_counter()
    means = method(*arguments)
    return time.perf_counter() - start, means


def peak_worker_megabytes(paths: list[str]) -> float:
    """In a run of its own, as looking at the processes takes time."""
    peak, done = 0, threading.Event()

    def watch():
        nonlocal peak
        while not done.wait(0.1):
            for process in psutil.Process().children(recursive=True):
                try:
                    if "".join(process.cmdline()).startswith("ray::_Server"):
                        memory = process.memory_info()
                        peak = max(peak, memory.rss - getattr(memory, "shared", 0))
                except psutil.Error:
                    continue

    watcher = threading.Thread(target=watch)
    watcher.start()
    ours(paths)
    done.set()
    watcher.join()
    assert peak, "No process has the name of our workers."
    return peak / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoints", type=int, default=200)
    parser.add_argument("--trials", type=int, default=10, help="sample for the slowest method")
    parser.add_argument("--rounds", type=int, default=3, help="of the other three, for a median")
    parser.add_argument("--filter", action="store_true", help="train with a MeanStdFilter")
    parser.add_argument("--folder", type=Path, default=Path("build/benchmarks/acrobot"))
    arguments = parser.parse_args()

    import ray

    start = time.perf_counter()
    ray.init(num_cpus=CORES, include_dashboard=False, log_to_driver=False)
    ray_start = time.perf_counter() - start
    folder = Path(f"{arguments.folder.absolute()}{'-filter' * arguments.filter}")
    paths = train(folder, arguments.checkpoints, arguments.filter)
    sample = paths[:: max(1, len(paths) // arguments.trials)]

    rounds = [
        (timed(ours, paths), timed(bare_loop, paths), timed(tune_trials, paths, True))
        for _ in range(arguments.rounds)
    ]
    times = [[seconds for seconds, _ in method] for method in zip(*rounds, strict=True)]
    our_time, bare_time, reuse_time = map(statistics.median, times)
    (_, our_means), (_, bare_means), _ = rounds[-1]
    trial_time = timed(tune_trials, sample, False)[0] * len(paths) / len(sample)
    agreeing = sum(abs(a - b) < 1e-9 for a, b in zip(our_means, bare_means, strict=True))

    print(f"{len(paths)} checkpoints x {EPISODES} episodes on {CORES} cores")
    print(f"Starting Ray, not counted below: {ray_start:.1f} s")
    print("Each round:", "; ".join(", ".join(f"{t:.1f}" for t in each) for each in times))
    print(f"Mean episode length {-sum(our_means) / len(paths):.0f}")
    print(f"{agreeing} of {len(paths)} means equal the bare loop's")
    for name, seconds in [
        ("evaluate_checkpoints", our_time),
        ("bare batched loop", bare_time),
        ("Tune trials, reuse_actors", reuse_time),
        (f"Tune trials, scaled from {len(sample)}", trial_time),
    ]:
        print(f"{name:30} {seconds:7.1f} s {seconds / our_time:6.2f} x ours")
    for some in (paths[::10], paths):
        print(f"Peak worker memory, {len(some)} checkpoints: {peak_worker_megabytes(some):.0f} MB")


if __name__ == "__main__":
    main()
