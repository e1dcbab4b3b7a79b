"""Plays candidates on the same episodes, and keeps each one's scores."""

import math
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

from rl_tracking.errors import CheckpointError
from rl_tracking.evaluation.episodes._episode import Cast, Episode, Place, are_competitive
from rl_tracking.evaluation.episodes._metrics import PART_METRIC, RETURN, modules_in
from rl_tracking.evaluation.games._opponents import find_opponent
from rl_tracking.evaluation.tables._standings import scores_of
from rl_tracking.evaluation.workers._batch import Batch, Failure, Opponent, Played
from rl_tracking.evaluation.workers._roster import Roster
from rl_tracking.evaluation.workers._scheduler import Stretch
from rl_tracking.scores import RATES, merit
from rl_tracking.selection import EpisodeScores
from rl_tracking.utils.secrets import masked
from rl_tracking.utils.text import digest


class Evaluator(Roster):
    """Scores each candidate by its own episodes."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.episodes: list[list[Episode]] = [[] for _ in self.candidates]
        self.places: dict[int, Place] = {}
        self.casts: dict[int, Cast] = {}
        self.slots = 0  # The most envs that played side by side

    @cached_property
    def opponent(self) -> Opponent | None:
        """Whom all candidates meet. It may be set, before the first episode."""
        return find_opponent(self.options, self)

    def play(
        self, indexes: Sequence[int], numbers: range, deadline: float = math.inf
    ) -> dict[int, EpisodeScores]:
        """Play these episodes, and return the scores of all that did not fail. Higher is better."""
        seeds = range(self.seed + numbers.start, self.seed + numbers.stop)
        stretches, opponent = {}, self.opponent.name if self.opponent else ""
        for index in indexes:
            host = index if self.host is None else self.host
            try:
                name, batch = f"{index} {opponent}", partial(self._batch, index, host)
                stretches[index] = Stretch(name, self.env_of(host), seeds, numbers.start, batch)
            except CheckpointError as error:
                self.errors[index] = masked(str(error), self.secrets)
        round_ = self.round(list(stretches.values()), deadline)
        try:
            self.scheduler.play(round_)
        finally:
            for index, stretch in stretches.items():
                if error_text := self._why_it_failed(round_.results.get(stretch)):
                    self.errors[index] = masked(error_text, self.secrets)
        self.seconds_an_episode = round_.seconds_an_episode
        scores = {}
        for index, stretch in stretches.items():
            if index not in self.errors and isinstance(played := round_.results[stretch], Played):
                self.episodes[index] += played.episodes
                self.places[index], self.casts[index] = played.place, played.cast
                self.slots = max(self.slots, played.slots)
                new = scores_of(played.episodes, self.metric_of(index))
                scores[index] = merit(new, self.options.mode)
        return scores

    def _batch(self, index: int, host: int) -> Batch:
        terms = {"opponent": self.opponent, "keeps_players": self.host is not None}
        return self.batch(self.parcel(index), host, self.options.rules, **terms)

    def _why_it_failed(self, result: Played | Failure | None) -> str | None:
        if not isinstance(result, Played):
            return result.error if result else None
        metric = self.options.metric or result.cast.metric
        for episode in result.episodes:
            if not math.isfinite(score := episode.score(metric)):
                return f"The {metric} on seed {episode.seed} is {score}.{_hint(metric, episode)}"
        return None

    @property
    def is_paired(self) -> bool:
        """Whether all candidates had the same luck."""
        hosts = self.places if self.host is None else [self.host] * bool(self.places)
        return all(self.scheduler.habits_of(self.env_of(host)).is_paired for host in hosts)

    def metric_of(self, index: int) -> str:
        return self.options.metric or self.casts[index].metric

    @property
    def metric(self) -> str:
        """What ranks the candidates, in words. Each may have its own name for its learner."""
        names = dict.fromkeys(map(self.metric_of, sorted(self.casts)))
        return " or ".join(names) or self.options.metric or RETURN

    def values(self, index: int) -> EpisodeScores:
        """The metric in each of a candidate's episodes so far."""
        return scores_of(self.episodes[index], self.metric_of(index))

    def scores(self, index: int) -> EpisodeScores:
        """The same, turned so that higher is better."""
        scores: EpisodeScores = merit(self.values(index), self.options.mode)
        return scores

    def opponents_of(self, index: int) -> str:
        """Whom a candidate met. The text is the same only if their weights and seats are too."""
        if self.opponent:
            return self.opponent.name
        cast, match = self.casts[index], PART_METRIC.fullmatch(self.metric_of(index))
        own = set(cast.trained)
        if match and are_competitive(self.episodes[index]):  # Its own other modules oppose it.
            kind, name, _ = match.groups()
            seated = {episode.modules.get(name, "") for episode in self.episodes[index]}
            own = set(modules_in(name)) if kind == "modules" else seated
            own = set() if kind == "agents" and len(cast.modules) == 1 else own
        others = {name: mark for name, mark in cast.modules.items() if name not in own}
        return f"{', '.join(others)} ({digest(repr(others))})" if others else ""


def _hint(metric: str, episode: Episode) -> str:
    if metric in RATES and metric not in episode.metrics:
        return f" It needs an opponent=; without one, name a module: 'modules/ID/{metric}'."
    if PART_METRIC.fullmatch(metric):
        return (
            f" Its agents and modules were: {episode.seats or 'one agent'}. Name one that plays in "
            "every episode, or fix the seats with module={AGENT: MODULE}."
        )
    return ""
