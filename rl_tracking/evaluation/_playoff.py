"""A playoff's episodes: a shortlist plays one env config, against the clock."""

import math
import secrets
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from rl_tracking.errors import RLTrackingError
from rl_tracking.evaluation._crew import Crew
from rl_tracking.evaluation._envs import env_of
from rl_tracking.evaluation._evaluator import Evaluator
from rl_tracking.evaluation._jobs import leaderboard_of, rows_of
from rl_tracking.evaluation._leaderboard import files_of
from rl_tracking.evaluation._options import SEED_LIMIT, EvaluationOptions
from rl_tracking.evaluation._own_objective import own_options
from rl_tracking.evaluation._playoff_terms import PlayoffTerms
from rl_tracking.evaluation._publishing import remeasurement_of
from rl_tracking.evaluation._sources import Candidate
from rl_tracking.evaluation._standings import Row
from rl_tracking.policy import read_settings
from rl_tracking.rllib import instrument_options
from rl_tracking.scores import Objective, Remeasurement, actions_word, merit
from rl_tracking.selection import (
    EpisodeScores,
    OutOfTimeError,
    Standings,
    estimate,
    paired_difference,
    play_off,
)

_EFFICIENCY = 0.8  # Workers idle at the end of each round.


class PlayoffError(RLTrackingError):
    """A playoff has no verdict. The text says why."""


@dataclass(frozen=True)
class Entrant(Candidate):
    """A checkpoint in a local folder, under a name for people."""

    folder: Path

    def fetch(self, scratch: Path) -> Path:
        return self.folder


@dataclass(frozen=True)
class Verdict:
    """How a playoff ended. Entrants go by their position."""

    scores: dict[int, Remeasurement]  # Best first
    is_fresh: bool  # Whether the winner's score is from seeds that had no part in choosing it
    tied: list[int]  # Those that could not be told from the winner
    errors: dict[int, str]
    sampled: Remeasurement | None  # The winner's score with sampled actions
    is_better_sampled: bool
    episodes: int
    was_shortened: bool
    files: dict[str, str]


def rules_for(
    last: Path, objective: Objective, terms: PlayoffTerms
) -> tuple[Any, EvaluationOptions]:
    """The env and the options that all entrants play by: the `last` checkpoint's, unless named."""
    options = own_options(objective, lambda: instrument_options(read_settings(last)), terms.options)
    if options is None:
        metric = terms.options.get("metric", objective.metric)
        raise PlayoffError(
            f"played episodes cannot give the score {metric!r} (confirm can name another 'metric', "
            "or its function in 'episode_metrics')"
        )
    env, config = env_of(last, terms.env, options.env_config)
    return env, replace(options, env_config=config)


def _is_tied(row: Row, winner: Row) -> bool:
    """Whether neither test tells them apart. For one that left early, the unpaired is sharper."""
    is_apart = row.ci_high < winner.ci_low or row.ci_low > winner.ci_high
    return not (is_apart or row.diff_high < 0 or row.diff_low > 0)


class Referee:
    """Holds one playoff. `play_off` describes the order of the entrants."""

    def __init__(
        self,
        entrants: Sequence[Entrant],
        rules: tuple[Any, EvaluationOptions],
        terms: PlayoffTerms,
        crew: Crew,
        deadline: float,
    ) -> None:
        self._terms, self._crew, self._deadline = terms, crew, deadline
        self._env, options = rules
        if "step_timeout" not in terms.options:
            patience = max(1, round(min(options.step_timeout, (deadline - crew.began) / 4)))
            options = replace(options, step_timeout=patience)
        self._evaluator = Evaluator(entrants, self._env, options, terms.budget, crew.pool)
        # New seeds, since a holder may owe its stage to luck on those of an earlier playoff.
        drawn = secrets.randbelow(SEED_LIMIT - 2 * terms.budget)
        self._seed = drawn if terms.seed is None else int(terms.seed)
        self._cost: float | None = None  # A worker's seconds for an episode

    def hold(self, by_need: Sequence[int], defender: int | None, worst: float) -> Verdict:
        """Play until there is a verdict, or raise PlayoffError."""
        terms = self._terms
        is_training_scale = terms.env is None and not terms.options.keys() & {"metric", "mode"}
        try:
            with self._evaluator:
                standings = play_off(
                    self._play,
                    by_need,
                    terms.budget,
                    terms.final_episodes,
                    defender=defender,
                    affordable=self._affordable,
                    worst=worst if is_training_scale else math.inf,
                )
        except OutOfTimeError:
            raise PlayoffError(self._why_late()) from None
        if not standings.order:
            raise PlayoffError(self._why_failed())
        return self._verdict(standings, self._sample(standings))

    def _play(
        self, indexes: Sequence[int], numbers: range, is_final: bool
    ) -> dict[int, EpisodeScores]:
        evaluator, now = self._evaluator, time.monotonic()
        # A round that overruns must leave some time for measuring the winner.
        is_last_chance = is_final or self._cost is None
        deadline = self._deadline if is_last_chance else now + 0.8 * (self._deadline - now)
        scores = self._spread(evaluator, indexes, numbers, deadline)
        if 2 * len(evaluator.errors) > len(evaluator.errors.keys() | evaluator.tasks.keys()):
            raise PlayoffError(self._why_failed())  # Then it is the env, and not the weights.
        is_warm, self._cost = self._cost is not None, evaluator.seconds_an_episode() or self._cost
        if is_warm and self._affordable() < self._terms.budget - sum(map(len, evaluator.episodes)):
            self._crew.hire_more(self._deadline)
        return scores

    def _spread(
        self, evaluator: Evaluator, indexes: Sequence[int], numbers: range, deadline: float
    ) -> dict[int, EpisodeScores]:
        """Play in batches that are small enough to keep every worker busy."""
        seeds = range(self._seed + numbers.start, self._seed + numbers.stop)
        even = math.ceil(len(indexes) * len(seeds) / self._crew.size)
        return evaluator.play(indexes, seeds, deadline, min(even, evaluator.options.batch_size))

    def _affordable(self) -> float:
        """How many more episodes there is time for."""
        left = max(0.0, self._deadline - time.monotonic())
        return _EFFICIENCY * left * self._crew.size / self._cost if self._cost else math.inf

    def _sample(self, standings: Standings) -> EpisodeScores | None:
        """The winner's scores with sampled actions, on the first of its final seeds."""
        numbers = standings.final_episodes[: int(min(standings.spare, self._affordable()))]
        if len(numbers) < 2 or not self._evaluator.options.deterministic:
            return None
        winner = self._evaluator.candidates[standings.order[0]]
        options = replace(self._evaluator.options, deterministic=False, progress=False)
        evaluator = Evaluator([winner], self._env, options, len(numbers), self._crew.pool)
        with suppress(OutOfTimeError), evaluator:
            return self._spread(evaluator, [0], numbers, self._deadline).get(0)
        return None

    def _verdict(self, standings: Standings, sampled: EpisodeScores | None) -> Verdict:
        evaluator, order, final = self._evaluator, standings.order, len(standings.final_episodes)
        mode = evaluator.options.mode
        rows, records = rows_of(evaluator, order, final)
        if standings.score:
            low, high = sorted(merit(np.array(standings.score[1:]), mode).tolist())
            rows[0] = replace(rows[0], ci_low=low, ci_high=high)
        played = {"budget": self._terms.budget, "final_episodes": final, "seed": self._seed}
        board = leaderboard_of(evaluator, rows, records, played)
        placed = list(zip(order, rows, strict=False))
        scores = {index: remeasurement_of(row, board.settings) for index, row in placed}
        other_way, is_better = None, False
        if sampled is not None:
            mean, low, high = estimate(merit(sampled, mode))
            actions = actions_word(sampled=True)
            other_way = Remeasurement(mean, low, high, len(sampled), "", "", actions=actions)
            is_better = paired_difference(sampled, evaluator.scores(order[0])[-final:]).low > 0
        return Verdict(
            scores,
            bool(final),
            [index for index, row in placed[1:] if _is_tied(row, rows[0])],
            evaluator.errors,
            other_way,
            is_better,
            len(records) + (0 if sampled is None else len(sampled)),
            standings.was_shortened,
            files_of(board),
        )

    def _why_failed(self) -> str:
        return f"its episodes failed: {next(iter(self._evaluator.errors.values())).rstrip('.')}"

    def _why_late(self) -> str:
        if self._evaluator.errors:
            return self._why_failed()
        if not self._crew.pool.workers_up:
            return self._crew.why_idle()
        return (
            f"too few episodes would finish in {self._deadline - self._crew.began:.0f} s (confirm "
            "takes a longer 'timeout', and 'max_episode_steps' for episodes that never end)"
        )
