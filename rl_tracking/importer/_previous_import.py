"""What MLflow holds from earlier imports of a folder."""

from contextlib import suppress
from typing import TYPE_CHECKING, Any

from rl_tracking.errors import ArgumentError, NotFoundError
from rl_tracking.registry import SWEEP_TAG, Version, read_versions, safe_model_name
from rl_tracking.store import KEY_TAG, runs_tagged
from rl_tracking.tracker import TrackingOptions

if TYPE_CHECKING:
    from mlflow import MlflowClient

RANKING_TAG = "imported_with"
_CONTENT_TAG = "rl_tracking_imported"


def ranking(options: TrackingOptions) -> str:
    metric = f"--metric {options.metric}" if options.metric else "no --metric"
    return f"{metric} and --mode {options.mode}"


class PreviousImport:
    """The sweep's parent run gets a tag once everything has arrived."""

    def __init__(self, client: "MlflowClient", options: TrackingOptions, key: str) -> None:
        self._client = client
        self._options = options
        self._key = key
        parent = self._parent()
        self._tags: dict[str, str] = parent.data.tags if parent else {}
        self.is_deleted = bool(parent) and parent.info.lifecycle_stage != "active"

    def _parent(self) -> Any:
        experiment = self._client.get_experiment_by_name(self._options.experiment_name)
        if experiment is None:
            return None
        runs = runs_tagged(self._client, experiment.experiment_id, KEY_TAG, self._key)
        return runs[0] if runs else None

    def check_score(self) -> None:
        """MLflow cannot replace a point, so a second score would be mixed with the first."""
        before = self._tags.get(RANKING_TAG)
        if "best_score" in self._tags and before not in (None, ranking(self._options)):
            raise ArgumentError(
                f"This folder was imported with {before}. Give the same again, or import it into "
                "another experiment."
            )

    def holds(self, fingerprint: str) -> bool:
        return self._tags.get(_CONTENT_TAG) == fingerprint

    def versions(self) -> list[Version]:
        options = self._options
        if options.keep_top_k != 0:
            name = options.model_name or safe_model_name(options.experiment_name or "")
            with suppress(NotFoundError):
                return read_versions(self._client, name, (SWEEP_TAG, self._key))
        return []

    def completed_versions(self) -> list[Version]:
        """Those of an import that broke off may still lack their card or their stage."""
        return self.versions() if _CONTENT_TAG in self._tags else []

    def record(self, fingerprint: str) -> None:
        self._client.set_tag(self._parent().info.run_id, _CONTENT_TAG, fingerprint)
