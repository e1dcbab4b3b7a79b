"""What `rllib/` and `warm/` expect of Ray's private names, and of each method that they replace.

A test's name says what a new release has moved.
"""

import inspect
from collections import OrderedDict
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import psutil
import pytest
import ray
import torch
import tree
from ray import cloudpickle, tune
from ray.rllib.algorithms.marwil.marwil_learner import MARWILLearner
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.connectors.env_to_module import FlattenObservations, MeanStdFilter
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from rl_tracking import instrument, shape_rewards
from rl_tracking.policy import ALGORITHM_STATE, read_state
from rl_tracking.rllib import _ray_internals as internals
from rl_tracking.warm import _inheriting
from rl_tracking.warm._parent import _KINDS
from tests.support.known_envs import CLOCK, Ledger, Team, sharing_a_module, tiny
from tests.support.local import without_a_cluster
from tests.support.sweeps import warnings

pytestmark = pytest.mark.oldest


def filtered(algorithm="PPO", **sizes):
    config = tiny(algorithm, Ledger, **{"batch": 10, "lengths": [5]} | sizes)
    return config.env_runners(env_to_module_connector=lambda *_: MeanStdFilter())


def replaying(kind, agents=""):
    if agents:
        config = sharing_a_module(tiny("DQN", Team, cast=[("a", 0, 15, 4)]))
    else:
        config = tiny("DQN", Ledger, fragment=15, lengths=[15, 30])
    buffer = {"type": f"{agents}{kind}EpisodeReplayBuffer", "capacity": 50, "alpha": 1, "beta": 1}
    return config.training(n_step=3, replay_buffer_config=buffer)


def spy(target, name):
    """Replaces a method on one object, as we do. Gives the arguments of each call."""
    calls, method = [], getattr(target, name)

    def noting(*args, **kwargs):
        calls.append((args, kwargs))
        return method(*args, **kwargs)

    setattr(target, name, noting)
    return calls


def test_runners_and_algorithms_call_the_callbacks_in_their_lists(build):
    class Counting(RLlibCallback):
        episodes = results = 0

        def on_episode_end(self, **_):
            self.episodes += 1

        def on_train_result(self, **_):
            self.results += 1

    algo, counting = build(filtered()), Counting()
    internals.callbacks_of(algo.env_runner).insert(0, counting)
    algo.callbacks.insert(0, counting)
    algo.train()
    assert (counting.episodes, counting.results) == (2, 1)


def test_a_runner_steps_and_resets_through_its_envs_attributes(build):
    runner = build(filtered()).env_runner
    steps, resets = spy(runner.env, "step"), spy(runner.env, "reset")
    runner.sample(num_timesteps=3)
    assert (len(steps), len(resets)) == (3, 1)


@pytest.mark.parametrize("algorithm", ["PPO", "DQN", "IMPALA"])
def test_what_get_metrics_returns_reaches_aggregate_under_its_key(build, algorithm):
    algo = build(filtered(algorithm).evaluation(evaluation_interval=1, evaluation_duration=1))

    def mark(runner):
        get_metrics = runner.get_metrics

        def marked():
            metrics = OrderedDict(get_metrics())
            metrics.mark = True
            return metrics

        runner.get_metrics = marked

    mark(algo.env_runner)
    mark(algo.eval_env_runner)
    calls = spy(algo.metrics, "aggregate")
    algo.train()
    keys = set()
    for arguments, options in calls:
        [stats] = arguments or [options["stats_dicts"]]
        if any(hasattr(each, "mark") for each in stats):
            keys.add(options["key"])
    assert keys == {"env_runners", ("evaluation", "env_runners")}


def test_log_result_is_looked_up_on_the_algorithm_and_runs_its_callbacks(build):
    config = filtered().callbacks(on_train_result=lambda *, result, **_: result.update(mine=1))
    algo, seen = build(config), []

    def log_result(result):
        seen.append("mine" in result)
        type(algo).log_result(algo, result)
        seen.append("mine" in result)
        result["last"] = 1

    algo.log_result = log_result
    assert algo.train()["last"] == 1 and seen == [False, True]


def test_step_and_restore_from_path_are_looked_up_on_the_algorithm(build, tmp_path):
    algo = build(filtered())
    algo.save_to_path(tmp_path / "saved")
    steps, restores = spy(algo, "step"), spy(algo, "restore_from_path")
    algo.train()
    algo.restore(str(tmp_path / "saved"))  # As Tune does
    assert (len(steps), len(restores)) == (1, 1)


def test_a_vector_env_batches_each_envs_info_with_add_info():
    env, noted = gym.vector.SyncVectorEnv([lambda: Ledger({})] * 2), {}
    env.reset()
    internals.watch_infos(env, noted.__setitem__)
    env.step([0, 0])
    assert noted == {row: {"score": 2, "word": "two"} for row in (0, 1)}


def test_a_runners_pipelines_and_a_filters_update_stats(build):
    runner = build(filtered()).env_runner
    first, second = internals.pipelines_of(runner)
    assert first is internals.env_to_module_of(runner)
    assert [type(each).__name__ for each in (first, second)] == [
        "EnvToModulePipeline",
        "ModuleToEnvPipeline",
    ]
    runner.sample(num_timesteps=3)
    connector = first.connectors[0]
    assert internals.freeze_filter(connector)
    before = connector.get_state()
    runner.sample(num_timesteps=3)
    tree.map_structure(np.testing.assert_array_equal, connector.get_state(), before)


def test_a_connectors_multi_agent_agent_ids_and_keys_to_remove():
    assert internals.works_by_agent(MeanStdFilter(multi_agent=True))
    assert not internals.works_by_agent(MeanStdFilter())
    space = gym.spaces.Dict(mask=CLOCK, time=CLOCK)
    flattening = FlattenObservations(space, CLOCK, agent_ids=["a"], keys_to_remove=["mask"])
    assert internals.flattening_of(flattening) == (["a"], ["mask"])


def test_a_modules_forward_inference_has_a_bare_form(build):
    module, batch = build(filtered()).get_module(), {"obs": torch.ones(1, 1)}
    bare = internals.bare_inference_of(module)
    assert bare != module.forward_inference
    tree.map_structure(torch.testing.assert_close, bare(batch), module.forward_inference(batch))


def test_a_configs_private_settings():
    config = PPOConfig()
    assert not internals.syncs_runners_itself(config)
    assert internals.syncs_runners_itself(tiny("IMPALA", Ledger))
    assert not internals.is_frozen(config) and internals.is_frozen(config.copy(copy_frozen=True))
    assert not internals.saves_with_msgpack(vars(config))
    assert internals.saves_with_msgpack(vars(config.experimental(_use_msgpack_checkpoints=True)))
    assert internals.learner_connector_of(config.learners(learner_connector=max)) == (max, True)


def test_a_config_has_the_settings_that_a_warm_start_inherits():
    names = {
        *_inheriting._NETWORK,
        *_inheriting._MULTI_AGENT,
        *_inheriting._ADDS_DEFAULTS.values(),
        _inheriting._LEARNER_CONNECTOR,
        _inheriting._ENV_HOOKS,
    }
    assert names - vars(PPOConfig()).keys() == set()


def test_a_config_unpickles_extra_python_environs_before_the_settings_that_name_code():
    order = list(vars(PPOConfig()))
    first = order.index("extra_python_environs_for_worker")
    assert all(first < order.index(name) for name in ("env", *_inheriting._NETWORK))


def test_a_configs_setters_go_through_setattr_and_an_algorithm_gets_the_plain_class(build):
    config = instrument(shape_rewards(filtered(), np.ones_like))
    config.callbacks(RLlibCallback).learners(learner_connector=lambda *_: [])
    assert len(config.callbacks_class) == 2 and "shape_rewards" in repr(config._learner_connector)
    assert type(build(config).config) is PPOConfig


def test_ppo_flags_the_phantom_step_before_a_users_learner_connector(build):
    seen = []

    class Looking(ConnectorV2):
        def __call__(self, *, batch, episodes, shared_data, **_):
            seen.append((shared_data.get(internals.PHANTOM_STEP_FLAG), len(episodes[0])))
            return batch

    build(filtered().learners(learner_connector=lambda *_: Looking())).train()
    assert seen == [(True, 5 + 1)]


@pytest.mark.parametrize("agents", ["", "MultiAgent"])
@pytest.mark.parametrize("kind", ["", "Prioritized"])
def test_a_replay_buffers_sample_and_its_stored_episodes(build, kind, agents):
    algo = build(replaying(kind, agents))
    buffer = algo.local_replay_buffer
    calls = spy(buffer, "sample")
    algo.train()
    assert buffer._num_episodes_evicted and "gamma" in calls[-1][1]
    for index, transition in enumerate(buffer.sample(**calls[-1][1])):
        stored = internals.stored_episode(buffer, transition, index)
        assert stored.get_actions(transition.t_started) == transition.get_actions(0)
        assert transition.extra_model_outputs["n_step"][0] == 3


def test_without_a_buffers_stored_episodes_shaping_warns_and_goes_on(build, monkeypatch, caplog):
    moved = SimpleNamespace(episode_id_to_index={})
    monkeypatch.setattr(
        "rl_tracking.rllib._replay.stored_episode",
        lambda _, *rest: internals.stored_episode(moved, *rest),
    )
    build(shape_rewards(replaying(""), lambda part: part.get_rewards())).train()
    [message] = warnings(caplog)
    assert "sees n steps as one" in message


@pytest.mark.parametrize(("algorithm", "setting"), [("PPO", "kl_coeff"), ("SAC", "initial_alpha")])
def test_a_learners_coefficient_and_its_metric_in_a_checkpoint(build, tmp_path, algorithm, setting):
    algo, kind = build(filtered(algorithm)), _KINDS[setting]
    algo.train()
    algo.save_to_path(tmp_path / "saved")
    assert torch.is_tensor(getattr(algo.learner_group._learner, kind.variables)["default_policy"])
    state = read_state(tmp_path / "saved", Path(ALGORITHM_STATE).stem)
    assert f"learners--default_policy--{kind.metric}" in state["metrics_logger"]["stats"]


def test_marwils_learner_names_its_advantage_norm():
    """It cannot be built without offline data."""
    kind = _KINDS["moving_average_sqd_adv_norm_start"]
    source = inspect.getsource(inspect.getmodule(MARWILLearner))
    assert f"self.{kind.variables}" in source and f'"{kind.metric}"' in source


def test_tunes_registry_of_envs(name):
    with internals.ignoring_registrations([name]):
        tune.register_env(name, Team)
        tune.register_env(f"other {name}", Ledger)
    assert internals.registered_env(name) == (None, True) and internals.pickled_env(name) is None
    assert internals.registered_env(f"other {name}") == (Ledger, True)
    tune.register_env(name, Team)
    assert cloudpickle.loads(internals.pickled_env(name)) is Team
    assert "register" not in vars(tune.registry._global_registry)


def test_the_error_of_an_actor_that_could_not_be_built(ray_session):
    class Part:
        def __init__(self, is_broken):
            assert not is_broken, "no track"

    group = ray.util.placement_group([{"CPU": 0.1}])
    inside = PlacementGroupSchedulingStrategy(group)
    kind = ray.remote(num_cpus=0, scheduling_strategy=inside)(Part)
    whole, broken = kind.remote(False), kind.remote(True)
    with pytest.raises(ray.exceptions.RayActorError):
        ray.get(broken.__ray_ready__.remote())
    assert "no track" in internals.creation_error_beside(whole._actor_id.hex())
    ray.util.remove_placement_group(group)


def test_ray_counts_the_free_memory():
    assert 0 < internals.free_memory() < psutil.virtual_memory().total


def test_ray_bundles_nvidias_library():
    assert callable(internals.bundled_nvml().nvmlInit)


def test_a_workers_mode_and_the_free_resources_of_nodes(ray_session):
    def roles():
        return internals.is_driver(), internals.is_worker()

    assert (roles(), ray.get(ray.remote(roles).remote())) == ((True, False), (False, True))
    [node] = internals.free_resources_by_node()
    assert node["object_store_memory"] > 0


def test_a_trials_actor_takes_a_call_before_its_first_step(ray_session, tmp_path):
    class Marked(tune.Trainable):
        mark = 0

        def step(self):
            return {"mark": self.mark, "done": True}

    class Marking(tune.Callback):
        def on_trial_start(self, trial, **_):
            internals.call_in_trial(trial, lambda trainable: setattr(trainable, "mark", 1))

    analysis = tune.run(Marked, callbacks=[Marking()], storage_path=str(tmp_path), verbose=0)
    assert analysis.trials[0].last_result["mark"] == 1


def test_the_actors_of_a_learner_group_and_its_shutdown(ray_session):
    algo = filtered().learners(num_learners=1).build_algo()
    [reply] = algo.learner_group.foreach_learner(lambda _: ray.get_runtime_context().get_actor_id())
    assert internals.actor_ids(algo) == [reply.get()]
    assert not internals.has_lost_its_learners(algo)
    algo.stop()
    assert internals.has_lost_its_learners(algo)


def test_what_is_trained_without_a_cluster_equals_what_is_trained_on_one(ray_session, build):
    def trained():
        algo = build(filtered())
        algo.train()
        return algo.learner_group.get_state()["learner"]["rl_module"]

    with without_a_cluster():
        weights = trained()
    tree.map_structure(np.testing.assert_array_equal, weights, trained())
