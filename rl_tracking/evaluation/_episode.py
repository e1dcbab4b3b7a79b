"""What is kept of a played episode."""

import math
from typing import NamedTuple

from rl_tracking.evaluation._options import AGENT_RETURN, LENGTH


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
    error: str | None = None
    worth_retrying: bool = False
