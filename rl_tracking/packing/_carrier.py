"""A model's code inside a pickle, such as a config's or a policy's."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any
from weakref import WeakValueDictionary

from rl_tracking.packing._code import Code
from rl_tracking.packing._envs import is_registered_here
from rl_tracking.packing._importing import install, uninstall
from rl_tracking.packing._references import attributes_within

_registered: dict[str, str] = {}  # By env, the code whose factory this process registered last
_carriers: "WeakValueDictionary[int, CodeCarrier]" = WeakValueDictionary()


class CodeCarrier:
    """Installs code wherever it is unpickled, so that what is pickled after it can be found.

    It also registers that code's `envs`. Checkpoints hold it, so its path and its state stay.
    """

    def __init__(self, code: Code, envs: Sequence[str] = ()) -> None:
        self.code, self._envs = code, list(envs)
        _carriers[id(self)] = self

    def unload(self, *, again: bool = False) -> None:
        install(self.code)
        for name in self._envs:
            if (again or _registered.get(name) != self.code.key) and not is_registered_here(name):
                from ray import tune

                tune.register_env(name, self.code.envs[name])
                _registered[name] = self.code.key

    def __getstate__(self) -> dict[str, Any]:
        return {"files": self.code.files, "envs": self._envs}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.code, self._envs = Code(state["files"]), state["envs"]
        _carriers[id(self)] = self
        self.unload()

    def __deepcopy__(self, memo: object) -> "CodeCarrier":
        self.unload()  # `build_algo` copies its config, and another model may have the names.
        return self

    def __repr__(self) -> str:
        return f"<model code {self.code.key[:8]}>"


def release(key: str) -> bool:
    """Uninstall the code that has this key, unless a policy or a config still carries it."""
    carriers = (reference() for reference in _carriers.valuerefs())
    if any(each and each.code.key == key for each in carriers):
        return False
    uninstall(key)
    return True


def inherited_code(config: bytes) -> Code:
    """The code that a warm start has put into a config, from that config's pickle."""
    with suppress(Exception):  # Whoever loads a damaged config says so.
        return Code(dict(attributes_within(CodeCarrier, config).get("files", {})))
    return Code({})
