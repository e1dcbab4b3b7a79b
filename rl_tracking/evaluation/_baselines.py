"""Baselines, which play a checkpoint's own episodes: its env, its seeds and its opponents.

In a multi-agent env a baseline takes the checkpoint's seats, with one call, or one instance of a
class, for each agent. It is never the best, and is never registered.
"""

import math
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from rl_tracking.errors import ArgumentError, RLTrackingError
from rl_tracking.evaluation._evaluator import Evaluator, require_picklable
from rl_tracking.evaluation._options import EvaluationOptions
from rl_tracking.evaluation._sources import Candidate, Finder
from rl_tracking.evaluation.episodes._rules import Rule
from rl_tracking.selection import OutOfTimeError
from rl_tracking.utils.secrets import masked


@dataclass(frozen=True)
class _Unfound(Candidate):
    """A baseline that cannot play, with the reason."""

    error: Exception

    def fetch(self, scratch: Path) -> Path:
        raise self.error


class Baselines:
    """They go by their position in `names`. If `is_strict`, one that is not found is an error."""

    played: Evaluator | None = None

    def __init__(self, options: EvaluationOptions, *, is_strict: bool = True) -> None:
        self.names = list(options.baselines or ())
        self._found: list[Candidate | Rule] = []
        for name in self.names:
            try:
                self._found.append(_find(name, options))
            except Exception as error:
                if is_strict:
                    raise
                self._found.append(_Unfound(name, error))

    def play(self, main: Evaluator, beside: int, count: int, deadline: float = math.inf) -> None:
        """Have each play `count` seeds, which are the latest of the candidate `beside`."""
        if not (self.names and count):
            return
        total = len(self.names) * count * len(main.scenarios)
        self.played = evaluator = main.aside(beside, self._found, main.options, total)
        first = main.seeds(beside)[-count] - main.seed
        with evaluator:
            for index in range(len(self.names)):  # One by one, so that a slow one loses no other.
                with suppress(OutOfTimeError):
                    evaluator.play([index], range(first, first + count), deadline)

    def error_of(self, index: int) -> str:
        """Why a baseline has no episodes. It is empty if it has some."""
        if self.played and index in self.played.places:
            return ""
        return (self.played and self.played.errors.get(index)) or "no time was left for it"

    @property
    def episodes(self) -> int:
        return sum(map(len, self.played.episodes)) if self.played else 0


def _find(name: str, options: EvaluationOptions) -> Candidate | Rule:
    given, key = (options.baselines or {})[name], f"baselines[{name!r}]"
    if callable(given):
        require_picklable(**{key: given})
        return Rule(name, given, is_baseline=True)
    if isinstance(given, str) and given == "random":
        return Rule(name, is_baseline=True)
    try:
        found = Finder(options.tracking_uri, options.registry_uri).find(given)
    except RLTrackingError as error:
        is_uri = isinstance(given, str) and "/" in given
        raise ArgumentError(
            f"{key}={masked(repr(given))} is not valid: give func(observation) -> action or a "
            "class of such, also as 'module:name'; 'random'; or a model's URI."
            + (f" {error}" if is_uri else "")
        ) from None
    if len(found) > 1:
        raise ArgumentError(
            f"{key}={masked(repr(given))} names {len(found)} checkpoints. Name one, such as "
            f"{found[-1].label!r}."
        )
    return found[0]
