"""From a Checkpoint, a path or a storage URI to a local folder, its code and its policy."""

import os
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

from rl_tracking.errors import ArgumentError, CheckpointError, NotFoundError
from rl_tracking.flavor._format import checkpoint_in, export_in
from rl_tracking.flavor._withheld import Withheld, with_secrets
from rl_tracking.packing import (
    CODE_FOLDER,
    Code,
    Pickles,
    borrowed_modules,
    inherited_code,
    install,
    module_of,
    references_of,
    sources_in_use,
    using,
    warn_of_differences,
)
from rl_tracking.policy import (
    CONSTRUCTOR,
    ModuleChoice,
    Policy,
    kind_of,
    load_policy,
    needed_to_act,
)
from rl_tracking.runtime import load_exported
from rl_tracking.utils.notices import Notices
from rl_tracking.utils.secrets import masked, variables_in
from rl_tracking.utils.text import listed

_SWITCHES = ("MLFLOW_ALLOW_MODEL_CODE_EXECUTION", "MLFLOW_ALLOW_PICKLE_DESERIALIZATION")
_notices = Notices()


def local_folder(source: Any, scratch: Path) -> Path:
    """The folder itself if it is local; else its download, in `scratch`."""
    if isinstance(source, str) and source.startswith(("models:/", "runs:/")):
        raise NotFoundError(f"{source} is no folder. Pass load_checkpoint({source!r}) instead.")
    if isinstance(source, str) and "://" in source:
        from ray.tune import Checkpoint

        source = Checkpoint(source)
    if hasattr(source, "to_directory"):  # First: a Checkpoint passes for a PathLike.
        name, folder = source.path, Path(source.path)
        if source.filesystem.type_name != "local":
            try:
                folder = Path(source.to_directory(scratch))
            except FileNotFoundError as error:
                raise _missing(name) from error
    elif isinstance(source, str | os.PathLike):
        name, folder = source, Path(source).expanduser()
    else:
        raise ArgumentError(
            f"Expected a ray.tune.Checkpoint, a path or a URI, and got a {type(source).__name__}. "
            "Use result.checkpoint, or the folder that algo.save_to_path() returns."
        )
    if Path(str(name)).suffix.lower() == ".onnx" and not folder.is_dir():
        raise NotFoundError(
            f"There is no checkpoint at {masked(str(name))}. An export only acts, from a local "
            "path through load_model(); for anything else, use its source."
        )
    if not folder.is_dir() or not any(folder.iterdir()):
        raise _missing(name)
    return folder.absolute()


def _missing(name: object) -> NotFoundError:
    return NotFoundError(
        f"There is no checkpoint at {masked(str(name))}: expected a folder with files. To load a "
        "registered one, write models:/NAME/Staging."
    )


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


def require_permission() -> None:
    """Honour MLflow's switches, also where its release is older than they are."""
    off = [name for name in _SWITCHES if (os.environ.get(name) or "1").lower() not in ("1", "true")]
    if off:
        raise CheckpointError(
            f"An RLlib checkpoint is made of pickles, which run code, and {' and '.join(off)} "
            "forbids that. If you trust the model, set that environment variable to 'true'."
        )


def load_model_folder(
    folder: Path, module: ModuleChoice = None, version: int | None = None, uri: str | None = None
) -> Policy:
    """Load a model folder, or a bare checkpoint. The folder may then be deleted."""
    file = export_in(folder)
    policy = cast(Policy, load_exported(file, module)) if file else _load_checkpoint(folder, module)
    policy.version, policy.uri = version, uri
    return policy


def _load_checkpoint(folder: Path, module: ModuleChoice) -> Policy:
    # pyfunc adds the folder itself, where it would be found for every later model.
    sys.path[:] = [entry for entry in sys.path if Path(entry) != Path(folder, CODE_FOLDER)]
    with tempfile.TemporaryDirectory(prefix="rl-tracking-") as scratch:
        # A module may use a secret if it is there, as to download its backbone.
        has_any = Withheld.of(checkpoint_in(folder)).places.keys() & os.environ.keys()
        checkpoint, code = prepare(with_secrets(folder, Path(scratch))[0] if has_any else folder)
        with using(code):  # Else a model that acts on another thread would swap its own code in.
            policy = load_policy(checkpoint, module, code)
            borrowed = borrowed_modules(code, lambda: _modules_to_act(checkpoint))
        _warn_of_placeholders(checkpoint, code)
    if borrowed:
        raise CheckpointError(
            f"This checkpoint does not carry {listed(borrowed)}, and would run the code of that "
            "name that another model has brought. Load it in a new process that can import its "
            "own, or first give it its code with save_model(checkpoint, folder, code_paths=[...])."
        )
    return policy


def _warn_of_placeholders(checkpoint: Path, code: Code) -> None:
    """Say if the policy's own code lacks a value, which may have been no secret after all."""
    places = Withheld.of(checkpoint).places
    if not places:
        return
    sources, modules = sources_in_use(code), _modules_to_act(checkpoint)
    files = {name: data for name, data in sources.items() if module_of(name) in modules}
    files |= {str(number): part for number, part in enumerate(pickles_in(checkpoint).parts)}
    missing = sorted(variables_in(files) & places.keys())
    if missing:
        _notices.warn(
            f"This policy's own code lacks a secret, in {listed([places[v] for v in missing])}. "
            f"If its actions depend on that, set the environment variable {listed(missing)}."
        )


def _modules_to_act(checkpoint: Path) -> set[str]:
    return references_of(Pickles(parts=pickles_in(checkpoint).parts)).modules


def prepare(folder: Path) -> tuple[Path, Code]:
    """Make the code that a model carries importable, and return its checkpoint and that code."""
    checkpoint = checkpoint_in(folder)
    require_permission()
    code = code_in(folder)
    install(code)
    warn_of_differences(code, sys.modules)
    return checkpoint, code
