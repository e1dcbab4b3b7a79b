"""Warnings that a scenario or a limit may test less than it seems to.

An env ignores a key that it does not know, so a misspelt one makes a scenario a copy of another.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import combinations
from typing import Any

import numpy as np

from rl_tracking.evaluation._evaluator import Evaluator
from rl_tracking.evaluation.episodes._episode import Episode
from rl_tracking.results import CUSTOM, Metric, PlainConfig, leaves
from rl_tracking.rllib import info_key_of
from rl_tracking.selection import OutOfTimeError
from rl_tracking.utils.notices import warn
from rl_tracking.utils.text import listed


def warn_of_idle_terms(evaluator: Evaluator, deadline: float = math.inf) -> None:
    """Call it while the evaluator is open, since it may play a few episodes."""
    played = [index for index in evaluator.places if index not in evaluator.errors]
    scenarios = evaluator.options.scenarios or {}
    if not played:
        return
    _warn_of_last_values(evaluator, played)
    for first, second in combinations(scenarios, 2):
        pairs = ((_in(evaluator, i, first), _in(evaluator, i, second)) for i in played)
        if (keys := _differing(scenarios[first], scenarios[second])) and all(
            _are_alike(*pair) for pair in pairs
        ):
            return _warn(f"the scenarios {first!r} and {second!r} gave the same episodes", keys)
    with suppress(OutOfTimeError):
        for name in _like_the_plain_config(evaluator, played, deadline):
            keys = _differing(scenarios[name], {})
            _warn(f"the scenario {name!r} gave the same episodes as the plain config", keys)


def _warn(what: str, keys: Sequence[str]) -> None:
    warn(f"{what}. Check that the env reads {listed(keys)} from its config.")


def _differing(first: Any, second: Any) -> list[str]:
    ours, theirs = (
        {k: repr(v) for k, v in leaves(PlainConfig(each).data) if v != {}}
        for each in (first, second)
    )
    return [repr(key) for key in ours | theirs if ours.get(key) != theirs.get(key)]


def _in(evaluator: Evaluator, index: int, scenario: str) -> list[Episode]:
    return [each for each in evaluator.episodes[index] if each.scenario == scenario]


def _are_alike(first: Sequence[Episode], second: Sequence[Episode]) -> bool:
    """On the seeds that both begin with.

    The size of a batch may change an episode's last digits. But whole returns often agree anyway.
    """
    pairs = list(zip(first, second, strict=False))
    ours, theirs = (
        [[each.total_reward, each.length, *each.metrics.values()] for each in own]
        for own in zip(*pairs, strict=True)
    )
    if not np.allclose(ours, theirs, rtol=1e-5, atol=0, equal_nan=True):
        return False
    return (
        all(a.mark == b.mark for a, b in pairs) or len({a.total_reward % 1 for a, _ in pairs}) > 1
    )


def _like_the_plain_config(evaluator: Evaluator, played: list[int], deadline: float) -> list[str]:
    """The scenarios that change nothing. It plays only until each has shown an effect."""
    scenarios = evaluator.options.scenarios or {}
    index = max(played, key=lambda each: len(evaluator.episodes[each]))
    # Another env than the checkpoint's may not work without a scenario's keys.
    if not (scenarios and all(scenarios.values()) and evaluator.env_of(index).is_own):
        return []
    most = sum(seed == evaluator.seed + at for at, seed in enumerate(evaluator.seeds(index)))
    # Under a scenario's name, the env's habits need not be found again.
    options = replace(evaluator.options, scenarios={evaluator.scenarios[0]: {}}, progress=False)
    idle, done = list(scenarios) if most else [], 0
    with evaluator.aside(index, [None], options) as plain:
        while idle and done < most:
            numbers = range(done, min(max(2, 2 * done), most))
            if not plain.play([0], numbers, deadline):
                return []
            idle = [s for s in idle if _are_alike(_in(evaluator, index, s), plain.episodes[0])]
            done = numbers.stop
    return idle


def _warn_of_last_values(evaluator: Evaluator, played: list[int]) -> None:
    """A key in a list of `info_keys` counts its last value, where a limit may mean its sum."""
    options = evaluator.options
    for limit in options.limits:
        key = info_key_of(options.function_under(limit))
        total = Metric(CUSTOM, f"{key}_sum")
        if key == limit.metric and not options.lacks(total):
            gaps = (evaluator.table(i, total) - evaluator.limited(i, limit) for i in played)
            if any(np.nan_to_num(gap).any() for gap in gaps):
                warn(
                    f"the limit on {key!r} is of each episode's last value, although the env "
                    f"reports it at several steps. Pass info_keys={{{key!r}: 'sum'}} or 'last'."
                )
