"""Names that MLflow accepts, made from keys of any kind."""

import difflib
import hashlib
import re
from collections.abc import Collection
from typing import Any

MAX_KEY_LENGTH = 250

# MLflow also allows ":", but not on Windows, and a name must not depend on the machine.
_ILLEGAL = re.compile(r"[^\w.\- /]+")
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


def digest(text: str, length: int = 6) -> str:
    return hashlib.sha256(text.encode("utf-8", "backslashreplace")).hexdigest()[:length]


def without_addresses(text: str) -> str:
    return _ADDRESS.sub("", text)


def key_text(key: Any) -> str:
    """A dict key as text, the same in every process."""
    if isinstance(key, str):
        return str.__str__(key)
    if isinstance(key, tuple):
        parts = (repr(key_text(part)) if isinstance(part, str) else key_text(part) for part in key)
        return f"({', '.join(parts)})"
    return without_addresses(str(key))


def _readable(text: str) -> str:
    parts = (_ILLEGAL.sub("_", part).strip("_ ") for part in text.split("/"))
    return "_".join(re.sub(r"_[_ ]+", "_", part) for part in parts if part).lstrip(".") or "key"


def _is_legal(text: str) -> bool:
    if _ILLEGAL.search(text) or text.startswith(".."):
        return False
    return all(part not in ("", ".", "..") for part in text.split("/"))


def safe_part(text: str) -> str:
    """A legal key stays as it is. Another gets a hash of itself, so `a@1` and `a#1` differ."""
    return text if _is_legal(text) else f"{_readable(text)}-{digest(text)}"


def shortened(name: str, limit: int = MAX_KEY_LENGTH) -> str:
    """Cut the middle out of a long name: its start gives the group and its end the statistic."""
    if len(name) <= limit:
        return name
    kept = (limit - 10) // 2
    return f"{name[:kept]}-{digest(name, 8)}-{name[-kept:]}"


def safe_key(text: str) -> str:
    return shortened(safe_part(text))


def nearest_keys(metric: str, keys: Collection[str], cutoff: float) -> list[str]:
    """What a user may have meant: the same name further down, then similar names."""
    nested = sorted((key for key in keys if key.endswith(f"/{metric}")), key=len)
    similar = difflib.get_close_matches(metric, keys, n=5, cutoff=cutoff)
    return list(dict.fromkeys(nested + similar))[:5]


def safe_model_name(text: str) -> str:
    """A name that registries take and that can stand in a `models:/` URI."""
    name = re.sub(r"[^A-Za-z0-9_-]+", "-", text).strip("-")
    if re.sub(r"[ /:.]+", "-", text).strip("-") != name or not name:
        name = f"{name or 'model'}-{digest(text)}"
    return shortened(name, 200)


def storable(text: str) -> str:
    """Text without NUL, which PostgreSQL refuses, or lone surrogates, which UTF-8 does."""
    return text.encode("utf-8", "backslashreplace").decode().replace("\0", "\\0")


def printable_line(text: str) -> str:
    """Text that cannot steer a terminal, or break its line."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def markdown_text(text: str) -> str:
    """Text that Markdown shows as it is."""

    def escape(match: re.Match[str]) -> str:
        # The Markdown of MLflow's UI knows no backslash before these.
        return f"&#{ord(match[0])};" if match[0] in "<>&:@" else f"\\{match[0]}"

    return re.sub(r"[\\`*_{}\[\]()<>#+!|~&:@]", escape, " ".join(text.split()))
