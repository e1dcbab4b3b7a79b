"""What the driver sends to a worker."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from rl_tracking.evaluation._envs import EnvChoice
from rl_tracking.evaluation._files import Parcel
from rl_tracking.evaluation._options import Rules
from rl_tracking.policy import ModuleChoice


@dataclass(frozen=True)
class Opponent:
    """Whom every checkpoint meets: a checkpoint, the user's function, or else chance."""

    name: str
    parcel: Parcel | None = None
    module: ModuleChoice = None
    function: Callable[[Any], Any] | None = None
    # Not None: the checkpoint only hosts. See `HostsMapping`, whose subject this is.
    hosts: str | None = None


@dataclass(frozen=True)
class Batch:
    """All that a worker needs to play some seeds."""

    parcel: Parcel
    env: EnvChoice
    seeds: range
    rules: Rules
    step_timeout: float
    opponent: Opponent | None = None
    # Makes it a match: each seed is played from both seats, on the env in this checkpoint's config.
    venue: Parcel | None = None
    scouting_s: float = 0  # If there are any, it asks for the kind of game instead.


@dataclass(frozen=True)
class Bundle:
    """Batches that travel together, because each is shorter than the trip."""

    batches: Sequence[Batch]
