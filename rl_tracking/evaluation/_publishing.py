"""A leaderboard into MLflow. Evaluation itself writes nothing there."""

import json
import math
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rl_tracking._notices import logger
from rl_tracking._text import markdown_text, shortened, storable
from rl_tracking.evaluation._display import interval, number
from rl_tracking.evaluation._leaderboard import Leaderboard, spreadsheet_text
from rl_tracking.evaluation._sources import Registered
from rl_tracking.evaluation._standings import Row
from rl_tracking.registry import is_deleted, log_model
from rl_tracking.results import safe_key
from rl_tracking.store import KIND_TAG, connect, experiment_id

if TYPE_CHECKING:
    from mlflow import MlflowClient

_CARD_LINE = "- Evaluated again: "
_BATCH = 100


def publish(
    board: Leaderboard,
    experiment_name: str | None,
    run_name: str | None,
    tracking_uri: str | None,
    registry_uri: str | None,
) -> str:
    from mlflow.entities import Param

    client = connect(tracking_uri, registry_uri, create=True)
    versions = {
        label: candidate
        for label, candidate in board._candidates.items()
        if isinstance(candidate, Registered)
    }
    names = {candidate.version.name for candidate in versions.values()}
    experiment = experiment_id(
        client,
        experiment_name
        or os.environ.get("MLFLOW_EXPERIMENT_NAME")
        or (names.pop() if len(names) == 1 else "evaluations"),
    )
    tags = {KIND_TAG: "evaluation"}
    if not board._rows[0].error:
        tags["best_checkpoint"] = storable(board.best.checkpoint)
    run_id: str = client.create_run(
        experiment, tags=tags, run_name=run_name or "evaluation"
    ).info.run_id
    status = "FAILED"
    try:
        params = [Param(name, _text(value)) for name, value in board.settings.items()]
        client.log_batch(run_id, params=params)
        metrics = _metrics(board)
        for start in range(0, len(metrics), _BATCH):
            client.log_batch(run_id, metrics=metrics[start : start + _BATCH])
        with tempfile.TemporaryDirectory() as folder:
            board.to_csv(Path(folder, "leaderboard.csv"))
            board.to_json(Path(folder, "leaderboard.json"))
            episodes = spreadsheet_text(board.episodes_to_pandas())
            Path(folder, "episodes.csv").write_text(episodes, "utf-8", "backslashreplace")
            client.log_artifacts(run_id, folder)
        for row in board._rows:
            if row.checkpoint in versions and not row.error:
                with _unless_deleted(versions[row.checkpoint]):
                    _annotate(versions[row.checkpoint], row, board.settings, run_id)
        status = "FINISHED"
    finally:
        client.set_terminated(run_id, status)
    return run_id


def register_best(
    board: Leaderboard, name: str, tracking_uri: str | None, registry_uri: str | None
) -> int:
    best, settings = board.best, board.settings
    candidate = board._candidates[best.checkpoint]
    if isinstance(candidate, Registered) and candidate.version.name == name:
        return candidate.version.number
    tags = {
        "score": best.mean,
        "score_metric": f"evaluate/{settings['metric']}_mean",
        "score_mode": settings["mode"],
        "score_source": "select_best" if "budget" in settings else "evaluate_checkpoints",
        "score_episodes": best.episodes,
        "env": _text(settings["env"]),
        **_evidence_tags(best, settings),
    }
    with tempfile.TemporaryDirectory() as scratch:
        logged = log_model(
            candidate.whole(Path(scratch)),
            registered_model_name=name,
            tags=tags,
            tracking_uri=tracking_uri,
            registry_uri=registry_uri,
        )
    assert logged.registered_model_version is not None
    return logged.registered_model_version


def _metrics(board: Leaderboard) -> list[Any]:
    """The best row, and a curve over the checkpoints in the order in which they were given."""
    from mlflow.entities import Metric

    position = {label: index for index, label in enumerate(board._candidates)}
    points = []
    for place, row in enumerate(row for row in board._rows if not row.error):
        values = {"mean": row.mean, "ci_low": row.ci_low, "ci_high": row.ci_high, **row.metrics}
        for name, value in values.items():
            points.append((f"checkpoints/{name}", value, position[row.checkpoint]))
            points += [(f"best/{name}", value, 0)] if place == 0 else []
    now = int(time.time() * 1000)
    return [Metric(safe_key(key), v, now, step) for key, v, step in points if math.isfinite(v)]


def _evidence_tags(row: Row, settings: dict[str, Any]) -> dict[str, str]:
    tags = {
        "mean": row.mean,
        "ci_low": row.ci_low,
        "ci_high": row.ci_high,
        "episodes": row.episodes,
        "metric": settings["metric"],
        "env": settings["env"],
    }
    return {f"eval_{name}": _text(value) for name, value in tags.items()}


@contextmanager
def _unless_deleted(candidate: Registered) -> Iterator[None]:
    """A sweep that still runs may have pruned the version since it was evaluated."""
    try:
        yield
    except Exception:
        if not is_deleted(candidate.client, candidate.version):
            raise
        logger.warning(
            "rl_tracking: %s has been deleted, so its result is only on the run.", candidate.label
        )


def _annotate(candidate: Registered, row: Row, settings: dict[str, Any], run_id: str) -> None:
    """In the registry that the version came from, wherever the run goes."""
    client: MlflowClient = candidate.client
    name, version = candidate.version.name, str(candidate.version.number)
    for tag, value in {**_evidence_tags(row, settings), "eval_run_id": run_id}.items():
        client.set_model_version_tag(name, version, tag, value)

    what = markdown_text(f"{settings['metric']} on {_text(settings['env'])}")
    evidence = f"{number(row.mean)} {interval(row.ci_low, row.ci_high)}, {row.episodes} episodes"
    card = (client.get_model_version(name, version).description or "").splitlines()
    card = [line for line in card if not line.startswith(_CARD_LINE)]
    bullets = [index for index, line in enumerate(card) if line.startswith("- ")]
    card.insert(bullets[-1] + 1 if bullets else len(card), f"{_CARD_LINE}{evidence} ({what})")
    client.update_model_version(name, version, "\n".join(card))


def _text(value: Any) -> str:
    return shortened(storable(json.dumps(value) if isinstance(value, dict) else str(value)), 500)
