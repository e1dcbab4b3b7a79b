"""What the driver sends to a worker, and what comes back."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ray import cloudpickle

from rl_tracking.evaluation.episodes._envs import EnvChoice
from rl_tracking.evaluation.episodes._episode import Cast, Episode, GameKind, Place, Rules
from rl_tracking.evaluation.episodes._habits import Habits
from rl_tracking.evaluation.workers._files import Parcel
from rl_tracking.packing import using
from rl_tracking.policy import ModuleChoice


@dataclass(frozen=True)
class Opponent:
    """Whom every checkpoint meets: a checkpoint, the user's function, or else chance."""

    name: str
    parcel: Parcel | None = None
    module: ModuleChoice = None
    function: Callable[[Any], Any] | None = None
    # If set, `parcel` only lends its own opponents. The text is the `subject` of `HostsMapping`.
    hosts: str | None = None


class PlaySeeds(NamedTuple):
    """Asks for the episodes of the batch's seeds."""


class FindHabits(NamedTuple):
    """Asks what the env does with seeds, its index and earlier episodes."""


class FindGameKind(NamedTuple):
    """Asks what kind of game random play shows in so many seconds."""

    seconds: float


@dataclass(frozen=True)
class Batch:
    """All that a worker needs to play some seeds."""

    parcel: Parcel
    venue: Parcel  # The config that makes the env, with its code
    env: EnvChoice
    rules: Rules
    step_timeout: float
    seeds: range
    first: int = 0  # How many episodes this player has had before them
    env_seed: int = 0  # For what the env draws as it is made
    opponent: Opponent | None = None
    is_match: bool = False  # Whether each seed is played from both seats
    keeps_players: bool = False  # Whether they will be back, so that they should stay loaded
    # The scheduler sets the rest.
    request: PlaySeeds | FindHabits | FindGameKind = PlaySeeds()  # noqa: RUF009
    habits: Habits = Habits()  # noqa: RUF009
    index: int = 0  # Of the runner that the worker stands for
    batch_size: int | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the env and the rules apart: they may need the model's code to unpickle."""
        if not self.venue.code:
            return Batch, tuple(vars(self).values())
        rest = vars(self) | {"env": None, "rules": None}
        return _rebuilt, (rest, cloudpickle.dumps((self.env, self.rules)))


def _rebuilt(fields: dict[str, Any], pickled: bytes) -> Batch:
    batch = Batch(**fields)
    with suppress(ImportError, AttributeError):  # What the caller passed is meant, if it is here.
        env, rules = cloudpickle.loads(pickled)
        return replace(batch, env=env, rules=rules)
    with using(batch.venue.code, alone=True):
        env, rules = cloudpickle.loads(pickled)
    return replace(batch, env=env, rules=rules)


class Played(NamedTuple):
    """A batch's episodes."""

    episodes: list[Episode]
    place: Place
    cast: Cast
    slots: int  # How many envs played side by side
    seconds: float = 0  # Without the time that other processes had the CPU
    is_warm: bool = False  # A worker's first batch also pays for imports.


class Scouted(NamedTuple):
    """The kind of game that an env is."""

    kind: GameKind
    place: Place


class Failure(NamedTuple):
    """Why a batch has no result."""

    error: str
    worth_retrying: bool = False


class TimeIsUp(NamedTuple):
    """The batch was given up at its time limit."""


# `Habits` also answers a batch that has shown its own to be wrong.
Result = Played | Scouted | Habits | Failure | TimeIsUp


class Reply(NamedTuple):
    """The result of each of a job's batches, and the seconds for which it could not work."""

    results: list[Result]
    waited: float = 0
