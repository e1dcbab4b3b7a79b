"""A playoff's episodes: a shortlist plays one env config, against the clock."""

import math
import secrets
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path

from rl_tracking.evaluation import (
    SEED_LIMIT,
    Arena,
    Candidate,
    EvaluationOptions,
    Evaluator,
    Question,
    Resources,
    Row,
    Runners,
    find_host,
    leaderboard_files,
    leaderboard_of,
    own_options,
    remeasurement_of,
    rows_of,
    runner_settings,
    share_opponents,
)
from rl_tracking.playoff._check import disagreement
from rl_tracking.playoff._clock import Clock
from rl_tracking.playoff._matches import verdict_by_matches
from rl_tracking.playoff._plan import OWN_EVALUATION
from rl_tracking.playoff._references import Reference
from rl_tracking.playoff._terms import PlayoffTerms
from rl_tracking.playoff._verdict import (
    NAME_THE_ENV,
    DisagreementError,
    Entrant,
    PlayoffError,
    UnplayableError,
    Verdict,
)
from rl_tracking.policy import read_settings
from rl_tracking.results import is_multi_agent
from rl_tracking.scores import Remeasurement, Score, actions_word, merit
from rl_tracking.selection import (
    Budget,
    EpisodeScores,
    OutOfTimeError,
    Standings,
    eliminate,
    estimate,
    paired_difference,
)

_SCOUTING_S = 2


@dataclass(frozen=True)
class Rulebook:
    """What all entrants play by."""

    options: EvaluationOptions
    resources: Resources
    question: Question | None  # None for an env in which nobody meets an opponent
    stands_in: bool  # Whether the score is of no use unless the env turns out to be a game


def _unmeasurable(metric: str) -> PlayoffError:
    return UnplayableError(
        f"played episodes cannot give the score {metric!r}",
        "confirm can name another 'metric', or its function in 'episode_metrics'.",
    )


def rules_for(last: Path, best: Score, tags: Mapping[str, str], terms: PlayoffTerms) -> Rulebook:
    """A playoff's rules. All play the `last` checkpoint's env, unless `terms` names one.

    `tags` are those of that checkpoint.
    """
    settings, objective = read_settings(last), best.objective
    if settings.get("custom_evaluation_function") and not terms.names_the_env:
        raise UnplayableError(OWN_EVALUATION, NAME_THE_ENV)
    question = Question(terms.options, best, tags, terms.matches)
    options = own_options(objective, lambda: settings, terms.options)
    is_game = is_multi_agent(settings)
    if stands_in := options is None and is_game and question.is_about_strength:
        options = EvaluationOptions.of(**terms.options)
    if options is None:
        raise _unmeasurable(terms.options.get("metric", objective.metric))
    # A team's sum that told checkpoints apart is no game, and scouting would only take time.
    is_cooperative = options.metric is None and not (
        stands_in
        or terms.matches
        or question.is_known_contest
        or best.recency
        or settings.get("policies_to_train") is not None
    )
    may_meet = is_game and not is_cooperative
    resources = Runners.of(runner_settings(settings)).resources
    return Rulebook(options, resources, question if may_meet else None, stands_in)


def _is_tied(row: Row, winner: Row) -> bool:
    """Whether neither test tells them apart. For one that left early, the unpaired is sharper."""
    if math.isnan(row.ci_low) and math.isnan(winner.ci_low) and row.episodes > 1:
        return row.mean == winner.mean  # Each has only the one episode that it repeats.
    is_apart = row.ci_high < winner.ci_low or row.ci_low > winner.ci_high
    return not (is_apart or row.diff_high < 0 or row.diff_low > 0)


class Referee:
    """Holds one playoff on the env of the `last` entrant. `eliminate` describes their order."""

    def __init__(
        self,
        entrants: Sequence[Entrant],
        last: int,
        rules: Rulebook,
        terms: PlayoffTerms,
        budget: int,
        clock: Clock,
        known_secrets: Collection[str],
    ) -> None:
        self._known_secrets = known_secrets
        self._rules, self._terms, self._budget, self._clock = rules, terms, budget, clock
        self._last, options = last, rules.options
        if "step_timeout" not in terms.options:
            timeout = max(1, round(min(options.step_timeout, clock.seconds / 4)))
            options = replace(options, step_timeout=timeout)
        # New seeds, since a holder may owe its stage to luck on those of an earlier playoff.
        drawn = secrets.randbelow(SEED_LIMIT - 2 * max(budget, terms.match_budget))
        self._seed = drawn if terms.seed is None else int(terms.seed)
        self._evaluator = self._evaluator_of(entrants, last, options)

    def _evaluator_of(
        self, entrants: Sequence[Candidate], host: int, options: EvaluationOptions
    ) -> Evaluator:
        evaluator = Evaluator(
            *(entrants, self._terms.env, options),
            seed=self._seed,
            expected_episodes=self._budget,
            host=host,
            scheduler=self._clock.scheduler,
        )
        evaluator.secrets.update(self._known_secrets)
        return evaluator

    def hold(
        self,
        by_need: Sequence[int],
        defender: int | None,
        worst: float,
        references: Sequence[Reference],
    ) -> Verdict:
        """Play until there is a verdict, or raise PlayoffError. All meet the last's opponents."""
        terms, evaluator = self._terms, self._evaluator
        is_training_scale = terms.env is None and not terms.options.keys() & {"metric", "mode"}
        try:
            if numbers := disagreement(references, evaluator.options, self._clock, self._seed):
                raise DisagreementError(numbers)
            with evaluator:
                if verdict := self._as_a_game(by_need, defender, self._last):
                    return verdict
                standings = eliminate(
                    self._play,
                    len(by_need),
                    Budget(self._budget, terms.final_episodes, has_spare=True),
                    by_need=by_need,
                    defender=defender,
                    affordable=self._clock.affordable,
                    worst=worst if is_training_scale and not evaluator.opponent else math.inf,
                )
                if not standings.order:
                    raise PlayoffError(self._why_failed())
                return self._verdict(standings)
        except OutOfTimeError:
            raise PlayoffError(self._why_late()) from None

    def _as_a_game(self, by_need: Sequence[int], defender: int | None, last: int) -> Verdict | None:
        """The verdict of matches, if they decide. Else it gives all entrants the same opponents."""
        evaluator, question = self._evaluator, self._rules.question
        if question is None:
            return None
        if question.is_known_contest:
            import_module("sklearn.linear_model")  # It takes seconds, and so do the workers.
        hosts = [last, *(index for index in by_need if index not in (last, defender))]
        last, scouted = find_host(evaluator, hosts, self._clock.deadline, _SCOUTING_S)
        by_need = [index for index in by_need if index not in evaluator.errors]
        if len(by_need) > 1 and question.wants_matches(scouted.kind, evaluator.options.metric):
            arena = Arena(evaluator, last, scouted.kind)
            budget = self._terms.match_budget
            verdict = verdict_by_matches(arena, scouted, self._clock, by_need, defender, budget)
            if verdict is None or 2 * len(evaluator.errors) > len(by_need):
                error = next(iter([*evaluator.errors.values(), *arena.failures.values()]))
                raise PlayoffError(f"its matches failed: {error.rstrip('.')}")
            return verdict
        if not share_opponents(evaluator, last, scouted.kind, question) and self._rules.stands_in:
            raise _unmeasurable(question.score.objective.metric if question.score else "")
        return None

    def _play(
        self, indexes: Sequence[int], numbers: range, is_final: bool
    ) -> dict[int, EpisodeScores]:
        evaluator = self._evaluator
        scores = evaluator.play(indexes, numbers, self._clock.end_of_round(is_final))
        if 2 * len(evaluator.errors) > len(evaluator.errors.keys() | evaluator.places.keys()):
            raise PlayoffError(self._why_failed())  # Then it is the env, and not the weights.
        left = self._budget - sum(map(len, evaluator.episodes))
        self._clock.note_cost(evaluator.seconds_an_episode, left)
        return scores

    def _sampled_scores(self, standings: Standings) -> EpisodeScores | None:
        """The winner's scores with sampled actions, on the first of its episodes."""
        count, greedy = int(min(standings.spare, self._clock.affordable())), self._evaluator
        if count < 2 or not greedy.options.deterministic:
            return None
        options = replace(greedy.options, deterministic=False, progress=False)
        entrants = [greedy.candidates[index] for index in (standings.order[0], self._last)]
        evaluator = self._evaluator_of(entrants, 1, options)
        evaluator.opponent = greedy.opponent
        with suppress(OutOfTimeError), evaluator:
            return evaluator.play([0], range(count), self._clock.deadline).get(0)
        return None

    def _verdict(self, standings: Standings) -> Verdict:
        evaluator, order, final = self._evaluator, standings.order, len(standings.final_episodes)
        rows, records = rows_of(evaluator, order, standings)
        played = {"budget": self._budget, "final_episodes": final, "seed": self._seed}
        board = leaderboard_of(evaluator, rows, records, played)
        placed = list(zip(order, rows, strict=False))
        sampled, better = self._sampled_scores(standings), None
        if sampled is not None and paired_difference(sampled, evaluator.scores(order[0])).low > 0:
            score = estimate(merit(sampled, evaluator.options.mode))
            better = Remeasurement(*score, len(sampled), "", "", actions=actions_word(sampled=True))
        return Verdict(
            scores={index: remeasurement_of(row, board.settings) for index, row in placed},
            is_fresh=bool(final),
            is_paired=evaluator.is_paired,
            tied=[index for index, row in placed[1:] if _is_tied(row, rows[0])],
            errors=evaluator.errors,
            episodes=len(records) + (0 if sampled is None else len(sampled)),
            was_shortened=standings.was_shortened,
            files=leaderboard_files(board),
            better_sampled=better,
        )

    def _why_failed(self) -> str:
        return f"its episodes failed: {next(iter(self._evaluator.errors.values())).rstrip('.')}"

    def _why_late(self) -> str:
        if self._evaluator.errors:
            return self._why_failed()
        return (
            f"too few episodes would finish in {self._clock.seconds:.0f} s (confirm "
            "takes a longer 'timeout', and 'max_episode_steps' for episodes that never end)"
        )
