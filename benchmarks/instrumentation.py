"""What the default metrics add to sampling, and whether memory grows with iterations.

Two algorithms differ only in `instrument`. They take turns, in changing order, to sample a batch
and report it, so that a change in the machine's load hits both alike.
"""

import argparse
import gc
import time
import tracemalloc

import numpy as np
import psutil
import ray
from mpe2 import simple_adversary_v3
from ray import tune
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.env.wrappers.pettingzoo_env import ParallelPettingZooEnv

from rl_tracking import instrument

STEPS = 200  # Small batches, where our cost for each batch weighs most.


def base_config(env: str, envs: int) -> PPOConfig:
    config = (
        PPOConfig()
        .environment(env)
        .env_runners(num_env_runners=0, num_envs_per_env_runner=envs)
        .training(train_batch_size_per_learner=STEPS, minibatch_size=STEPS, num_epochs=1)
        .debugging(seed=0, log_sys_usage=False)
    )
    if env == "simple_adversary":
        config.multi_agent(
            policies={"adversary", "agent"}, policy_mapping_fn=lambda agent, _: agent.split("_")[0]
        )
    return config


def sample_and_report(algo) -> float:
    """The time of an iteration without its update: sampling, pooling and writing the result."""
    start = time.perf_counter()
    algo.env_runner.sample()
    algo.metrics.aggregate([algo.env_runner.get_metrics()], key="env_runners")
    algo.log_result(algo.metrics.compile())
    return time.perf_counter() - start


def overhead(env: str, envs: int, seconds: float) -> None:
    algos = [base_config(env, envs).build_algo(), instrument(base_config(env, envs)).build_algo()]
    assert "episodes" in [algo.train() for algo in algos][1]["env_runners"]
    # Equal weights give episodes of equal length, and so equally many resets.
    algos[1].env_runner.module.set_state(algos[0].env_runner.module.get_state())
    rows, end = [], time.monotonic() + seconds
    while time.monotonic() < end:
        order = 1 if len(rows) % 2 else -1
        rows.append([sample_and_report(algo) for algo in algos[::order]][::order])
    times, pairs = np.array(rows), len(rows)
    ratios = times[:, 1] / times[:, 0] - 1
    resampled = np.median(np.random.default_rng(0).choice(ratios, (2000, pairs)), axis=1)
    low, high = np.percentile(resampled, [2.5, 97.5])
    print(
        f"{env} x {envs}: {np.median(times[:, 0]) / STEPS * 1e6:.0f} us a step; instrumented "
        f"{np.median(ratios):+.1%} (95% interval {low:+.1%} to {high:+.1%}, {pairs} pairs)"
    )
    for algo in algos:
        algo.stop()


def memory(env: str, iterations: int) -> None:
    """Live memory that our code allocated, and the whole process, after n and 10n iterations."""
    algo = instrument(base_config(env, 4)).build_algo()
    ours = [tracemalloc.Filter(True, "*/rl_tracking/*")]
    tracemalloc.start()
    for count in (iterations, 10 * iterations):
        while algo.iteration < count:
            algo.train()
        gc.collect()
        live = sum(trace.size for trace in tracemalloc.take_snapshot().filter_traces(ours).traces)
        resident = psutil.Process().memory_info().rss
        print(
            f"{env}, {count} iterations: ours {live / 1e3:.0f} kB, process {resident / 1e6:.0f} MB"
        )
    tracemalloc.stop()
    algo.stop()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=45, help="for each timing; 0 skips them")
    parser.add_argument("--iterations", type=int, default=5, help="n, for memory; 0 skips it")
    arguments = parser.parse_args()
    ray.init(include_dashboard=False)
    tune.register_env(
        "simple_adversary", lambda _: ParallelPettingZooEnv(simple_adversary_v3.parallel_env())
    )
    for name, envs in [("CartPole-v1", 1), ("CartPole-v1", 8), ("simple_adversary", 1)]:
        if arguments.seconds:
            overhead(name, envs, arguments.seconds)
    for name in ("CartPole-v1", "simple_adversary"):
        if arguments.iterations:
            memory(name, arguments.iterations)
