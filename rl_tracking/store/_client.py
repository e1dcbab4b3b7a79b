"""The client that `connect` returns. Every request to MLflow goes through its `request`."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

from rl_tracking.store import _mlflow_internals as internals
from rl_tracking.store._errors import (
    INVALID,
    MissingError,
    RejectedError,
    UnsupportedError,
    typed_errors,
)
from rl_tracking.store._hosts import FILTERS, CannotRegisterError, Feature, host_for, no_registry
from rl_tracking.store._user_settings import absolute_uri, is_file_store
from rl_tracking.utils.notices import Notices

T = TypeVar("T")

_REMEMBER_S = 600  # A proxy also refuses routes while it restarts.
_OF_A_SEARCH = FILTERS | {Feature.METRIC_ORDER}
_WITH_A_BAR = ("download_artifacts", "log_artifacts")


class _Requests:
    """One of MLflow's objects, whose methods each become a request of a client."""

    def __init__(self, target: Any, client: "Client", turn: AbstractContextManager[Any]) -> None:
        self._target, self._client, self._turn = target, client, turn

    def __getattr__(self, name: str) -> Any:
        method = getattr(self._target, name)

        def call(*args: Any, **kwargs: Any) -> Any:
            with self._turn:
                return method(*args, **kwargs)

        return partial(self._client.request, name, call) if callable(method) else method


class Client:
    """Has MlflowClient's methods, but raises typed errors and keeps files in its own store.

    Hosts differ, so callers ask `supports` for a feature, and never for a host. `notices` hears
    what the store cannot do. `send(name, request)` makes each request, and may retry it.
    """

    def __init__(self, tracking_uri: str, registry_uri: str | None, notices: Notices) -> None:
        uris = {absolute_uri(str(uri)) for uri in (tracking_uri, registry_uri)}
        self._databases = sorted(uri for uri in uris if uri.startswith("sqlite"))
        with typed_errors(databases=self._databases), internals.hiding_database_setup():
            client, self.registry_uri = internals.new_client(tracking_uri, registry_uri)
        self.tracking_uri = tracking_uri
        self.host = host_for(tracking_uri, self.registry_uri)
        self.is_server = tracking_uri.startswith("http") or not host_for(tracking_uri).is_plain
        self.notices = notices
        self.send: Callable[[str, Callable[[], Any]], Any] = lambda name, request: request()
        # A file store writes in place and has no locks. Uploads go past this one.
        needs_turns = is_file_store(tracking_uri) or is_file_store(self.registry_uri)
        self._mlflow = _Requests(client, self, threading.Lock() if needs_turns else nullcontext())
        self._refused_until: dict[Feature, float] = {}
        self._last_run: tuple[str, Any] = ("", None)
        self.tags_read: dict[tuple[Any, ...], Any] = {}  # Of versions that took a request each
        self.wants_model_ids = False  # Whether a new version must name its logged model

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._mlflow, name)

    def request(self, name: str, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        def once() -> T:
            lending = internals.lending_uris(self.tracking_uri, self.registry_uri)
            with (
                typed_errors(is_lookup=name.startswith("get_"), databases=self._databases),
                lending if self.host.reads_global_uri else nullcontext(),
                internals.hiding_database_setup(),  # A registry opens at its first request.
                internals.hiding_file_counts() if name in _WITH_A_BAR else nullcontext(),
            ):
                return function(*args, **kwargs)

        result: T = self.send(name, once)
        return result

    def supports(self, feature: Feature) -> bool:
        """Whether the store has a feature. It does, unless its host lacks it or has refused it."""
        is_refused = time.monotonic() < self._refused_until.get(feature, 0)
        return not is_refused and self.host.has(feature)

    def note_refusal(self, feature: Feature, error: RejectedError) -> bool:
        """Whether the error says that the store lacks the feature. `supports` then knows it too."""
        is_lacking = isinstance(error, UnsupportedError) or (
            feature in _OF_A_SEARCH and error.error_code == INVALID
        )
        if is_lacking:
            self._refused_until[feature] = time.monotonic() + _REMEMBER_S
        return is_lacking

    @contextmanager
    def attempting(self, feature: Feature) -> Iterator[None]:
        """End the block quietly if the store lacks the feature, or the thing that was asked for."""
        try:
            yield
        except MissingError:
            pass
        except RejectedError as error:
            # A database's troubles come as BAD_REQUEST, and a wider search would not cure them.
            harmless = (INVALID,) if feature in FILTERS else (INVALID, "BAD_REQUEST")
            if not self.note_refusal(feature, error) and error.error_code not in harmless:
                raise

    def why_no_model(self, name: str) -> CannotRegisterError | None:
        """The error that registering under this name would end in, as far as that is known."""
        problem = self.host.registry.problem_with(name)
        return problem or (None if self.supports(Feature.REGISTRY) else no_registry("This server"))

    def files_at(self, uri: str) -> Any:
        """MLflow's repository of the files under an artifact URI, which can also delete them."""
        files = self.request("files_at", internals.artifact_repository, uri, self.tracking_uri)
        return _Requests(files, self, nullcontext())

    def _files_of(self, run_id: str) -> Any:
        known, files = self._last_run
        if known != run_id:
            files = self.files_at(self.get_run(run_id).info.artifact_uri)
            self._last_run = run_id, files
        return files

    def log_artifact(self, run_id: str, local_path: str, artifact_path: str | None = None) -> None:
        self._files_of(run_id).log_artifact(local_path, artifact_path)

    def log_artifacts(self, run_id: str, local_dir: str, artifact_path: str | None = None) -> None:
        self._upload(self._files_of(run_id), local_dir, artifact_path)

    def log_model_artifacts(self, model_id: str, local_dir: str) -> None:
        self._upload(self.files_at(self.get_logged_model(model_id).artifact_location), local_dir)

    def list_artifacts(self, run_id: str, path: str | None = None) -> Any:
        return self._files_of(run_id).list_artifacts(path)

    def download_artifacts(self, run_id: str, path: str, dst_path: str | None = None) -> Any:
        return self._files_of(run_id).download_artifacts(path, dst_path)

    def _upload(self, files: Any, folder: str, target: str | None = None) -> None:
        """Upload a folder; to a server file by file, so that a fault costs only one of them."""
        if not self.is_server:  # A disk also keeps empty folders.
            files.log_artifacts(folder, target)
            return

        def upload(pair: tuple[Path, PurePosixPath]) -> None:
            inside = PurePosixPath(target or "", pair[1].parent)
            files.log_artifact(str(pair[0]), str(inside) if inside.parts else None)

        # An RLlib checkpoint is some forty small files, so round trips are most of its time.
        self.side_by_side(upload, files_in(Path(folder)))

    def side_by_side(self, function: Callable[[T], None], items: Iterable[T]) -> None:
        """Make requests for a few items at once. After an error, the rest are dropped.

        While a server stores one request, we encode another. A database gains nothing.
        """
        if not self.is_server:
            for item in items:
                function(item)
            return
        pool = ThreadPoolExecutor(3)
        try:
            list(pool.map(function, items))
        finally:
            pool.shutdown(cancel_futures=True)


def files_in(folder: Path) -> Iterator[tuple[Path, PurePosixPath]]:
    """Each file below a folder, with its path inside it."""
    for file in sorted(path for path in folder.rglob("*") if path.is_file()):
        yield file, PurePosixPath(file.relative_to(folder).as_posix())


def every_page(search: Callable[..., Any], *args: Any, **kwargs: Any) -> Iterator[Any]:
    token = None
    while True:
        page = search(*args, page_token=token, **kwargs)
        yield from page
        token = page.token
        if not token:
            return
