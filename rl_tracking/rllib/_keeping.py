"""Adding to a user's RLlib config, so that the addition survives a later call of a setter.

A pickled config names `_blank`, so its path stays.
"""

from functools import cache
from typing import Any, TypeVar

from ray.rllib.algorithms.algorithm_config import AlgorithmConfig

from rl_tracking.errors import ArgumentError
from rl_tracking.rllib._config import as_list
from rl_tracking.rllib._ray_internals import is_frozen

Config = TypeVar("Config", bound=AlgorithmConfig)


def require_editable(config: object, caller: str) -> None:
    if not isinstance(config, AlgorithmConfig):
        raise ArgumentError(
            f"{caller} takes an AlgorithmConfig, such as PPOConfig(); got a "
            f"{type(config).__name__}. For a dict, pass PPOConfig().update_from_dict(the_dict)."
        )
    if is_frozen(config):
        raise ArgumentError(
            f"This config belongs to a built algorithm and is frozen. Call {caller} before "
            "build_algo(), or on config.copy(copy_frozen=False)."
        )
    if not config.enable_env_runner_and_connector_v2:
        raise ArgumentError(
            f"{caller} needs RLlib's new API stack. Remove the config.api_stack(...) call that "
            "turns it off."
        )


def keep_additions(config: Any) -> None:
    """Have later setters of `config`, and of its copies, leave our callbacks and shaping in it.

    RLlib's setters replace a setting, and have no hook. So the config gets a subclass, which
    neither Tune's dict of it nor an algorithm's own config has.
    """
    if not hasattr(config, "keeps_additions"):
        config.__class__ = _keeping(config.__class__)


def has_additions(config: Any) -> bool:
    """Whether a config has a callback or reward shaping of ours."""
    names = ("callbacks_class", "callbacks_on_algorithm_init", "_learner_connector")
    return any(_is_ours(each) for name in names for each in as_list(vars(config).get(name)))


@cache
def _keeping(plain: Any) -> type:
    class Keeping(plain):
        keeps_additions = True

        def __setattr__(self, name: str, value: Any) -> None:
            old: Any = vars(self).get(name)
            is_a_hook = name in ("callbacks_class", "callbacks_on_algorithm_init")
            if is_a_hook and any(map(_is_ours, as_list(old))):
                value = _with_our_hooks(as_list(old), as_list(value))
            elif name == "_learner_connector" and _is_ours(old) and not _is_ours(value):
                value = old.after(value)
            super().__setattr__(name, value)

        def get_state(self) -> dict[str, Any]:
            return {**super().get_state(), "class": plain}

        def __reduce__(self) -> tuple[Any, ...]:
            return _blank, (plain,), vars(self)

    Keeping.__name__ = Keeping.__qualname__ = plain.__name__
    return Keeping


def _blank(plain: type) -> Any:
    return object.__new__(_keeping(plain))


def _is_ours(value: Any) -> bool:
    return str(getattr(value, "__module__", "")).startswith("rl_tracking.")


def _with_our_hooks(old: list[Any], given: list[Any]) -> list[Any]:
    """Our hooks, unless one from the same module is given, and then the given ones."""
    replaced = {each.__module__ for each in given if _is_ours(each)}
    return [each for each in old if _is_ours(each) and each.__module__ not in replaced] + given
