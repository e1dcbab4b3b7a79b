"""Keeps what we add to an RLlib config when one of its setters is called later."""

from functools import cache
from typing import Any

from rl_tracking.rllib._config import as_list


def keep_additions(config: Any) -> None:
    """Have later setters of `config`, and of its copies, leave our callbacks and shaping in it.

    RLlib's setters replace a setting, and have no hook. So the config gets a subclass, which
    neither Tune's dict of it nor an algorithm's own config has.
    """
    if not hasattr(config, "keeps_additions"):
        config.__class__ = _keeping(config.__class__)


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
