"""Descriptions that we share with the user.

Ours come in parts. Each ends with a hidden mark that has its length and its hash, so we can tell
where it begins and whether someone has edited it. Only a part that is as we wrote it is replaced.
"""

import re
import threading
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote, urlencode

from rl_tracking.store._client import Client
from rl_tracking.store._experiments import (
    DESCRIPTION_TAG,
    POOLED_VIEW,
    VIEW_TAG,
    view_of_a_sweep,
)
from rl_tracking.store._hosts import Feature
from rl_tracking.utils.text import digest, markdown_text

PART_PREFIX = "description/"  # In an event, a tag with this prefix is a part of the description.
# MLflow fades what follows the first paragraph, and a link there takes no click. So only one part
# with links leads, and the others come where "Show more" must be opened first.
_ORDER = ("version", "error", "summary", "health", "settings", "time", "links", "picture")
_LONGEST = 8000
_MARK = re.compile(r"\n\n<!-- rl_tracking ([\w-]+) (\d+) (\w+) -->")
_WITHOUT_MARKS = {  # As earlier releases wrote them
    "summary": re.compile(
        r"\A(?:\*\*Playoff winner: .*\n\n- Score: .*\n\n)?"
        r"\*\*Best trial: .*\*\*\n\n- Score: .*(?:\n- Settings: .*)?\n- Metric: \S+"
    ),
    "picture": re.compile(r"!\[Learning curves\]\(get-artifact\S+\)"),
}
_writing = threading.Lock()  # Both lanes of a sender write descriptions.


def _marked(name: str, text: str) -> str:
    return f"{text}\n\n<!-- rl_tracking {name} {len(text)} {digest(text)} -->"


def _place(name: str) -> int:
    kind = name.partition("-")[0]
    return _ORDER.index(kind) if kind in _ORDER else len(_ORDER)


def _start_of(mark: re.Match[str]) -> int | None:
    """Where a mark's part begins; None if it has been edited."""
    start = max(0, mark.start() - int(mark[2]))
    return start if digest(mark.string[start : mark.start()]) == mark[3] else None


def _with_part(description: str, name: str, text: str) -> str:
    marks = list(_MARK.finditer(description))
    if own := next((mark for mark in marks if mark[1] == name), None):
        start = _start_of(own)
        if start is None:
            return description
        return description[:start] + _marked(name, text) + description[own.end() :]
    # A version after the first stands with the other links.
    names = [*(mark[1] for mark in marks), name]
    versions = [each for each in names if each.startswith("version")]
    *places, place = (_place("links" if each in versions[1:] else each) for each in names)
    later = (_start_of(mark) for mark, own in zip(marks, places, strict=True) if own > place)
    start = next((each for each in later if each is not None), None)
    if start is None:
        return f"{description}\n\n{_marked(name, text)}" if description else _marked(name, text)
    return f"{description[:start]}{_marked(name, text)}\n\n{description[start:]}"


def with_parts(description: str, parts: Mapping[str, str], longest: int = _LONGEST) -> str:
    """A description with these parts of ours. One that is all the user's stays as it is."""
    if not _MARK.search(description):
        for name, pattern in _WITHOUT_MARKS.items():
            if found := pattern.search(description):
                description = description.replace(found[0], _marked(name, found[0]), 1)
        if description.strip() and not _MARK.search(description):
            return description
    for name, text in parts.items():
        changed = _with_part(description, name, text)
        description = changed if len(changed) <= longest else description
    return description


def parts_in(tags: Mapping[str, str]) -> tuple[dict[str, str], dict[str, str]]:
    """An event's tags as the parts of a description, and the rest."""
    parts, rest = {}, {}
    for tag, text in tags.items():
        if tag.startswith(PART_PREFIX):
            parts[tag.removeprefix(PART_PREFIX)] = text
        elif tag == DESCRIPTION_TAG and _WITHOUT_MARKS["summary"].match(text):
            parts["summary"] = text
        else:
            rest[tag] = text
    return parts, rest


def describe_run(
    client: Client, run_id: str, parts: Mapping[str, str], *, may_add: bool = True
) -> None:
    """Put parts into a run's description. A deleted run takes none."""
    if not client.supports(Feature.TAG_UPDATES):
        return
    with _writing:
        run = client.get_run(run_id)
        before = run.data.tags.get(DESCRIPTION_TAG, "")
        named = {mark[1] for mark in _MARK.finditer(before)}
        parts = {name: text for name, text in parts.items() if may_add or name in named}
        after = with_parts(before, parts, client.host.longest_tag)
        if parts and run.info.lifecycle_stage == "active" and after != before:
            client.set_tag(run_id, DESCRIPTION_TAG, after, synchronous=True)


def ui_link(client: Client, label: str, *path: Any, **query: Any) -> str:
    """Markdown that leads to a page of MLflow's UI. Other hosts get the label alone."""
    if not client.supports(Feature.OWN_UI):
        return markdown_text(label)
    route = "/".join(quote(str(part), safe="") for part in path)
    settings = {name: str(x).lower() if isinstance(x, bool) else x for name, x in query.items()}
    # A link opens a new tab, which would else show the sidebar for GenAI.
    settings["workflowType"] = "machine_learning"
    return f"[{markdown_text(label)}](#/{route}?{urlencode(settings, quote_via=quote)})"


def comparison_links(client: Client, experiment: Any, parent_id: str | None) -> list[str]:
    """Links to the charts of a sweep's trials, or without a parent to those of all runs."""
    runs = "experiments", experiment.experiment_id, "runs"
    charts: dict[str, Any] = {"compareRunsMode": "CHART"}
    if view := parent_id and view_of_a_sweep(client, experiment, parent_id):
        links = [ui_link(client, "Compare the trials", *runs, viewStateShareKey=view, **charts)]
    else:
        links = [ui_link(client, "Compare runs", *runs, **charts)]
    if VIEW_TAG + POOLED_VIEW in experiment.tags:
        pooled = {"viewStateShareKey": POOLED_VIEW} | charts
        links.append(ui_link(client, "Pool the seeds", *runs, **pooled))
    return links
