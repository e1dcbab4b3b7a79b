"""What really differs between trials' params, and labels that show it. Pure functions.

Labels are short, and never make two configurations look alike.
"""

import json
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any

from rl_tracking.scores import names_a_run
from rl_tracking.utils.secrets import masked
from rl_tracking.utils.text import cut_in_the_middle, digest

UNSET = "default"
# Python writes no number as "007" or "1.10", so those were text.
_NUMBER = re.compile(r"-?(0|[1-9]\d*)(\.0+|\.\d*[1-9])?([eE][+-]?\d{1,3})?")
_LONG_LABEL = 44
_LONGEST_VALUE = 28


def _whole_or_float(text: str) -> float:
    number = float(text)
    return int(number) if number.is_integer() else number


def _parsed(text: str) -> Any:
    """A param's number or list, with 1.0 as 1. Anything else stays text."""
    if _NUMBER.fullmatch(text) or text.startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(text, parse_float=_whole_or_float)
    return text


def canonical(text: str) -> str:
    """One spelling for all texts of a value."""
    value = _parsed(text)
    return value if isinstance(value, str) else json.dumps(value, sort_keys=True)


def differences(
    settings: Sequence[Mapping[str, str]], searched: Sequence[str]
) -> dict[str, list[str]]:
    """For each param that differs, the searched ones first, its text in each of `settings`."""
    found = {}
    for name in dict.fromkeys([*searched, *sorted({name for each in settings for name in each})]):
        texts = [each.get(name, UNSET) for each in settings]
        spellings: dict[str, str] = {}
        same = {text: spellings.setdefault(canonical(text), text) for text in dict.fromkeys(texts)}
        key = name.rpartition("/")[2]
        values = (None if text in (UNSET, "None") else _parsed(text) for text in same)
        if len(spellings) > 1 and (
            name in searched or not all(names_a_run(key, value) for value in values)
        ):
            found[name] = [same[text] for text in texts]
    return found


def short_value(text: str, digits: int = 4) -> str:
    """A param's text, with a sampled float's 17 digits cut to a few."""
    if re.fullmatch(r"-?\d+\.\d{5,}(e[+-]?\d+)?", text):
        return f"{float(text):.{digits}g}"
    return text


def short_values(values: Iterable[str]) -> dict[str, str]:
    """For each of a param's values a short text, all of them different."""
    texts = list(dict.fromkeys(values))
    for digits in range(4, 18):
        rounded = [short_value(text, digits) for text in texts]
        if len(set(rounded)) == len(texts):
            break
    rounded = [masked(text) for text in rounded]
    shown = [cut_in_the_middle(text, _LONGEST_VALUE) for text in rounded]
    for alike in [text for text, count in Counter(shown).items() if count > 1]:
        places = [place for place, text in enumerate(shown) if text == alike]
        # The cut took the difference, so show the text from just before it.
        letters = zip(*(rounded[place] for place in places), strict=False)
        start = max(len(list(takewhile(lambda own: len(set(own)) == 1, letters))) - 8, 0)
        for place in places:
            rest = cut_in_the_middle(rounded[place][start:], _LONGEST_VALUE)
            shown[place] = f"…{rest}" if start else rest
    counts = Counter(shown)
    return {
        text: own if counts[own] == 1 else f"{own}~{digest(text)}"
        for text, own in zip(texts, shown, strict=True)
    }


def short_names(names: Sequence[str]) -> dict[str, str]:
    """For each param the shortest end of its path that no other has."""

    def end(name: str) -> str:
        parts = name.split("/")
        others = [f"/{other}" for other in names if other != name]
        ends = ("/".join(parts[-count:]) for count in range(1, len(parts)))
        return next((e for e in ends if not any(o.endswith(f"/{e}") for o in others)), name)

    return {name: end(name) for name in names}


class Labels:
    """The labels of a study's settings. `names` are the params that they show."""

    def __init__(
        self, varied: Sequence[str], settings: Sequence[Mapping[str, str]], searched: Sequence[str]
    ) -> None:
        self.values = {name: short_values(each[name] for each in settings) for name in varied}
        self.names = {name: name for name in varied}

        def is_long() -> bool:
            return any(len(self.of(each)) > _LONG_LABEL for each in settings)

        def count(names: Sequence[str]) -> int:
            return len({tuple(each[name] for name in names) for each in settings})

        if is_long():
            self.names = short_names(varied)
        distinct = count(varied)
        room = {n: len(self.names[n]) + max(map(len, self.values[n].values())) for n in varied}
        for name in sorted(varied, key=lambda n: (n in searched, -room[n], -varied.index(n))):
            if is_long() and count([kept for kept in self.names if kept != name]) == distinct:
                del self.names[name]

    def of(self, settings: Mapping[str, str]) -> str:
        shown = self.names.items()
        return ", ".join(f"{short}={self.values[name][settings[name]]}" for name, short in shown)

    def shows(self, name: str) -> bool:
        """Whether the labels have all of a param's values, apart from a float's last digits."""
        return name in self.names and all(len(text) <= _LONGEST_VALUE for text in self.values[name])


def numbered(labels: Sequence[str]) -> list[str]:
    """The labels, with a number after each that an earlier one has too."""
    taken, unique = set(labels), dict[str, None]()
    for label in labels:
        own, number = label, 1
        while own in unique or (number > 1 and own in taken):
            number += 1
            own = f"{label} ({number})"
        unique[own] = None
    return list(unique)
