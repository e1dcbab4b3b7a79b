"""Whose metric and mode rank a sweep: ours, `instrument`'s, the return, or Tune's."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from rl_tracking.results import (
    OUR_SCORES,
    PAYLOAD,
    RETURN_KEYS,
    Metric,
    Result,
    has_return,
    is_rllib_result,
)
from rl_tracking.scores import DEFAULT_MODE
from rl_tracking.tracking._options import TrackingOptions
from rl_tracking.tracking._trial import TrialInfo


class TuneObjective(NamedTuple):
    """The first metric that the user gave to Tune, and each metric that has a mode, with that."""

    metric: str | None = None
    modes: Sequence[tuple[str, str]] = ()


def choose_metric(
    options: TrackingOptions, tunes: TuneObjective, trial: TrialInfo, first_result: Result
) -> str | None:
    """The key of the score, or None for the mean return."""
    payload = first_result.get(PAYLOAD)
    instruments = payload.get("metric") if isinstance(payload, Mapping) else None
    if options.metric or (isinstance(instruments, str) and instruments):
        return options.metric or instruments
    if is_rllib_result(first_result):  # It reports no return until an episode has ended.
        has_returns = trial.evaluates or not trial.learns_offline
    else:
        has_returns = trial.evaluates or has_return(first_result)
    return None if has_returns else tunes.metric


def choose_mode(options: TrackingOptions, tunes: TuneObjective, metric: str | None) -> str:
    """Our own mode; else Tune's for the same metric; else "max"."""
    ours = replace(Metric.logged(metric or RETURN_KEYS[0]), phase="")
    modes = (
        mode
        for key, mode in tunes.modes
        if key in OUR_SCORES or replace(Metric.logged(key), phase="") == ours
    )
    return options.mode or next(modes, DEFAULT_MODE)
