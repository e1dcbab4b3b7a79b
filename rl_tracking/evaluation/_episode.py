"""What is kept of a played episode, and of a batch of them."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from rl_tracking.evaluation._metrics import LENGTH, PART_METRIC, RETURN, modules_in
from rl_tracking.scores import RATES, Task, are_opposed, outcome, outcomes_by_module, two_sides

OPPONENT = "opponent"  # The name of an `opponent=` among the modules


class Episode(NamedTuple):
    """The result of one episode. Against an `opponent=`, its return is the checkpoint's own."""

    seed: int
    total_reward: float
    length: int
    capped: bool
    agent_returns: dict[str, float]
    metrics: dict[str, float]
    # The rest is for several agents.
    modules: Mapping[str, str] = {}  # Who played each agent that acted or was paid
    turns: Mapping[str, int] = {}
    outcome: int | None = None  # Against an `opponent=`: 1, 0 or -1
    moves: str = ""  # A hash of all actions and returns

    @property
    def sides(self) -> list[tuple[str, float]]:
        return two_sides(self.agent_returns, self.modules)

    @property
    def seats(self) -> str:
        return ", ".join(f"{agent}={module}" for agent, module in self.modules.items())

    def score(self, metric: str) -> float:
        if metric in self.metrics:
            return self.metrics[metric]
        if metric in RATES:
            return math.nan if self.outcome is None else float(self.outcome == RATES[metric])
        if not (match := PART_METRIC.fullmatch(metric)):
            return self.length if metric == LENGTH else self.total_reward
        kind, name, what = match.groups()
        if kind == "agents":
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


def are_competitive(episodes: Sequence[Episode]) -> bool:
    """Whether they are games of two sides, in which one's gain is the other's loss."""
    return are_opposed((s[0][1], s[1][1]) for episode in episodes if (s := episode.sides))


def distinct_games(episodes: Sequence[Episode]) -> int:
    return len({(episode.seats, episode.moves) for episode in episodes if episode.moves})


def are_repeats(episodes: Sequence[Episode]) -> bool:
    """Whether the same players in the same seats met again, and always played the same game."""
    seatings = len({episode.seats for episode in episodes})
    return distinct_games(episodes) == seatings < len(episodes)


class Cast(NamedTuple):
    """Who took part in a batch of a multi-agent env."""

    metric: str = RETURN  # What ranks the checkpoint, unless the caller names another
    # For each module that its own mapping may seat: its agents, and a hash of its weights
    modules: Mapping[str, str] = {}
    trained: Sequence[str] = ()
    opening_moves: int = 0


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


class Played(NamedTuple):
    """A batch's episodes, or the reason that there are none."""

    episodes: list[Episode]
    env: str = ""  # In words, with its config
    task: str = ""  # As a tag
    is_own_task: bool = False  # Whether the checkpoint's config has this task too
    cast: Cast = Cast()
    error: str | None = None
    worth_retrying: bool = False
    code: Mapping[str, list[str]] = {}  # The user's modules that the worker had loaded
    seconds: float = 0
    is_warm: bool = False  # A worker's first batch also pays for imports.
    kind: GameKind | None = None  # If that is what the batch asked for
    parts: Sequence[Any] = ()  # Of a bundle, what each of its batches has played


class PlayedTask(NamedTuple):
    """What a checkpoint played, and whether its own config says the same."""

    task: Task
    is_own: bool
