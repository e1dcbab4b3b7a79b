"""The registry as tables."""

from dataclasses import asdict, fields
from typing import Any

import pandas as pd

from rl_tracking.errors import NotFoundError
from rl_tracking.registry._holders import Move, moves_of
from rl_tracking.registry._ranking import best_first
from rl_tracking.registry._versions import Version, read_versions
from rl_tracking.scores import EVAL_TAGS, Evidence, Tag
from rl_tracking.store import Feature, connect, every_page, stages_of_model

_COUNTS = (Tag.EPISODES, "training_iteration", "env_steps")
_TEXTS = (Tag.METRIC, Tag.MODE, Tag.SOURCE, "trial_id")


def _row(version: Version) -> dict[str, Any]:
    evidence = version.evidence
    headline, task = evidence.headline, evidence.objective.task
    return {
        **{tag: version.tags.get(tag) for tag in (*_COUNTS, *_TEXTS, Tag.ACTIONS)},
        **evidence.columns(),
        "version": version.number,
        "stage": version.stages_text,
        "headline": headline.value if headline else None,
        "headline_basis": headline_basis(evidence),
        Tag.SCORE: version.score,
        "aliases": list(version.aliases),
        "run_id": version.run_id,
        "uri": version.uri,
        "task": task.name if task else None,
        "provisional": evidence.is_provisional,
        "limits": evidence.under_limits and evidence.under_limits.verdict,
        "measurements": [each.to_record() for each in evidence.strongest_first],
    }


def headline_basis(evidence: Evidence) -> str | None:
    """Where a number is from, such as "playoff: return over 60 episodes with greedy actions"."""
    headline = evidence.headline
    if headline is None:
        return None
    what = (
        f"{headline.objective.metric} over "
        if headline.contest and headline.objective.metric
        else ""
    )
    where = f" on {evidence.other_env}" if evidence.other_env else ""
    return f"{headline.source or 'tag'}: {what}{headline.sample}{where}"


def list_models(
    name: str, *, tracking_uri: str | None = None, registry_uri: str | None = None
) -> pd.DataFrame:
    """One row per version of a registered model, best first.

    `headline` is a version's best evidence: its strongest playoff or published evaluation, and
    else its `score` from training. Versions are ranked only against others with the same metric,
    mode and task.
    """
    versions = best_first(read_versions(connect(tracking_uri, registry_uri), name))
    columns = ["version", "stage", "headline", "headline_basis", Tag.SCORE, *_COUNTS, *_TEXTS]
    columns += ["aliases", "run_id", "uri", "task", Tag.ACTIONS, "provisional"]
    columns += [*EVAL_TAGS, "eval_ranks", "limits", "measurements"]
    numbers = "headline", Tag.SCORE, "eval_mean", "eval_ci_low", "eval_ci_high"
    table = pd.DataFrame(map(_row, versions), columns=columns).astype(dict.fromkeys(numbers, float))
    for column in (*_COUNTS, "eval_episodes"):
        table[column] = pd.to_numeric(table[column], errors="coerce").round().astype("Int64")
    return table


def stage_history(
    name: str,
    stage: str | None = None,
    *,
    tracking_uri: str | None = None,
    registry_uri: str | None = None,
) -> pd.DataFrame:
    """One row per recorded move of a model's stages, oldest first."""
    moves = moves_of(read_versions(connect(tracking_uri, registry_uri), name), stage)
    table = pd.DataFrame(map(asdict, moves), columns=[field.name for field in fields(Move)])
    table.insert(0, "time", pd.to_datetime(table.pop("time_ms"), unit="ms", utc=True))
    return table.astype({"previous": "Int64"})


def registered_models(tracking_uri: str | None, registry_uri: str | None) -> pd.DataFrame:
    """One row per registered model, with the versions that hold its stages."""
    client = connect(tracking_uri, registry_uri)
    if not client.supports(Feature.REGISTRY):
        raise NotFoundError(f"{client.host.registry.name} has no registry that can be listed.")
    rows = [
        (model.name, ", ".join(f"{key}: {n}" for key, n in stages_of_model(client, model).items()))
        for model in every_page(client.search_registered_models)
    ]
    return pd.DataFrame(rows, columns=["name", "stages"])
