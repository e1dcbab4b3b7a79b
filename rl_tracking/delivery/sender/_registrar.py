"""A sweep's checkpoints become versions, and its best holds the stage."""

import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from rl_tracking import flavor
from rl_tracking.delivery.journal._events import Confirm, Register
from rl_tracking.delivery.journal._journal import ranking_key
from rl_tracking.delivery.journal._packs import PACK_KEY, StoredPack
from rl_tracking.delivery.journal._staging import Staged
from rl_tracking.delivery.sender._descriptions import VersionPages
from rl_tracking.delivery.sender._lane import Delivery
from rl_tracking.delivery.sender._model_choice import choose_model
from rl_tracking.delivery.sender._playoffs import Holding, record_verdict
from rl_tracking.delivery.sender._pruner import Pruner
from rl_tracking.delivery.sender._stage_offers import offer
from rl_tracking.errors import NotFoundError
from rl_tracking.registry import (
    ModelUpload,
    Version,
    alias_for,
    best_first,
    holder_of,
    offer_tag,
    register_version,
    search_versions,
    would_stay,
    write_card,
)
from rl_tracking.scores import Tag
from rl_tracking.store import KEY_TAG, find_logged_model
from rl_tracking.utils.files import bytes_in, link_tree
from rl_tracking.utils.secrets import Clues

_WATCH_S = 10


class _RewrittenError(Exception):
    """A checkpoint's files changed while they were being uploaded."""


def _best(versions: list[Version]) -> Version | None:
    return next((each for each in best_first(versions) if each.evidence.headline), None)


class Registrar:
    """Keeps the model of one of a sweep's envs: its versions, its top k and its stage."""

    def __init__(
        self, delivery: Delivery, pruner: Pruner, other_env: str | None, *, is_on_sweep: bool
    ) -> None:
        self._pages = VersionPages(delivery, is_on_sweep=is_on_sweep)
        self._delivery = delivery
        self._pruner = pruner
        self._other_env = other_env
        sweep = delivery.sweep
        self._sweep = replace(sweep, key=sweep.key and ranking_key(sweep.key, other_env))
        # Without a top k the sweep's versions are many, so the best is kept in mind instead.
        self._leading: Version | None = None
        self._watched_at = 0.0
        self._name = ""  # Of the model, which the first checkpoint or the sweep's end settles

    def _settle_the_name(self, event: Register | None) -> None:
        if self._name:
            return
        store, sweep = self._delivery.store, replace(self._delivery.sweep, model=self._sweep.model)
        tags = event.tags if event else {}
        self._name = choose_model(store, sweep, self._other_env, tags, claims=bool(event))
        usual = sweep.models_for(store.experiment_title, None)[0]
        if event and not self._other_env and self._name != usual:
            self._delivery.notices.warn(
                f"The model {usual!r} is another env's, so the checkpoints of {sweep.env} go to "
                f"the model {self._name!r}."
            )

    def _ours(self) -> list[Version]:
        client, key = self._delivery.store.client, self._sweep.key
        return search_versions(client, self._name, (Tag.RANKING, key)) if key else []

    def register(self, event: Register) -> bool:
        """Make a checkpoint a version, and say whether it is new. Safe to repeat after an error."""
        stage = event.stage or self._sweep.stage
        model = self._delivery.model_name or event.model
        if model != self._sweep.model:  # A restore may name another.
            self._name = ""
        self._sweep = replace(
            self._sweep, key=event.sweep, model=model, keep=event.keep, stage=stage
        )
        self._settle_the_name(event)
        client, name = self._delivery.store.client, self._name
        leading, self._leading = self._leading, None
        if event.keep is None and leading and not isinstance(event, Confirm):
            ours = search_versions(client, name, (KEY_TAG, event.key))
            if leading.tags.get(KEY_TAG) != event.key:
                ours.append(leading)
        else:
            ours = self._ours()
            if leading and not ours:
                self._warn_that_none_is_left()
        version = next((v for v in ours if v.tags.get(KEY_TAG) == event.key), None)
        card_errors: list[Exception] = []
        is_new = version is None
        if version is None:
            version = self._create(event, ours, card_errors.append)
            if version is None:
                return False
            ours.append(version)
        try:
            if isinstance(event, Confirm):
                ours = record_verdict(self._delivery, event, ours)
            best = _best(ours)
            moved = self._offer(event, version, best)
            # A description that fails must not hold the stage up.
            if card_errors or (not is_new and not version.description):
                self._write_card_again(event, next(v for v in ours if v.number == version.number))
        finally:
            self._pruner.prune(ours, event.keep)
        self._leading = best or version
        gone = self._pruner.take_deleted(name)
        self._pages.show_progress(version, ours, gone, self._leading if moved else None)
        return is_new

    def _offer(self, event: Register, version: Version, best: Version | None) -> bool:
        """Offer the stage if there is a new best, and say whether it moved.

        Until the sweep's end, that moves only a stage that is empty or the sweep's own.
        """
        stage, delivery = self._sweep.stage, self._delivery
        if stage is None:
            return False
        if best is None:  # Nothing has measured it, so it takes only an empty stage.
            is_empty = event.stage and not holder_of(delivery.store.client, version.name, stage)
            return bool(is_empty) and offer(delivery, stage, version)
        if isinstance(event, Confirm):
            return offer(delivery, stage, best, may_challenge=True, sweeps_best=event.sweeps_best)
        return best.number == version.number and offer(delivery, stage, best)

    def _create(
        self, event: Register, ours: list[Version], on_card_error: Callable[[Exception], None]
    ) -> Version | None:
        run, store = self._delivery.runs.get(event.run), self._delivery.store
        experiment = store.experiment.experiment_id
        staged = Staged(self._delivery.journal, event.staged)
        tags = {**event.tags, KEY_TAG: event.key, Tag.RANKING: event.sweep}
        if ".." in Path(event.path).parts or Path(event.path).is_absolute():
            raise ValueError(f"{event.path!r} is outside the run")

        def check_upload() -> None:
            if not self._has_its_weights(event, staged):
                raise _RewrittenError

        has_begun = staged.outbox.exists()
        is_wanted = not event.keep or would_stay(tags, ours, event.keep)
        with ExitStack() as cleanup, suppress(_RewrittenError):
            model = self._assemble(event, staged, run.run_id, cleanup) if is_wanted else None
            if model:
                has_begun, kind = True, event.description["kind"]
                tags |= flavor.Withheld.of(model / flavor.CHECKPOINT_FOLDER).tags
                return register_version(
                    store.client,
                    self._name,
                    ModelUpload(
                        model,
                        kind,
                        experiment,
                        run.run_id,
                        run.artifact_uri,
                        event.path,
                        event.params,
                    ),
                    tags,
                    model_exists=bool(ours),
                    check_upload=check_upload,
                    on_card_error=on_card_error,
                )
        if has_begun:
            logged = find_logged_model(store.client, experiment, run.run_id, event.path)
            source = logged.artifact_location if logged else f"{run.artifact_uri}/{event.path}"
            self._pruner.abandon(self._name, source, run.run_id)
        return None

    def _assemble(
        self, event: Register, staged: Staged, run_id: str, cleanup: ExitStack
    ) -> Path | None:
        """The model folder to upload, with links of our own, since the driver may discard its."""

        def assemble_in(model: Path) -> Path | None:
            shutil.rmtree(model, ignore_errors=True)
            try:
                link_tree(staged.existing_folder(), model / flavor.CHECKPOINT_FOLDER)
            except (OSError, NotFoundError):
                if not staged.is_discarded():
                    raise
            if staged.is_discarded() or not self._has_its_weights(event, staged):
                return None
            size = bytes_in(model)
            if event.size not in (None, size):
                raise NotFoundError(
                    f"its files in {staged.folder} have {size:,} bytes instead of {event.size:,}. "
                    "If the journal was copied, copy it again"
                )
            flavor.write_metadata(model, self._add_code(event, model), run_id=run_id)
            withheld = flavor.withhold_secrets(model, Clues(**event.clues))
            if withheld.places:
                self._delivery.notices.warn(withheld.notice)
            return model

        try:
            return assemble_in(staged.outbox / "model")
        except OSError:  # The journal's disk may be full, and only sending can free it.
            spare = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="rl-tracking-"))
            return assemble_in(Path(spare, "model"))

    def _add_code(self, event: Register, model: Path) -> dict[str, Any]:
        """Put the user's code into a model. Returns its description, with that code's needs."""
        if not (name := event.description.get(PACK_KEY)):
            return event.description
        more = StoredPack(self._delivery.journal, name).link_into(model)
        if more is None:
            self._delivery.notices.warn(
                f"The journal lacks the code that was to be packed with {event.path}, so it is "
                "registered without, and may not load elsewhere. `log_model` packs the code again.",
                "no pack",
            )
        return event.description | {
            "requirements": event.description["requirements"] + (more or [])
        }

    def _has_its_weights(self, event: Register, staged: Staged) -> bool:
        was_rewritten = staged.was_rewritten(event.seal) and not staged.is_discarded()
        if was_rewritten:
            self._delivery.notices.warn(
                f"The files of {event.path} were overwritten in Tune's storage after they were "
                "scored, so they are not registered.",
                "rewritten",
            )
        return not was_rewritten

    def _write_card_again(self, event: Register, version: Version) -> None:
        client, kind = self._delivery.store.client, event.description["kind"]
        with self._delivery.or_warn(f"{version.uri} has no description", "card"):
            write_card(client, version, kind)

    def watch(self) -> None:
        """Fill the stage again if someone deleted its holder. It runs often during training."""
        if self._leading and time.monotonic() > self._watched_at + _WATCH_S:
            self._watched_at = time.monotonic()
            self._fill_the_stage()

    def tidy(self) -> Holding | None:
        """At the end, make up for what others did to the registry, and for what failed."""
        if self._sweep.keep == 0 or not self._sweep.key:
            return None
        self._settle_the_name(None)
        if self._delivery.store.client.why_no_model(self._name):
            return None
        self._fill_the_stage()
        holder = self._leading
        if stage := self._sweep.stage:
            holder = None
            with self._minding_the_stage():
                holder = self._final_holder(stage)
        self._pruner.prune_at_last(self._ours, self._sweep.keep)
        with self._minding_the_stage():
            self._pages.show_at_last(self._ours(), self._pruner.take_deleted(self._name))
        if holder is None:
            return None
        return Holding(self._other_env, holder.name, holder.number, dict(holder.tags))

    def _final_holder(self, stage: str) -> Version | None:
        """The holder, once a sweep that has ended without a playoff has challenged it."""
        client = self._delivery.store.client
        holder = holder_of(client, self._name, stage)
        is_ours = holder and holder.evidence.ranking == self._sweep.key
        if holder is None or is_ours or self._delivery.is_training.is_set():
            return holder
        best = _best(self._ours())
        # One that has had the stage lost it for a reason, and a playoff's winner has had its turn.
        if best is None or offer_tag(alias_for(stage)) in best.tags or best.evidence.own_playoff:
            return holder
        offer(self._delivery, stage, best, may_challenge=True)
        return holder_of(client, self._name, stage)

    def _fill_the_stage(self) -> None:
        stage, notices = self._sweep.stage, self._delivery.notices
        with self._minding_the_stage():
            if not stage or holder_of(self._delivery.store.client, self._name, stage):
                return
            ours, leading = self._ours(), self._leading
            best = _best(ours)
            if leading and not ours:
                self._warn_that_none_is_left()
            # If our best still exists and has lost the stage, someone took it away on purpose.
            is_the_same = best and leading and best.number == leading.number
            if best and not (is_the_same and offer_tag(alias_for(stage)) in best.tags):
                self._leading = best
                if offer(self._delivery, stage, best):
                    notices.warn(
                        f"No version of {best.name!r} held {stage}, as after a deletion, so the "
                        f"best that this sweep has left takes it: version {best.number}."
                    )

    @contextmanager
    def _minding_the_stage(self) -> Iterator[None]:
        trouble = f"{self._sweep.stage} of {self._name!r} cannot be set"
        with self._delivery.or_warn(trouble, "no stage"):
            try:
                yield
            except NotFoundError:  # The model is gone too, until the next checkpoint.
                if self._leading:
                    self._warn_that_none_is_left()

    def _warn_that_none_is_left(self) -> None:
        self._delivery.notices.warn(
            f"Every version that this sweep registered in {self._name!r} has been deleted. Only "
            "later scores that enter its top k are registered. Each trial's best checkpoint is "
            "still in Tune's storage, and `log_model` can register it."
        )
