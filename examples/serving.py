"""Serve the policy in Production, and watch a promotion and a rollback reach a client.

The policy has an LSTM. The client keeps its state, and so each episode stays with one version.
`rl-tracking serve pole Production` starts the same service from a terminal.
"""

import sys
import time

import gymnasium as gym
import requests
from ray import serve
from ray.rllib.algorithms.ppo import PPOConfig

from rl_tracking import log_model, promote, rollback, serve_app

algo = (
    PPOConfig()
    .environment("CartPole-v1")
    .env_runners(num_env_runners=0)
    .rl_module(model_config={"fcnet_hiddens": [32], "use_lstm": True, "max_seq_len": 20})
    .training(train_batch_size_per_learner=500, num_epochs=5, lr=1e-3)
    .build_algo()
)
for iterations in (0, 1 if "--quick" in sys.argv else 20):
    for _ in range(iterations):
        algo.train()
    trained = log_model(algo.save().checkpoint, registered_model_name="pole")
algo.stop()
old, new = int(trained.registered_model_version) - 1, int(trained.registered_model_version)

promote("pole", "Production", version=old)
serve.run(serve_app("pole", "Production", every=1))
URL = "http://127.0.0.1:8000"


def play(seed):
    env, state, total, done, versions = gym.make("CartPole-v1"), None, 0.0, False, set()
    observation, _ = env.reset(seed=seed)
    while not done:
        request = {"obs": observation.tolist(), "state": state}
        reply = requests.post(f"{URL}/predict", json=request, timeout=30).json()
        state = reply["state"]
        versions.add(reply["version"])
        observation, reward, terminated, truncated, _ = env.step(reply["action"])
        total, done = total + reward, terminated or truncated
    return f"version {', '.join(map(str, versions))} scores {total:.0f}"


def wait_for(version):
    while requests.get(f"{URL}/health", timeout=30).json()["version"] != version:
        time.sleep(0.1)


print(f"At first, {play(seed=0)}.")
promote("pole", "Production", version=new)
wait_for(new)
print(f"After the promotion, {play(seed=0)}.")
rollback("pole", "Production")
wait_for(old)
print(f"After the rollback, {play(seed=0)}.")
serve.shutdown()
