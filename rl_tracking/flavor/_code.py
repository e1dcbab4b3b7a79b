"""The code in a model folder, and the pickles of a checkpoint that say which code it needs."""

from contextlib import suppress
from pathlib import Path

from rl_tracking.flavor._format import checkpoint_in
from rl_tracking.packing import Code, Pickles, inherited_code
from rl_tracking.policy import CONSTRUCTOR, kind_of, needed_to_act


def code_in(folder: Path) -> Code:
    """The code that a model carries; else that which a warm start gave its checkpoint."""
    checkpoint = checkpoint_in(folder)
    own = Code.in_folder(Path(folder)) if checkpoint != Path(folder) else None
    return own or inherited_code(_content(checkpoint / CONSTRUCTOR))


def pickles_in(checkpoint: Path) -> Pickles:
    """Only the new API stack has any, since no other checkpoint can act."""
    if kind_of(checkpoint) != "new-stack":
        return Pickles()
    files = sorted(checkpoint.glob(f"*/**/{CONSTRUCTOR}"))
    parts = (file for file in files if needed_to_act(file.relative_to(checkpoint).as_posix()))
    return Pickles(_content(checkpoint / CONSTRUCTOR), tuple(filter(None, map(_content, parts))))


def _content(file: Path) -> bytes:
    with suppress(OSError):  # Whoever loads the checkpoint says what it lacks.
        return file.read_bytes()
    return b""
