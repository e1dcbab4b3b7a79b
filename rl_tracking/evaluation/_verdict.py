"""How a playoff ended."""

from dataclasses import dataclass

from rl_tracking.scores import Remeasurement


@dataclass(frozen=True)
class Verdict:
    """How a playoff ended. Entrants go by their position."""

    scores: dict[int, Remeasurement]  # Best first
    is_fresh: bool  # Whether the winner's score is from seeds that had no part in choosing it
    tied: list[int]  # Those that could not be told from the winner
    errors: dict[int, str]
    sampled: Remeasurement | None  # The winner's score with sampled actions
    is_better_sampled: bool
    episodes: int
    was_shortened: bool
    files: dict[str, str]
