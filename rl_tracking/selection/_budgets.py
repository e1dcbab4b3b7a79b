"""How many episodes choose a winner, and how many measure it."""

from dataclasses import dataclass

from rl_tracking.errors import ArgumentError

SMALLEST_BUDGET = 10  # Of a playoff
_FEWEST_FINAL_EPISODES, _MOST_FINAL_EPISODES = 20, 200  # Of `select_best`


@dataclass(frozen=True)
class Budget:
    """Episodes in all, and of those the winner's `final` ones if they are not left to the rule."""

    total: int
    final: int | None = None
    has_spare: bool = False  # Whether some are set aside for the winner's other way of acting

    def shares(self, total: int) -> tuple[int, int]:
        """The final and the spare episodes, if there is time for `total`."""
        final = max(3 * total // 20, min(20, total // 4))
        if self.final:
            final = self.final * total // self.total
        spare = min(max(total // 20, min(10, total // 8)), final, (total - final) // 4)
        return final, spare if self.has_spare else 0


def budget_for_all(budget: int, candidates: int, final_episodes: int | None) -> Budget:
    """A budget in which every candidate plays, or else an error that names one."""
    if candidates == 1:
        final_episodes = final_episodes or budget
    final = final_episodes or min(max(budget // 5, _FEWEST_FINAL_EPISODES), _MOST_FINAL_EPISODES)
    needed = 2 * (candidates - 1)
    if final_episodes is None:
        final = max(min(final, budget - needed), _FEWEST_FINAL_EPISODES)
    if budget < needed + final:
        raise ArgumentError(
            f"budget={budget} is too small for {candidates} checkpoint(s): choosing takes at "
            f"least {needed} episodes, and measuring the winner {final}. "
            f"Pass budget={needed + final} or more."
        )
    return Budget(budget, final)
