"""Making text safe for a terminal, a database or Markdown, and making it short."""

import hashlib
import math
import re
import shlex
import subprocess
import sys
from collections.abc import Iterable, Sequence

# Tune appends each failure of a trial to one file, and Python chains exceptions.
_NEXT_EXCEPTION = re.compile(
    r"(?m)^(?:Failure # \d+|The above exception was|During handling of the above).*"
)
_NEW_FAILURE = re.compile(r"(?m)^(?:Failure # \d+|During handling of the above).*")
_DIRECT_CAUSE = re.compile(r"(?m)^The above exception was.*")
_EXIT_DETAIL = re.compile(r"Worker exit detail: (.*)")
_FRAME = re.compile(r'File "(?:[^"]*[/\\])?([^"]+)", line (\d+)')
# A class's name and its message, at the start or after a stack's indented lines
_RAISED = re.compile(
    r"(?m)(?:\A|^ +\S.*\n\s*^)(?!Traceback)"
    r"((?:(?:[\w<>]+\.)+\w|_?[A-Z])\w*(?:\(\w+\))?(?::\s+.*|:?\r?$))"
)
_RAY_WRAPPER = re.compile(r"ray\.(?:exceptions|tune|train)\.|[\w.]*(?:Ray\w+|Tune)Error\b")
_NAMED_ERROR = re.compile(r"(?m)^[\w.]*(?:Error|Exception|Exit|Interrupt)\b.*")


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


def without_colours(text: str) -> str:
    return re.sub(r"\x1b\[[\d;]*m", "", text)


def error_text(error: BaseException, *, plain: type[Exception] | tuple[()] = ()) -> str:
    """An error's type and message. A `plain` one is shown by its message alone."""
    return str(error) if isinstance(error, plain) else f"{type(error).__name__}: {error}"


def exception_line(traceback: str) -> str:
    """The first line of the exception that a traceback ends with, without Ray's wrappers."""
    text = re.sub(r"(?m)^ +[|+] ", "", without_colours(traceback))  # An exception group's margin
    last = next((part for part in reversed(_NEXT_EXCEPTION.split(text)) if part.strip()), "")
    raised = _RAISED.findall(last.strip("\r\n"))
    lines = [line for line in raised if not _RAY_WRAPPER.match(line)] or raised[::-1]
    # A worker that was killed leaves a message and no stack.
    lines = lines or _NAMED_ERROR.findall(last)[::-1] or last.strip().splitlines() or [""]
    return " ".join(lines[0].split())


def root_cause(traceback: str) -> str:
    """The first line of the exception that set off the last failure in a traceback.

    RLlib raises a bare `RuntimeError` from an env's error. One that merely came while another was
    handled is a cause of its own.
    """
    failure = _NEW_FAILURE.split(traceback)[-1]
    origin = _DIRECT_CAUSE.split(failure)[0]
    first, last = exception_line(origin), exception_line(failure)
    if "The actor died unexpectedly" in first and (detail := _EXIT_DETAIL.search(origin)):
        if "connection error" in detail[1]:  # Ray knows no more than that.
            return "Its process was killed, as for lack of memory, or crashed, as by a segfault."
        return f"Its process ended: {' '.join(detail[1].split())[:200]}"
    frames = _FRAME.findall(origin)
    is_wrapper = _RAY_WRAPPER.match(last) or "in get_spaces" in failure[len(origin) :]
    if last.partition(": ")[2] not in first and not is_wrapper:
        return f"{first} (raised as {last})"
    if frames and ": " not in first:  # As a bare `assert` gives
        return f"{first}: in {frames[-1][0]}, line {frames[-1][1]}"
    return first


def last_failure(traceback: str) -> str:
    """Of the failures that Tune has appended to one file, the last."""
    return re.split(r"(?m)^Failure # \d+.*\n", traceback)[-1]


def with_cause(traceback: str, cause: str) -> str:
    """A traceback whose last failure is chained to an error from another process."""
    failure = last_failure(traceback)
    link = "The above exception was the direct cause of the following exception:"
    return f"{traceback.removesuffix(failure)}{cause}\n{link}\n\n{failure}"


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


def counted(count: int, noun: str) -> str:
    """Such as "1 episode" and "2 episodes"."""
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def shell_command(*arguments: str) -> str:
    """One of our commands, for the user to paste into a shell."""
    join = subprocess.list2cmdline if sys.platform == "win32" else shlex.join
    return join(["rl-tracking", *arguments])


def cut_in_the_middle(text: str, limit: int) -> str:
    half = limit // 2
    return text if len(text) <= limit else f"{text[:half]}…{text[1 - half :]}"


def markdown_table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> str:
    """A table of cells that are Markdown already. MLflow gives them no padding."""
    head, *body = ("| " + "&emsp; | ".join(map(str, cells)) + " |" for cells in (header, *rows))
    return "\n".join([head, "|---" * len(header) + "|", *body])
