"""Checkpoints in Tune's storage: taking their files, ranking them, and removing ours again."""

import math
import shutil
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from pyarrow.fs import FileType
from ray.tune import Checkpoint
from ray.tune.experiment import Trial

from rl_tracking.callback._tune_internals import (
    CheckpointList,
    donor_checkpoints,
    metrics_being_saved,
)
from rl_tracking.results import CHECKPOINT_SCORE, PAYLOAD
from rl_tracking.rllib import LATE_SCORE
from rl_tracking.tracking import TrackingOptions
from rl_tracking.utils.disk import room_for
from rl_tracking.utils.files import bytes_in, link_tree
from rl_tracking.utils.notices import Notices

_MOST_SAVES_TO_COME = 2  # For each trial


def link_checkpoint(checkpoint: Checkpoint, folder: Path) -> None:
    """Take a checkpoint's files before Tune's `num_to_keep` deletes them."""
    if checkpoint.filesystem.type_name == "local":
        link_tree(Path(checkpoint.path), folder)
    else:
        checkpoint.to_directory(folder)


def detach_forgotten(storage: Any) -> None:
    """Turn hard links into copies, in the checkpoints that a trial is about to write again.

    After a kill, Tune's state may not know its newest checkpoints, and it reuses their folders.
    Our links to them, in whichever journal, would then hold later weights than their score.
    """
    if storage.storage_filesystem.type_name != "local" or not storage.trial_dir_name:
        return
    for folder in Path(storage.trial_fs_path).glob("checkpoint_*"):
        if folder.name > storage.checkpoint_dir_name:
            for path in list(folder.rglob("*")):
                if path.is_file() and path.stat().st_nlink > 1:
                    Path(shutil.copy2(path, folder / ".copy")).replace(path)


def _ranks_by_our_score(listed: CheckpointList) -> bool:
    return bool(listed.config.checkpoint_score_attribute == CHECKPOINT_SCORE)


def withhold_score(trial: Trial) -> None:
    """Rank the checkpoint that Tune is about to list last, if its result's score is not its own.

    So `num_to_keep` ranks it by the score that its own weights earn. A training return, or an
    evaluation beside training, comes an iteration after its weights.
    """
    listed = CheckpointList(trial)
    if _ranks_by_our_score(listed):
        metrics = metrics_being_saved()
        if LATE_SCORE in metrics.get(PAYLOAD, ()):
            # `get_best_checkpoint` would take a NaN for the best.
            is_max = listed.config.checkpoint_score_order == "max"
            metrics[CHECKPOINT_SCORE] = -math.inf if is_max else math.inf


def hand_score_back(trial: Trial, result: Mapping[str, Any]) -> None:
    """Give a result's late score to the checkpoint of the iteration before, if there is one."""
    listed = CheckpointList(trial)
    if not (_ranks_by_our_score(listed) and LATE_SCORE in result.get(PAYLOAD, ())):
        return
    saved = listed.latest.metrics if listed.latest else {}
    if saved.get("training_iteration") == result["training_iteration"] - 1:
        saved[CHECKPOINT_SCORE] = result[PAYLOAD][LATE_SCORE]
        listed.sort_by_score()
        trial.run_metadata.invalidate_cache()


def _saves_to_come(trial: Trial, saved: int) -> int:
    """For how many of the user's own checkpoints to leave room, given the number that it has."""
    if trial.is_finished():
        return 0
    if not trial.checkpoint_freq:
        return int(bool(trial.checkpoint_at_end))
    keep = CheckpointList(trial).config.num_to_keep or 0
    # Tune deletes the oldest only after the next is there. We look again at each save.
    return _MOST_SAVES_TO_COME if saved < keep else 1


def name_of(checkpoint: Checkpoint) -> str:
    """A checkpoint's path within its experiment, which stays the same when that moves."""
    return "/".join(checkpoint.path.replace("\\", "/").split("/")[-2:])


def _known_to_tune(trial: Trial) -> set[str]:
    """The checkpoints that a trial lists, or would go on from. PBT gives it another trial's."""
    listed = CheckpointList(trial)
    saves = [*listed.saves, listed.latest]
    return {name_of(save.checkpoint) for save in saves if save}


def _go_on_from_newest(listed: CheckpointList, saves: list[Any]) -> None:
    newest = max(saves, key=lambda save: name_of(save.checkpoint), default=None)
    listed.latest = newest


class Footprint:
    """Removes the checkpoints that only we asked for from Tune's storage.

    One of ours stays while it is its trial's best or latest, or PBT may copy it.

    It then leaves Tune's list at once. Its files go only when the state that Tune has saved no
    longer names it, since a restore after a kill starts from that state.

    On a disk that is nearly full, the user's next checkpoints come before all of this.
    """

    def __init__(
        self, restored: Mapping[str, list[str]], options: TrackingOptions, notices: Notices
    ) -> None:
        self._ours = {trial_id: set(names) for trial_id, names in restored.items()}
        self._keeps_all = options.keep_top_k is None
        self._notices = notices
        self._trials: list[Trial] | None = None
        # Tune uploads its state in the background, so storage may still hold the one before.
        self._snapshots: deque[set[str]] = deque(maxlen=2)
        self._has_new_snapshot = False
        self._before_save: tuple[list[Any], bool] | None = None
        # Only a local disk has a size that we know.
        self._local_folder: Path | None = None
        self._checkpoint_bytes = 0

    def before_save(
        self, trial: Trial, checkpoint: Checkpoint, *, is_ours: bool, can_load: bool
    ) -> None:
        """Hide from Tune what it must not count when it next applies `num_to_keep`."""
        listed, self._before_save = CheckpointList(trial), None
        has_limit = bool(listed.config.num_to_keep)
        ours = self._ours.setdefault(trial.trial_id, set())
        ours.discard(name_of(checkpoint))  # After a restore, a name may come round again.
        if is_ours and (has_limit or not self._keeps_all or not can_load):
            ours.add(name_of(checkpoint))
        if ours and has_limit:
            self._before_save = listed.saves, is_ours
            listed.saves = [
                save for save in listed.saves if not (is_ours or name_of(save.checkpoint) in ours)
            ]
        if checkpoint.filesystem.type_name == "local":
            self._local_folder = Path(checkpoint.path).parents[1]
            self._checkpoint_bytes = bytes_in(Path(checkpoint.path))

    def after_save(
        self, trial: Trial, trials: list[Trial], best: str | None, *, can_load: bool
    ) -> None:
        listed, ours = CheckpointList(trial), self._ours.get(trial.trial_id)
        if not ours:
            return
        self._unhide(listed, ours)
        is_cramped = not self._keeps_all and not self._fits(0, trials)
        if is_cramped or not can_load:  # Without a way to load ours, a retry must start afresh.
            _go_on_from_newest(listed, self._users_saves(trial))
        saves, config = listed.saves, listed.config
        needed: set[str | None] = {*self._in_use(trials)}
        if not is_cramped:
            needed.add(best)
            if saves and config.checkpoint_score_attribute:  # The best by the user's own measure
                needed.add(name_of(saves[-1].checkpoint))
        own = [save for save in saves if name_of(save.checkpoint) in ours]
        room = max(0, (config.num_to_keep or len(saves)) - (len(saves) - len(own)))
        fitting = own[-room:] if room and self._keeps_all else []
        staying = [save for save in own if save in fitting or name_of(save.checkpoint) in needed]
        # Tune shows the last `num_to_keep` of its list, so those without room go to the front.
        staying.sort(key=lambda save: name_of(save.checkpoint) == best)
        first = staying[: max(0, len(staying) - room)]
        rest = [
            save for save in saves if save not in first and (save in staying or save not in own)
        ]
        listed.saves = first + rest
        trial.run_metadata.invalidate_cache()
        self._delete_unneeded([trial], trials, at_once=is_cramped)

    def make_room(self, trials: list[Trial], under_way: int) -> bool:
        """Whether one more of ours fits beside those under way and the user's next ones."""
        ours = under_way + 1
        if self._fits(ours, trials):
            return True
        self._delete_unneeded(trials, trials, at_once=True)
        return self._fits(ours, trials)

    def _fits(self, more: int, trials: list[Trial]) -> bool:
        """Whether the user's next checkpoints have room, and beside them `more` of ours.

        What we hold is not counted, or the best of many ended trials would stop all further saves.
        """
        if self._local_folder is None:
            return True
        room = partial(room_for, self._local_folder, self._checkpoint_bytes)
        if room(reserved=_MOST_SAVES_TO_COME * len(trials)) > more:  # No trial need be looked at.
            return True
        reserved = sum(_saves_to_come(trial, len(self._users_saves(trial))) for trial in trials)
        return room(reserved=reserved) > more

    def _users_saves(self, trial: Trial) -> list[Any]:
        ours = self._ours.get(trial.trial_id, ())
        saves = CheckpointList(trial).saves
        return [save for save in saves if name_of(save.checkpoint) not in ours]

    def _unhide(self, listed: CheckpointList, ours: set[str]) -> None:
        if self._before_save is None:
            return
        (before, hid_all), self._before_save = self._before_save, None
        now = listed.saves
        saves = [s for s in before if hid_all or s in now or name_of(s.checkpoint) in ours]
        listed.saves = saves + [save for save in now if save not in before]
        if listed.config.checkpoint_score_attribute:
            listed.sort_by_score()

    def _in_use(self, trials: list[Trial]) -> set[str]:
        latest = (trial.checkpoint for trial in trials)
        return {name_of(each) for each in (*latest, *donor_checkpoints()) if each}

    def snapshot(self) -> dict[str, list[str]]:
        """Note that Tune is saving its state, and return what a restore must know."""
        ours = {name for names in self._ours.values() for name in names}
        trials = (self._trials or ()) if ours else ()
        self._snapshots.append({name for trial in trials for name in _known_to_tune(trial) & ours})
        self._has_new_snapshot = True
        return {trial_id: sorted(names) for trial_id, names in self._ours.items() if names}

    def tidy(self, trials: list[Trial]) -> None:
        """Delete what Tune's saved state no longer names. It runs before each of Tune's steps."""
        is_first, self._trials = self._trials is None, trials
        if is_first:
            for trial in trials:
                self._forget_missing(trial)
            self.snapshot()
        if self._has_new_snapshot:
            self._has_new_snapshot = False
            self._delete_unneeded(trials, trials)

    def close(self, trials: list[Trial], *, is_state_saved: bool) -> None:
        if is_state_saved and len(self._snapshots) == 2:  # Tune has waited for its last upload.
            self._snapshots.popleft()
        self._delete_unneeded(trials, trials)

    def _delete_unneeded(
        self, owners: list[Trial], trials: list[Trial], *, at_once: bool = False
    ) -> None:
        named = set() if at_once else set().union(*self._snapshots)
        unlisted = [
            (trial, name)
            for trial in owners
            if self._ours.get(trial.trial_id)
            for name in self._ours[trial.trial_id] - named - _known_to_tune(trial)
        ]
        in_use = self._in_use(trials) if unlisted else set()
        for trial, name in unlisted:
            if name not in in_use:
                self._ours[trial.trial_id].remove(name)
                storage = trial.storage
                with (
                    self._notices.guard("removing checkpoints from Tune's storage"),
                    suppress(FileNotFoundError),
                ):
                    storage.storage_filesystem.delete_dir(f"{storage.experiment_fs_path}/{name}")

    def _forget_missing(self, trial: Trial) -> None:
        """Unlist checkpoints that are gone, as when Tune's uploads lagged before a kill."""
        ours = self._ours.get(trial.trial_id)
        if not ours:
            return

        def is_there(save: Any) -> bool:
            checkpoint = save.checkpoint
            return (
                name_of(checkpoint) not in ours
                or checkpoint.filesystem.get_file_info(checkpoint.path).type != FileType.NotFound
            )

        listed = CheckpointList(trial)
        saves = listed.saves = list(filter(is_there, listed.saves))
        if listed.latest and not is_there(listed.latest):
            _go_on_from_newest(listed, saves)
        trial.run_metadata.invalidate_cache()
