"""What an env is seen to do. That decides how its episodes may be dealt out."""

from dataclasses import dataclass

STOCK_BATCH_SIZE = 10


@dataclass(frozen=True)
class Habits:
    """The defaults are safe for an env of which nothing is known."""

    takes_seeds: bool = True
    seeds_matter: bool = False  # Two seeds gave two episodes.
    has_memory: bool = False  # One seed and the same actions gave two episodes.
    has_counters: bool = False  # They did not, but left a number in the env that was not the same.
    reads_index: bool = False
    is_stock: bool = False  # Gymnasium's or PettingZoo's own, of which a process may hold many
    are_twins: bool = False  # A runner's envs begin alike, so with a memory they would repeat.
    must_be_alone: bool = False
    beginning: str = ""  # A hash of the first episode of a new env
    differs_when_remade: bool = False  # Or it cannot be made twice in a process
    is_alike_in_a_new_process: bool = False

    @property
    def may_remember(self) -> bool:
        return self.has_memory or self.has_counters

    def needs_order(self, is_match: bool) -> bool:
        """Whether an episode may depend on those before it, so that each player needs a new env.

        An env that looks the same on any seed may yet be counting. But so does any board game.
        """
        if self.must_be_shared:
            return False  # New envs would only be unlike each other.
        return self.may_remember or not self.takes_seeds or not (self.seeds_matter or is_match)

    def needs_a_new_process(self, is_match: bool) -> bool:
        return self.is_alike_in_a_new_process and self.needs_order(is_match)

    @property
    def _is_one_of_a_kind(self) -> bool:
        return self.differs_when_remade and not self.is_alike_in_a_new_process

    @property
    def must_be_shared(self) -> bool:
        """Whether all players need the very same env, as it draws something when it is made."""
        return self._is_one_of_a_kind and not self.has_memory

    @property
    def is_paired(self) -> bool:
        """Whether all players have the same luck."""
        return self.takes_seeds and not (self._is_one_of_a_kind and self.has_memory)
