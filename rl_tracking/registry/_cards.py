"""A version's description: a short model card, in Markdown."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from rl_tracking._text import interval_text, markdown_text, number_text
from rl_tracking.registry._versions import Version, version_from
from rl_tracking.scores import Remeasurement, Score, Tag, Task, direction

if TYPE_CHECKING:
    from mlflow import MlflowClient


def model_card(name: str, number: int, tags: Mapping[str, str], acts: bool) -> str:
    variable, function = ("policy", "load_model") if acts else ("checkpoint", "load_checkpoint")
    uri = f"models:/{name}/{number}"
    return f"{_facts(tags)}\n\nLoad it:\n\n    {variable} = rl_tracking.{function}({uri!r})"


def write_card(client: "MlflowClient", version: Version, kind: str) -> None:
    """Describe a version. `kind` is its checkpoint's, which decides how it is loaded."""
    card = model_card(version.name, version.number, version.tags, acts=kind == "new-stack")
    client.update_model_version(version.name, str(version.number), card)


def add_remeasurement(client: "MlflowClient", version: Version, again: Remeasurement) -> None:
    """Tag a version with its score as measured again, and say so in its description.

    The user may have edited that, so it is not written anew. The tags give our own lines back.
    """
    name, number = version.name, str(version.number)
    entity = client.get_model_version(name, number)
    tags, card, line = version_from(entity).tags, entity.description or "", _line_for(again)
    for tag, value in again.to_tags().items():
        client.set_model_version_tag(name, number, tag, value)
    if (earlier := Remeasurement.from_tags(tags)) and _line_for(earlier) in card:
        card = card.replace(_line_for(earlier), line)
    elif (facts := _facts(tags)) in card:
        card = card.replace(facts, f"{facts}\n{line}", 1)
    else:
        card = f"{card}\n\n{line}".lstrip()
    client.update_model_version(name, number, card)


def _line_for(again: Remeasurement) -> str:
    result = f"{number_text(again.mean)} {interval_text(again.ci_low, again.ci_high)}"
    what = markdown_text(f"{again.metric} on {again.env}")
    return f"- Evaluated again: {result}, {again.episodes:.0f} episodes ({what})"


def _facts(tags: Mapping[str, str]) -> str:
    text = {tag: markdown_text(value) for tag, value in tags.items()}
    env = f" on {text[Tag.ENV]}" if Tag.ENV in text else ""
    title = text.get("algorithm", "Checkpoint") + env
    # The registry's table shows the first few characters as they are, so those are the score.
    if (score := Score.from_tags(tags)) is None:
        lines = [f"No score: {title}", "", "- No score was measured for these weights"]
    else:
        objective = score.objective
        lines = [f"Score {score.value:g}: {title}", ""]
        if objective.metric:
            lines.append(f"- Metric: {text[Tag.METRIC]} ({direction(objective.mode)} is better)")
        if objective.task and objective.task != Task.of(objective.env, {}):
            lines.append(f"- Task: {markdown_text(str(objective.task))}")
        if score.source:
            count = score.episodes
            sample = "one result" if count is None else f"{count} episode{'s' * (count != 1)}"
            lines.append(f"- Evidence: {sample} from {text[Tag.SOURCE]}")
    origin = [
        template.format(text[tag])
        for tag, template in (
            ("trial_id", "trial {}"),
            ("training_iteration", "iteration {}"),
            ("env_steps", "{} env steps"),
        )
        if tag in text
    ]
    if origin:
        lines.append(f"- From: {', '.join(origin)}")
    return "\n".join(lines)
