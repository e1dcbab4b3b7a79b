"""Who takes part in a playoff, and how it ends."""

from dataclasses import dataclass
from pathlib import Path

from rl_tracking.errors import RLTrackingError
from rl_tracking.evaluation import Candidate
from rl_tracking.scores import Remeasurement
from rl_tracking.tracking import CheckpointRef

NAME_THE_ENV = (
    "To play off all the same, name what is to be played: confirm={'env': ...} or "
    "confirm={'env_config': {...}}."
)


class PlayoffError(RLTrackingError):
    """A playoff has no verdict. The text says why."""


class UnplayableError(PlayoffError):
    """The same playoff would have none later either. `fix` says what to change."""

    def __init__(self, reason: str, fix: str = "") -> None:
        super().__init__(reason)
        self.fix = fix


class DisagreementError(UnplayableError):
    """Our episodes do not give RLlib's score. `numbers` has both, in words."""

    def __init__(self, numbers: str) -> None:
        super().__init__(f"{numbers}, so we are not playing your task", NAME_THE_ENV)
        self.numbers = numbers


@dataclass(frozen=True)
class Entrant(Candidate):
    """A checkpoint in a local folder, under a name for people."""

    folder: Path

    def fetch(self, scratch: Path) -> Path:
        return self.folder


def label_of(checkpoint: CheckpointRef) -> str:
    copies = f" after {checkpoint.exploits} PBT copies" if checkpoint.exploits else ""
    return f"trial {checkpoint.tags.get('trial_id')} at iteration {checkpoint.iteration}{copies}"


@dataclass(frozen=True)
class Verdict:
    """How a playoff ended. Entrants go by their position."""

    scores: dict[int, Remeasurement]  # Best first
    is_fresh: bool  # Whether the winner's score is from seeds that had no part in choosing it
    is_paired: bool  # Whether the env took our seeds
    tied: list[int]  # Those that could not be told from the winner
    errors: dict[int, str]
    episodes: int
    was_shortened: bool
    files: dict[str, str]
    better_sampled: Remeasurement | None = None  # The winner's, if sampling is clearly better
