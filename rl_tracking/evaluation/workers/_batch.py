"""What the driver sends to a worker, and what comes back. They share no disk."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from ray import cloudpickle

from rl_tracking.evaluation._options import EvaluationOptions
from rl_tracking.evaluation.episodes._env_choice import EnvChoice
from rl_tracking.evaluation.episodes._episode import Episode, GameKind, Participants, PlayedEnv
from rl_tracking.evaluation.episodes._rules import Rule
from rl_tracking.flavor import CHECKPOINT_FOLDER, MLMODEL, WITHHELD_FILE, code_in
from rl_tracking.packing import Code, is_code_file, using, warn_of_differences, with_local_edits
from rl_tracking.policy import CONSTRUCTOR, MODULES, ModuleChoice, needed_to_act
from rl_tracking.results import Metric
from rl_tracking.utils.files import Files, content_hash

STOCK_BATCH_SIZE = 10


@dataclass(frozen=True)
class CheckpointFiles:
    """A checkpoint's files, and their hash. With `only`, those of other modules are left out."""

    files: Files
    key: str
    only: Collection[str] | None = None

    @cached_property
    def size(self) -> int:
        return sum(map(len, self.files.values()))

    @cached_property
    def code(self) -> Code:
        return Code.among(self.files)

    @cached_property
    def config_only(self) -> "CheckpointFiles":
        """All that it takes to make the checkpoint's env."""
        names = {MLMODEL, CONSTRUCTOR, f"{CHECKPOINT_FOLDER}/{CONSTRUCTOR}"}
        files = {name: data for name, data in self.files.items() if name in names} | self.code.files
        return CheckpointFiles(files, content_hash(files))


def is_needed(name: str) -> bool:
    """Whether acting needs this file of a checkpoint or model. Optimiser state is not needed."""
    if name == MLMODEL or name.endswith(WITHHELD_FILE) or is_code_file(name):
        return True
    return needed_to_act(name.removeprefix(f"{CHECKPOINT_FOLDER}/"))


def read_files(folder: Path, only: Collection[str] | None = None) -> Files:
    from pyarrow.fs import LocalFileSystem

    def is_wanted(name: str) -> bool:
        module, is_inside, _ = name.partition(f"{MODULES}/")[2].partition("/")
        is_chosen = only is None or not is_inside or module in only
        return is_needed(name) and is_chosen and not is_code_file(name)

    names = files_under(LocalFileSystem(), folder.absolute().as_posix())
    return {name: (folder / name).read_bytes() for name in names if is_wanted(name)}


def code_to_play(folder: Path) -> Code:
    """A model's code, in which the modules that this program has replace the packed ones."""
    code = code_in(folder)
    warn_of_differences(code)
    return with_local_edits(code)


def files_to_play(folder: Path, only: Collection[str] | None = None) -> CheckpointFiles:
    files = read_files(folder, only) | code_to_play(folder).files
    return CheckpointFiles(files, content_hash(files), only)


def without_folder(message: str, folder: Any) -> str:
    """A message without a scratch folder's name, which differs from run to run."""
    return message.replace(f"{folder}/", "").replace(str(folder), "this folder")


def files_under(filesystem: Any, root: str) -> list[str]:
    """The files in a folder of a PyArrow filesystem, by their paths within it."""
    from pyarrow.fs import FileSelector

    listing = filesystem.get_file_info(FileSelector(root, allow_not_found=True, recursive=True))
    return [entry.path[len(root) :].lstrip("/") for entry in listing if entry.is_file]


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


@dataclass(frozen=True)
class CheckpointOpponent:
    """A checkpoint, which takes each seat in turn."""

    name: str
    checkpoint: CheckpointFiles
    module: ModuleChoice = None


@dataclass(frozen=True)
class BorrowedOpponents:
    """Those that another checkpoint meets. A `subject`, if any, is the metric of the own seat."""

    name: str
    checkpoint: CheckpointFiles
    subject: Metric | None = None


Opponent = Rule | CheckpointOpponent | BorrowedOpponents


def files_of(opponent: Opponent | None) -> CheckpointFiles | None:
    return None if isinstance(opponent, Rule | None) else opponent.checkpoint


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

    player: CheckpointFiles
    env_files: CheckpointFiles  # The config that makes the env, with its code
    env: EnvChoice
    options: EvaluationOptions
    env_seed: int = 0  # For what the env draws as it is made
    opponent: Opponent | None = None
    rule: Rule | None = None  # A baseline that acts in the player's place
    is_match: bool = False  # Whether each seed is played from both seats
    keeps_players: bool = False  # Whether they will be back, so that they should stay loaded
    # The scheduler sets the rest.
    request: PlaySeeds | FindHabits | FindGameKind = PlaySeeds()  # noqa: RUF009
    habits: Habits = Habits()
    index: int = 0  # Of the runner that the worker stands for
    seeds: range = range(0)
    first: int = 0  # How many episodes this player has had before them

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle what the user gave apart: it may need the model's code to unpickle."""
        if not self.env_files.code:
            return Batch, tuple(vars(self).values())
        given = {"env": self.env, "options": self.options, "rule": self.rule}
        return _rebuilt, (vars(self) | dict.fromkeys(given), cloudpickle.dumps(given))


def _rebuilt(fields: dict[str, Any], pickled: bytes) -> Batch:
    batch = Batch(**fields)
    with suppress(ImportError, AttributeError):  # What the caller passed is meant, if it is here.
        return replace(batch, **cloudpickle.loads(pickled))
    with using(batch.env_files.code, alone=True):
        return replace(batch, **cloudpickle.loads(pickled))


class Played(NamedTuple):
    """A batch's episodes."""

    episodes: list[Episode]
    place: PlayedEnv
    participants: Participants
    slots: int  # How many envs played side by side
    seconds: float = 0  # Without the time that other processes had the CPU
    is_warm: bool = False  # A worker's first batch also pays for imports.


class Failure(NamedTuple):
    """Why a batch has no result."""

    error: str
    worth_retrying: bool = False


class TimeIsUp(NamedTuple):
    """The batch was given up at its time limit."""


# `Habits` also answers a batch that has shown its own to be wrong.
Result = Played | GameKind | Habits | Failure | TimeIsUp


class Reply(NamedTuple):
    """The result of each of a job's batches, and the seconds for which it could not work."""

    results: list[Result]
    waited: float = 0
