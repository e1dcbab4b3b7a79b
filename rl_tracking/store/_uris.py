"""Store URIs as people mistype them, and the SQLite file behind one."""

import re
from pathlib import Path
from urllib.parse import unquote

from rl_tracking.errors import ArgumentError
from rl_tracking.utils.secrets import masked

# MLflow takes most of these for a folder, and then complains about something else.
_CORRECTIONS = (
    (r"\s+(\S.*?)\s*", r"\1"),
    (r"(\S+)\s+", r"\1"),
    (r"((?:[\w.-]{2,}|\[[\da-f:]+\]):\d{2,5}(?:/.*)?)", r"http://\1"),
    (r"(localhost|\d+(?:\.\d+){3})/?", r"http://\1:5000"),
    (r"(https?)(?::/?|//|:///+)([^/].*)", r"\1://\2"),
    (r"(https?://[^#]+)/#/.*", r"\1"),
    (r"sqlite:/{0,2}([^/].*)", r"sqlite:///\1"),
    (r"([^:]+\.(?:db|sqlite3?))", r"sqlite:///\1"),
)


def check_uri(uri: str | None) -> None:
    for pattern, correction in _CORRECTIONS:
        if uri and (match := re.fullmatch(pattern, uri)):
            raise ArgumentError(
                masked(f"{uri!r} is not the URI of an MLflow store. ")
                + masked(f"Write {match.expand(correction)!r}.")
            )


def is_file_store(uri: str) -> bool:
    return uri.startswith("file:") or not re.match(r"[\w+.-]{2,}:|databricks", uri)


def sqlite_file(uri: str) -> Path | None:
    if not uri.startswith("sqlite:///") or "?" in uri or ":memory:" in uri:
        return None
    return Path(unquote(uri.removeprefix("sqlite:///")))


def absolute_uri(uri: str) -> str:
    """A URI that means the same from any working folder."""
    file = sqlite_file(uri)
    return f"sqlite:///{file.absolute()}" if file and not file.is_absolute() else uri
