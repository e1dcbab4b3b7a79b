"""From a run's config.json back to the values that it was written from.

JSON has an object only by its name, and no tuples, dataclasses or keys other than text. What it
lacks comes from a template: a stored version's config, or the algorithm's defaults. What neither
tells is never guessed.
"""

import ast
import copy
import dataclasses
import json
import pkgutil
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig

from rl_tracking.results import (
    LEFT_OUT,
    PlainConfig,
    is_dataclass_instance,
    is_searched,
    key_text,
    without_addresses,
)
from rl_tracking.rllib import LITERAL_KEYS, OBJECT, SET, TUPLE
from rl_tracking.utils.secrets import MASK

_NOTHING: Any = type("Nothing", (), {})()
_LONGEST_WHOLE = 20_000  # config.json may have cut a list or a dict of this length.
_MODEL_CONFIG = "_model_config"
_IN_A_DICT = {"callbacks_class": "callbacks", "custom_evaluation_function": "custom_eval_function"}
# Texts that several objects may share, as all lambdas of a script do
_VAGUE = re.compile(rf"<|partial\(|\.\.\.|{re.escape(MASK)}")
_CLASS_TEXT = re.compile(r"<class '([\w.]+)'>")
_OBJECT_TEXT = re.compile(r"<.*>|[\w.]+\(.*\)|[\w.]*\.<\w+>[\w.<>]*", re.DOTALL)
_SETTINGS_OF_CODE = re.compile(r"callbacks|(?:_class|_cls|_fn|_function|_connector)$")


class Restorer:
    """Restores one run's settings. Afterwards, `lacking` has the text of each that it could not.

    Args:
        template: Settings that are like the run's.
        is_stored: Whether those are of a version of the run's sweep, and not just defaults.
        searched: The settings in which that version may differ, if it is another trial's.
        types: The run's types by path, if it has recorded them.
    """

    def __init__(
        self,
        template: Mapping[str, Any],
        *,
        is_stored: bool,
        searched: Sequence[str] = (),
        types: Mapping[str, str] | None = None,
    ) -> None:
        self._template, self._is_stored = template, is_stored
        self._searched, self._types = searched, types
        self.lacking: dict[str, str] = {}

    def restore(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        settings = {
            name: self._value(data, self._in_template(name), name) for name, data in stored.items()
        }
        for name in stored if not self.lacking else ():
            if not is_written_as(settings[name], stored[name]):
                self._lack(name, stored[name])
        return settings

    def _in_template(self, name: str) -> Any:
        """A dict that the user wrote may have another of RLlib's spellings of a setting."""
        spellings = (name, f"_{name}", _IN_A_DICT.get(name, name))
        return next(
            (self._template[each] for each in spellings if each in self._template), _NOTHING
        )

    def _lack(self, path: str, data: Any) -> Any:
        self.lacking[path] = data if isinstance(data, str) else json.dumps(data)
        return None

    def _value(self, data: Any, like: Any, path: str) -> Any:
        may_differ = is_searched(path, self._searched)
        fits = like is not _NOTHING and is_written_as(like, data)
        if fits and self._is_stored and not may_differ:
            return like
        kind = None if self._types is None else self._types.get(path, "")
        if isinstance(data, str):
            if fits and self._tells_it_apart(data, like, path):
                return like
            return self._from_text(data, like, path, kind)
        if not isinstance(data, dict | list):
            return data
        is_other_container = isinstance(like, Mapping) and not isinstance(like, dict)
        if kind == OBJECT or is_other_container or len(data) >= _LONGEST_WHOLE:
            is_sure = fits and not (may_differ and _VAGUE.search(json.dumps(data)))
            return like if is_sure and len(data) < _LONGEST_WHOLE else self._lack(path, data)
        if isinstance(data, list):
            return self._sequence(data, like, path, kind)
        if kind not in (None, "", LITERAL_KEYS) or (kind is None and is_dataclass_instance(like)):
            return self._dataclass(data, like, path, kind)
        # A DefaultModelConfig shows only its changed fields, and has other defaults than a dict.
        if path == _MODEL_CONFIG and data and kind is None and not self._is_stored:
            return self._lack(path, data)
        return self._dict(data, like, path, kind)

    def _tells_it_apart(self, text: str, like: Any, path: str) -> bool:
        """Whether a template's value that is written as this text must be the run's."""
        if isinstance(like, str) and like == text:
            return True
        if is_searched(path, self._searched):
            return not _VAGUE.search(_CLASS_TEXT.sub("", text))
        is_hidden = MASK in text or text == LEFT_OUT
        return self._is_stored or not is_hidden or path.startswith("env_config/")

    def _from_text(self, text: str, like: Any, path: str, kind: str | None) -> Any:
        if MASK in text or text == LEFT_OUT:
            return self._lack(path, text)
        if kind == "" or (kind is None and isinstance(like, str)):
            return text
        if path == "env" and kind is None:  # A class's name and a registered one may be alike.
            return _imported(text) or text
        is_code = kind or callable(like) or any(map(_SETTINGS_OF_CODE.search, path.split("/")))
        found = _imported(text) if is_code else None
        found = _from_repr(text, like) if found is None else found
        if found is not None:
            return found
        may_be_a_class = "." in text and _imported(text)
        is_of_an_object = like is not _NOTHING and not isinstance(like, int | float | None | list)
        if is_code or may_be_a_class or is_of_an_object or _OBJECT_TEXT.fullmatch(text):
            return self._lack(path, text)
        return text

    def _sequence(self, data: list[Any], like: Any, path: str, kind: str | None) -> Any:
        likes = list(like) if isinstance(like, list | tuple) else []
        if kind is None:
            kind = SET if isinstance(like, set) else TUPLE if isinstance(like, tuple) else ""
        # An item beyond the template's is most like its last one.
        likes += (likes[-1:] or [_NOTHING]) * (len(data) - len(likes))
        items = [self._value(item, likes[n], f"{path}/{n}") for n, item in enumerate(data)]
        return set(items) if kind == SET else tuple(items) if kind == TUPLE else items

    def _dict(self, data: dict[str, Any], like: Any, path: str, kind: str | None) -> Any:
        likes = like if isinstance(like, dict) else {}
        keys = {key_text(key): key for key in likes}
        restored = {}
        for text, item in data.items():
            key = keys.get(text, text) if kind is None else text
            literal = _literal(text)
            if kind == LITERAL_KEYS or (kind is None and text not in keys):
                if kind or any(not isinstance(each, str) for each in likes):
                    key = keys.get(text, text if literal is None else literal)
                elif literal is not None and not likes:  # It may have been 1 or "1".
                    self._lack(path, data)
            restored[key] = self._value(item, likes.get(key, _NOTHING), f"{path}/{text}")
        return restored

    def _dataclass(self, data: dict[str, Any], like: Any, path: str, kind: str | None) -> Any:
        """`data` has the fields that differ from their defaults."""
        name = f"{type(like).__module__}.{type(like).__qualname__}"
        cls: Any = type(like) if kind in (None, name) else _imported(kind or "")
        if not (isinstance(cls, type) and dataclasses.is_dataclass(cls)):
            return self._lack(path, kind)
        restored = copy.copy(like) if type(like) is cls else object.__new__(cls)
        for each in dataclasses.fields(cls):
            if each.name in data:
                own = getattr(like, each.name, _NOTHING)
                value = self._value(data[each.name], own, f"{path}/{each.name}")
            elif callable(each.default_factory):
                value = each.default_factory()
            else:
                value = each.default
            object.__setattr__(restored, each.name, value)  # It may be frozen.
        return restored


def is_written_as(value: Any, data: Any) -> bool:
    """Whether config.json would have `data` for a value, as far as it shows it."""
    if isinstance(data, str) and not isinstance(value, str):
        # `rl-tracking import` has each object as Tune wrote it.
        text = f"{value.__module__}.{value.__qualname__}" if isinstance(value, type) else str(value)
        if _agree(without_addresses(text), data):
            return True
        if isinstance(value, set) or is_dataclass_instance(value):
            with suppress(ValueError):  # An array has no truth value.
                if _from_repr(data, value) == value:
                    return True
    if isinstance(value, dict) and isinstance(data, dict) and len(value) == len(data):
        items = {key_text(key): item for key, item in value.items()}
        if items.keys() == data.keys():
            return all(is_written_as(items[key], data[key]) for key in data)
    if isinstance(value, list | tuple) and isinstance(data, list) and len(value) == len(data):
        return all(map(is_written_as, value, data))
    if value is None or type(value) in (bool, int, float, str):
        return _agree(value, data)
    return _agree(PlainConfig({"value": value}).data["value"], data)


def _agree(ours: Any, theirs: Any) -> bool:
    """Whether two JSON values are equal, where either may hide a part."""
    if any(isinstance(each, str) and each in (MASK, LEFT_OUT) for each in (ours, theirs)):
        return True
    if type(ours) is not type(theirs):
        return False
    if isinstance(ours, dict):
        return ours.keys() == theirs.keys() and all(_agree(ours[k], theirs[k]) for k in ours)
    if isinstance(ours, list):
        return len(ours) == len(theirs) and all(map(_agree, ours, theirs))
    if isinstance(ours, str) and MASK in theirs:
        return bool(re.fullmatch(".+".join(map(re.escape, theirs.split(MASK))), ours, re.DOTALL))
    return repr(ours) == repr(theirs)  # NaN too


def _imported(name: str) -> Any:
    """The class or function of this name, also in the script that is running; or None."""
    name = name.removeprefix("__main__.")
    if not re.fullmatch(r"[\w.]+", name):
        return None
    for place in (f"__main__:{name}", name) if "." in name else (f"__main__:{name}",):
        with suppress(ImportError, AttributeError, ValueError):
            found = pkgutil.resolve_name(place)
            if callable(found):
                return found
    return None


def _literal(text: str) -> Any:
    with suppress(ValueError, SyntaxError, TypeError, RecursionError):
        return ast.literal_eval(text)
    return None


def _from_repr(text: str, like: Any) -> Any:
    """A set or a dataclass from its repr, if it holds only literals and classes; or None."""
    if isinstance(like, set):
        return _literal(text)
    cls: Any = type(like) if is_dataclass_instance(like) else DefaultModelConfig
    if text.startswith(f"{cls.__name__}("):
        with suppress(ValueError, SyntaxError, TypeError, AttributeError):
            call: Any = ast.parse(_CLASS_TEXT.sub(r"\1", text), mode="eval").body
            return cls(**{each.arg: _argument(each.value) for each in call.keywords})
    return None


def _argument(node: ast.expr) -> Any:
    found = _imported(ast.unparse(node)) if isinstance(node, ast.Attribute) else None
    return found or ast.literal_eval(node)
