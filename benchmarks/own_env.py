"""Steps a second on a user's own env, one env at a time, with RLlib's default network.

All three methods play the same episodes in one process. Starting that process is left out: each
figure is the difference between a long and a short evaluation.
"""

import argparse
import statistics
import tempfile
import time

import gymnasium as gym
import numpy as np

STEPS = 100


class Warehouse(gym.Env):
    """Orders stock against a random demand. With `recorded`, it ignores its seeds."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (8,), np.float32)
    action_space = gym.spaces.Discrete(5)

    def __init__(self, config):
        self.days = np.random.default_rng(0) if config["recorded"] else None

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.demand = (self.days or self.np_random).poisson(2, STEPS + 7).astype(np.float32)
        self.time, self.stock = 0, 0.0
        return self.observe(), {}

    def step(self, action):
        sold = min(self.stock + action, self.demand[self.time + 6])
        self.time, self.stock = self.time + 1, self.stock + action - sold
        return self.observe(), float(sold - 0.1 * self.stock), self.time == STEPS, False, {}

    def observe(self):
        return np.float32([self.stock / 10, *self.demand[self.time : self.time + 7]])


def by_rllib(algo, checkpoint: str, episodes: int) -> None:
    algo.eval_env_runner.sample(num_episodes=episodes, explore=False)


def bare_loop(algo, checkpoint: str, episodes: int) -> float:
    import torch

    module, env, total = algo.get_module().eval(), Warehouse(algo.config.env_config), 0.0
    with torch.inference_mode():
        for seed in range(episodes):
            (observation, _), done = env.reset(seed=seed), False
            while not done:
                outputs = module.forward_inference({"obs": torch.from_numpy(observation)[None]})
                action = int(outputs["action_dist_inputs"].argmax())
                observation, reward, done, *_ = env.step(action)
                total += reward
    return total / episodes


def ours(algo, checkpoint: str, episodes: int) -> float:
    from rl_tracking import evaluate_checkpoints

    options = {"max_concurrent": 1, "progress": False, "work_dir": f"{checkpoint}/work"}
    return evaluate_checkpoints(checkpoint, episodes=episodes, **options).best.mean


def speed(method, algo, checkpoint: str, episodes: int) -> tuple[float, float]:
    """Steps a second, and the mean return."""
    seconds = []
    for count in (10, 10 + episodes):
        began = time.perf_counter()
        mean = method(algo, checkpoint, count)
        seconds.append(time.perf_counter() - began)
    return episodes * STEPS / (seconds[1] - seconds[0]), mean


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=3, help="for a median")
    arguments = parser.parse_args()

    import ray
    import torch
    from ray.rllib.algorithms.ppo import PPOConfig

    torch.set_num_threads(1)
    ray.init(num_cpus=1, include_dashboard=False, logging_level="ERROR")
    for recorded in (False, True):
        config = PPOConfig().environment(Warehouse, env_config={"recorded": recorded})
        algo = config.env_runners(num_env_runners=0).evaluation(evaluation_interval=1).build_algo()
        with tempfile.TemporaryDirectory() as folder:
            algo.save_to_path(folder)
            rounds = []
            for _ in range(arguments.rounds):
                our, our_mean = speed(ours, algo, folder, arguments.episodes)
                bare, bare_mean = speed(bare_loop, algo, folder, arguments.episodes)
                rllib, _ = speed(by_rllib, algo, folder, arguments.episodes // 10)
                assert np.isclose(our_mean, bare_mean)
                rounds.append((our, bare, rllib))
        algo.stop()
        our, bare, rllib = map(statistics.median, zip(*rounds, strict=True))
        print(
            f"{'Recorded days' if recorded else 'Seeded'}: {our:.0f} steps/s, which is "
            f"{our / rllib:.1f} x RLlib's runner ({rllib:.0f}), and takes {bare / our:.2f} x the "
            f"time of the bare loop ({bare:.0f})"
        )


if __name__ == "__main__":
    main()
