"""Completes a config from its parent's, for a user who lacks the parent's code and script."""

import pickle
from collections.abc import Mapping
from copy import deepcopy
from typing import Any

from ray import cloudpickle, tune
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig

from rl_tracking.packing import (
    Code,
    CodeCarrier,
    PackedEnv,
    is_local,
    is_registered_here,
    sources_in_use,
    with_local_edits,
)
from rl_tracking.policy import absent_name
from rl_tracking.results import evaluation_overrides, is_multi_agent, merged
from rl_tracking.rllib import (
    CARRIER_KEY,
    as_list,
    pickled_env,
    prepares_envs,
    registered_env,
    with_connectors,
    without_shaping,
)
from rl_tracking.utils.files import Files
from rl_tracking.warm._parent import SCALING

_LEARNER_CONNECTOR = "_learner_connector"
_NETWORK = (
    "_rl_module_spec",
    "_model_config",
    "_env_to_module_connector",
    "_module_to_env_connector",
)
_MULTI_AGENT = ("policies", "policy_mapping_fn", "policies_to_train")
# The algorithms' settings that decide which weights there are, or what their outputs stand for
_MEANING = (
    *SCALING,
    *("dueling", "noisy", "num_atoms", "v_min", "v_max"),  # DQN
    *("twin_q", "n_critics", "n_quantiles"),  # SAC and its relatives
    *("model_size", "symlog_obs"),  # DreamerV3
)
_ADDS_DEFAULTS = {
    "_env_to_module_connector": "add_default_connectors_to_env_to_module_pipeline",
    "_module_to_env_connector": "add_default_connectors_to_module_to_env_pipeline",
}
_ENV_HOOKS = "callbacks_on_environment_created"
_MARK = "is_deferred"


def inherit(config: Any, parent: Mapping[str, Any], *, looks_back: bool) -> list[str]:
    """Set what decides the network and the env, where `config` does not. Returns what was set."""
    settings, taken, names = vars(config), [], list(_NETWORK)
    if config.env is None and _is_there(parent.get("env")):
        config.env = parent["env"]
        config.env_config = merged(parent.get("env_config") or {}, config.env_config)
        taken.append("env")
        if not _env_hooks(settings) and _env_hooks(parent):
            settings[_ENV_HOOKS] = _env_hooks(parent)
            taken.append("on_environment_created")
    if settings["_rl_module_spec"]:
        names.remove("_model_config")
    # Frame stacking has a second half in the learner. Reward shaping is no part of the policy.
    second_half = without_shaping(parent.get(_LEARNER_CONNECTOR)) if looks_back else None
    own = settings["_env_to_module_connector"] or without_shaping(settings[_LEARNER_CONNECTOR])
    if _is_there(second_half) and not own:
        settings[_LEARNER_CONNECTOR] = with_connectors(settings[_LEARNER_CONNECTOR], second_half)
        taken.append(_LEARNER_CONNECTOR)
    unset = [name for name in names if not settings[name] and _is_there(parent.get(name))]
    if is_multi_agent(parent) and not is_multi_agent(settings):
        defaults = vars(AlgorithmConfig()) | {"policies": settings["policies"]}
        unset += [n for n in _MULTI_AGENT if settings[n] is defaults[n] and _is_there(parent[n])]
    blank = vars(type(config)())
    flags = [flag for name, flag in _ADDS_DEFAULTS.items() if name in unset]
    for name in (*_MEANING, *flags):
        is_default = name in blank and settings[name] == blank[name]
        if is_default and parent.get(name, blank[name]) != blank[name]:
            unset.append(name)
    settings |= {name: _without_load_paths(deepcopy(parent[name])) for name in unset}
    return [name.lstrip("_") for name in taken + unset]


def env_parts(config: Any, parent: Mapping[str, Any], code: Code) -> Files:
    """What the env of `config` will have from its parent, which may lack secrets."""
    env, parts = config.env, list[Any]()
    if env is None:
        env = parent.get("env")
        parts += env, merged(parent.get("env_config") or {}, config.env_config), _env_hooks(parent)
    if isinstance(env, str) and env in code.envs and not is_registered_here(env):
        parts.append(code.envs[env])
    return {"env": cloudpickle.dumps(parts), **sources_in_use(code)} if parts else {}


def _env_hooks(settings: Mapping[str, Any]) -> list[Any]:
    """The callbacks that prepare an env, as functions. A class's other hooks stay its author's."""

    def hook_of(cls: type) -> Any:
        return lambda **arguments: cls().on_environment_created(**arguments)

    classes = filter(prepares_envs, as_list(settings.get("callbacks_class")))
    return [*map(hook_of, classes), *filter(_is_there, as_list(settings.get(_ENV_HOOKS)))]


def _is_there(value: Any) -> bool:
    return bool(value) and not absent_name(value)


def _without_load_paths(spec: Any) -> Any:
    """A spec without `load_state_path`, which may name a folder on its author's disk."""
    for each in (spec, *_inner_specs(spec)):
        if getattr(each, "load_state_path", None):
            each.load_state_path = None
    return spec


def _inner_specs(spec: Any) -> list[Any]:
    inner = getattr(spec, "rl_module_specs", None)
    return list(inner.values()) if isinstance(inner, Mapping) else [inner]


def lend_code(config: Any, code: Code, *, to_train: bool = False) -> None:
    """Make a model's code and envs available in every process of a config's run.

    They travel in the config, since a running cluster takes no new runtime environment for runners.
    `to_train` is for a config that also has the model's callbacks and learner.
    """
    # The new API stack ignores this setting. It is unpickled before those that may name the code.
    lent = {k: v for k, v in config.extra_python_environs_for_worker.items() if k != CARRIER_KEY}
    envs = [name for name in code.envs if not is_registered_here(name)]
    lacks_modules = not is_local(code, to_train=to_train)
    if envs or lacks_modules:
        lent[CARRIER_KEY] = CodeCarrier(with_local_edits(code, to_train=to_train), envs)
        lent[CARRIER_KEY].unload(again=True)
    if lacks_modules:
        config.env = _deferred(config.env)
        overrides = evaluation_overrides(vars(config))
        if isinstance(overrides, dict) and "env" in overrides:
            overrides["env"] = _deferred(overrides["env"])
    config.extra_python_environs_for_worker = lent


def _deferred(env: Any) -> Any:
    """An env whose class or factory is unpickled only when it is called.

    A runner unpickles that first, and only then the config, which has the code.
    """
    if isinstance(env, type) and not hasattr(env, _MARK):
        return _deferred_class(env)
    pickled = pickled_env(env) if isinstance(env, str) else None
    if pickled and not isinstance(registered_env(env)[0], PackedEnv):
        tune.register_env(env, PackedEnv(env, pickled, is_local=True))
    return env


def _deferred_class(env: type) -> type:
    """A class that unpickles the env when called. Its names are the env's, so scores compare."""
    pickled = cloudpickle.dumps(env)

    def build(_, config):  # type: ignore[no-untyped-def]
        return pickle.loads(pickled)(config)

    names = {"__module__": env.__module__, "__qualname__": env.__qualname__}
    return type(env.__name__, (), {"__new__": build, _MARK: True, **names})
