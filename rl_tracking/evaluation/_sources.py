"""From what the user names to a list of checkpoints."""

import glob
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any, ClassVar
from urllib.parse import urlsplit

from rl_tracking.errors import ArgumentError, NotFoundError
from rl_tracking.evaluation.workers._batch import files_under, is_needed
from rl_tracking.flavor import MLMODEL
from rl_tracking.policy import MARKER
from rl_tracking.registry import Version, download_version, fetch, read_versions, resolve
from rl_tracking.store import Client, connect
from rl_tracking.utils.secrets import masked

_TUNE_CHECKPOINT = re.compile(r"checkpoint_\d+")


@dataclass(frozen=True)
class Candidate:
    """A checkpoint in a local folder. `label` is what `load_model` takes to load it."""

    label: str
    is_own_work: ClassVar[bool] = False  # Whether this program wrote it, and so may unpickle it

    def fetch(self, scratch: Path) -> Path:
        """A local model or checkpoint folder with the files that acting needs."""
        return Path(self.label)

    def whole(self, scratch: Path) -> Any:
        """A folder or Checkpoint with all of the files."""
        return self.fetch(scratch)


@dataclass(frozen=True)
class Fetched(Candidate):
    """A checkpoint that this program has put into a folder, under a name for people."""

    folder: Path
    is_own_work = True

    def fetch(self, scratch: Path) -> Path:
        return self.folder


@dataclass(frozen=True)
class Remote(Candidate):
    """A checkpoint on cloud storage."""

    filesystem: Any
    path: str

    def fetch(self, scratch: Path) -> Path:
        for name in files_under(self.filesystem, self.path):
            if is_needed(name) and ".." not in name.split("/"):
                (scratch / name).parent.mkdir(parents=True, exist_ok=True)
                with self.filesystem.open_input_stream(f"{self.path}/{name}", None) as stream:
                    (scratch / name).write_bytes(stream.read())
        return scratch

    def whole(self, scratch: Path) -> Any:
        from ray.tune import Checkpoint

        return Checkpoint(self.path, filesystem=self.filesystem)


@dataclass(frozen=True)
class Registered(Candidate):
    """A version in the registry."""

    client: Client
    version: Version

    def fetch(self, scratch: Path) -> Path:
        return download_version(self.client, self.version, scratch)


@dataclass(frozen=True)
class Logged(Candidate):
    """A model in a run's artifacts."""

    uris: tuple[str | None, str | None]

    def fetch(self, scratch: Path) -> Path:
        return fetch(self.label, scratch, *self.uris)


class Finder:
    """Finds the checkpoints in whatever the user names."""

    def __init__(self, tracking_uri: str | None, registry_uri: str | None) -> None:
        self._uris = tracking_uri, registry_uri

    @cached_property
    def _client(self) -> Client:
        return connect(*self._uris)

    def find(self, source: Any) -> list[Candidate]:
        """Each checkpoint once, in the order given."""
        found = list({candidate.label: candidate for candidate in self._expand(source)}.values())
        if not found:
            raise NotFoundError(f"There are no checkpoints in {source!r}.")
        return found

    def _expand(self, source: Any) -> Iterator[Candidate]:
        # First, since a Checkpoint passes for a PathLike.
        if hasattr(source, "filesystem") and hasattr(source, "path"):  # Checkpoint, Result
            itself = hasattr(source, "to_directory")
            yield from _on_filesystem(source.filesystem, source.path, itself)
        elif isinstance(source, str | os.PathLike):
            found = list(self._from_text(os.fspath(source)))
            if not found:
                raise NotFoundError(
                    f"There are no checkpoints in {masked(os.fspath(source))!r}. Give "
                    "checkpoint folders, a folder or glob that holds some, or models:/NAME."
                )
            yield from found
        elif hasattr(source, "name") and hasattr(source, "current_stage"):  # ModelVersion
            yield from self._from_text(f"models:/{source.name}/{source.version}")
        elif hasattr(source, "get_best_result"):  # ResultGrid
            yield from self._expand(list(source))
        elif hasattr(source, "trials"):  # What tune.run returns.
            for trial in source.trials:
                yield from _on_filesystem(trial.storage.storage_filesystem, trial.path, False)
        elif isinstance(source, Iterable) and not isinstance(source, Mapping | bytes):
            for item in source:
                yield from self._expand(item)
        else:
            raise ArgumentError(
                f"Cannot find checkpoints in {source!r}. Give a path, a glob, a URI, a Checkpoint, "
                "a Result, a ResultGrid, or a list of those."
            )

    def _from_text(self, text: str) -> Iterable[Candidate]:
        if text.startswith("runs:/"):
            return [Logged(text, self._uris)]
        if re.fullmatch(r"models:/[^/@]+/?", text):
            return self._versions(text.removeprefix("models:/").rstrip("/"))
        if text.startswith("models:/"):
            version = resolve(self._client, text)
            return [Registered(version.uri, self._client, version)]
        if "://" in text:
            return _at_uri(text)
        path = Path(text).expanduser()
        if text and path.exists():
            return _in_folder(path.absolute())
        if re.fullmatch(r"[^/\\*?\[]+", text):  # No such folder, so perhaps a model's name.
            with suppress(NotFoundError):
                return self._versions(text)
        matches = glob.glob(str(path), recursive=True) if text else []  # noqa: PTH207
        folders = (Path(match).absolute() for match in sorted(matches, key=_natural))
        return [candidate for folder in folders for candidate in _in_folder(folder)]

    def _versions(self, name: str) -> list[Candidate]:
        versions = read_versions(self._client, name)
        return [Registered(version.uri, self._client, version) for version in versions]


def _is_checkpoint(folder_name: str, file_names: Iterable[str]) -> bool:
    """Whether a folder is a checkpoint. Tune's name counts, so that a damaged one gets a row."""
    return bool({MARKER, MLMODEL} & set(file_names) or _TUNE_CHECKPOINT.fullmatch(folder_name))


def _in_folder(folder: Path) -> list[Candidate]:
    found = []
    for parent, children, files in os.walk(folder):
        if _is_checkpoint(Path(parent).name, files):
            found.append(os.path.normpath(parent))
            children.clear()
        links = (Path(parent, child) for child in children if Path(parent, child).is_symlink())
        found += [str(link) for link in links if (link / MARKER).exists()]
    return [Candidate(path) for path in sorted(found, key=_natural)]


def _on_filesystem(filesystem: Any, path: str, itself: bool) -> list[Candidate]:
    if filesystem.type_name == "local":
        return [Candidate(str(Path(path).absolute()))] if itself else _in_folder(Path(path))
    scheme = {"gcs": "gs"}.get(filesystem.type_name, filesystem.type_name)
    paths = [path.rstrip("/")] if itself else _remote_checkpoints(filesystem, path.rstrip("/"))
    return [Remote(f"{scheme}://{path}", filesystem, path) for path in paths]


def _at_uri(uri: str) -> list[Candidate]:
    import pyarrow.fs

    try:
        filesystem, pattern = pyarrow.fs.FileSystem.from_uri(uri)
    except (ValueError, OSError) as error:
        raise ArgumentError(masked(f"Cannot open {uri}: {error}")) from None
    if filesystem.type_name == "local":
        return list(Finder(None, None).find(pattern))
    pattern = pattern.rstrip("/")
    fixed = re.sub(r"/[^/]*[*\[].*", "", pattern)
    paths = _remote_checkpoints(filesystem, fixed)
    if fixed != pattern:
        paths = [path for path in paths if fnmatchcase(f"{path}/", f"{pattern}/*")]
    parts = urlsplit(uri)
    query = f"?{parts.query}" if parts.query else ""
    return [Remote(f"{parts.scheme}://{path}{query}", filesystem, path) for path in paths]


def _remote_checkpoints(filesystem: Any, root: str) -> list[str]:
    found = set()
    for name in files_under(filesystem, root):
        file = PurePosixPath(root, name)
        for folder in file.parents[: name.count("/") + 1]:
            if _is_checkpoint(folder.name, [file.name] if folder == file.parent else []):
                found.add(folder)
    outermost = (folder for folder in found if found.isdisjoint(folder.parents))
    return sorted(map(str, outermost), key=_natural)


def _natural(text: str) -> list[Any]:
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", text)]
