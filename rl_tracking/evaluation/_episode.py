"""What is kept of a played episode."""

from typing import NamedTuple

from rl_tracking.evaluation._options import RETURN


class Episode(NamedTuple):
    seed: int
    total_reward: float
    length: int
    capped: bool
    agent_returns: dict[str, float]
    metrics: dict[str, float]

    def score(self, metric: str) -> float:
        return self.total_reward if metric == RETURN else self.metrics[metric]


class Played(NamedTuple):
    """A batch's episodes, or the reason that there are none."""

    episodes: list[Episode]
    env: str = ""
    error: str | None = None
    worth_retrying: bool = False
