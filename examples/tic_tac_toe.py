"""Learn tic-tac-toe by self-play, and stage the strongest version. Needs `pettingzoo` and `pygame`.

`main` first meets a random player, and then its own snapshots. Its win rate falls as they get
better, so no score from training says which version is best. Matches do.
"""

import random
import sys

import torch
from pettingzoo.classic import tictactoe_v3
from ray import tune
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.core.rl_module import MultiRLModuleSpec, RLModule, RLModuleSpec
from ray.rllib.core.rl_module.apis import ValueFunctionAPI
from ray.rllib.core.rl_module.torch import TorchRLModule
from ray.rllib.env.wrappers.pettingzoo_env import PettingZooEnv

from rl_tracking import MLflowRLCallback, evaluate_checkpoints, load_best_model, rate_checkpoints

quick = "--quick" in sys.argv
iterations, batch, snapshot_every = (3, 200, 2) if quick else (40, 2000, 8)


class MaskedPlayer(TorchRLModule, ValueFunctionAPI):
    def setup(self):
        hidden = [torch.nn.Linear(18, 128), torch.nn.ReLU(), torch.nn.Linear(128, 128)]
        self.body = torch.nn.Sequential(torch.nn.Flatten(), *hidden, torch.nn.ReLU())
        self.move, self.value = torch.nn.Linear(128, 9), torch.nn.Linear(128, 1)

    def _forward(self, batch, **_):
        logits = self.move(self.body(batch["obs"]["observation"].float()))
        return {"action_dist_inputs": logits.masked_fill(batch["obs"]["action_mask"] == 0, -1e9)}

    def compute_values(self, batch, embeddings=None):
        return self.value(self.body(batch["obs"]["observation"].float())).squeeze(-1)


class RandomPlayer(RLModule):
    def _forward(self, batch, **_):
        return {"actions": torch.multinomial(batch["obs"]["action_mask"].float(), 1)[:, 0]}


def against(opponents):
    """A mapping that gives `main` either seat, and the other to one of the opponents."""

    def module_for(agent, episode, **_):
        draw = random.Random(episode.id_)
        return "main" if agent == draw.choice(["player_1", "player_2"]) else draw.choice(opponents)

    return module_for


class SelfPlay(RLlibCallback):
    def on_train_result(self, *, algorithm, **_):
        if algorithm.iteration % snapshot_every == 0:
            main, name = algorithm.get_module("main"), f"main_{algorithm.iteration}"
            opponents = sorted({*algorithm.config.policies, name} - {"main"})
            algorithm.add_module(
                name,
                RLModuleSpec.from_module(main),
                new_agent_to_module_mapping_fn=against(opponents),
            )
            weights = {"rl_module": {name: main.get_state()}}
            algorithm.set_state({"learner_group": {"learner": weights}})


def make_env(config):
    return PettingZooEnv(tictactoe_v3.env(**config))


tune.register_env("tic-tac-toe", make_env)
modules = {"main": RLModuleSpec(MaskedPlayer), "random": RLModuleSpec(RandomPlayer)}
config = (
    PPOConfig()
    .environment("tic-tac-toe")
    .env_runners(num_env_runners=0, num_envs_per_env_runner=20, batch_mode="complete_episodes")
    .multi_agent(
        policies=set(modules), policy_mapping_fn=against(["random"]), policies_to_train=["main"]
    )
    .rl_module(rl_module_spec=MultiRLModuleSpec(rl_module_specs=modules))
    .training(lr=2e-3, train_batch_size_per_learner=batch, minibatch_size=batch // 8, num_epochs=6)
    .training(entropy_coeff=0.03, use_kl_loss=False)
    .evaluation(
        evaluation_interval=1 if quick else 2,
        evaluation_duration=20,
        evaluation_config={"num_envs_per_env_runner": 1},
    )
    .callbacks(SelfPlay)
)
tracking = MLflowRLCallback(confirm={"budget": 200} if quick else "auto")
run_config = tune.RunConfig(
    stop={"training_iteration": iterations}, callbacks=[tracking], verbose=0
)
tune.Tuner("PPO", param_space=config, run_config=run_config).fit()

versions, games = "models:/tic-tac-toe", batch // 2
print(rate_checkpoints(versions, games=games // 5))
print(evaluate_checkpoints(versions, opponent="random", episodes=games, batch_size=100))

policy, env = load_best_model("tic-tac-toe", "Staging"), make_env({})  # It plays either seat.
observations, _ = env.reset()
actions, _ = policy.predict(observations)
print(f"The staged version opens on square {actions['player_1']}.")
