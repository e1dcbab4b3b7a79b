"""From a batch's files to loaded checkpoints and an env, inside a worker."""

import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ray import cloudpickle

from rl_tracking.errors import RLTrackingError
from rl_tracking.evaluation._batch import Batch
from rl_tracking.evaluation._envs import env_factory
from rl_tracking.evaluation._files import Parcel, write_files
from rl_tracking.flavor import CODE_FOLDER, checkpoint_in
from rl_tracking.policy import load_inference
from rl_tracking.scores import Task

if TYPE_CHECKING:
    from rl_tracking.policy import Inference

Env = tuple[Callable[[], Any], str, Task, bool]  # As `env_factory` gives it

_MOST_BYTES_KEPT = 300e6


class Unpacker:
    """Loads what batches need. Matches are short, so it keeps their players and their env."""

    def __init__(self) -> None:
        self._players: dict[str, tuple[Inference, int]] = {}  # With their bytes; the latest last
        self._venue: tuple[Any, Env] | None = None

    def unpack(
        self, batch: Batch, cleanup: ExitStack
    ) -> tuple["Inference", "Inference | None", Env]:
        """The checkpoint, its opponent's, and the env. They work until the `cleanup`."""
        rival, is_match = None, batch.venue is not None
        if batch.opponent and (parcel := batch.opponent.parcel):
            with ExitStack() as own_code:  # The two may have different code under one name.
                rival = self._player(parcel, own_code) if is_match else load_parcel(parcel)
        if batch.venue is None:
            inference, checkpoint = _load(batch.parcel, cleanup)
            return inference, rival, _env_of(batch, checkpoint)
        inference = self._player(batch.parcel, cleanup)
        key = batch.venue.key, batch.env.fingerprint, cloudpickle.dumps(batch.rules.env_config)
        if not (self._venue and self._venue[0] == key) or _has_code(batch.parcel):
            with _unpacked(batch.venue) as checkpoint:
                self._venue = key, _env_of(batch, checkpoint)
        return inference, rival, self._venue[1]

    def _player(self, parcel: Parcel, cleanup: ExitStack) -> "Inference":
        if (kept := self._players.pop(parcel.key, None)) is None:
            like = next((each for each, _ in reversed(self._players.values())), None)
            kept = _load(parcel, cleanup, like)[0], parcel.size
        if not _has_code(parcel):
            self._players[parcel.key] = kept
        while self._bytes_kept() > _MOST_BYTES_KEPT:
            del self._players[next(iter(self._players))]
        return kept[0]

    def _bytes_kept(self) -> int:
        return sum(size for _, size in self._players.values())


def load_parcel(parcel: Parcel) -> "Inference":
    with ExitStack() as cleanup:
        return _load(parcel, cleanup)[0]


def _load(
    parcel: Parcel, cleanup: ExitStack, like: "Inference | None" = None
) -> tuple["Inference", Path]:
    """The loaded checkpoint, and its folder, which lasts until the `cleanup`."""
    checkpoint = cleanup.enter_context(_unpacked(parcel))
    with _without_folder(checkpoint):
        return load_inference(checkpoint, parcel.only, like), checkpoint


def _env_of(batch: Batch, checkpoint: Path) -> Env:
    with _without_folder(checkpoint):
        return env_factory(batch.env, checkpoint, batch.rules.env_config)


def _has_code(parcel: Parcel) -> bool:
    return any(name.startswith(f"{CODE_FOLDER}/") for name in parcel.files)


@contextmanager
def _unpacked(parcel: Parcel) -> Iterator[Path]:
    """The checkpoint in a folder, with its model's code on the import path."""
    with tempfile.TemporaryDirectory(prefix="rl_tracking_") as folder:
        write_files(parcel.files, Path(folder))
        with _without_folder(Path(folder)):
            checkpoint = checkpoint_in(Path(folder))
        with _own_code(folder) if _has_code(parcel) else ExitStack():
            yield checkpoint


@contextmanager
def _own_code(folder: str) -> Iterator[None]:
    """Make a model's code importable for a while. The next may have the same module names."""
    code, known = str(Path(folder, CODE_FOLDER)), set(sys.modules)
    sys.path.insert(0, code)
    try:
        yield
    finally:
        sys.path.remove(code)
        sys.path_importer_cache.pop(code, None)
        for name in sys.modules.keys() - known:
            if str(getattr(sys.modules[name], "__file__", "")).startswith(code):
                del sys.modules[name]


@contextmanager
def _without_folder(folder: Path) -> Iterator[None]:
    try:
        yield
    except RLTrackingError as error:
        raise type(error)(without_folder(str(error), folder)) from error


def without_folder(message: str, folder: Any) -> str:
    """A message without a scratch folder's name, which differs from run to run."""
    return message.replace(f"{folder}/", "").replace(str(folder), "this folder")
