"""Completing a config from its parent's, for a user who lacks the parent's code and script."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

from ray import cloudpickle, tune

from rl_tracking.packing import (
    Code,
    CodeCarrier,
    PackedEnv,
    is_local,
    is_registered_here,
    with_local_edits,
)
from rl_tracking.policy import absent_name
from rl_tracking.results import evaluation_overrides, is_multi_agent, merged
from rl_tracking.rllib import pickled_env, registered_env

# Settings, by the names that users know them under
_INHERITED = {
    "the module": "_rl_module_spec",
    "model_config": "_model_config",
    "env_to_module_connector": "_env_to_module_connector",
    "module_to_env_connector": "_module_to_env_connector",
    "learner_connector": "_learner_connector",
}
_MULTI_AGENT = ("policies", "policy_mapping_fn", "policies_to_train")


def inherit(config: Any, parent: Mapping[str, Any], *, looks_back: bool) -> list[str]:
    """Set what decides the network and the env, where `config` does not. Returns what was set."""
    settings, taken = vars(config), []
    groups = dict(_INHERITED)
    if not looks_back or settings["_env_to_module_connector"]:
        del groups["learner_connector"]  # It is then about learning, as reward shaping is.
    if settings["_rl_module_spec"]:
        del groups["model_config"]
    if is_multi_agent(parent) and not is_multi_agent(settings):
        settings |= {name: parent[name] for name in _MULTI_AGENT if not absent_name(parent[name])}
        taken.append("the multi-agent setup")
    for label, name in groups.items():
        if not settings[name] and parent.get(name) and not absent_name(parent[name]):
            settings[name] = _without_load_paths(deepcopy(parent[name]))
            taken.append(label)
    if config.env is None and parent.get("env") and not absent_name(parent["env"]):
        config.env = parent["env"]
        config.env_config = merged(parent.get("env_config") or {}, config.env_config)
        taken.insert(0, "the env")
    return taken


def _without_load_paths(spec: Any) -> Any:
    """The parent may itself have begun with weights from a folder on its author's disk."""
    for each in (spec, *_inner_specs(spec)):
        if getattr(each, "load_state_path", None):
            each.load_state_path = None
    return spec


def _inner_specs(spec: Any) -> list[Any]:
    inner = getattr(spec, "rl_module_specs", None)
    return list(inner.values()) if isinstance(inner, Mapping) else [inner]


def lend_code(config: Any, code: Code) -> None:
    """Let every process of the run make the parent's env, and import what only its model has."""
    for name, env in code.envs.items():
        if not is_registered_here(name):
            tune.register_env(name, env)
    # The new API stack ignores this setting. It is unpickled before those that may name the code.
    lent = dict(config.extra_python_environs_for_worker)
    lent.pop("rl_tracking_code", None)
    if not is_local(code):
        code = with_local_edits(code)
        if isinstance(config.env, type):
            name = config.env.__name__
            code = code.with_index({name: PackedEnv(name, cloudpickle.dumps(config.env))})
            tune.register_env(name, code.envs[name])
            config.env = name
        for played in (config.env, evaluation_overrides(vars(config)).get("env")):
            _defer_unpickling(played)
        lent["rl_tracking_code"] = CodeCarrier(code)
    config.extra_python_environs_for_worker = lent


def _defer_unpickling(name: Any) -> None:
    """An env runner gets the env's factory before the config, which has the code."""
    pickled = pickled_env(name) if isinstance(name, str) else None
    if pickled and not isinstance(registered_env(name)[0], PackedEnv):
        tune.register_env(name, PackedEnv(name, pickled, is_local=True))
