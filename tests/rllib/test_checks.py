from functools import partial

import pytest
from ray import tune
from ray.rllib.callbacks.callbacks import RLlibCallback

from rl_tracking import ArgumentError, MLflowRLCallback, RLlibMetricsCallback, instrument
from rl_tracking.rllib import config_problems
from tests.support.known_envs import Ledger, tiny


class Postprocess(RLlibCallback):
    def on_postprocess_trajectory(self, **kwargs):
        pass


class OldSignature(RLlibCallback):
    def on_episode_end(self, *, worker, base_env, episode, policies=None, **kwargs):
        pass


class Modern(RLlibCallback):
    def on_episode_end(self, *, episode, worker=None, **kwargs):
        pass


def problems(*callbacks, metric=None, config=None, **functions):
    config = (config or tiny("PPO", Ledger)).callbacks(list(callbacks), **functions)
    return config_problems(config.to_dict(), metric=metric)


@pytest.mark.oldest
def test_each_mistake_gets_one_message_with_its_fix():
    [message] = problems(Modern, partial(Postprocess))
    assert "Postprocess.on_postprocess_trajectory" in message and "shape_rewards" in message
    [message] = problems(OldSignature)
    assert "requires worker, base_env" in message and "Take env_runner, env" in message
    [message] = problems(on_sample_end=lambda worker, **kwargs: None)
    assert "on_sample_end requires worker" in message
    [message] = problems(tune.logger.CSVLoggerCallback)
    assert "RunConfig(callbacks=[CSVLoggerCallback()])" in message
    [message] = problems(metric="evaluation/env_runners/custom_metrics/pipes_mean")
    assert "evaluation_interval=1" in message


def test_sound_configs_get_no_message():
    evaluating = instrument(tiny("PPO", Ledger).evaluation(evaluation_interval=2))
    assert config_problems(evaluating.to_dict(), metric="evaluation/x") == []
    assert config_problems({"env": "CartPole-v1"}, metric=None) == []
    assert problems(Modern, RLlibMetricsCallback, metric="env_runners/episodes/count") == []
    old_stack = tiny("PPO", Ledger).api_stack(enable_env_runner_and_connector_v2=False)
    assert problems(Postprocess, OldSignature, config=old_stack) == []


def test_instrument_alone_runs_the_checks(build, caplog):
    build(instrument(tiny("PPO", Ledger).callbacks(OldSignature)))
    assert "Take env_runner" in caplog.text  # Before the first episode's end crashes training.

    build(instrument(tiny("PPO", Ledger).callbacks(Postprocess), video_every=1)).train()
    assert caplog.text.count("shape_rewards") == caplog.text.count("films evaluations") == 1


@pytest.mark.parametrize("callback", [RLlibMetricsCallback, RLlibMetricsCallback()])
def test_our_rllib_callback_in_a_run_config_names_the_fix(ray_session, tmp_path, callback):
    run_config = tune.RunConfig(callbacks=[callback], storage_path=str(tmp_path))
    tuner = tune.Tuner("PPO", param_space=tiny("PPO", Ledger), run_config=run_config)

    with pytest.raises(ArgumentError, match=r"config.callbacks\(RLlibMetricsCallback\)"):
        tuner.fit()


@pytest.mark.parametrize("as_instance", [False, True])
def test_our_tune_callback_in_an_rllib_config_names_the_fix(build, as_instance):
    config = tiny("PPO", Ledger).callbacks(MLflowRLCallback() if as_instance else MLflowRLCallback)

    with pytest.raises(ArgumentError, match=r"RunConfig\(callbacks=\[MLflowRLCallback\(\)\]\)"):
        build(config)
