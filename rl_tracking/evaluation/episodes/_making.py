"""Making envs: a checkpoint's own with its runner's `make_env`, and any other by calling it.

So vector modes, callbacks and custom runners need no copy here.
"""

import inspect
import json
import warnings
from collections.abc import Mapping
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec
from ray import cloudpickle
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.env.env_context import EnvContext
from ray.rllib.env.multi_agent_env_runner import MultiAgentEnvRunner
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner

from rl_tracking.errors import CheckpointError
from rl_tracking.evaluation.episodes._env_choice import EnvChoice, runner_settings
from rl_tracking.evaluation.episodes._env_groups import (
    Envs,
    JointEnvs,
    SeparateEnvs,
    seed_global_generators,
)
from rl_tracking.evaluation.episodes._episode import PlayedEnv
from rl_tracking.packing import PackedEnv
from rl_tracking.policy import absent_name, read_settings
from rl_tracking.results import is_multi_agent, merged
from rl_tracking.rllib import OPTIONS_ATTRIBUTE, as_list, copied, is_external, prepares_envs
from rl_tracking.utils.secrets import variables_in

_EVALUATION_SEED_OFFSET = 1_000_000  # RLlib's


class WatchedIndex:
    """Notes that a runner's index is read. A process has one group of envs, and so one note."""

    was_read = False

    @property
    def worker_index(self) -> int:
        WatchedIndex.was_read = True
        return int(vars(self)["worker_index"])

    @worker_index.setter
    def worker_index(self, index: int) -> None:
        vars(self)["worker_index"] = index


class _Context(WatchedIndex, EnvContext):
    __str__ = dict.__repr__  # An env that prints its config does not depend on its index.


class _EnvIsMade(Exception):
    """Ends a runner's constructor before it builds a module, which we have already."""


class EnvRecipe:
    """How to make the chosen env, with `env_config` over any config that it inherits."""

    def __init__(
        self, choice: EnvChoice, checkpoint: Path, env_config: Mapping[str, Any] | None
    ) -> None:
        self.runners, self._is_own = choice.runners, choice.is_own
        self._settings: dict[str, Any] = {}
        if choice.is_own:
            stored = read_settings(checkpoint)
            self._settings = runner_settings(stored, of_training=choice.of_training)
        inherited = self._settings.get("env_config", {})
        self._config = merged(inherited, env_config or {})
        self._maker, name = choice.maker_for(self._settings.get("env"))
        self._callbacks, unknown = _env_callbacks(self._settings)

        secrets = choice.secrets
        if secrets.withheld.places:
            parts = self._maker, self._config, self._callbacks, _env_functions(self._settings)
            in_config = variables_in({"env": cloudpickle.dumps(parts)})
            secrets.withheld.require({*in_config, *secrets.in_code})

        task, own_task = secrets.task(name, self._config), secrets.task(name, inherited)
        words = json.dumps(secrets.plain(self._config).data, sort_keys=True)
        self.place = PlayedEnv(
            env=f"{name} {words}" if self._config else name,
            task_tag=task.to_tag(),
            is_own_task=choice.is_own and own_task == task,
            unknown_callbacks=unknown,
        )

    @property
    def envs_to_a_runner(self) -> int:
        return self.runners.envs if self._is_own else 1

    @property
    def is_plain(self) -> bool:
        """Whether nothing but the maker and its config has a say in the envs."""
        settings = self._settings
        mode = gymnasium.VectorizeMode(_vector_mode(settings))
        has_hooks = self._callbacks or settings.get("callbacks_on_environment_created")
        return mode is mode.SYNC and not (has_hooks or settings.get("env_runner_cls"))

    @cached_property
    def key(self) -> bytes:
        """Equal for recipes that give the same envs. Only a callback can read other settings."""
        checks = self._settings.get("disable_env_checking")
        rest = (self.runners, self._is_own, checks) if self.is_plain else self._settings
        pickled: bytes = cloudpickle.dumps((self._maker, self._config, rest))
        return pickled

    def make(self, index: int, count: int, seed: int) -> Envs:
        """The `count` envs of the runner `index`. They may draw from generators with `seed`."""
        WatchedIndex.was_read = False
        maker = self._maker.unpacked() if isinstance(self._maker, PackedEnv) else self._maker
        if self._is_own:
            return self._by_a_runner(maker, index, count, seed)
        seed_global_generators(seed + index)
        with ExitStack() as cleanup:
            made = []
            for _ in range(count):
                made.append(_call(maker, self._context(index)))
                cleanup.callback(getattr(made[-1], "close", lambda: None))
            return SeparateEnvs(made, cleanup.pop_all().close)

    def _context(self, index: int) -> Any:
        return _Context(
            copied(self._config),  # An env may pop or change its options.
            worker_index=index,
            num_workers=self.runners.indices[-1],
            remote=bool(self._settings.get("remote_worker_envs")),
        )

    def _by_a_runner(self, maker: Any, index: int, count: int, seed: int) -> Envs:
        settings, has_agents = self._settings, is_multi_agent(self._settings)
        for needed in [settings.get("env_runner_cls"), *_env_functions(settings)]:
            name = absent_name(needed)
            if name:
                raise CheckpointError(
                    f"The checkpoint's env is made with {name}, which cannot be imported here. "
                    "Put its code on PYTHONPATH, or pass env= (--env) with a factory."
                )
        own_seed = settings.get("seed")
        if own_seed is not None:
            seed = int(own_seed) + (_EVALUATION_SEED_OFFSET if settings.get("in_evaluation") else 0)
        config_class = settings.get("class") or AlgorithmConfig
        config = AlgorithmConfig() if absent_name(config_class) else config_class()
        vars(config).update(
            settings,
            env=maker,
            env_config=self._context(index),
            num_envs_per_env_runner=count,
            callbacks_class=self._callbacks,
            num_gpus_per_env_runner=0,  # It would only choose the module's device.
            seed=None,  # The constructor would switch torch to slow, deterministic algorithms.
        )
        usual = MultiAgentEnvRunner if has_agents else SingleAgentEnvRunner
        own_class = None if is_external(settings) else settings.get("env_runner_cls")
        runner_class: Any = own_class or usual

        class Runner(WatchedIndex, runner_class):
            def make_env(self) -> None:
                self.config.seed, WatchedIndex.was_read = own_seed, False
                seed_global_generators(seed + index)
                super().make_env()
                raise _EnvIsMade(self.env)

        config.create_env_on_local_worker = True
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*Overriding environment rllib-")
                Runner(config=config, worker_index=index, num_workers=self.runners.indices[-1])
        except _EnvIsMade as made:
            return _group_of(made.args[0], has_agents)
        raise CheckpointError(
            f"The checkpoint's runner, {runner_class.__name__}, makes no env. Pass env= (--env)."
        )


def _group_of(vector: Any, has_agents: bool) -> Envs:
    """Where a vector env only loops over its envs, we step those ourselves, and only as needed."""
    if has_agents:
        return SeparateEnvs(vector.unwrapped.envs, vector.close)
    if type(getattr(vector, "env", None)) is gymnasium.vector.SyncVectorEnv:
        return SeparateEnvs(vector.env.envs, vector.close)
    return JointEnvs(vector)


def _vector_mode(settings: Mapping[str, Any]) -> Any:
    mode = settings.get("gym_env_vectorize_mode") or "sync"
    return mode.lower() if isinstance(mode, str) else mode


def _env_functions(settings: Mapping[str, Any]) -> list[Any]:
    return as_list(settings.get("callbacks_on_environment_created"))


def _env_callbacks(settings: Mapping[str, Any]) -> tuple[list[Any], list[str]]:
    """The user's callbacks that may prepare an env, and the names of those that are missing."""
    known, missing = [], []
    for entry in as_list(settings.get("callbacks_class")):
        inner = getattr(entry, "func", entry)  # A partial stands for its class.
        name = absent_name(inner)
        if name:
            missing.append(name)
        elif hasattr(entry, OPTIONS_ATTRIBUTE):  # Ours
            continue
        elif prepares_envs(inner) or not isinstance(inner, type):
            known.append(entry)
    return known, missing


def _call(maker: Any, context: Any) -> Any:
    if isinstance(maker, EnvSpec):
        return gymnasium.make(maker, disable_env_checker=True, **context)
    return maker(**context) if _takes_keywords(maker, context) else maker(context)


def _takes_keywords(maker: Any, config: dict[str, Any]) -> bool:
    """Whether an env takes its options as keywords, like Gymnasium's, or as RLlib's one config."""
    signature = inspect.signature(maker)
    parameters = signature.parameters
    positional = [
        name
        for name, parameter in parameters.items()
        if parameter.kind not in (parameter.KEYWORD_ONLY, parameter.VAR_KEYWORD)
    ]
    if not positional:
        return True
    try:
        signature.bind(**config)
    except TypeError:
        return False
    are_all_named = bool(config) and config.keys() <= parameters.keys()
    return "config" not in positional[0] and ("render_mode" in parameters or are_all_named)
