"""Names that MLflow accepts, made from keys of any kind."""

import difflib
import re
from collections.abc import Collection
from typing import Any

from rl_tracking.utils.text import digest, shortened

# MLflow also allows ":", but not on Windows, and a name must not depend on the machine.
_ILLEGAL = re.compile(r"[^\w.\- /]+")
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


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
    """A key that MLflow takes. An illegal one gets a hash of itself, so `a@1` and `a#1` differ."""
    return text if _is_legal(text) else f"{_readable(text)}-{digest(text)}"


def safe_key(text: str) -> str:
    return shortened(safe_part(text))


def nearest_keys(metric: str, keys: Collection[str], cutoff: float) -> list[str]:
    """What a user may have meant: the same name further down, then similar names."""
    nested = sorted((key for key in keys if key.endswith(f"/{metric}")), key=len)
    similar = difflib.get_close_matches(metric, keys, n=5, cutoff=cutoff)
    return list(dict.fromkeys(nested + similar))[:5]
