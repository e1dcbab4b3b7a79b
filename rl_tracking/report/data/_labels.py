"""Short names for configurations, which never make two of them look alike. Pure functions."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import takewhile

from rl_tracking.utils.secrets import masked
from rl_tracking.utils.text import digest

_LONG_LABEL = 44
_LONGEST_VALUE = 28


def short_value(text: str, digits: int = 4) -> str:
    """A param's text, with a sampled float's 17 digits cut to a few."""
    if re.fullmatch(r"-?\d+\.\d{5,}(e[+-]?\d+)?", text):
        return f"{float(text):.{digits}g}"
    return text


def _cut(text: str) -> str:
    half = _LONGEST_VALUE // 2
    return text if len(text) <= _LONGEST_VALUE else f"{text[:half]}…{text[1 - half :]}"


def short_values(values: Iterable[str]) -> dict[str, str]:
    """For each of a param's values a short text, all of them different."""
    texts = list(dict.fromkeys(values))
    for digits in range(4, 18):
        rounded = [short_value(text, digits) for text in texts]
        if len(set(rounded)) == len(texts):
            break
    rounded = [masked(text) for text in rounded]
    shown = [_cut(text) for text in rounded]
    for alike in [text for text, count in Counter(shown).items() if count > 1]:
        places = [place for place, text in enumerate(shown) if text == alike]
        # The cut took the difference, so show the text from just before it.
        letters = zip(*(rounded[place] for place in places), strict=False)
        start = max(len(list(takewhile(lambda own: len(set(own)) == 1, letters))) - 8, 0)
        for place in places:
            shown[place] = "…" * bool(start) + _cut(rounded[place][start:])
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
