"""What an RLlib config's settings say, and the mistakes in them that RLlib does not point out.

This imports neither RLlib nor torch.
"""

import inspect
import re
from collections.abc import Iterator, Mapping
from typing import Any

from rl_tracking.results import Metric, evaluation_env
from rl_tracking.rllib._ray_internals import saves_with_msgpack

WARM_START = "warm_start_from"  # A setting, a run's tag, and the mark of the callback that does it
LATE_SCORE = "late_score"  # In a result's payload: a score of the previous iteration's weights

TUNE_CALLBACK_IN_CONFIG = (
    "{name} is a Tune callback, but it was given to config.callbacks(...), which takes RLlib "
    "callbacks. Move it to tune.RunConfig(callbacks=[{name}()])."
)
RLLIB_CALLBACK_IN_RUN_CONFIG = (
    "{name} is an RLlib callback, but it was given to Tune's RunConfig(callbacks=...). Move it to "
    "config.callbacks({name}), or call rl_tracking.instrument(config)."
)
OLD_STACK = (
    "Exact episode, agent and action metrics need RLlib's new API stack. To get them, remove the "
    "config.api_stack(...) call that turns it off; rl_tracking.instrument(config) needs that too."
)

_OLD_STACK_HOOKS = {
    "on_postprocess_trajectory": "To change rewards before learning, use "
    "rl_tracking.shape_rewards(config, func).",
    "on_learn_on_batch": "Use a learner connector: config.learners(learner_connector=...).",
    "on_create_policy": "Use on_algorithm_init, and reach modules with algorithm.get_module().",
    "on_sub_environment_created": "Use on_environment_created.",
}
_RUNNER_HOOKS = (
    "on_episode_created",
    "on_episode_start",
    "on_episode_step",
    "on_episode_end",
    "on_sample_end",
)
_OLD_STACK_ARGUMENTS = {"worker": "env_runner", "base_env": "env", "policies": "rl_module"}


def as_list(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return list(value)
    return [] if value is None else [value]


def callbacks_in(config: Mapping[str, Any]) -> list[Any]:
    """The classes and factories that were given to `config.callbacks(...)`."""
    return as_list(config.get("callbacks_class") or config.get("callbacks"))


def on_new_stack(config: Mapping[str, Any]) -> bool:
    return bool(config.get("enable_env_runner_and_connector_v2", True))


def is_external(config: Mapping[str, Any]) -> bool:
    """Whether episodes come from outside, so that we cannot start any. They may be a robot's."""
    env, _ = evaluation_env(config)
    classes = (getattr(each, "__mro__", ()) for each in (env, config.get("env_runner_cls")))
    return env is None or any(
        cls.__module__.startswith("ray.rllib.") and re.search("External|Tcp", cls.__name__)
        for ancestors in classes
        for cls in ancestors
    )


def warm_start_of(config: Mapping[Any, Any]) -> str | None:
    """What a config trains on from."""
    hooks, uri = as_list(config.get("callbacks_on_algorithm_init")), config.get(WARM_START)
    return uri if isinstance(uri, str) and any(hasattr(h, WARM_START) for h in hooks) else None


def config_problems(config: Mapping[str, Any], *, metric: str | None) -> list[str]:
    """One message for each mistake, with its fix."""
    problems = fatal_problems(config)
    if on_new_stack(config):
        problems += [
            f"{cls.__name__}.{hook} is never called on RLlib's new API stack. {fix}"
            for cls in _callback_classes(config)
            for hook, fix in _OLD_STACK_HOOKS.items()
            if _own_hook(cls, hook)
        ]
    if config.get(WARM_START) and not warm_start_of(config):
        problems.append(
            "This config was made from one with a warm start, and its on_algorithm_init was then "
            "replaced, so training starts from scratch. Call warm_start on this one."
        )
    evaluates = config.get("evaluation_interval") or config.get("offline_evaluation_interval")
    if metric and Metric.logged(metric).phase and not evaluates:
        problems.append(
            f"The score {metric!r} comes from evaluation, but none is configured. Add "
            "config.evaluation(evaluation_interval=1), or drop 'evaluation/' from the metric."
        )
    return problems


def fatal_problems(config: Mapping[str, Any]) -> list[str]:
    """The mistakes that crash training before its first result."""
    problems = [
        TUNE_CALLBACK_IN_CONFIG.format(name=cls.__name__)
        for cls in _callback_classes(config)
        if any(ancestor.__module__ == "ray.tune.callback" for ancestor in cls.__mro__)
    ]
    if not on_new_stack(config):
        return problems
    for name, function in _runner_hooks(config):
        old = [found for found in _required(function) if found in _OLD_STACK_ARGUMENTS]
        if old:
            new = ", ".join(_OLD_STACK_ARGUMENTS[found] for found in old)
            problems.append(
                f"{name} requires {', '.join(old)}, which only RLlib's old API stack passes. "
                f"Take {new} and **kwargs instead."
            )
    return problems


def _callback_classes(config: Mapping[str, Any]) -> Iterator[type]:
    for entry in callbacks_in(config):
        entry = getattr(entry, "func", entry)  # A partial stands for its class.
        yield entry if isinstance(entry, type) else type(entry)


def _own_hook(cls: type, hook: str) -> Any:
    """The hook, if the class has one that is not RLlib's own."""
    function = getattr(cls, hook, None)
    return None if getattr(function, "__module__", "").startswith("ray.rllib.") else function


def prepares_envs(callback: Any) -> bool:
    """Whether a callback class has an `on_environment_created` of the user's."""
    hook = _own_hook(callback, "on_environment_created")
    return hook is not None and not getattr(hook, "__module__", "").startswith("rl_tracking.")


def _runner_hooks(config: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for hook in _RUNNER_HOOKS:
        for cls in _callback_classes(config):
            if _own_hook(cls, hook):
                yield f"{cls.__name__}.{hook}", getattr(cls, hook)
        for function in as_list(config.get(f"callbacks_{hook}")):
            yield f"The function given as {hook}", function


def _required(function: Any) -> list[str]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return []
    return [parameter.name for parameter in parameters if parameter.default is parameter.empty]


def why_saving_harms(config: Mapping[str, Any]) -> str | None:
    """The reason, if a checkpoint that the user did not ask for would change the training."""
    if saves_with_msgpack(config):
        return (
            "With _use_msgpack_checkpoints, saving changes how the process encodes its results, "
            "which can crash training. So we ask for no checkpoint, and register only those that "
            "Tune saves by itself. Turn it off to have every top score registered."
        )
    return None
