"""Whether a sweep ends with a playoff, and where its shortlists wait for that."""

import shutil
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from rl_tracking._notices import Notices
from rl_tracking.evaluation import PlayoffTerms
from rl_tracking.rllib import instrument_options, is_external, on_new_stack
from rl_tracking.tracker import ShortlistPlace, TrackingOptions, TrialInfo

_SUFFIX = ".shortlist"
_REMOTE_ACTORS = ("num_env_runners", "evaluation_num_env_runners", "num_learners")
_ABANDONED_AFTER_S = 30 * 86_400


class Plan:
    """What `confirm` means for one sweep. Without a playoff, `shortlists` is None."""

    def __init__(
        self,
        options: TrackingOptions,
        first: TrialInfo,
        journal: Path,
        notices: Notices,
        *,
        is_plain_loop: bool,
    ) -> None:
        self.terms = PlayoffTerms.of(options.confirm)
        if "opponent" in self.terms.options:  # It may be a version in the sweep's store.
            self.terms = replace(self.terms, options={**options.plain_uris, **self.terms.options})
        self.shortlists: ShortlistPlace | None = None
        self.can_be_restored = not is_plain_loop
        # A plain loop's algorithm is still up when its run ends, and so are its remote actors.
        self.holds_idle_cpus = is_plain_loop and any(map(first.config.get, _REMOTE_ACTORS))
        self.is_asked_for = options.confirm not in ("auto", False)
        # A function that runs RLlib shows only by its checkpoints whether they can act.
        self.acts = (first.is_rllib or first.evaluates) and on_new_stack(first.config)
        obstacle = self._obstacle(options, first)
        is_default = (
            options.confirm == "auto" and self.acts and bool(options.stage) and not obstacle
        )
        self.is_worth_suggesting = is_default and not first.evaluates
        is_planned = self.is_asked_for or (is_default and first.evaluates)
        if self.is_asked_for and obstacle:
            notices.warn(f"There will be no playoff, since {obstacle}. Training scores decide.")
        elif is_planned or (is_default and first.config.get("policies_to_train") is not None):
            # Beside the journal, which is gone once it is sent, and a restore needs this still.
            folder = journal.with_name(journal.name + _SUFFIX)
            self.shortlists = ShortlistPlace(folder, self.terms.shortlist_bytes, not is_planned)
            _remove_abandoned(folder)

    def _obstacle(self, options: TrackingOptions, first: TrialInfo) -> str | None:
        if options.keep_top_k == 0:
            return "keep_top_k=0 registers nothing"
        if not on_new_stack(first.config):
            return "only checkpoints of RLlib's new API stack can play"
        if self.acts and self.terms.env is None and is_external(first.config):
            return "the env is external or absent (confirm={'env': ...} names one to play)"
        metric = self.terms.borrowed_metric
        if metric and first.is_rllib and not instrument_options(first.config).function_for(metric):
            return (
                f"confirm's metric {metric!r} is not 'return', 'length', a metric of an agent or "
                "a module, or a name in its episode_metrics or in instrument()"
            )
        return None

    def remove_shortlists(self) -> None:
        if self.shortlists:
            shutil.rmtree(self.shortlists.folder, ignore_errors=True)


def _remove_abandoned(own: Path) -> None:
    """Delete the shortlists of interrupted sweeps that nobody has restored."""
    with suppress(OSError):
        for folder in set(own.parent.glob(f"{'[0-9a-f]' * 24}{_SUFFIX}")) - {own}:
            changed = max(path.stat().st_mtime for path in (folder, *folder.iterdir()))
            if time.time() - changed > _ABANDONED_AFTER_S:
                shutil.rmtree(folder, ignore_errors=True)
