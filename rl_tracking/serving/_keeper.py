"""The one process of a service that talks to MLflow, and the replicas' way to it.

It keeps the files of the versions in use. So while the registry is down, any replica can still go
on with an episode that another began, and a new replica can start with the version that works.

An update of the config may restart it. It then learns the working version at the replicas' next
look, and a replica that starts before that begins from the holder.
"""

import asyncio
import os
import tempfile
import threading
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from rl_tracking.errors import NotFoundError, RLTrackingError
from rl_tracking.serving._serve_internals import keep_replica_port_local
from rl_tracking.serving._source import Call, Following, Look, Registry, VersionId
from rl_tracking.store import StoreError, UnavailableError
from rl_tracking.utils.files import Files, read_folder, write_files
from rl_tracking.utils.secrets import masked
from rl_tracking.utils.text import error_text

_SPARE_VERSIONS = 4
_TIME_TO_LOAD_S = 30
_LOOK_S, _DOWNLOAD_S = 60, 3600


class _Kept:
    """What is kept for the replicas that follow one stage."""

    def __init__(self, following: Following) -> None:
        self._registry = Registry(following)
        self._files: dict[VersionId, Files] = {}  # The one that was used last comes last.
        self._unused_since: dict[VersionId, float] = {}  # Files that no replica has loaded yet
        self._holder: VersionId | None = None
        self._working: VersionId | None = None
        self._calls: list[Call] = []
        self._changing, self._downloading = threading.Lock(), threading.Lock()

    def first(self) -> VersionId:
        return self._working or self._registry.first()

    def look(self, in_use: list[VersionId]) -> Look:
        self._working = in_use[0]
        with self._changing:
            self._tidy(set(in_use))
        holder, problem = self._registry.look(in_use)
        self._holder = holder or self._holder
        # A replica that missed the last move before an outage catches up with the others.
        return Look(self._holder if holder or self._holder in self._files else None, problem)

    def _tidy(self, in_use: set[VersionId]) -> None:
        for version in self._files.keys() & in_use:
            self._files[version] = self._files.pop(version)
            self._unused_since.pop(version, None)
        # Files that did not load may have been repaired by the next try.
        too_old = time.monotonic() - _TIME_TO_LOAD_S
        failed = [version for version, since in self._unused_since.items() if since < too_old]
        for version in {*failed, *list(self._files)[: -_SPARE_VERSIONS - len(in_use)]}:
            del self._files[version]
            self._unused_since.pop(version, None)

    def calls_to_try(self, own: list[Call]) -> list[Call]:
        """A new replica has had no call, and must refuse what the others have refused."""
        self._calls = own or self._calls
        return self._calls

    def files(self, version: VersionId) -> Files:
        return self._files.get(version) or self._download(version)

    def _download(self, version: VersionId) -> Files:
        with self._downloading, tempfile.TemporaryDirectory(prefix="rl-tracking-") as scratch:
            files = self._files.get(version)  # Another replica may have asked first.
            if not files:
                files = read_folder(self._registry.fetch(version, Path(scratch)))
                with self._changing:
                    self._files[version], self._unused_since[version] = files, time.monotonic()
        return files


class Keeper:
    """The deployment. In a rolling update, old and new replicas may follow different stages."""

    def __init__(self) -> None:
        keep_replica_port_local()
        # The next look is the retry. MLflow's own would take minutes.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
        os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
        self._kept: dict[str, _Kept] = {}

    async def ask(self, following: Following, method: str, *arguments: Any) -> Any:
        """An error is returned, since Serve would log one that is raised, at every look."""
        key = repr(replace(following, every=0))
        if key not in self._kept:
            self._kept[key] = _Kept(following)
        try:
            return await asyncio.to_thread(getattr(self._kept[key], method), *arguments)
        except Exception as error:
            is_final = isinstance(error, RLTrackingError) and not isinstance(error, StoreError)
            text = masked(error_text(error, plain=RLTrackingError))
            return NotFoundError(text) if is_final else UnavailableError(text)


class KeeperSource:
    """A replica's source. Its methods block, so they are not for the event loop."""

    def __init__(self, keeper: Any, following: Following) -> None:
        self._keeper, self._following = keeper, following

    def first(self) -> VersionId:
        return VersionId(*self._ask(_LOOK_S, "first"))

    def look(self, in_use: list[VersionId]) -> Look:
        return Look(*self._ask(_LOOK_S, "look", in_use))

    def fetch(self, version: VersionId, folder: Path) -> Path:
        write_files(self._ask(_DOWNLOAD_S, "files", version), folder)
        return folder

    def calls_to_try(self, own: list[Call]) -> list[Call]:
        calls: list[Call] = self._ask(_LOOK_S, "calls_to_try", own)
        return calls

    def _ask(self, seconds: float, *question: Any) -> Any:
        try:
            reply = self._keeper.ask.remote(self._following, *question)
            answer = reply.result(timeout_s=seconds)
        except Exception as error:  # Serve starts it again, if it has died.
            raise UnavailableError(
                f"Keeper, the deployment that fetches versions, is not answering: {error!r}"
            ) from None
        if isinstance(answer, Exception):
            raise answer
        return answer
