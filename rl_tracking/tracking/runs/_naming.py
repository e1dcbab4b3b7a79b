"""Names that tell trials apart, and group those that differ only in their seed."""

import json
import re
from collections.abc import Mapping
from typing import Any

from rl_tracking.results import is_seed, param_text
from rl_tracking.scores import names_a_run
from rl_tracking.utils.drawing import COLOURS
from rl_tracking.utils.text import digest, printable_line

_MOST_SETTINGS = 6
_LONGEST_VALUE = 40
# MLflow's charts show about 14 characters of a name. Longer labels would use those up.
_ROOM_FOR_LABELS = 6


def colour_of(sweep_key: str, number: int) -> str:
    """A colour for a sweep's nth trial. MLflow's own are random, and often alike."""
    return COLOURS[(int(digest(sweep_key), 16) + number) % len(COLOURS)]


def _value(value: Any) -> str:
    if isinstance(value, float):
        # A sampled number has 17 digits. Those near 1, as a discount is, differ in later ones.
        digits = 5 if 0.9 < value < 1 else 3
        return repr(value) if len(repr(value)) <= 7 else f"{value:.{digits}g}"
    text = json.dumps(value, separators=(",", ":")) if isinstance(value, list) else str(value)
    if re.fullmatch(r"(?:[a-z_]\w*\.)+[A-Z]\w*", text):  # A class
        text = text.rpartition(".")[2]
    text = printable_line(text)
    return text if len(text) <= _LONGEST_VALUE else f"…{text[1 - _LONGEST_VALUE :]}"


def _labels(names: list[str]) -> list[str]:
    """The last part of each name, where that is enough."""
    ends = [name.rpartition("/")[2] for name in names]
    return [end if ends.count(end) == 1 else name for name, end in zip(names, ends, strict=True)]


def trial_title(searched: Mapping[str, Any], trial_id: str) -> str:
    """A run's name, such as "lr=0.001 s=2 #5" or "0.99 0.001 s=2 (gamma, lr) #5"."""
    names = [name for name in searched if not is_seed(name)][:_MOST_SETTINGS]
    labels, values = _labels(names), [_value(searched[name]) for name in names]
    seeds = [_value(value) for name, value in searched.items() if is_seed(name)]
    seed = [f"{'s' if names else 'seed'}={','.join(dict.fromkeys(seeds))}"] if seeds else []
    number = re.fullmatch(r"\w{5}_(\d{5})", trial_id)
    suffix = f"#{int(number[1]) if number else trial_id}"
    if sum(len(label) + 1 for label in labels) + 2 * len(seed) <= _ROOM_FOR_LABELS or not names:
        return " ".join([*map("=".join, zip(labels, values, strict=True)), *seed, suffix])
    return " ".join([*values, *seed, f"({', '.join(labels)})", suffix])


def configuration_of(algorithm: str, params: Mapping[str, Any], searched: Mapping[str, Any]) -> str:
    """The searched values, and a hash of all settings: two sweeps may differ in a fixed one."""
    settings = {
        name: param_text(value)
        for name, value in params.items()
        if not is_seed(name)
        and (name in searched or not names_a_run(name.rpartition("/")[2], value))
    }
    names = [name for name in searched if name in settings][:_MOST_SETTINGS]
    pairs = zip(_labels(names), names, strict=True)
    shown = " ".join(f"{label}={_value(searched[name])}" for label, name in pairs)
    return f"{shown or algorithm} #{digest(json.dumps([algorithm, sorted(settings.items())]))}"
