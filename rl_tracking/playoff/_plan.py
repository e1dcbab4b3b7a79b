"""Whether a sweep ends with a playoff, and where its shortlists wait for that."""

import shutil
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from rl_tracking.playoff._shortlist import Shortlist
from rl_tracking.playoff._terms import PlayoffTerms
from rl_tracking.playoff._verdict import NAME_THE_ENV
from rl_tracking.results import evaluation_env, training_env
from rl_tracking.rllib import instrument_options, is_external, on_new_stack
from rl_tracking.tracking import ShortlistFor, TrackingOptions, TrialInfo
from rl_tracking.utils.notices import Notices

OWN_EVALUATION = "the config has a custom_evaluation_function, whose episodes we cannot play"
_SUFFIX = ".shortlist"
_REMOTE_ACTORS = ("num_env_runners", "evaluation_num_env_runners", "num_learners")
_ABANDONED_AFTER_S = 30 * 86_400


class Plan:
    """What `confirm` means for one sweep. Without a playoff, it has no `folder` for shortlists."""

    def __init__(
        self, options: TrackingOptions, folder: Path | None, *, acts: bool, can_be_restored: bool
    ) -> None:
        self.options, self.folder = options, folder
        self.acts, self.can_be_restored = acts, can_be_restored
        self.terms = PlayoffTerms.of(options.confirm)
        if "opponent" in self.terms.options:  # It may be a version in the sweep's store.
            self.terms = replace(self.terms, options={**options.plain_uris, **self.terms.options})
        self.terms = replace(self.terms, options={"secrets": options.secrets, **self.terms.options})
        self.is_asked_for = options.confirm not in ("auto", False)
        self.holds_idle_resources = False
        self.is_saved = False  # Whether a command can finish it
        self.env_names: set[str] = set()
        self.allow_for(0)

    @classmethod
    def for_a_sweep(
        cls,
        options: TrackingOptions,
        first: TrialInfo,
        journal: Path,
        notices: Notices,
        *,
        is_plain_loop: bool,
    ) -> "Plan":
        # A function that runs RLlib shows only by its checkpoints whether they can act.
        acts = (first.is_rllib or first.evaluates) and on_new_stack(first.config)
        plan = cls(options, None, acts=acts, can_be_restored=not is_plain_loop)
        # A plain loop's algorithm is still up when its run ends, and so are its remote actors.
        plan.holds_idle_resources = is_plain_loop and any(map(first.config.get, _REMOTE_ACTORS))
        if not (plan.is_asked_for or (options.confirm == "auto" and acts and options.stage)):
            return plan
        if obstacle := plan._obstacle(first):
            if plan.is_asked_for:
                notices.warn(f"There will be no playoff, since {obstacle}. Training scores decide.")
        elif first.config.get("custom_evaluation_function") and not plan.terms.names_the_env:
            notices.warn(
                f"There will be no playoff, since {OWN_EVALUATION}. RLlib's scores stand. "
                + NAME_THE_ENV
            )
        else:
            # Beside the journal, which is gone once it is sent, and a restore needs this still.
            plan.folder = journal.with_name(journal.name + _SUFFIX)
            _remove_abandoned(plan.folder)
            envs = (read(first.config)[0] for read in (training_env, evaluation_env))
            plan.env_names = {env for env in envs if isinstance(env, str)}
        return plan

    def _obstacle(self, first: TrialInfo) -> str | None:
        if self.options.keep_top_k == 0:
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

    def allow_for(self, trained_s: float) -> None:
        """Set the seconds and the episodes that a sweep of this length gets."""
        self.seconds = self.terms.seconds_for(trained_s)
        self.budget = self.terms.budget_for(self.seconds)

    def shortlist_for(self, notices: Notices) -> ShortlistFor | None:
        if self.folder is None:
            return None
        limits = self.terms.shortlist_bytes, self.options.keep_top_k
        return partial(Shortlist, self.folder, *limits, notices)

    def remove_shortlists(self, kept: Collection[str]) -> None:
        """Delete all but those of the rankings that are `kept`."""
        if self.folder:
            others = [each for each in self.folder.glob("*/") if each.name not in kept]
            for folder in others if kept else [self.folder]:
                shutil.rmtree(folder, ignore_errors=True)


def _remove_abandoned(own: Path) -> None:
    """Delete the shortlists of playoffs that nobody has finished."""
    with suppress(OSError):
        for folder in set(own.parent.glob(f"{'[0-9a-f]' * 24}{_SUFFIX}")) - {own}:
            changed = max(path.stat().st_mtime for path in (folder, *folder.iterdir()))
            if time.time() - changed > _ABANDONED_AFTER_S:
                shutil.rmtree(folder, ignore_errors=True)
