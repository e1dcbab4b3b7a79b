"""What is kept of an episode, of its players and of its env."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from rl_tracking.results import AGENTS, CUSTOM, LENGTH, RATES, RETURN, Metric
from rl_tracking.scores import Objective, Task, are_opposed, outcome, outcomes_by_module, two_sides
from rl_tracking.selection import EpisodeScores
from rl_tracking.utils.text import digest, listed

OPPONENT = "opponent"  # The name of an `opponent=` among the modules

EpisodeMetrics = Mapping[str, Callable[[Any], float | None]]


class Episode(NamedTuple):
    """The result of one episode. Against an `opponent=`, its return is the checkpoint's own."""

    seed: int
    total_reward: float
    length: int
    capped: bool
    mark: str  # A hash of its first and its last observation
    agent_returns: dict[str, float]
    metrics: dict[str, float]
    # The rest is for several agents.
    modules: Mapping[str, str] = {}  # Who played each agent that acted or was paid
    turns: Mapping[str, int] = {}
    outcome: int | None = None  # Against an `opponent=`: 1, 0 or -1
    moves: str = ""  # A hash of all actions and returns
    # These are for any number of agents again.
    infos: Sequence[str] = ()  # The keys that its infos had, if a metric is read from them
    scenario: str = ""

    @property
    def sides(self) -> list[tuple[str, float]]:
        return two_sides(self.agent_returns, self.modules)

    @property
    def seats(self) -> str:
        return ", ".join(f"{agent}={module}" for agent, module in self.modules.items())

    def score(self, metric: Metric) -> float:
        if metric.namespace == CUSTOM:
            return self.metrics[metric.name]
        if metric.part:
            return self._of_part(metric)
        if metric.name in RATES:
            return math.nan if self.outcome is None else float(self.outcome == RATES[metric.name])
        return self.length if metric.name == LENGTH else self.total_reward

    def _of_part(self, metric: Metric) -> float:
        name, what = metric.part, metric.name
        if metric.namespace == AGENTS:
            return self._of_agent(name, what)
        # Of a sum of modules, some may sit an episode out.
        names = [name] if name in self.modules.values() else modules_in(name)
        present = [self._of_module(each, what) for each in names if each in self.modules.values()]
        return sum(present) if present else math.nan

    def _of_agent(self, agent: str, what: str) -> float:
        if what == RETURN:
            return self.agent_returns.get(agent, 0.0 if agent in self.modules else math.nan)
        if what == LENGTH:
            return self.turns.get(agent, math.nan)
        if agent not in self.modules or len(self.modules) != 2:
            return math.nan
        (other,) = (self._of_agent(each, RETURN) for each in self.modules if each != agent)
        return float(outcome(self._of_agent(agent, RETURN), other) == RATES[what])

    def _of_module(self, module: str, what: str) -> float:
        if what not in RATES:
            return fmean(self._of_agent(a, what) for a, m in self.modules.items() if m == module)
        results = outcomes_by_module([self.sides]).get(module)
        return results.count(RATES[what]) / len(results) if results else math.nan


def modules_in(name: str) -> list[str]:
    """What a metric's module may stand for: itself, or the parts of a sum such as "a+b"."""
    return list(dict.fromkeys([name, *name.split("+")]))


def are_competitive(episodes: Sequence[Episode]) -> bool:
    """Whether they are games of two sides, in which one's gain is the other's loss."""
    return are_opposed(returns_by_side(episodes))


def returns_by_side(episodes: Sequence[Episode]) -> Iterator[tuple[float, float]]:
    """The two returns of each episode that had two sides."""
    for sides in (episode.sides for episode in episodes):
        if sides:
            yield sides[0][1], sides[1][1]


def scores_of(episodes: Sequence[Episode], metric: Metric) -> EpisodeScores:
    return np.array([episode.score(metric) for episode in episodes], dtype=float)


def distinct_games(episodes: Sequence[Episode]) -> int:
    return len({(each.scenario, each.seats, each.moves) for each in episodes if each.moves})


def are_repeats(episodes: Sequence[Episode]) -> bool:
    """Whether the same players in the same seats played again, and always the same episode."""
    seatings = {(each.scenario, each.seats) for each in episodes}
    courses = {
        (e.scenario, e.seats, e.mark, e.moves, e.total_reward, e.length, repr(e.metrics))
        for e in episodes
    }
    return len(courses) == len(seatings) < len(episodes)


class Participants(NamedTuple):
    """Who took part in a batch of a multi-agent env."""

    metric: str = RETURN  # What ranks the checkpoint, unless the caller names another
    # For each module that its own mapping may seat: its agents, and a hash of its weights
    modules: Mapping[str, str] = {}
    trained: Sequence[str] = ()
    opening_moves: int = 0


class PlayedEnv(NamedTuple):
    """The env that was played."""

    env: str  # In words, with its config
    task_tag: str
    is_own_task: bool  # Whether the checkpoint's config has this task too
    unknown_callbacks: Sequence[str] = ()  # They cannot be imported, and may have prepared it.

    @property
    def task(self) -> Task:
        return Task.from_tag(self.task_tag)

    def cut_at(self, steps: int) -> "PlayedEnv":
        """The other task that it is if its episodes are cut short."""
        task = self.task
        settings = {**(task.settings or {}), "max_episode_steps": str(steps)}
        cut = Task(f"{task.name}-{steps}-steps", task.env, settings)
        return PlayedEnv(f"{self.env} cut at {steps} steps", cut.to_tag(), is_own_task=False)

    @staticmethod
    def of_scenarios(places: Mapping[str, "PlayedEnv"], aggregate: str) -> "PlayedEnv":
        """The task that it is to be scored in several scenarios at once."""
        first, tasks = next(iter(places.values())), {n: p.task for n, p in places.items()}
        env, settings = first.task.env, {"aggregate": aggregate}
        for name, task in tasks.items():
            settings |= {f"{name}/{key}": value for key, value in (task.settings or {}).items()}
        mark = digest(repr((aggregate, sorted(task.name for task in tasks.values()))), 8)
        words = f"{env} in the {aggregate} of the scenarios {listed(list(places), 8)}"
        tag = Task(f"{env}-{mark}", env, settings).to_tag()
        return PlayedEnv(words, tag, is_own_task=False, unknown_callbacks=first.unknown_callbacks)

    def is_task_of(self, objective: Objective) -> bool:
        """Whether it is a version's task. If the tags cannot tell, the checkpoint's config does."""
        is_own = objective.task.is_played_as(self.task) if objective.task else None
        return self.is_own_task if is_own is None else is_own


class GameKind(NamedTuple):
    """What random play has shown of an env, and what a checkpoint can do in it."""

    why_no_matches: str | None
    is_competitive: bool
    has_constant_sum: bool
    is_deterministic: bool
    opening_moves: int  # How many random ones would vary it
    knows_both_seats: bool  # Whether training put a trained module on each
    meets_untrained: bool  # Whether its evaluation has modules that do not learn
    trained: Sequence[str]
    played: PlayedEnv
