"""Every private name of RLlib that we rely on. A new release of Ray may move them.

Each has a test in tests/contracts/. This is used in trials, runners and evaluation workers, and
imports neither RLlib nor torch.
"""

import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from importlib import import_module
from typing import Any

# PPO, APPO and IMPALA append a step to each chunk to bootstrap from, and then set this flag.
PHANTOM_STEP_FLAG = "_added_loss_mask_for_valid_episode_ts"
_WORKER_GROUPS = {
    "env_runners": "env_runner_group",
    "evaluation_runners": "eval_env_runner_group",
    "learners": "learner_group",
}


def call_in_actor(actor: Any, function: Callable[[Any], Any]) -> "Future[Any]":
    future: Future[Any] = actor.__ray_call__.remote(function).future()
    return future


def call_in_trial(trial: Any, function: Callable[[Any], Any]) -> "Future[Any]":
    """Queue `function(algorithm)` on a trial's actor, ahead of whatever Tune asks of it next."""
    return call_in_actor(trial.temporary_state.ray_actor, function)


def follow_trainable(trainable: Any, function: Callable[[], None]) -> None:
    """Call a function whenever a trainable makes a result, and as it stops.

    It goes on a helper that the trainable asks at those times, and so ends with the trainable. A
    checkpoint may pickle the trainable's own attributes or its class. A later call replaces it.
    """
    monitor = getattr(trainable, "_monitor", None)

    def followed(method: Callable[[Any], Any]) -> Callable[[], Any]:
        def call() -> Any:
            function()
            return method(monitor)

        return call

    for name in ("get_data", "is_alive"):
        if hasattr(type(monitor), name):
            setattr(monitor, name, followed(getattr(type(monitor), name)))


def worker_logs() -> dict[str, str]:
    """The files that Ray writes this worker's output to."""
    import ray

    worker = ray._private.worker.global_worker
    return {"stdout": worker.get_out_file_path(), "stderr": worker.get_err_file_path()}


def remote_workers(algorithm: Any) -> dict[str, dict[str, Any]]:
    """An algorithm's remote runners and learners, by their role and their id."""
    found = {}
    for role, group in _WORKER_GROUPS.items():
        manager = getattr(getattr(algorithm, group, None), "_worker_manager", None)
        if manager and manager.actors():
            found[role] = {actor._actor_id.hex(): actor for actor in [*manager.actors().values()]}
    return found


def actor_ids(algorithm: Any) -> list[str]:
    return [actor_id for workers in remote_workers(algorithm).values() for actor_id in workers]


def free_memory() -> int:
    """The bytes that this node has left, within its container's limit, as Ray counts them."""
    return int(import_module("ray._private.utils").estimate_available_memory())


def free_resources_by_node() -> list[dict[str, float]]:
    import ray

    if ray.util.client.ray.is_connected():  # Only a process on the cluster can read this.
        return list(ray.get(ray.remote(num_cpus=0)(free_resources_by_node).remote()))
    return list(import_module("ray._private.state").available_resources_per_node().values())


def ended_jobs() -> list[str]:
    """The ids of the cluster's jobs that have ended, the latest last."""
    ended = [job for job in import_module("ray._private.state").jobs() if job["IsDead"]]
    return [job["JobID"] for job in sorted(ended, key=lambda job: job["EndTime"])]


def maker_of_group(group: str) -> str:
    """The id of the actor that made a placement group, or "" if no actor did."""
    import ray
    from ray.core.generated.gcs_pb2 import PlacementGroupTableData

    tables = ray._private.state.state._connect_and_get_accessor()
    row = tables.get_placement_group_info(ray.PlacementGroupID.from_hex(group))
    maker = ray.ActorID(PlacementGroupTableData.FromString(row).creator_actor_id)
    return "" if maker.is_nil() else str(maker.hex())


def creation_error_beside(actor_id: str) -> str:
    """The traceback of another actor of this one's placement group that could not be built."""
    import ray
    from ray.core.generated.gcs_pb2 import ActorTableData

    tables = ray._private.state.state._connect_and_get_accessor()
    rows = tables.get_actor_table(ray.ActorID.from_hex(actor_id).job_id, "DEAD")
    dead = {row.actor_id.hex(): row for row in map(ActorTableData.FromString, rows)}
    own = tables.get_actor_info(ray.ActorID.from_hex(actor_id))
    group = ActorTableData.FromString(own).placement_group_id if own else b""
    beside = (
        row for key, row in dead.items() if key != actor_id and row.placement_group_id == group
    )
    errors = (row.death_cause.creation_task_failure_context for row in beside if group)
    return next(filter(None, (str(each.formatted_exception_string) for each in errors)), "")


def bundled_nvml() -> Any:
    return import_module("ray._private.thirdparty.pynvml")


def callbacks_of(runner: Any) -> Any:
    return runner._callbacks


def env_to_module_of(runner: Any) -> Any:
    return runner._env_to_module


def pipelines_of(runner: Any) -> list[Any]:
    return [runner._env_to_module, runner._module_to_env]


def watch_infos(env: Any, note: Callable[[int, Any], None]) -> None:
    """Have a Gymnasium vector env show each env's own info, with its row, as it batches them."""
    from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

    vector = getattr(env, "unwrapped", None)
    if isinstance(vector, SyncVectorEnv | AsyncVectorEnv) and hasattr(vector, "_add_info"):
        add_info = vector._add_info

        def add_and_note(batch: Any, info: Any, row: int) -> Any:
            batch = add_info(batch, info, row)
            note(row, info)  # Last, since the call above comes back here for each nested dict.
            return batch

        vars(vector)["_add_info"] = add_and_note


def is_driver() -> bool:
    import ray

    return bool(ray._private.worker.global_worker.mode == ray.SCRIPT_MODE)


def is_worker() -> bool:
    """Whether Ray has started this process. A program under Ray Client is no driver, nor this."""
    import ray

    return bool(ray._private.worker.global_worker.mode == ray.WORKER_MODE)


def freeze_filter(connector: Any) -> bool:
    """Keep a MeanStdFilter from adapting, and say whether this release of Ray allows that."""
    is_known = hasattr(connector, "_update_stats")
    connector._update_stats = False
    return is_known


def works_by_agent(connector: Any) -> bool:
    """Whether one of RLlib's observation connectors was made with `multi_agent=True`."""
    return bool(connector._multi_agent)


def flattening_of(connector: Any) -> tuple[Collection[Any] | None, Collection[Any]]:
    """The agents that a FlattenObservations is limited to, and the keys that it leaves out."""
    return connector._agent_ids, connector._keys_to_remove


def syncs_runners_itself(config: Any) -> bool:
    """Whether an algorithm merges its runners' states as it goes, as asynchronous ones do."""
    return bool(config._dont_auto_sync_env_runner_states)


def has_lost_its_learners(algorithm: Any) -> bool:
    """Whether `stop()` has ended the remote learners, which had the weights."""
    group = getattr(algorithm, "learner_group", None)
    return not getattr(group, "is_local", True) and bool(getattr(group, "_is_shut_down", False))


def is_frozen(config: Any) -> bool:
    return bool(getattr(config, "_is_frozen", False))


def saves_with_msgpack(settings: Mapping[str, Any]) -> bool:
    return bool(settings.get("_use_msgpack_checkpoints"))


def learner_connector_of(config: Any) -> tuple[Any, bool]:
    """A config's learner connector, and whether this release of Ray shows it."""
    return getattr(config, "_learner_connector", None), hasattr(config, "_learner_connector")


def bare_inference_of(module: Any) -> Any:
    """A module's inference, without the wrapper that sets eval mode at every call."""
    return getattr(module, "_forward_inference", module.forward_inference)


def _tunes_registry() -> tuple[Any, Any]:
    """Tune's module and its registry. Without the module, nothing was registered."""
    module = sys.modules.get("ray.tune.registry")
    return module, getattr(module, "_global_registry", None)


def registered_env(name: str) -> tuple[Any, bool]:
    """The factory that `tune.register_env` has for a name, and whether Ray shows its registry."""
    module, envs = _tunes_registry()
    if envs is None:
        return None, module is None
    is_there = envs.contains(module.ENV_CREATOR, name)
    return envs.get(module.ENV_CREATOR, name) if is_there else None, True


def pickled_env(name: str) -> bytes | None:
    """The same factory as Tune has pickled it, so that none of its code runs."""
    module, envs = _tunes_registry()
    if envs is None:
        return None
    pickled: bytes | None = envs._to_flush.get((module.ENV_CREATOR, name))
    if pickled is None and module._internal_kv_initialized():
        pickled = module._internal_kv_get(module._make_key(envs.prefix, module.ENV_CREATOR, name))
    return pickled


@contextmanager
def ignoring_registrations(names: Collection[str]) -> Iterator[None]:
    """Have `tune.register_env` do nothing for some names."""
    if names:
        import_module("ray.tune.registry")
    module, envs = _tunes_registry()
    if not names or envs is None:
        yield
        return
    register, was_replaced = envs.register, "register" in vars(envs)

    def register_others(category: str, key: str, value: Any) -> None:
        if category != module.ENV_CREATOR or key not in names:
            register(category, key, value)

    envs.register = register_others
    try:
        yield
    finally:
        if was_replaced:  # By an outer use of this
            envs.register = register
        else:
            del envs.register


def stored_episode(buffer: Any, transition: Any, index: int) -> Any:
    """The stored episode of one agent that a transition was sampled from, if the buffer tells."""
    number = buffer.episode_id_to_index.get(transition.multi_agent_episode_id or transition.id_)
    try:
        if number is None:  # The prioritized buffer for one agent gives its transitions new ids.
            leaf = buffer._last_sampled_indices[index]
            number = buffer._indices[buffer._tree_idx_to_sample_idx[leaf]][0]
        episode = buffer.episodes[number - buffer._num_episodes_evicted]
    except AttributeError:
        return None
    is_multi_agent = transition.multi_agent_episode_id is not None
    return episode.agent_episodes[transition.agent_id] if is_multi_agent else episode
