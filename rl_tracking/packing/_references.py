"""The modules and the texts that a checkpoint's pickles name, found without running them.

Unpickling would rewrite the script's own classes in the driver. Only some settings count for
acting, or a policy would require all that its callbacks import.
"""

import dis
import io
import pickle
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from rl_tracking.rllib import OPTIONS_ATTRIBUTE, as_list, prepares_envs

_IMPORT = dis.opmap["IMPORT_NAME"]
# The settings that it takes to act, to make the env, and to measure as training did
_SETTINGS = (
    *("env", "env_config", "observation_space", "action_space", "policies", "policy_mapping_fn"),
    *("policies_to_train", "_rl_module_spec", "_model_config", "_env_to_module_connector"),
    *("_module_to_env_connector", "env_runner_cls", "callbacks_on_environment_created"),
)
_PICKLE_STARTS = (b"\x80\x04\x95", b"\x80\x05\x95")


@dataclass(frozen=True)
class Pickles:
    """A checkpoint's pickled config, and the pickles that rebuild its modules and connectors."""

    config: bytes = b""
    parts: Sequence[bytes] = ()


@dataclass
class References:
    """What some pickles name."""

    modules: set[str] = field(default_factory=set)
    texts: set[str] = field(default_factory=set)
    envs: set[str] = field(default_factory=set)  # The names that a config gives for its envs
    guesses: set[str] = field(default_factory=set)  # Modules, if there are any of these names


class _Node(type):
    """Stands for anything that a pickle names or builds. It is a type, so that it can be built."""

    origin: tuple[str, str]
    links: list[Any]

    def __setstate__(cls, state: Any) -> None:
        cls.links.append(state)

    def __setitem__(cls, key: Any, value: Any) -> None:
        cls.links.append({key: value})

    def extend(cls, items: Any) -> None:
        cls.links.append(items)


def _built(maker: _Node, *arguments: Any, **keywords: Any) -> _Node:
    # cloudpickle fills a function or a class in after it has made it.
    if maker.origin[1].endswith("_setstate") and isinstance(arguments[0], _Node):
        arguments[0].links += arguments[1:]
        return arguments[0]
    return _node(("", ""), [maker, arguments, keywords])


def _node(origin: tuple[str, str], links: list[Any]) -> _Node:
    return _Node("Node", (), {"origin": origin, "links": links, "__new__": _built})


class _Recorder(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _node((module, name), [])


def _graph(pickled: bytes) -> Any:
    return _Recorder(io.BytesIO(pickled)).load()


def _reachable(root: Any) -> Iterator[Any]:
    seen, waiting = set(), [root]
    while waiting:
        value = waiting.pop()
        if id(value) not in seen:
            seen.add(id(value))
            yield value
            if isinstance(value, dict):
                waiting += [*value, *value.values()]
            elif isinstance(value, _Node):
                waiting += value.links
            elif isinstance(value, list | tuple | set | frozenset):
                waiting += value


def references_of(pickles: Pickles) -> References:
    """What the pickles name. Of a config, only the settings in `_SETTINGS` and a few more."""
    found, roots = References(), [_graph(part) for part in pickles.parts]
    if pickles.config:
        (config, *_), _ = _graph(pickles.config)["ctor_args_and_kwargs"]
        settings = _attributes(config)
        for layer in (settings, _attributes(settings.get("evaluation_config"))):
            roots += [layer.get(name) for name in _SETTINGS]
            roots += filter(_prepares_envs, as_list(_callbacks_in(layer)))
            if isinstance(layer.get("env"), str):
                found.envs.add(layer["env"])
        if settings.get("_env_to_module_connector"):  # To train on, it may need its counterpart.
            roots.append(settings.get("_learner_connector"))
        callbacks = _reachable(_callbacks_in(settings))
        roots += [each.get(OPTIONS_ATTRIBUTE) for each in callbacks if isinstance(each, dict)]
    for value in _reachable(roots):
        _note(value, found)
    return found


def references_to_train(config: bytes) -> References:
    """All that a checkpoint's pickled config names, with its algorithm's class."""
    found = References()
    for value in _reachable(_graph(config)) if config else ():
        _note(value, found)
    return found


def _callbacks_in(settings: Mapping[Any, Any]) -> Any:
    return settings.get("callbacks_class") or settings.get("callbacks")


def _prepares_envs(callback: Any) -> bool:
    """Whether a pickled callback, or a class that it leads to, has `on_environment_created`."""
    for value in _reachable(callback):
        if isinstance(value, dict) and "on_environment_created" in value:  # Pickled by value
            return True
        if isinstance(value, _Node):
            module, name = value.origin
            if prepares_envs(getattr(sys.modules.get(module), "__dict__", {}).get(name)):
                return True
    return False


def holds_one(kind: type, pickled: bytes) -> bool:
    """Whether a pickle is that of an instance of this class."""
    return _is_instance(_graph(pickled), kind)


def attributes_within(kind: type, pickled: bytes) -> Mapping[Any, Any]:
    """The attributes of an instance of this class, if there is one anywhere in a pickle."""
    if kind.__module__.encode() not in pickled:  # Most have none, and the graph takes time.
        return {}
    instances = (node for node in _reachable(_graph(pickled)) if _is_instance(node, kind))
    return _attributes(next(instances, None))


def _is_instance(node: Any, kind: type) -> bool:
    is_built = isinstance(node, _Node) and bool(node.links)
    return is_built and node.links[0].origin == (kind.__module__, kind.__name__)


def _attributes(config: Any) -> Mapping[Any, Any]:
    state = config.links[-1] if isinstance(config, _Node) and config.links else config
    return state if isinstance(state, dict) else {}


def _note(value: Any, found: References) -> None:
    if isinstance(value, str):
        found.texts.add(value)
    elif isinstance(value, bytes) and value.startswith(_PICKLE_STARTS):  # A warm start's env
        with suppress(Exception):  # Other bytes may begin like a pickle.
            for inner in _reachable(_graph(value)):
                _note(inner, found)
    elif isinstance(value, _Node) and value.origin[0]:
        found.modules.add(value.origin[0])
    elif isinstance(value, _Node):
        maker, arguments, _ = value.links[:3]
        if maker.origin[1] == "subimport":
            found.modules.add(arguments[0])
        elif maker.origin[0].startswith("pathlib"):
            found.texts.add("/".join(map(str, arguments)))
        elif maker.links[1:2] == [("CodeType",)]:
            found.guesses.update(_imports_of_code(arguments))


def _imports_of_code(arguments: Sequence[Any]) -> Iterator[str]:
    """What a function that was pickled by value may import when it runs."""
    start = next(index for index, each in enumerate(arguments) if isinstance(each, bytes))
    code, _, names = arguments[start : start + 3]
    for operation, argument in zip(code[::2], code[1::2], strict=True):
        for module in names[argument::256] if operation == _IMPORT else ():
            yield from (module, *(f"{module}.{name}" for name in names))
