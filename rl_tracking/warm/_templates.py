"""The configs that a run's can be restored from: a checkpoint's, or an algorithm's defaults."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ray.rllib.algorithms.algorithm import Algorithm
from ray.tune.error import TuneError
from ray.tune.registry import get_trainable_cls

from rl_tracking import flavor
from rl_tracking.errors import CheckpointError
from rl_tracking.packing import Code, install, warn_of_differences, with_local_edits
from rl_tracking.policy import CONSTRUCTOR, kind_of, read_state
from rl_tracking.rllib import without_loans

_WRAPPED = "rl_tracking_wrapped"
OLD_STACK = (
    "{} was trained on RLlib's old API stack, and only configs of the new one can be loaded. "
    "Algorithm.from_checkpoint(load_checkpoint(uri)).config has that of a version."
)


@dataclass
class Template:
    """A config as Tune's dict, with the classes and the code that it needs."""

    settings: dict[str, Any]
    config_class: Any
    algorithm: Any
    code: Code = field(default_factory=lambda: Code({}))
    withheld: flavor.Withheld = field(default_factory=flavor.Withheld)

    @classmethod
    def of_checkpoint(cls, checkpoint: Path, code: Code, name: str) -> "Template":
        kind = kind_of(checkpoint)
        if kind == "old-stack":
            raise CheckpointError(OLD_STACK.format(name))
        if kind == "other":
            raise CheckpointError(
                f"{name} is not of an RLlib algorithm, so it has no AlgorithmConfig. Its run's "
                "config.json has the trial's config."
            )
        warn_of_differences(code, to_train=True)
        code = with_local_edits(code, to_train=True)
        install(code)
        stored = read_state(checkpoint, CONSTRUCTOR.removesuffix(".pkl"))
        (state, *_), _ = stored["ctor_args_and_kwargs"]
        state = dict(state) if isinstance(state, dict) else state.get_state()
        config_class = state.pop("class")
        config = config_class()
        vars(config).update(
            {name: unwrapped(value) for name, value in without_loans(state).items()}
        )
        algorithm = unwrapped(stored["class"])
        return cls(config.to_dict(), config_class, algorithm, code, flavor.Withheld.of(checkpoint))

    @classmethod
    def of_defaults(cls, algorithm: Any, env_config: Mapping[Any, Any] | None) -> "Template":
        """`env_config` is where secrets come from."""
        config = algorithm.get_default_config()
        settings = config.to_dict() | {"env_config": dict(env_config or {})}
        return cls(settings, type(config), algorithm)


def algorithm_named(name: str) -> Any:
    """The RLlib algorithm that Tune knows by a name, or None."""
    with suppress(TuneError, ImportError):
        found = unwrapped(get_trainable_cls(name))
        if isinstance(found, type) and issubclass(found, Algorithm):
            return found
    return None


def wrapped(cls: Any, bases: tuple[type, ...] = (), **members: Any) -> Any:
    """A subclass that goes by the names of `cls`, and that `unwrapped` takes off again."""
    names = {"__module__": cls.__module__, "__qualname__": cls.__qualname__}
    return type(cls)(cls.__name__, (*bases, cls), {_WRAPPED: cls, **names, **members})


def unwrapped(value: Any) -> Any:
    """A class without the subclasses that Ray makes for an actor, and that `wrapped` makes."""
    while isinstance(value, type):
        inner = vars(value).get(_WRAPPED) or vars(value).get("__ray_actor_class__")
        if inner is None:
            break
        value = inner
    return value
