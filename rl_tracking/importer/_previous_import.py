"""What MLflow holds from earlier imports of a folder."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from rl_tracking.delivery import Sweep, ranking_key
from rl_tracking.errors import ArgumentError
from rl_tracking.registry import Version, search_versions
from rl_tracking.scores import BEST_SCORE, Tag
from rl_tracking.store import KEY_TAG, runs_tagged
from rl_tracking.tracker import TrackingOptions, TrialInfo

if TYPE_CHECKING:
    from mlflow import MlflowClient

RANKING_TAG = "imported_with"
_CONTENT_TAG = "rl_tracking_imported"


def ranking(options: TrackingOptions) -> str:
    metric = f"--metric {options.metric}" if options.metric else "no --metric"
    return f"{metric} and --mode {options.mode}"


class PreviousImport:
    """What an earlier import of a folder left. Its parent run is tagged once all has arrived."""

    def __init__(
        self,
        client: "MlflowClient",
        options: TrackingOptions,
        key: str,
        trials: Sequence[TrialInfo],
    ) -> None:
        self._client = client
        self._options = options
        self._key = key
        parent = self._parent()
        self._tags: dict[str, str] = parent.data.tags if parent else {}
        self.is_deleted = bool(parent) and parent.info.lifecycle_stage != "active"
        # Tune's ids count up in the order of the search, which also decides in a live sweep.
        searched_first = min(
            trials, key=lambda t: t.id if re.fullmatch(r"\w{5}_\d{5}", t.id) else "~"
        )
        self.first = next(
            (t for t in trials if parent and t.env_id == self._tags.get(Tag.ENV)), searched_first
        )
        # An earlier release ranked all envs as one, and its versions must not meet others.
        self.splits_by_env = all(
            version.tags.get(Tag.ENV) in (None, self.first.env_id)
            for version in self._versions_of(None)
        )
        envs = {trial.env_id for trial in trials} - {None, self.first.env_id}
        self._other_envs = envs if self.splits_by_env else set()

    def _parent(self) -> Any:
        experiment = self._client.get_experiment_by_name(self._options.experiment_name)
        if experiment is None:
            return None
        runs = runs_tagged(self._client, experiment.experiment_id, KEY_TAG, self._key)
        return runs[0] if runs else None

    def check_score(self) -> None:
        """Refuse another score than last time: MLflow cannot replace a point, so they would mix."""
        before = self._tags.get(RANKING_TAG)
        if BEST_SCORE in self._tags and before not in (None, ranking(self._options)):
            raise ArgumentError(
                f"This folder was imported with {before}. Give the same again, or import it into "
                "another experiment."
            )

    def holds(self, fingerprint: str) -> bool:
        return self._tags.get(_CONTENT_TAG) == fingerprint

    def versions(self) -> list[Version]:
        """The sweep's versions, in the models of all of its envs."""
        return [version for env in (None, *self._other_envs) for version in self._versions_of(env)]

    def _versions_of(self, other_env: str | None) -> list[Version]:
        options = self._options
        if options.keep_top_k == 0:
            return []
        name = Sweep(model=options.model_name).model_for(options.experiment_name or "", other_env)
        return search_versions(self._client, name, (Tag.RANKING, ranking_key(self._key, other_env)))

    def completed_versions(self) -> list[Version]:
        """The versions of a finished import. Others may still lack their card or their stage."""
        return self.versions() if _CONTENT_TAG in self._tags else []

    def record(self, fingerprint: str) -> None:
        self._client.set_tag(self._parent().info.run_id, _CONTENT_TAG, fingerprint)
