"""A version's tags for a registry that takes only short values and plain names.

A long value is cut into pieces. The tag keeps the first, and ends with a hash that names the
others. So writing the tag last replaces the whole value at once.
"""

import re
from collections.abc import Mapping

from rl_tracking.utils.text import digest

_HEAD = re.compile(r"(.*)~([0-9a-f]{6})", re.DOTALL)
_PIECE = re.compile(r"(.+)__[0-9a-f]{6}_\d+")


def plain_name(tag: str) -> str:
    return re.sub(r"[.,=/:-]", "_", tag).strip()


def split_tag(tag: str, value: str, longest: int) -> dict[str, str]:
    """The tags that store one, in the order of writing. No value has a space at either end."""
    tag, value = plain_name(tag), value.strip()
    if len(value) <= longest:
        return {tag: value}
    size, key = longest - 7, digest(value)
    first, *rest = (value[start : start + size] for start in range(0, len(value), size))
    pieces = {f"{tag}__{key}_{index}": f"~{text}~" for index, text in enumerate(rest)}
    return pieces | {tag: f"{first}~{key}"}


def pieces_of(tag: str, stored: Mapping[str, str]) -> set[str]:
    return {name for name in stored if (piece := _PIECE.fullmatch(name)) and piece[1] == tag}


def joined(stored: Mapping[str, str]) -> dict[str, str]:
    tags = {tag: value for tag, value in stored.items() if not _PIECE.fullmatch(tag)}
    for tag, value in tags.items():
        if head := _HEAD.fullmatch(value):
            names = (f"{tag}__{head[2]}_{index}" for index in range(len(stored)))
            if rest := [stored[name][1:-1] for name in names if name in stored]:
                tags[tag] = "".join([head[1], *rest])
    return tags
