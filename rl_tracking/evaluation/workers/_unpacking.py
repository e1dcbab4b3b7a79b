"""From a batch's files to loaded checkpoints and an env, inside a worker."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from ray import cloudpickle

from rl_tracking.errors import RLTrackingError
from rl_tracking.evaluation.episodes._making import EnvRecipe
from rl_tracking.evaluation.workers._batch import Batch
from rl_tracking.evaluation.workers._files import Parcel, without_folder
from rl_tracking.flavor import checkpoint_in
from rl_tracking.packing import is_code_file, using
from rl_tracking.policy import Inference, load_inference, require_finite_weights
from rl_tracking.utils.files import write_files

_MOST_BYTES_KEPT = 300e6


class Unpacker:
    """Loads what batches need, and keeps what the next ones are likely to."""

    def __init__(self) -> None:
        self._players: dict[str, tuple[Inference, int]] = {}  # With their bytes; the latest last
        self._recipe: tuple[Any, EnvRecipe] | None = None

    def unpack(
        self, batch: Batch, cleanup: ExitStack
    ) -> tuple[Inference, Inference | None, EnvRecipe]:
        """The checkpoint, its opponent's, and the env. They work until the `cleanup`."""
        rival = None
        if batch.opponent and batch.opponent.parcel:
            rival = self._player(batch.opponent.parcel)
        player = self._player(batch.parcel)
        while len(self._players) > 2 and (
            not batch.keeps_players or self._bytes_kept() > _MOST_BYTES_KEPT
        ):
            del self._players[next(iter(self._players))]
        # Only now, so that no player is built of it. Each has its own code while it acts.
        cleanup.enter_context(using(batch.venue.code, alone=True))
        env = batch.env
        config = cloudpickle.dumps(batch.rules.env_config)
        key = batch.venue.key, env.name, env.of_training, env.secrets, config
        if not (self._recipe and self._recipe[0] == key):
            with _unpacked(batch.venue) as checkpoint:
                self._recipe = key, EnvRecipe(env, checkpoint, batch.rules.env_config)
        return player, rival, self._recipe[1]

    def _player(self, parcel: Parcel) -> Inference:
        if (kept := self._players.pop(parcel.key, None)) is None:
            like = next((each for each, _ in reversed(self._players.values())), None)
            kept = load_parcel(parcel, like), parcel.size
        self._players[parcel.key] = kept
        return kept[0]

    def _bytes_kept(self) -> int:
        return sum(size for _, size in self._players.values())


def load_parcel(parcel: Parcel, like: Inference | None = None) -> Inference:
    code = parcel.code
    with using(code, alone=True), _unpacked(parcel) as checkpoint:
        require_finite_weights(checkpoint)
        return load_inference(checkpoint, parcel.only, like, code)


@contextmanager
def _unpacked(parcel: Parcel) -> Iterator[Path]:
    """The checkpoint in a folder, whose name is kept out of errors."""
    with tempfile.TemporaryDirectory(prefix="rl_tracking_") as folder:
        files = {name: data for name, data in parcel.files.items() if not is_code_file(name)}
        write_files(files, Path(folder))
        with _without_folder(Path(folder)):
            checkpoint = checkpoint_in(Path(folder))
        with _without_folder(checkpoint):
            yield checkpoint


@contextmanager
def _without_folder(folder: Path) -> Iterator[None]:
    try:
        yield
    except RLTrackingError as error:
        raise type(error)(without_folder(str(error), folder)) from error
