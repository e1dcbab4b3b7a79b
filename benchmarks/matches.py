"""Rate tic-tac-toe checkpoints, beside a bare loop that plays the same games on the same cores.

Each time includes the start of that method's worker processes, and their imports.
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from functools import cache
from pathlib import Path

import numpy as np

CORES = len(os.sched_getaffinity(0))
OPENING_MOVES = 2


def make_env(config=None):
    from pettingzoo.classic import tictactoe_v3
    from ray.rllib.env.wrappers.pettingzoo_env import PettingZooEnv

    return PettingZooEnv(tictactoe_v3.env())


def train(folder: Path, count: int) -> list[str]:
    """One short PPO run of a masked network against itself."""
    import torch
    from ray import tune
    from ray.rllib.algorithms.ppo import PPOConfig
    from ray.rllib.core.rl_module import MultiRLModuleSpec, RLModuleSpec
    from ray.rllib.core.rl_module.apis import ValueFunctionAPI
    from ray.rllib.core.rl_module.torch import TorchRLModule

    class Masked(TorchRLModule, ValueFunctionAPI):
        def setup(self):
            hidden = [torch.nn.Linear(18, 128), torch.nn.ReLU(), torch.nn.Linear(128, 128)]
            self.net = torch.nn.Sequential(*hidden, torch.nn.ReLU(), torch.nn.Linear(128, 10))

        def _forward(self, batch, **_):
            logits = self.net(batch["obs"]["observation"].float().flatten(1))[:, :9]
            return {
                "action_dist_inputs": logits.masked_fill(batch["obs"]["action_mask"] == 0, -1e9)
            }

        def compute_values(self, batch, embeddings=None):
            return self.net(batch["obs"]["observation"].float().flatten(1))[:, 9]

    tune.register_env("tic-tac-toe", make_env)
    algo = (
        PPOConfig()
        .environment("tic-tac-toe", disable_env_checking=True)
        .env_runners(num_env_runners=0, batch_mode="complete_episodes")
        .multi_agent(policies={"main"}, policy_mapping_fn=lambda *_, **__: "main")
        .rl_module(rl_module_spec=MultiRLModuleSpec(rl_module_specs={"main": RLModuleSpec(Masked)}))
        .training(train_batch_size_per_learner=64, minibatch_size=64, num_epochs=1, lr=3e-3)
        .debugging(seed=0)
        .build_algo()
    )
    paths = [str(folder / f"checkpoint_{index:06d}") for index in range(count)]
    for path in paths:
        algo.train()
        algo.save_to_path(path)
    algo.stop()
    return paths


@cache
def module_in(path: str):
    import torch
    from ray.rllib.core.rl_module import RLModule

    torch.set_num_threads(1)
    return RLModule.from_checkpoint(f"{path}/learner_group/learner/rl_module/main").eval()


def bare_match(first: str, second: str, seeds: list[int]) -> list[float]:
    """What a careful user writes by hand: games side by side, and a forward pass for a player."""
    import torch

    seeds = [seed for seed in seeds for _ in range(2)]
    envs, results = [make_env() for _ in seeds], [0.0] * len(seeds)
    seats = [("player_1", "player_2")[(seed + row % 2) % 2] for row, seed in enumerate(seeds)]
    seen = {row: env.reset(seed=seeds[row])[0] for row, env in enumerate(envs)}
    chances = [np.random.default_rng([seed, 2]) for seed in seeds]
    for turn in range(9):
        agent, actions = ("player_1", "player_2")[turn % 2], {}
        for path, is_first in ((first, True), (second, False)):
            rows = [row for row in seen if (seats[row] == agent) == is_first]
            if turn < OPENING_MOVES:
                for row in rows:
                    legal = np.flatnonzero(seen[row][agent]["action_mask"])
                    actions[row] = legal[chances[row].integers(len(legal))]
            elif rows:
                batch = {
                    name: torch.from_numpy(np.stack([seen[row][agent][name] for row in rows]))
                    for name in ("observation", "action_mask")
                }
                with torch.no_grad():
                    logits = module_in(path).forward_inference({"obs": batch})["action_dist_inputs"]
                actions |= zip(rows, logits.argmax(1).tolist(), strict=True)
        for row, action in actions.items():
            seen[row], rewards, ends, _, _ = envs[row].step({agent: action})
            results[row] += rewards.get(seats[row], 0)
            if ends["__all__"]:
                del seen[row]
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoints", type=int, default=100)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()

    import ray

    from rl_tracking import rate_checkpoints

    ray.init(num_cpus=CORES, include_dashboard=False, logging_level="ERROR")
    with tempfile.TemporaryDirectory() as folder:
        paths, ratios = train(Path(folder), arguments.checkpoints), []
        for _ in range(arguments.repeats):
            began = time.perf_counter()
            ratings = rate_checkpoints(paths, work_dir=f"{folder}/work", resume=False)
            ours, games = time.perf_counter() - began, ratings.games_to_pandas()
            assert ratings.settings["opening_moves"] == OPENING_MOVES
            matches = games.groupby(["checkpoint", "opponent"], sort=False).seed.unique()
            jobs = [(*players, seeds.tolist()) for players, seeds in matches.items()]

            began = time.perf_counter()
            with multiprocessing.get_context("spawn").Pool(CORES) as pool:
                results = np.concatenate(pool.starmap(bare_match, jobs))
            bare = time.perf_counter() - began
            assert (results == games.outcome).all()
            ratios.append(ours / bare)
            print(f"{len(games)} games: rate_checkpoints {ours:.1f} s, bare loop {bare:.1f} s")
    print(f"Median ratio: {np.median(ratios):.2f}")


if __name__ == "__main__":
    main()
