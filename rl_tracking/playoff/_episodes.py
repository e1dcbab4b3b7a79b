"""A playoff's episodes: a shortlist plays one env config, against the clock."""

import math
import secrets
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path

import numpy as np

from rl_tracking.errors import ArgumentError
from rl_tracking.evaluation import (
    SEED_LIMIT,
    Baselines,
    Candidate,
    Comparison,
    EvaluationOptions,
    Evaluator,
    Leaderboard,
    Ratings,
    Row,
    Runners,
    Tournament,
    measurement,
    own_options,
    records_of,
    runner_settings,
    warn_of_idle_terms,
    with_limited_metrics,
)
from rl_tracking.playoff._check import disagreement
from rl_tracking.playoff._clock import Clock
from rl_tracking.playoff._outcome import (
    DisagreementError,
    PlayoffError,
    UnplayableError,
    Verdict,
)
from rl_tracking.playoff._plan import NAME_THE_ENV, OWN_EVALUATION, PlayoffTerms
from rl_tracking.playoff._shortlist import Reference
from rl_tracking.policy import read_settings
from rl_tracking.results import is_multi_agent
from rl_tracking.scores import BROKEN, MATCH_SCORE, Measurement, merit
from rl_tracking.selection import (
    Budget,
    EpisodeScores,
    Limits,
    Match,
    OutOfTimeError,
    Pair,
    ScoreStandings,
    eliminate,
    eliminate_by_matches,
    estimate,
    paired_difference,
)

_RANDOM_PLAY_S = 2


@dataclass(frozen=True)
class Field:
    """Who takes part. They go by their position, the favourite of training first."""

    entrants: Sequence[Candidate]
    by_need: Sequence[int]  # The order in which they get a place, if there is no room for all
    newest: int  # All play its env, and meet its opponents.
    defender: int | None  # The stage's holder
    worst: float  # The lowest merit that training saw
    references: Sequence[Reference]  # For the check against RLlib
    by_run_name: Callable[[str], str]  # For a reference's label


class PlayoffEpisodes:
    """The `newest` checkpoint and the `best` score say what is measured."""

    _evaluator: Evaluator
    _clock: Clock
    _budget: int

    def __init__(
        self, newest: Path, tags: Mapping[str, str], best: Measurement, terms: PlayoffTerms
    ) -> None:
        settings, self._terms = read_settings(newest), terms
        if settings.get("custom_evaluation_function") and not terms.names_the_env:
            raise UnplayableError(OWN_EVALUATION, NAME_THE_ENV)
        self.resources = Runners.of(runner_settings(settings)).resources
        comparison = self._comparison = Comparison(
            terms.options, best.objective, best, tags, terms.matches
        )
        self._metric = terms.options.get("metric", best.objective.metric)
        options = own_options(best.objective, lambda: settings, terms.options)
        self._needs_a_game = options is None  # There, winning may stand in for the score.
        if options is None and not (is_multi_agent(settings) and comparison.is_about_strength):
            raise _unmeasurable(self._metric)
        try:
            options = options or EvaluationOptions.of(**terms.options)
            self._options = with_limited_metrics(options, [lambda: settings])
        except ArgumentError as error:
            raise UnplayableError(str(error).rstrip(".")) from None
        # A team's sum that told checkpoints apart is no game, and random play would only take time.
        self._may_be_a_game = is_multi_agent(settings) and bool(
            self._options.metric
            or self._needs_a_game
            or terms.matches
            or comparison.is_known_contest
            or best.recency
            or settings.get("policies_to_train") is not None
        )

    def hold(
        self, field: Field, clock: Clock, budget: int, known_secrets: Collection[str]
    ) -> Verdict:
        """Play until there is a verdict, or raise PlayoffError."""
        terms, options = self._terms, self._options
        if "step_timeout" not in terms.options:
            timeout = max(1, round(min(options.step_timeout, clock.seconds / 4)))
            options = replace(options, step_timeout=timeout)
        # New seeds, since a holder may owe its stage to luck on those of an earlier playoff.
        drawn = secrets.randbelow(SEED_LIMIT - 2 * max(budget, terms.match_budget))
        seed = drawn if terms.seed is None else int(terms.seed)
        self._clock, self._budget = clock, budget
        self._evaluator = self._evaluator_of(field.entrants, field.newest, options, seed)
        self._evaluator.secrets.update(known_secrets)
        try:
            numbers = disagreement(field.references, options, clock, seed, field.by_run_name)
            if numbers:
                raise DisagreementError(numbers)
            with self._evaluator:
                return self._as_a_game(field) or self._by_scores(field)
        except OutOfTimeError:
            raise PlayoffError(self._why_late()) from None

    def _evaluator_of(
        self, entrants: Sequence[Candidate], host: int, options: EvaluationOptions, seed: int
    ) -> Evaluator:
        return Evaluator(
            entrants,
            self._terms.env,
            options,
            seed=seed,
            expected_episodes=self._budget,
            host=host,
            scheduler=self._clock.scheduler,
            resumable=False,
        )

    def _as_a_game(self, field: Field) -> Verdict | None:
        """The verdict of matches, if they decide. Else it gives all entrants the same opponents."""
        evaluator, comparison = self._evaluator, self._comparison
        if not self._may_be_a_game:
            return None
        if comparison.is_known_contest:
            import_module("sklearn.linear_model")  # It takes seconds, and so do the workers.
        others = [index for index in field.by_need if index not in (field.newest, field.defender)]
        hosts = [field.newest, *others]
        host, kind = evaluator.find_host(hosts, self._clock.deadline, _RANDOM_PLAY_S)
        by_need = [index for index in field.by_need if index not in evaluator.errors]
        if len(by_need) > 1 and comparison.wants_matches(kind, evaluator.options.metric):
            return self._by_matches(Tournament(evaluator, host, kind), by_need, field.defender)
        if not comparison.share_opponents(evaluator, host, kind) and self._needs_a_game:
            raise _unmeasurable(self._metric)
        return None

    def _by_matches(
        self, tournament: Tournament, by_need: Sequence[int], defender: int | None
    ) -> Verdict:
        budget, errors = self._terms.match_budget, self._evaluator.errors
        timed = _TimedMatches(tournament, self._clock, budget)
        standings = eliminate_by_matches(
            timed, by_need, budget, defender=defender, affordable=self._clock.affordable
        )
        if standings is None or 2 * len(errors) > len(by_need):
            error = next(iter([*errors.values(), *tournament.failures.values()]))
            raise PlayoffError(f"its matches failed: {error.rstrip('.')}")
        winner, *others = standings.order
        met = f"the other {len(others)} candidates" if len(others) > 1 else "the other candidate"
        measured = tournament.settings() | {"metric": MATCH_SCORE, "opponent": met}
        records, task = records_of(tournament.meetings), tournament.kind.played.task
        games = {index: sum(each.games for each in records[index].values()) for index in records}
        games[winner] = standings.final_episodes or games[winner]
        listed = dict.fromkeys(sorted({*standings.order, *errors}), ("", None))
        return Verdict(
            scores={
                index: measurement(score, games[index], measured, task)
                for index, score in standings.scores.items()
            },
            is_fresh=bool(standings.final_episodes),
            is_paired=tournament.is_paired,
            tied=standings.tied,
            errors=errors,
            episodes=sum(len(meeting.games) for meeting in tournament.meetings),
            was_shortened=standings.was_shortened,
            files=Ratings(tournament, {}, listed).files(),
        )

    def _by_scores(self, field: Field) -> Verdict:
        terms, evaluator = self._terms, self._evaluator
        options, scenarios = evaluator.options, len(evaluator.scenarios)
        changes = terms.options.keys() & {"metric", "mode", "scenarios"}
        is_training_scale = terms.env is None and not changes
        baselines = Baselines(options, is_strict=False)
        # Only what has been judged is recommended, so sampled actions are not tried then.
        has_spare = not (options.scenarios or options.require)
        standings = eliminate(
            self._play,
            len(field.entrants),
            Budget(
                self._budget // scenarios, terms.final_episodes, has_spare, len(baselines.names)
            ),
            by_need=field.by_need,
            defender=field.defender,
            affordable=lambda: self._clock.affordable() / scenarios,
            limits=Limits(options.limits, evaluator.limited) if options.require else None,
            worst=field.worst if is_training_scale and not evaluator.opponent else math.inf,
        )
        if not standings.order:
            raise PlayoffError(self._why_failed())
        final = standings.final_episodes
        count = standings.for_a_baseline
        baselines.play(evaluator, standings.order[0], count, self._clock.deadline)
        warn_of_idle_terms(evaluator, self._clock.deadline)
        counts = {"budget": self._budget, "final_episodes": final, "seed": evaluator.seed}
        board = Leaderboard(evaluator, baselines, counts, standings)
        placed = list(zip(standings.order, board, strict=False))
        scores = {}
        for index, row in placed:
            interval, task = (row.mean, row.ci_low, row.ci_high), evaluator.places[index].task
            facts = row.episodes, board.settings, task, row.opponents, row.fitness, row.span
            scores[index] = measurement(interval, *facts)
        winner, sampled, better = placed[0][0], self._sampled_scores(standings, field.newest), None
        if len(sampled) and paired_difference(sampled, evaluator.scores(winner)).low > 0:
            returns = merit(sampled, evaluator.options.mode)
            better = measurement(
                estimate(returns),
                len(sampled),
                board.settings | {"deterministic": False},
                scores[winner].objective.task,
                span=(float(returns.min()), float(returns.max())),
            )
        return Verdict(
            scores=scores,
            is_fresh=bool(final),
            is_paired=evaluator.is_paired,
            tied=[
                index
                for index, row in placed[1:]
                if row.limits != BROKEN and _is_tied(row, board.best)
            ],
            errors=evaluator.errors,
            episodes=sum(len(evaluator.episodes[index]) for index, _ in placed)
            + len(sampled)
            + baselines.episodes,
            was_shortened=standings.was_shortened,
            files=board.files(),
            better_sampled=better,
        )

    def _play(
        self, indexes: Sequence[int], numbers: range, is_final: bool
    ) -> dict[int, EpisodeScores]:
        evaluator = self._evaluator
        scores = evaluator.play(indexes, numbers, self._clock.end_of_round(is_final))
        if 2 * len(evaluator.errors) > len(evaluator.errors.keys() | evaluator.places.keys()):
            raise PlayoffError(self._why_failed())  # Then it is the env, and not the weights.
        left = self._budget - sum(map(len, evaluator.episodes))
        self._clock.note_cost(left)
        return scores

    def _sampled_scores(self, standings: ScoreStandings, host: int) -> EpisodeScores:
        """The winner's scores with sampled actions, on the first of its episodes."""
        count, greedy = int(min(standings.spare, self._clock.affordable())), self._evaluator
        if count >= 2 and greedy.options.deterministic:
            options = replace(greedy.options, deterministic=False, progress=False)
            entrants = [greedy.candidates[index] for index in (standings.order[0], host)]
            evaluator = self._evaluator_of(entrants, 1, options, greedy.seed)
            evaluator.opponent = greedy.opponent
            with suppress(OutOfTimeError), evaluator:
                return evaluator.play([0], range(count), self._clock.deadline).get(0, np.zeros(0))
        return np.zeros(0)

    def _why_failed(self) -> str:
        return f"its episodes failed: {next(iter(self._evaluator.errors.values())).rstrip('.')}"

    def _why_late(self) -> str:
        if self._evaluator.errors:
            return self._why_failed()
        return (
            f"too few episodes would finish in {self._clock.seconds:.0f} s (confirm "
            "takes a longer 'timeout', and 'max_episode_steps' for episodes that never end)"
        )


class _TimedMatches:
    """A tournament against the clock."""

    def __init__(self, tournament: Tournament, clock: Clock, budget: int) -> None:
        self._tournament, self._clock, self._left = tournament, clock, budget

    def play(self, matches: Sequence[Match], is_final: bool) -> None:
        self._left -= 2 * sum(match.pairs for match in matches)
        self._tournament.play(matches, self._clock.end_of_round(is_final))
        self._clock.note_cost(self._left)

    def pairs(self) -> list[Pair]:
        return self._tournament.pairs()

    def has_failed(self, player: int) -> bool:
        return player in self._tournament.evaluator.errors


def _unmeasurable(metric: str) -> PlayoffError:
    return UnplayableError(
        f"played episodes cannot give the score {metric!r}",
        "confirm can name another 'metric', or its function in 'episode_metrics'.",
    )


def _is_tied(row: Row, winner: Row) -> bool:
    """Whether neither test tells them apart. For one that left early, the unpaired is sharper."""
    if math.isnan(row.ci_low) and math.isnan(winner.ci_low) and row.episodes > 1:
        return row.mean == winner.mean  # Each has only the one episode that it repeats.
    is_apart = row.ci_high < winner.ci_low or row.ci_low > winner.ci_high
    return not (is_apart or row.diff_high < 0 or row.diff_low > 0)
