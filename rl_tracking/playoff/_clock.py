"""A playoff's time: how many more episodes fit, and whether more workers would help."""

import math

from rl_tracking.playoff._workers import Workers

_EFFICIENCY = 0.8  # Workers idle at the end of each round.
_LONGEST_ROUND = 0.8  # As a share of the time that is left


class Clock:
    """Counts down to a `deadline` of the workers' stopwatch."""

    def __init__(self, workers: Workers, deadline: float) -> None:
        self.deadline, self.scheduler = deadline, workers.scheduler
        self.seconds = deadline - workers.stopwatch.now()
        self._workers, self._now = workers, workers.stopwatch.now
        self._cost: float | None = None  # A worker's seconds for an episode

    def end_of_round(self, is_final: bool) -> float:
        """When a round must end. One that overruns must leave time for measuring the winner."""
        if is_final or self._cost is None:
            return self.deadline
        now = self._now()
        return now + _LONGEST_ROUND * (self.deadline - now)

    def note_cost(self, seconds_an_episode: float | None, episodes_left: int = 0) -> None:
        is_warm, self._cost = self._cost is not None, seconds_an_episode or self._cost
        if is_warm and self.affordable() < episodes_left:
            self._workers.hire_more(self.deadline)

    def affordable(self) -> float:
        """How many more episodes there is time for."""
        left = max(0.0, self.deadline - self._now())
        return _EFFICIENCY * left * self._workers.size / self._cost if self._cost else math.inf
