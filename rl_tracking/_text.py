"""Making text safe for a terminal, a database or Markdown, and making it short."""

import hashlib
import math
import re
from collections.abc import Sequence


def digest(text: str, length: int = 6) -> str:
    return hashlib.sha256(text.encode("utf-8", "backslashreplace")).hexdigest()[:length]


def shortened(name: str, limit: int = 250) -> str:
    """The name with a hash in place of its middle, if too long. MLflow's keys end at 250."""
    if len(name) <= limit:
        return name
    kept = (limit - 10) // 2
    return f"{name[:kept]}-{digest(name, 8)}-{name[-kept:]}"


def storable(text: str) -> str:
    """Text without NUL, which PostgreSQL refuses, or lone surrogates, which UTF-8 does."""
    return text.encode("utf-8", "backslashreplace").decode().replace("\0", "\\0")


def printable_line(text: str) -> str:
    """Text that cannot steer a terminal, or break its line."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def printable(text: str) -> str:
    """Lines that cannot steer a terminal."""
    return "\n".join(map(printable_line, text.split("\n")))


def listed(names: Sequence[str], most: int = 5) -> str:
    """Some names for a message, and the number of the others."""
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return printable_line(", ".join(names[:most])) + more


def markdown_text(text: str) -> str:
    """Text that Markdown shows as it is."""

    def escape(match: re.Match[str]) -> str:
        # The Markdown of MLflow's UI knows no backslash before these.
        return f"&#{ord(match[0])};" if match[0] in "<>&:@" else f"\\{match[0]}"

    return re.sub(r"[\\`*_{}\[\]()<>#+!|~&:@]", escape, " ".join(text.split()))


def number_text(value: float, thousands: str = "") -> str:
    """Four digits of a number, or all that it has before the point. NaN is "-"."""
    if math.isnan(value):
        return "-"
    return f"{value:{thousands}.0f}" if 1000 <= abs(value) < 1e15 else f"{value + 0.0:.4g}"


def interval_text(low: float, high: float) -> str:
    return "" if math.isnan(low) else f"[{number_text(low)}, {number_text(high)}]"
