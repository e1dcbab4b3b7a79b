"""All that is known of how good a version is, as its tags hold it.

The score from training is in the `score*` tags. Each later measurement has a tag of its own, so
none replaces another, whoever writes first. The `eval_*` tags repeat the strongest of those.
"""

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from rl_tracking.results import Metric
from rl_tracking.scores._fitness import Fitness
from rl_tracking.scores._games import GAME_TAG, MATCH_SCORE, RATING, TRAINED_TAG
from rl_tracking.scores._limits import MET
from rl_tracking.scores._measurement import (
    Contest,
    Measurement,
    Objective,
    Tag,
    count_in,
    number_in,
)
from rl_tracking.utils.text import digest, number_text

PLAYOFF, PUBLISHED, GATE = "playoff", "publish", "gate"
_MEASURED = "rl_tracking_measured_"
_LONGEST_TAG = 4900  # A record with many scenarios goes on in further tags.
_PLACINGS = "rl_tracking_placings"  # Release 0.1 listed those that rank in this one tag.
_EVAL_NUMBERS = ("mean", "ci_low", "ci_high", "episodes")
_EVAL_TEXTS = ("metric", "env", "run_id", "actions")
EVAL_TAGS = tuple(f"eval_{name}" for name in _EVAL_NUMBERS + _EVAL_TEXTS)
# What a version's description and `list_models` say better than its tags do
DETAIL_TAGS = (
    *(Tag.TASK, Tag.ACTIONS, Tag.MODULES, Tag.OPPONENTS, Tag.ERA, Tag.RECENCY),
    *(Tag.EXCESS, Tag.NEEDS_PLAYOFF),
    *(GAME_TAG, _PLACINGS, "eval_actions"),
)


@dataclass(frozen=True)
class Evidence:
    """A version's score from training, and the measurements that were played since."""

    objective: Objective
    trained: Measurement | None = None
    played: frozenset[Measurement] = frozenset()
    ranking: str = ""  # Its sweep's
    awaits_playoff: bool = False
    holds_stage: bool = False
    needs_playoff: bool = False  # Whether only a playoff can show that it meets its limits

    @classmethod
    def from_tags(cls, tags: Mapping[str, str], *, holds_stage: bool = False) -> "Evidence":
        objective = Objective.from_tags(tags)
        return cls(
            objective,
            trained=Measurement.from_tags(tags),
            played=frozenset(_played_in(tags, objective)),
            ranking=tags.get(Tag.RANKING, ""),
            awaits_playoff=Tag.PROVISIONAL in tags,
            holds_stage=holds_stage,
            needs_playoff=Tag.NEEDS_PLAYOFF in tags,
        )

    @cached_property
    def strongest_first(self) -> list[Measurement]:
        return sorted(self.played, key=self.strength, reverse=True)

    def strength(self, played: Measurement) -> tuple[bool, bool, int, int, str]:
        """Its own task counts first, then acting as a loaded policy does, then the episodes."""
        contest = contest_of(played)
        is_greedy = played.actions != "sampled"
        return self.is_own(played), is_greedy, played.episodes or 0, contest.time_ms, contest.id

    def is_own(self, played: Measurement) -> bool:
        """Whether it was played on the version's task, or on what its sweep chose to play."""
        contest, own, task = contest_of(played), self.objective.task, played.objective.task
        if contest.place and contest.playoff_of in ("", self.ranking):
            return True
        return own is None or task is None or own == task

    @cached_property
    def placed(self) -> dict[str, Measurement]:
        """The measurements that rank it, by their contest and with the strongest first."""
        with_a_place = [each for each in self.strongest_first if contest_of(each).place]
        counting = [each for each in with_a_place if not self._is_weaker_than_training(each)]
        absolute = [each for each in counting if not is_relative(each)]
        # Another sweep chooses what its playoff measures. That must not undo a confirmation.
        challenges = [e for e in absolute if contest_of(e).playoff_of not in ("", self.ranking)]
        challenges.sort(key=lambda each: (contest_of(each).time_ms, contest_of(each).id))
        confirming = [each for each in absolute if each not in challenges] or challenges[:1]
        return {
            contest_of(each).id: each
            for each in counting
            if each not in challenges or any(self._repeats(each, other) for other in confirming)
        }

    def _is_weaker_than_training(self, played: Measurement) -> bool:
        """Whether it was published, and training evaluated the same weights for more episodes."""
        trained = self.trained
        if not trained or trained.source != "evaluation" or contest_of(played).playoff_of:
            return False
        acts_as_well = trained.actions in ("greedy", played.actions)
        is_longer = (trained.episodes or 0) > (played.episodes or 0)
        return acts_as_well and is_longer and not is_relative(played)

    def _repeats(self, played: Measurement, other: Measurement) -> bool:
        """Whether it has the other's metric, and either its task or the version's own."""
        on_own_task = replace(other.objective, task=self.objective.task or other.objective.task)
        return not all(
            each.why_incomparable(played.objective) for each in (other.objective, on_own_task)
        )

    @property
    def unranked(self) -> list[Measurement]:
        """The measurements that are kept beside those that rank."""
        return [each for each in self.strongest_first if contest_of(each).id not in self.placed]

    @property
    def other_env(self) -> str:
        """Where its headline was measured, if its sweep's playoff was not on its own task."""
        own, played = self.objective, self.headline.objective if self.headline else self.objective
        return played.env if own.task and played.task and own.task != played.task else ""

    @property
    def headline(self) -> Measurement | None:
        """Its best evidence, which is the number to show."""
        return next(iter(self.placed.values()), self.trained)

    @property
    def headline_text(self) -> str:
        """The headline's number, with its name where it is no score, as a rating is not."""
        if self.headline is None:
            return "no score"
        metric = self.headline.objective.metric
        number = number_text(self.headline.value)
        return f"{number} {metric}" if metric in (MATCH_SCORE, RATING) else number

    @property
    def shown(self) -> Measurement | None:
        """What the `eval_*` tags repeat. One that does not rank stands in until another does."""
        own = (each for each in self.strongest_first if self.is_own(each))
        return self.headline if self.placed else next(own, None)

    @property
    def is_provisional(self) -> bool:
        return self.awaits_playoff and not self.placed

    @property
    def own_playoff(self) -> Contest | None:
        """Its part in the latest playoff of its sweep."""
        contests = (contest_of(each) for each in self.placed.values())
        own = (each for each in contests if self.ranking and each.playoff_of == self.ranking)
        return max(own, key=lambda contest: (contest.time_ms, contest.id), default=None)

    @property
    def judged(self) -> Measurement | None:
        """The latest measurement with scenarios, limits or baselines."""
        found = (each for each in self.strongest_first if each.fitness)
        return max(found, key=lambda each: contest_of(each).time_ms, default=None)

    @property
    def under_limits(self) -> Fitness | None:
        """The latest fitness with limits."""
        latest_first = sorted(self.strongest_first, key=lambda each: -contest_of(each).time_ms)
        return next((e.fitness for e in latest_first if e.fitness and e.fitness.limits), None)

    @property
    def meets_its_limits(self) -> bool:
        """Whether its sweep's limits, if that has any, allow it to take a stage."""
        playoff = self.own_playoff
        fitness = self.placed[playoff.id].fitness if playoff else None
        if playoff and fitness and fitness.limits:
            return playoff.place == 1 and fitness.verdict == MET
        return not (self.needs_playoff or (self.trained and self.trained.breach))

    def with_more(self, more: Iterable[Measurement]) -> "Evidence":
        by_contest = {contest_of(each).id: each for each in (*self.played, *more)}
        return replace(self, played=frozenset(by_contest.values()))

    def played_tags(self) -> dict[str, str]:
        """The tags for all that was played, in the order in which to write them."""
        tags = {}
        for each in sorted(self.strongest_first, key=lambda each: contest_of(each).time_ms):
            tag, text = _MEASURED + digest(contest_of(each).id, 12), json.dumps(each.to_record())
            for part, start in enumerate(range(0, len(text), _LONGEST_TAG)):
                tags[f"{tag}.{part:03}" if part else tag] = text[start : start + _LONGEST_TAG]
        cells = _eval_cells(self.shown).items()
        return tags | {tag: str(cell) for tag, cell in cells if cell is not None}

    def columns(self) -> dict[str, Any]:
        """The cells of what was played, for a table of versions."""
        return _eval_cells(self.shown) | {"eval_ranks": bool(self.placed)}


def contest_of(played: Measurement) -> Contest:
    assert played.contest
    return played.contest


def is_relative(played: Measurement) -> bool:
    """Whether it depends on who else played, and so says nothing outside its contest."""
    return played.objective.metric in ("", MATCH_SCORE, RATING) or bool(played.objective.opponents)


def score_tags(tags: Mapping[str, str]) -> dict[str, str]:
    """Of a version's tags, those that say how good its weights are."""
    names = {tag for name, tag in vars(Tag).items() if name.isupper()} | {_PLACINGS, *EVAL_TAGS}
    return {tag: text for tag, text in tags.items() if tag in names or tag.startswith(_MEASURED)}


def _eval_cells(shown: Measurement | None) -> dict[str, Any]:
    if shown is None:
        return dict.fromkeys(EVAL_TAGS)
    objective = shown.objective
    against = f" against {objective.opponents}" if objective.opponents else ""
    return {
        "eval_mean": shown.value,
        "eval_ci_low": shown.low,
        "eval_ci_high": shown.high,
        "eval_episodes": shown.episodes,
        "eval_metric": objective.metric or None,
        "eval_env": objective.env + against or None,
        "eval_run_id": contest_of(shown).run_id or None,
        "eval_actions": shown.actions or None,
    }


def _played_in(tags: Mapping[str, str], objective: Objective) -> list[Measurement]:
    records: dict[str, str] = defaultdict(str)
    for tag in sorted(tag for tag in tags if tag.startswith(_MEASURED)):
        records[tag.partition(".")[0]] += tags[tag]
    played = list(filter(None, map(Measurement.from_record, records.values())))
    # Once a measurement has a tag of its own, `eval_*` only repeat one.
    latest = None if played else _in_eval_tags(tags, objective)
    known = {contest_of(each).id for each in played}
    older = _played_in_release_0_1(tags, objective, latest)
    return played + [each for each in older if contest_of(each).id not in known]


def _played_in_release_0_1(
    tags: Mapping[str, str], own: Objective, latest: Measurement | None
) -> list[Measurement]:
    """It kept the `latest` measurement in `eval_*`, and of earlier ones not what they measured."""
    found = []
    # With one agent, only the version's own metric could rank it. In a game, matches could too.
    is_game = GAME_TAG in tags or bool(own.opponents) or TRAINED_TAG in tags
    metric = Metric.logged(own.metric)
    unnamed = Objective(str(metric) if metric.namespace and not is_game else "", own.mode)
    with suppress(ValueError, TypeError, OverflowError):  # Anyone can edit a tag.
        for row in json.loads(tags.get(_PLACINGS, "[]")):
            name, time_ms, place, sweep, mean, low, high, episodes, run_id, actions = row
            contest = Contest(str(name), int(time_ms), int(place), str(sweep), str(run_id))
            played = Measurement(
                float(mean),
                unnamed,
                source=PLAYOFF if sweep else PUBLISHED,
                episodes=count_in(episodes),
                actions=str(actions),
                low=float(low),
                high=float(high),
                contest=contest,
            )
            if latest and _result_of(latest) == _result_of(played):
                played, latest = replace(played, objective=latest.objective), None
            found.append(played)
    return [*found, latest] if latest else found


def _result_of(played: Measurement) -> tuple[float, int | None, str]:
    return played.value, played.episodes, contest_of(played).run_id


def _in_eval_tags(tags: Mapping[str, str], own: Objective) -> Measurement | None:
    mean, run_id = number_in(tags.get("eval_mean")), tags.get("eval_run_id", "")
    if not math.isfinite(mean):
        return None
    env, _, opponents = tags.get("eval_env", "").partition(" against ")
    return Measurement(
        mean,
        Objective(tags.get("eval_metric", ""), own.mode, env=env, opponents=opponents),
        source=PUBLISHED,
        episodes=count_in(tags.get("eval_episodes")),
        actions=tags.get("eval_actions", ""),
        low=number_in(tags.get("eval_ci_low")),
        high=number_in(tags.get("eval_ci_high")),
        contest=Contest(f"eval {run_id}", time_ms=0, place=None, run_id=run_id),
    )
