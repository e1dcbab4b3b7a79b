"""A leaderboard into MLflow. Evaluation itself writes nothing there."""

import json
import math
import tempfile
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rl_tracking.evaluation._own_objective import is_scored, measured_as_scored
from rl_tracking.evaluation._sources import Candidate, Registered
from rl_tracking.evaluation.episodes._episode import PlayedEnv
from rl_tracking.registry import (
    add_measurements,
    describe_or_warn,
    fitness_markdown,
    is_deleted,
    log_model,
    update_card,
    version_link,
)
from rl_tracking.results import PLAYED_PREFIX, safe_key
from rl_tracking.scores import (
    PUBLISHED,
    Contest,
    Evidence,
    Fitness,
    Measurement,
    Objective,
    Span,
    Task,
    actions_word,
)
from rl_tracking.store import (
    KIND_TAG,
    Client,
    describe_run,
    end_run,
    experiment_for_a_new_run,
    experiment_id,
    upload_files,
)
from rl_tracking.utils.clock import now_ms
from rl_tracking.utils.notices import warn
from rl_tracking.utils.text import (
    markdown_table,
    markdown_text,
    shortened,
    storable,
)

_BATCH = 100
_MOST_ROWS_DESCRIBED = 15
_LONGEST_FITNESS = 1200


@dataclass(frozen=True)
class Measured:
    """What is published of a checkpoint that played."""

    label: str
    score: Measurement
    metrics: Mapping[str, float]
    env: PlayedEnv
    opponents: str = ""
    is_placed_by_order: bool = False  # In a selection, equal means are of different seeds.


def store_for(
    own: tuple[str | None, str | None], tracking: str | None, registry: str | None
) -> tuple[str | None, str | None]:
    """A store's URIs. A registry goes with its tracking store, so a new one inherits none."""
    return (tracking, registry) if tracking else (own[0], registry or own[1])


def publish(
    client: Client,
    kind: str,
    rows: Sequence[Measured],
    candidates: Sequence[Candidate],
    settings: Mapping[str, Any],
    files: Mapping[str, str | bytes],
    experiment_name: str | None,
    run_name: str | None,
) -> str:
    """Store rows, which come best first, and files in a new run, and return the run's id."""
    from mlflow.entities import Param

    versions = {each.label: each for each in candidates if isinstance(each, Registered)}
    names = {candidate.version.name for candidate in versions.values()}
    if experiment_name:
        experiment = experiment_id(client, experiment_name)
    else:
        default = names.pop() if len(names) == 1 else "evaluations"
        experiment = experiment_for_a_new_run(client, default)
    tags = {KIND_TAG: kind} | ({"best_checkpoint": storable(rows[0].label)} if rows else {})
    run = client.create_run(experiment, tags=tags, run_name=run_name or kind)
    run_id: str = run.info.run_id
    status = "FAILED"
    try:
        params = [Param(name, _text(value)) for name, value in settings.items()]
        client.log_batch(run_id, params=params)
        metrics = _metrics(rows, [candidate.label for candidate in candidates])
        for start in range(0, len(metrics), _BATCH):
            client.log_batch(run_id, metrics=metrics[start : start + _BATCH])
        with tempfile.TemporaryDirectory() as folder:
            for name, data in files.items():
                encoded = (
                    data.encode("utf-8", "backslashreplace") if isinstance(data, str) else data
                )
                Path(folder, name).write_bytes(encoded)
            upload_files(client, run_id, Path(folder))
        describe_run(client, run_id, {"summary": _description(client, rows, versions, settings)})
        contests = _contests(rows, versions, settings, run_id)
        unranked = []
        for row in rows:
            if row.label in versions:
                candidate = versions[row.label]
                played = row.score.placed(
                    contests[row.label], candidate.version.evidence.objective.task
                )
                # In the registry that the version came from, wherever the run goes.
                with _unless_deleted(candidate):
                    owner, version = candidate.client, candidate.version
                    version = add_measurements(owner, version, [played], ends_wait=False)
                    update_card(owner, version)
                    if is_scored(version) and contests[row.label].id not in version.evidence.placed:
                        unranked.append((row, version.evidence))
        for name, owner in {v.version.name: v.client for v in versions.values()}.items():
            changed = (each.version for each in versions.values() if each.version.name == name)
            describe_or_warn(owner, name, changed)
        if unranked:
            row, evidence = unranked[0]
            warn(_why_it_does_not_rank(row, evidence, contests[row.label], rows))
        status = "FINISHED"
    finally:
        end_run(client, run, status)
    return run_id


def register_winner(
    candidate: Candidate,
    played: Measurement,
    name: str,
    uris: tuple[str | None, str | None],
    secret_keys: Sequence[str],
) -> int:
    """Make a checkpoint a version of `name`, scored by what it `played`. Returns its number."""
    if isinstance(candidate, Registered) and candidate.version.name == name:
        return candidate.version.number
    objective = replace(played.objective, metric=f"{PLAYED_PREFIX}{played.objective.metric}_mean")
    score = Measurement(played.value, objective, played.source, played.episodes, played.actions)
    played = replace(played, contest=new_contest(place=1))
    tags = score.to_tags() | Evidence(objective, played=frozenset([played])).played_tags()
    with tempfile.TemporaryDirectory() as scratch:
        logged = log_model(
            candidate.whole(Path(scratch)),
            registered_model_name=name,
            tags=tags,
            tracking_uri=uris[0],
            registry_uri=uris[1],
            secrets=secret_keys,
        )
    assert logged.registered_model_version is not None
    return logged.registered_model_version


def _description(
    client: Client,
    rows: Sequence[Measured],
    versions: Mapping[str, Registered],
    settings: Mapping[str, Any],
) -> str:
    """The ranking as a table in Markdown, with a link to each version."""
    if not rows:
        return "No checkpoint could be evaluated."

    def name(label: str) -> str:
        own = versions.get(label)
        if own and own.client.tracking_uri == client.tracking_uri:
            return version_link(client, own.version)
        return markdown_text(label if len(label) <= 80 else f"…{label[-79:]}")

    best = rows[0].score
    metric = best.objective.metric
    what = markdown_text(what_was_played(best)[:200])
    table: list[list[object]] = [
        [rank, name(row.label), row.score.mean, row.score.episodes]
        for rank, row in enumerate(rows[:_MOST_ROWS_DESCRIBED], 1)
    ]
    has_intervals = any(row.score.mean.interval_text for row in rows[:_MOST_ROWS_DESCRIBED])
    scores = metric[:40] + (" [95% interval]" if has_intervals else "")
    lines = [
        f"**Best of {len(rows)}:** {name(rows[0].label)}, by {what}: {best}",
        "",
        markdown_table(["Rank", "Checkpoint", markdown_text(scores), "Episodes"], table),
    ]
    more = " The whole table is among the artifacts." if len(rows) > _MOST_ROWS_DESCRIBED else ""
    shown = ", ".join(f"{key} = {_text(value)[:60]}" for key, value in settings.items())
    lines += ["", fitness_markdown(best, _LONGEST_FITNESS)] if best.fitness else []
    return "\n".join([*lines, "", f"Settings: {markdown_text(shown[:600])}.{more}"])


def _metrics(rows: Sequence[Measured], labels: list[str]) -> list[Any]:
    """The best row, and two curves: from the worst checkpoint to the best, and as they were given.

    MLflow shows a metric's last step as its value, so the first curve ends with the best.
    """
    from mlflow.entities import Metric

    position = {label: index for index, label in enumerate(labels)}
    points = []
    for place, row in enumerate(rows):
        for name, value in row.metrics.items():
            points.append((f"checkpoints/{name}", value, len(rows) - 1 - place))
            points.append((f"in_given_order/{name}", value, position[row.label]))
            points += [(f"best/{name}", value, 0)] if place == 0 else []
    now = now_ms()
    return [Metric(safe_key(key), v, now, step) for key, v, step in points if math.isfinite(v)]


def _contests(
    rows: Sequence[Measured],
    versions: Mapping[str, Registered],
    settings: Mapping[str, Any],
    run_id: str,
) -> dict[str, Contest]:
    """Each version's part. Only one that played its own task and objective has a place."""
    now = now_ms()
    tasks = {row.label: row.env for row in rows}
    groups: dict[tuple[Task, str], list[tuple[Registered, int]]] = {}
    place = 0
    for before, row in zip([None, *rows], rows, strict=False):
        if row.is_placed_by_order or before is None or before.score.value != row.score.value:
            place += 1
        if row.label in versions:
            groups.setdefault((row.env.task, row.opponents), []).append(
                (versions[row.label], place)
            )
    contests = dict.fromkeys(versions, Contest(run_id, now, place=None, run_id=run_id))
    for number, ((_, opponents), played) in enumerate(groups.items()):
        if opponents and len(played) == 1 < len(groups):
            continue  # It alone met these opponents, so it was measured against nobody.
        own = measured_as_scored([candidate for candidate, _ in played], tasks, settings)
        for candidate, place in played:
            if candidate.label in own:
                contests[candidate.label] = Contest(f"{run_id}-{number}", now, place, run_id=run_id)
    return contests


def _why_it_does_not_rank(
    row: Measured, evidence: Evidence, contest: Contest, rows: Sequence[Measured]
) -> str:
    own, played = evidence.objective, row.score.objective
    if contest.place and evidence.trained:
        return (
            f"This evaluation has {row.score.sample}, while the score of {row.label} from training "
            f"has {evidence.trained.sample}. So it does not rank that version."
        )
    if not row.env.is_task_of(own):
        how = f"was played on {played.env}, which is not the task of {row.label}"
    elif row.opponents and len({each.opponents for each in rows}) > 1:
        how = "gave the versions different opponents"
    else:
        measured, scored = (Objective(each.metric, each.mode) for each in (played, own))
        how = f"measured {measured}, while {row.label} is scored by {scored}"
    return f"This evaluation {how}. So it does not change which version is best."


def measurement(
    estimate: tuple[float, float, float],
    episodes: int,
    settings: Mapping[str, Any],
    task: Task | None,
    opponents: str = "",
    fitness: Fitness | None = None,
    span: Span | None = None,
) -> Measurement:
    """A mean and its interval, with how they were measured. `opponents` are a checkpoint's own."""
    mean, low, high = map(float, estimate)
    objective = Objective(
        metric=_text(settings["metric"]),
        mode=settings["mode"],
        task=task,
        env=_text(settings["env"]),
        opponents=_text(settings.get("opponent", opponents)),
    )
    actions = actions_word(sampled=not settings["deterministic"])
    return Measurement(
        mean, objective, PUBLISHED, int(episodes), actions, low, high, fitness=fitness, span=span
    )


def new_contest(place: int | None) -> Contest:
    """One that has just ended, and has no run."""
    return Contest(uuid.uuid4().hex, now_ms(), place)


def what_was_played(score: Measurement) -> str:
    """Its metric, env and opponents, in words."""
    objective = score.objective
    against = f" against {objective.opponents}" if objective.opponents else ""
    return f"{objective.metric} on {objective.env}{against}"


@contextmanager
def _unless_deleted(candidate: Registered) -> Iterator[None]:
    """Warn instead of raising if a running sweep has pruned the version since it played."""
    try:
        yield
    except Exception:
        if not is_deleted(candidate.client, candidate.version):
            raise
        warn(f"{candidate.label} has been deleted, so its result is only on the run.")


def _text(value: Any) -> str:
    return shortened(storable(json.dumps(value) if isinstance(value, dict) else str(value)), 500)
