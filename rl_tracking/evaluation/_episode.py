"""What is kept of a played episode."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from rl_tracking.evaluation._options import AGENT_RETURN, LENGTH
from rl_tracking.scores import Task


class Episode(NamedTuple):
    """The result of one episode."""

    seed: int
    total_reward: float
    length: int
    capped: bool
    agent_returns: dict[str, float]
    metrics: dict[str, float]

    def score(self, metric: str) -> float:
        if metric in self.metrics:
            return self.metrics[metric]
        if agent := AGENT_RETURN.fullmatch(metric):
            return self.agent_returns.get(agent[1], math.nan)
        return self.length if metric == LENGTH else self.total_reward


class Played(NamedTuple):
    """A batch's episodes, or the reason that there are none."""

    episodes: list[Episode]
    env: str = ""  # In words, with its config
    task: str = ""  # As a tag
    is_own_task: bool = False  # Whether the checkpoint's config has this task too
    error: str | None = None
    worth_retrying: bool = False
    code: Mapping[str, list[str]] = {}  # The user's modules that the worker had loaded
    seconds: float = 0
    is_warm: bool = False  # A worker's first batch also pays for imports.


class PlayedTask(NamedTuple):
    """What a checkpoint played, and whether its own config says the same."""

    task: Task
    is_own: bool
