"""A model's versions for people: a table for each group of scores that compare, with notes."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace

import pandas as pd

from rl_tracking.cli._common import print_note, print_table
from rl_tracking.registry import Version, read_versions
from rl_tracking.scores import BROKEN, UNDECIDED, Measurement, ranked_groups
from rl_tracking.store import Client, StoreError
from rl_tracking.utils.text import cut_in_the_middle, number_text

_LONGEST_RUN_NAME = 40
_NUMBERS = ("version", "score", "95% interval", "episodes", "iter")
_SOURCES = {"publish": "evaluate", "": "tag"}  # By the command that measured it


def print_versions(client: Client, name: str) -> None:
    versions = read_versions(client, name)
    if not versions:
        print_note(f"{name} has no versions.")
    groups = ranked_groups(versions, lambda version: version.evidence)
    unscored = [version for version in reversed(versions) if version.evidence.headline is None]
    run_names = _run_names(client, versions)
    for index, group in enumerate([*groups, unscored] if unscored else groups):
        if index:
            print_note("")
            print_note(_why_apart(group[0], groups[0][0]))
        sources = _sources(group)
        table = pd.DataFrame([_row(each, sources, run_names) for each in group], dtype=object)
        print_table(table.dropna(axis=1, how="all"), as_json=False, narrow=True, numbers=_NUMBERS)
        for (_, meaning), source in sources.items():
            print_note(f"{source}: {meaning}.")
        for note in _notes_on_stages(group):
            print_note(note)


def _run_names(client: Client, versions: list[Version]) -> dict[str, str]:
    names = {}

    def read(run_id: str) -> None:
        with suppress(StoreError):  # The run may be gone, or in another store.
            names[run_id] = client.get_run(run_id).info.run_name

    client.side_by_side(read, {version.run_id for version in versions if version.run_id})
    return names


def _why_apart(version: Version, first: Version) -> str:
    if version.evidence.headline is None:
        return "These have no score:"
    reason = first.evidence.objective.why_incomparable(version.evidence.objective)
    return f"These do not compare with the first table{f', since {reason}' if reason else ''}:"


def _meaning(score: Measurement) -> str:
    """What a score is of. Only for played episodes does `env` also name the scenarios."""
    objective = replace(score.objective, task=None) if score.contest else score.objective
    return f"{objective}, with {score.actions} actions" if score.actions else str(objective)


def _sources(group: list[Version]) -> dict[tuple[str, str], str]:
    """A short name for each way in which the scores were measured, such as "playoff 2"."""
    names: dict[tuple[str, str], str] = {}
    for version in group:
        score = version.evidence.headline
        if score and _way(score) not in names:
            count = 1 + sum(source == score.source for source, _ in names)
            word = _SOURCES.get(score.source, score.source)
            names[_way(score)] = word if count == 1 else f"{word} {count}"
    return names


def _way(score: Measurement) -> tuple[str, str]:
    return score.source, _meaning(score)


def _row(
    version: Version, sources: Mapping[tuple[str, str], str], run_names: Mapping[str, str]
) -> dict[str, object]:
    score, limits = version.evidence.headline, version.evidence.under_limits
    run = run_names.get(version.run_id or "") or version.tags.get("trial_id")
    return {
        "version": version.number,
        "stage": version.stages_text,
        "score": score and number_text(score.value),
        "95% interval": (score and score.mean.interval_text) or None,
        "episodes": score and score.episodes,
        "from": score and sources[_way(score)],
        "limits": limits and limits.verdict,
        "run": run and cut_in_the_middle(run, _LONGEST_RUN_NAME),
        "iter": version.tags.get("training_iteration"),
    }


def _notes_on_stages(group: list[Version]) -> Iterator[str]:
    for version in group:
        stages, limits = version.stages_text, version.evidence.under_limits
        holds = f"Version {version.number} holds {stages}"
        if stages and version.evidence.is_provisional:
            yield f"{holds}, and has only its training score: its sweep's playoff is still to come."
        if stages and limits and limits.verdict in (BROKEN, UNDECIDED):
            yield f"{holds}, though {limits.unmet_text}"
