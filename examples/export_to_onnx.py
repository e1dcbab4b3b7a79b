"""Train on Pendulum, export the staged policy, and run it with no Ray and no torch.

The filter and the scaling of actions are inside the file. The second half could run on a robot.
"""

import sys

import gymnasium as gym
import onnxruntime
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.connectors.env_to_module import MeanStdFilter

from rl_tracking import export_policy, load_model, start_run

algo = (
    PPOConfig()
    .environment("Pendulum-v1")
    .env_runners(num_env_runners=0, num_envs_per_env_runner=8)
    .env_runners(env_to_module_connector=lambda *_: MeanStdFilter())
    .rl_module(model_config={"fcnet_hiddens": [64, 64], "fcnet_activation": "relu"})
    .training(train_batch_size_per_learner=1600, minibatch_size=100, num_epochs=6)
    .training(lr=1e-3, gamma=0.95, lambda_=0.5, vf_clip_param=1e4)
    .build_algo()
)
with start_run(algo, experiment_name="pendulum") as run:
    for _ in range(1 if "--quick" in sys.argv else 40):
        run.log(algo.train())
algo.stop()

export = export_policy("models:/pendulum/Staging", "pendulum.onnx", register=True)
print(f"Registered {export.model_uri}. Its check: {export.description['check']}")


def play(choose):
    env, total, done = gym.make("Pendulum-v1"), 0.0, False
    observation, _ = env.reset(seed=0)
    while not done:
        observation, reward, terminated, truncated, _ = env.step(choose(observation))
        total, done = total + reward, terminated or truncated
    return total


policy = load_model("pendulum.onnx")
print(f"The export scored {play(lambda seen: policy.predict(seen)[0]):.0f}")

session = onnxruntime.InferenceSession("pendulum.onnx")
total = play(lambda seen: session.run(["action"], {"obs": seen[None]})[0][0])
print(f"ONNX Runtime alone scored {total:.0f}")
