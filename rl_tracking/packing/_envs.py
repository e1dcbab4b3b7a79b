"""An env that was registered under a name, for a program in which it is not."""

import builtins
import pickle
import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from types import SimpleNamespace
from typing import Any

from rl_tracking.rllib import ignoring_registrations, registered_env

_from_models: dict[str, Any] = {}  # The Gymnasium specs that models have registered


@dataclass(frozen=True)
class PackedEnv:
    """An env factory. It holds pickles, so it can be sent ahead of the code that they name."""

    name: str
    factory: bytes = b""  # Without one, the name is a Gymnasium id.
    specs: dict[str, bytes] = field(default_factory=dict)  # Of the Gymnasium ids that it may make
    is_local: bool = False  # Whether the factory is this program's own, and not a model's

    def __call__(self, config: Any) -> Any:
        import gymnasium

        maker = self.unpacked()
        return maker(config) if self.factory else gymnasium.make(maker, **config)

    def unpacked(self) -> Any:
        """The factory, or else the Gymnasium spec. This registers the ids that it may make."""
        import gymnasium

        factory = pickle.loads(self.factory) if self.factory else None
        for env_id, pickled in self.specs.items():
            spec = pickle.loads(pickled)  # First, since a module of the user's may register it.
            if not _is_users_id(env_id):
                gymnasium.registry[env_id] = _from_models[env_id] = spec
        return factory or gymnasium.spec(self.name)


def is_registered_here(name: str) -> bool:
    """Whether this program has registered a name itself, and not only through a model."""
    with suppress(ImportError):  # A model's `code_paths` have registered it, in a worker.
        factory = registered_env(name)[0]
        if factory:
            return factory.is_local if isinstance(factory, PackedEnv) else True
    return _is_users_id(name)


def can_make_env(name: str, carried: Collection[str]) -> bool:
    """Whether RLlib may find an env by this name, here or among those that a model carries."""
    is_a_path = ":" in name or "." in name  # RLlib and Gymnasium import those themselves.
    is_an_id = any(each == name or each.startswith(f"{name}-v") for each in _registry())
    return is_a_path or is_an_id or name in carried or is_registered_here(name)


def _is_users_id(env_id: str) -> bool:
    """Whether this program has registered a Gymnasium id, and not Gymnasium or some model."""
    spec = _registry().get(env_id)
    return bool(spec and spec is not _from_models.get(env_id) and not comes_with_gymnasium(env_id))


@contextmanager
def sparing_registrations(envs: Collection[PackedEnv]) -> Iterator[None]:
    """While a model's module is imported, keep it from taking the names of the model's envs.

    It would replace the user's fix, or answer for the next model. Tune's registry is shared by all
    processes of a job.
    """
    ids = {env_id for env in envs for env_id in env.specs}
    users = {env_id: _registry()[env_id] for env_id in ids if _is_users_id(env_id)}
    try:
        with ignoring_registrations({env.name for env in envs if env.factory}):
            yield
    finally:
        _from_models.update({each: _registry().get(each) for each in ids - users.keys()})
        _registry().update(users)


def _registry() -> dict[str, Any]:
    return getattr(sys.modules.get("gymnasium"), "registry", {})


def gymnasium_specs(texts: Iterable[str]) -> dict[str, Any]:
    """The registered specs whose ids are among some texts. An id may follow `module:`."""
    registry, ids = _registry(), {text.rpartition(":")[2] for text in texts}
    return {env_id: registry[env_id] for env_id in sorted(ids) if env_id in registry}


def comes_with_gymnasium(env_id: str) -> bool:
    return env_id in _gymnasiums_ids()


@cache
def _gymnasiums_ids() -> set[str]:
    """The ids that Gymnasium registers as it is imported.

    Its registry does not say who made an entry, and a user's id may have one of its entry points.
    So that module runs once more, with a `register` that only takes notes.
    """
    import gymnasium.envs

    ids: set[str] = set()

    def register(id: str, *_: Any, **__: Any) -> None:
        ids.add(id)

    def import_(name: str, *more: Any) -> Any:
        module = builtins.__import__(name, *more)
        if hasattr(module, "register"):
            return SimpleNamespace(**vars(module) | {"register": register})
        return module

    code = gymnasium.envs.__loader__.get_code("gymnasium.envs")
    exec(code, {"__builtins__": vars(builtins) | {"__import__": import_}})
    return ids
