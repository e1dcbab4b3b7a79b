"""The names of runs, and the driver's parts of their descriptions, in Markdown.

The sender adds a link to the best version, and at the end the report's answers.
"""

import json
import re
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any

from rl_tracking.results import SET_BY_RLLIB, is_seed, param_text, training_keywords
from rl_tracking.scores import BEST_SCORE, Measurement, Tag, names_a_run
from rl_tracking.store import PART_PREFIX
from rl_tracking.utils.drawing import COLOURS
from rl_tracking.utils.text import (
    digest,
    listed,
    markdown_text,
    printable_line,
    storable,
)

SETTINGS, ERROR = PART_PREFIX + "settings", PART_PREFIX + "error"
_MOST_DESCRIBED = 8
_MOST_NAMED = 6
_MOST_IN_A_LOOP = 2
_LONGEST_VALUE = 40
_LONGEST_RUN_NAME = 250
# MLflow's charts show about 14 characters of a name. Longer labels would use those up.
_ROOM_FOR_LABELS = 6


def run_name(text: str) -> str:
    return storable(text)[:_LONGEST_RUN_NAME]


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
    names = [name for name in searched if not is_seed(name)][:_MOST_NAMED]
    labels, values = _labels(names), [_value(searched[name]) for name in names]
    seeds = [_value(value) for name, value in searched.items() if is_seed(name)]
    seed_label = "s" if names else "seed"
    seed = [f"{seed_label}={','.join(dict.fromkeys(seeds))}"] if seeds else []
    number = re.fullmatch(r"\w{5}_(\d{5})", trial_id)
    suffix = f"#{int(number[1]) if number else trial_id}"
    if sum(len(label) + 1 for label in labels) + 2 * len(seed) <= _ROOM_FOR_LABELS or not names:
        return " ".join([*map("=".join, zip(labels, values, strict=True)), *seed, suffix])
    return " ".join([*values, *seed, f"({', '.join(labels)})", suffix])


def loop_title(algorithm: str, config: Any, defaults: Any, trial_id: str) -> str:
    """Such as "lr=0.001 s=2 PPO #3f9a": the changed hyperparameters with the shortest names."""
    values = {name: getattr(config, name, None) for name in training_keywords(config)}
    changed = [
        f"{name}={_value(value)}"
        for name, value in sorted(values.items(), key=lambda item: len(item[0]))
        if isinstance(value, int | float) and value != getattr(defaults, name, None)
        if name not in SET_BY_RLLIB
    ]
    seed = [] if config.seed is None else [f"s={config.seed}"]
    return " ".join([*changed[:_MOST_IN_A_LOOP], *seed, algorithm, f"#{trial_id[:4]}"])


def configuration_of(algorithm: str, params: Mapping[str, Any], searched: Mapping[str, Any]) -> str:
    """The searched values, and a hash of all settings: two sweeps may differ in a fixed one."""
    settings = {
        name: param_text(value)
        for name, value in params.items()
        if not is_seed(name)
        and (name in searched or not names_a_run(name.rpartition("/")[2], value))
    }
    names = [name for name in searched if name in settings][:_MOST_NAMED]
    pairs = zip(_labels(names), names, strict=True)
    shown = " ".join(f"{label}={_value(searched[name])}" for label, name in pairs)
    return f"{shown or algorithm} #{digest(json.dumps([algorithm, sorted(settings.items())]))}"


def _brief(value: Any) -> str:
    return f"{value:.6g}" if isinstance(value, float) else param_text(value)[:60]


def _pairs(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{name} = {_brief(value)}" for name, value in values.items())


def _what(algorithm: str, env: str | None) -> str:
    return f"**{markdown_text(f'{algorithm} on {env}' if env else algorithm)}**"


def trial_settings(algorithm: str, env: str | None, values: Mapping[str, Any]) -> str:
    shown = _pairs(dict(islice(values.items(), _MOST_DESCRIBED)))[:500]
    more = f" and {len(values) - _MOST_DESCRIBED} more" if len(values) > _MOST_DESCRIBED else ""
    return _what(algorithm, env) + (f" with {markdown_text(shown)}{more}" if shown else "")


def sweep_settings(algorithm: str, env: str | None, searched: Sequence[str]) -> str:
    names = markdown_text(listed(searched, _MOST_DESCRIBED)[:500])
    return _what(algorithm, env) + (f", searching over {names}" if names else "")


def error_summary(cause: str) -> str:
    return f"**Last error:** {markdown_text(cause[:300])}"


def best_score_tags(score: Measurement) -> dict[str, str]:
    """A run's best score. By these tags the sender tells that a restored sweep is behind."""
    tags = {BEST_SCORE: repr(score.value)}
    if score.era:
        tags[Tag.ERA] = str(score.era)
    return tags
