"""What an env is seen to do. That decides how its episodes may be dealt out."""

from dataclasses import dataclass

STOCK_BATCH_SIZE = 10


@dataclass(frozen=True)
class Habits:
    """The defaults are safe for an env of which nothing is known."""

    takes_seeds: bool = True
    seeds_matter: bool = False  # Two seeds gave two episodes.
    has_memory: bool = False  # One seed and the same actions gave two episodes.
    reads_index: bool = False
    is_stock: bool = False  # Gymnasium's or PettingZoo's own, of which a process may hold many
    are_twins: bool = False  # A runner's envs begin alike, so with a memory they would repeat.
    must_be_alone: bool = False

    def needs_order(self, is_match: bool) -> bool:
        """Whether an episode may depend on those before it, so that each player needs a new env.

        An env that looks the same on any seed may yet be counting. But so does any board game.
        """
        return self.has_memory or not self.takes_seeds or not (self.seeds_matter or is_match)
