"""YAML as people mean it. PyYAML takes 1e-3 for text, `no` for False and 08:30 for a number."""

import re
from pathlib import Path
from typing import Any

import yaml

from rl_tracking.errors import ArgumentError

_TAG = "tag:yaml.org,2002:"
_SCALARS = {  # Those of YAML 1.2, and the words for true and false that people still type
    "null": r"~|null|Null|NULL|",
    "bool": r"(?i:true|false|yes|no|on|off)",
    "int": r"[-+]?(?:0|[1-9][0-9_]*)",
    "float": r"[-+]?(?:(?:\d+\.\d*|\.\d+)(?:[eE][-+]?\d+)?|\d+[eE][-+]?\d+|\.inf)",
    "merge": "<<",
}


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers: Any = {  # noqa: RUF012
        None: [(_TAG + name, re.compile(f"(?:{text})$")) for name, text in _SCALARS.items()]
    }

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        names = set()
        for key, value in node.value:
            if key.tag in (f"{_TAG}bool", f"{_TAG}null"):  # A scenario may be called `off`.
                key.tag = f"{_TAG}str"
            line = key.start_mark.line + 1
            if value.value == "" and isinstance(key, yaml.ScalarNode) and ":" in key.value:
                raise ArgumentError(f"line {line} has {key.value!r}. Put a space after the colon.")
            if isinstance(key.value, str) and key.value in names:
                raise ArgumentError(f"line {line} has {key.value!r} a second time. Keep one.")
            names.add(str(key.value))
        return super().construct_mapping(node, deep)


def read_yaml(file: Path) -> Any:
    try:
        return yaml.load(file.read_bytes(), _Loader)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        line = f"line {mark.line + 1}" if mark else "it"
        shown = " ".join(((mark and mark.get_snippet(0)) or "").removesuffix("^").split())
        raise ArgumentError(
            f"{line} is no YAML ({error.problem}): {shown!r}. Put a limit in quotes, as in "
            "length: '>= 100', and use plain spaces, no tabs or no-break ones."
        ) from None
    except yaml.YAMLError:
        raise ArgumentError("it is no text in UTF-8. Save it as that.") from None
