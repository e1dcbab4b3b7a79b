"""What only a GPU can show. Without one, these tests are skipped."""

import numpy as np
import pytest
import torch
import tree
from ray.rllib.algorithms.sac import SACConfig
from ray.rllib.core.rl_module.rl_module import RLModuleSpec

from rl_tracking import (
    ArgumentError,
    evaluate_checkpoints,
    export_policy,
    load_model,
    start_run,
    warm_start,
)
from tests.support.acting_checkpoints import ppo, save, small
from tests.support.gpus import GPU, Lottery, MovesItself, needs_a_gpu
from tests.support.workers import in_this_process

pytestmark = [needs_a_gpu, pytest.mark.slow]

OBSERVATIONS = np.random.default_rng(0).uniform(-1, 1, (50, 3)).astype(np.float32)


def on_the_gpu(config):
    return config.learners(num_gpus_per_learner=1)


def sac():
    config = small(SACConfig(), "Pendulum-v1").env_runners(rollout_fragment_length=16)
    return config.training(
        train_batch_size_per_learner=8, num_steps_sampled_before_learning_starts=0, alpha_lr=0.1
    )


def test_the_loaded_policy_acts_as_the_learners_module(build, tmp_path):
    algo = build(on_the_gpu(ppo("Pendulum-v1")))
    algo.train()
    algo.save_to_path(tmp_path / "checkpoint")
    module = algo.learner_group._learner.module["default_policy"]
    outputs = module.forward_inference({"obs": torch.tensor(OBSERVATIONS, device=GPU)})
    expected = 2 * outputs["action_dist_inputs"][:, :1].clip(-1, 1).numpy(force=True)
    policy = load_model(tmp_path / "checkpoint")
    np.testing.assert_allclose(policy.predict(OBSERVATIONS)[0], expected, atol=1e-5)
    with pytest.raises(ArgumentError, match="cpu"):
        policy.predict(torch.zeros(3, device=GPU))


@pytest.mark.parametrize(
    ("config", "learned", "metric", "read"),
    [
        (lambda: ppo("Pendulum-v1"), "curr_kl_coeffs_per_module", "curr_kl_coeff", torch.clone),
        (sac, "curr_log_alpha", "alpha_value", torch.exp),
    ],
    ids=["ppo", "sac"],
)
def test_a_warm_start_has_all_that_was_learned(build, tmp_path, config, learned, metric, read):
    def state(algo):
        whole = algo.learner_group.get_state()["learner"]
        return whole["rl_module"], [each["state"]["state"] for each in whole["optimizer"].values()]

    first = build(on_the_gpu(config()))
    *_, result = (first.train() for _ in range(3))
    first.save_to_path(tmp_path / "parent")
    algo = build(warm_start(on_the_gpu(config()).debugging(seed=7), tmp_path / "parent"))
    tree.map_structure(np.testing.assert_array_equal, state(algo), state(first))
    value = read(getattr(algo.learner_group._learner, learned)["default_policy"]).item()
    assert value == pytest.approx(result["learners"]["default_policy"][metric])
    algo.train()


def test_a_module_that_moves_itself_to_the_gpu_acts_on_the_cpu(tmp_path):
    config = ppo(Lottery).rl_module(rl_module_spec=RLModuleSpec(MovesItself))
    folder = save(on_the_gpu(config), tmp_path / "checkpoint", train=True)
    actions, _ = load_model(folder).predict(OBSERVATIONS)
    exported = load_model(export_policy(folder, "policy.onnx").path)
    np.testing.assert_allclose(exported.predict(OBSERVATIONS)[0], actions, atol=1e-5)


def test_an_env_that_draws_on_the_gpu_follows_the_seed(tmp_path):
    folder = save(ppo(Lottery), tmp_path / "checkpoint")

    def mean(seed):
        with in_this_process():
            board = evaluate_checkpoints(folder, episodes=5, seed=seed, resume=False)
        return board.to_pandas()["mean"].item()

    assert mean(0) == mean(0) != mean(100)


def test_a_plain_loop_reports_the_gpu_that_it_computes_on(build, store, client):
    algo = build(on_the_gpu(ppo("CartPole-v1").reporting(min_time_s_per_iteration=3)))
    with start_run(algo, tracking_uri=store, keep_top_k=0) as run:
        run.log(algo.train())
        run_id = run.run_id
    metrics = client.get_run(run_id).data.metrics
    assert metrics["system/gpu_0_memory_usage_megabytes"] > 0
    assert 0 <= metrics["system/gpu_0_utilization_percentage"] <= 100
