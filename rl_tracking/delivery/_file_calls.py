"""The lane `files` as MLflow calls: artifacts, versions, their stage and their retention."""

import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rl_tracking import flavor
from rl_tracking._notices import Notices
from rl_tracking.delivery._events import Event, Illustrate, Register, Upload
from rl_tracking.delivery._faults import Fault, NotYetError, classify
from rl_tracking.delivery._journal import Journal
from rl_tracking.delivery._run_calls import Reject
from rl_tracking.delivery._store import RunAddress, Store
from rl_tracking.delivery._writer import DISPLACED_SUFFIX, link_tree
from rl_tracking.errors import NotFoundError
from rl_tracking.registry import _retention as retention
from rl_tracking.registry._logging import create_version, ensure_model, write_card
from rl_tracking.registry._stages import offer_stage
from rl_tracking.registry._versions import KEY_TAG, SWEEP_TAG, Version, read_versions
from rl_tracking.results._names import safe_model_name

if TYPE_CHECKING:
    from mlflow import MlflowClient

Illustrator = Callable[["MlflowClient", str, str], None]


class FileCalls:
    window_bytes = 1  # One event at a time.

    def __init__(
        self,
        store: Store,
        journal: Journal,
        notices: Notices,
        runs_delivered: Callable[[], bool],
        illustrate: Illustrator | None,
    ) -> None:
        self._store = store
        self._journal = journal
        self._notices = notices
        self._runs_delivered = runs_delivered
        self._illustrate = illustrate

    @staticmethod
    def stands_alone(event: Event) -> bool:
        return True

    def send(self, events: Iterable[Event], memory: dict[str, Any], reject: Reject) -> None:
        for event in events:
            try:
                self._send(event)
            except Exception as error:
                if classify(error) is not Fault.REJECTED:
                    raise
                reject(event, error)

    def finished(self, event: Event) -> None:
        if isinstance(event, Upload | Register) and event.staged.isalnum():
            folder = self._journal.staged(event.staged)
            for suffix in ("", DISPLACED_SUFFIX, ".sending"):
                shutil.rmtree(folder.with_suffix(suffix), ignore_errors=True)

    def _send(self, event: Event) -> None:
        runs_delivered = self._runs_delivered()
        needs_every_run = isinstance(event, Illustrate) and event.subject == "sweep"
        if needs_every_run and not self._store.retries.hurry.is_set():
            return  # It is an earlier fit's, and this one draws its own at its end.
        if not runs_delivered and (needs_every_run or self._store.find(event.run) is None):
            raise NotYetError
        run = self._store.run(event.run)
        if isinstance(event, Upload):
            self._store.client.log_artifacts(run.id, str(self._existing(event.staged)))
        elif isinstance(event, Register):
            self._register(event, run)
        elif isinstance(event, Illustrate) and self._illustrate:
            try:
                self._illustrate(self._store.client, run.id, event.subject)
            except Exception as error:
                # A picture holds no data of its own, so only the server's faults are waited out.
                is_ours = not isinstance(error, OSError) and not hasattr(error, "error_code")
                if not is_ours and classify(error) is not Fault.REJECTED:
                    raise
                self._notices.warn(f"A picture could not be drawn: {error}", "picture")

    def _existing(self, staged: str) -> Path:
        if not (folder := self._journal.staged(staged)).is_dir():
            raise NotFoundError(f"its files are missing from {folder}")
        return folder

    def _register(self, event: Register, run: RunAddress) -> None:
        client = self._store.client
        name = event.model or safe_model_name(self._store.experiment.name)
        if self._is_displaced(event) and not self._outbox(event).exists():
            return
        tags = {**event.tags, KEY_TAG: event.key, SWEEP_TAG: event.sweep}
        tagged = (SWEEP_TAG, event.sweep) if event.keep else (KEY_TAG, event.key)
        try:
            ours = read_versions(client, name, tagged)
        except NotFoundError:
            ensure_model(client, name)
            ours = []
        number = next((v.number for v in ours if v.tags.get(KEY_TAG) == event.key), None)
        if number is None:
            source = f"{run.artifact_uri}/{event.path}"
            wanted = not event.keep or retention.would_stay(tags, ours, event.keep)
            begun = self._outbox(event).exists()
            if not (wanted and self._upload(event, run)):
                if begun:
                    retention.delete_files(client, source)
                return
            number = create_version(client, name, source, run.id, tags)
        write_card(client, name, number, tags, event.description["kind"])
        if event.stage and (reason := offer_stage(client, name, event.stage, number)):
            self._notices.warn(reason, f"stage stays {name}")
        self._prune(event, name, read_versions(client, name, tagged))

    def _is_displaced(self, event: Register) -> bool:
        return self._journal.staged(event.staged).with_suffix(DISPLACED_SUFFIX).exists()

    def _outbox(self, event: Register) -> Path:
        """Our own links to the files, which the driver may discard at any time.

        The folder also tells a later attempt that an upload may have begun.
        """
        return self._journal.staged(event.staged).with_suffix(".sending")

    def _upload(self, event: Register, run: RunAddress) -> bool:
        """False if the checkpoint was displaced."""
        if ".." in Path(event.path).parts or Path(event.path).is_absolute():
            raise ValueError(f"{event.path!r} is outside the run")
        outbox = self._outbox(event)
        outbox.mkdir(exist_ok=True)
        model = outbox / "model"
        shutil.rmtree(model, ignore_errors=True)
        try:
            link_tree(self._existing(event.staged), model / flavor.CHECKPOINT_FOLDER)
        except (OSError, NotFoundError):
            if not self._is_displaced(event):
                raise
        if self._is_displaced(event):
            return False
        flavor.write_metadata(model, event.description, run_id=run.id)
        self._store.client.log_artifacts(run.id, str(model), event.path)
        return True

    def _prune(self, event: Register, name: str, ours: list[Version]) -> None:
        # A note outlives the version, so that a kill between its deletion and that of its files
        # leaves none behind.
        outbox = self._outbox(event)
        outbox.mkdir(exist_ok=True)
        for version in retention.surplus(ours, event.keep):
            (outbox / f"{version.number}.doomed").write_text(version.source)
        for note in sorted(outbox.glob("*.doomed")):
            try:
                if source := note.read_text():
                    retention.delete_version(self._store.client, name, int(note.stem), source)
            except Exception as error:
                if classify(error) is Fault.PASSING:
                    raise
                # Many accounts may write but not delete, and that must not stop registration.
                self._notices.warn(f"Old versions of {name!r} cannot be deleted: {error}", "prune")
            note.unlink()
