"""A version's description: a short model card, in Markdown."""

import re
from collections.abc import Mapping, Set
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from rl_tracking.flavor import TRAINED_TAG, WITHHELD_TAG
from rl_tracking.registry._folded_tags import folded
from rl_tracking.registry._versions import Version, version_from
from rl_tracking.rllib import WARM_START
from rl_tracking.scores import (
    MATCH_SCORE,
    RATING,
    Evidence,
    Objective,
    Remeasurement,
    Tag,
    Task,
    direction,
    sample_text,
)
from rl_tracking.utils.text import markdown_text, number_text

if TYPE_CHECKING:
    from mlflow import MlflowClient

EXPORT_KIND, EXPORTED_FROM = "export", "exported_from"
_LOAD_IT = "\n\nLoad it:\n"


def model_card(name: str, number: int, tags: Mapping[str, str], acts: bool) -> str:
    variable, function = ("policy", "load_model") if acts else ("checkpoint", "load_checkpoint")
    uri = f"models:/{name}/{number}"
    facts = "\n".join(f"- {label}: {text}" for label, text in _facts(tags).items())
    code = f"    {variable} = rl_tracking.{function}({uri!r})"
    return f"{version_title(tags)}\n\n{facts}{_LOAD_IT}\n{code}"


def write_card(client: "MlflowClient", version: Version, kind: str) -> None:
    """Describe a version. `kind` is its checkpoint's, which decides how it is loaded."""
    card = model_card(
        version.name, version.number, version.tags, acts=kind in ("new-stack", EXPORT_KIND)
    )
    client.update_model_version(version.name, str(version.number), card)


def add_remeasurement(
    client: "MlflowClient", version: Version, again: Remeasurement, *, is_shown: bool = True
) -> None:
    """Tag a version with its score as measured again, and say so in its description.

    Without `is_shown` it only ranks, and the `eval_*` tags stay as they are.
    """
    entity = client.get_model_version(version.name, str(version.number))
    earlier = version_from(entity).tags
    tags = again.to_tags(earlier) if is_shown else again.placing_tags(earlier)
    gone = Remeasurement.columns({}).keys() - tags.keys() if is_shown else set()
    _retag(client, entity, tags, gone | {Tag.PROVISIONAL} if again.placing else gone)


def end_provisional(client: "MlflowClient", version: Version) -> None:
    """Take the mark off a version that a playoff has passed over."""
    entity = client.get_model_version(version.name, str(version.number))
    _retag(client, entity, {}, {Tag.PROVISIONAL})


def _retag(client: "MlflowClient", entity: Any, tags: Mapping[str, str], gone: Set[str]) -> None:
    before = version_from(entity)
    name, number = before.name, str(before.number)
    after = {tag: text for tag, text in {**before.tags, **tags}.items() if tag not in gone}
    card, stored = _edited(before.description, before.tags, after), folded(after, entity.tags)
    try:  # It goes first: once the tags are there, no retry knows which lines are outdated.
        client.update_model_version(name, number, card)
    finally:
        # The folded tag is the last, and has the placing by which a retry sees that all is done.
        for tag, value in stored.items():
            if entity.tags.get(tag) != value:
                client.set_model_version_tag(name, number, tag, value)
        for tag in entity.tags.keys() - stored.keys():
            client.delete_model_version_tag(name, number, tag)


def _edited(card: str, before: Mapping[str, str], after: Mapping[str, str]) -> str:
    """The card with the lines that new tags change. The user may have written the rest."""
    card = card.replace(version_title(before), version_title(after), 1)
    old, new = _facts(before), _facts(after)
    for label in old | new:
        if old.get(label) != new.get(label):
            card = re.sub(rf"(?m)\n?^- {label}: .*$", "", card, count=1)
            if label in new:
                facts, *rest = card.partition(_LOAD_IT)
                card = "".join([f"{facts}\n- {label}: {new[label]}".lstrip(), *rest])
    return card


def version_title(tags: Mapping[str, str]) -> str:
    """The registry's table shows the first few characters as they are, so those are the score."""
    env = f" on {markdown_text(tags[Tag.ENV])}" if Tag.ENV in tags else ""
    what = markdown_text(tags.get("algorithm", "Checkpoint")) + env
    evidence = Evidence(tags)
    shown = Remeasurement.from_tags(tags)
    if shown and shown.placing and shown.metric in (MATCH_SCORE, RATING):
        return f"{number_text(shown.mean)} {shown.metric}: {what}"
    if evidence.measurements:
        return f"Score {number_text(evidence.measurements[0].mean)}, measured again: {what}"
    return f"Score {evidence.trained.value:g}: {what}" if evidence.trained else f"No score: {what}"


def _facts(tags: Mapping[str, str]) -> dict[str, str]:
    text = {tag: markdown_text(value) for tag, value in tags.items()}
    evidence, objective, facts = Evidence(tags), Objective.from_tags(tags), {}
    if EXPORTED_FROM in tags:
        who = f", its module {text['module']} for {text.get('agents')}" if "module" in tags else ""
        facts["ONNX export of"] = f"{text[EXPORTED_FROM]}{who}, with greedy actions"
    if evidence.score and objective.metric:
        facts["Metric"] = f"{text[Tag.METRIC]} ({direction(objective.mode)} is better)"
    if evidence.score and objective.task and objective.task != Task.of(objective.env, {}):
        facts["Task"] = markdown_text(str(objective.task))
    if evidence.score and objective.opponents:
        facts["Opponents"] = text[Tag.OPPONENTS]
    if trained := text.get(TRAINED_TAG):
        facts["Who plays"] = (
            f"{trained}, seated as in training"
            if ", " in trained
            else f"{trained}, in every seat that training ever gave it, while any other seat "
            "keeps its module from training"
        ) + ". Pass module= to choose."
    if (score := evidence.trained) is None:
        facts["Evidence"] = "No score was measured for these weights in training"
    elif evidence.measurements or score.source:
        sample = sample_text(score.episodes, "") + f" from {text.get(Tag.SOURCE, 'training')}"
        sample += f", with {text[Tag.ACTIONS]} actions" if score.actions else ""
        if evidence.measurements:
            facts["First score"] = f"{score.value:g}, {sample}"
        else:
            facts["Evidence"] = sample
    origin = [
        template.format(text[tag])
        for tag, template in (
            ("trial_id", "trial {}"),
            ("training_iteration", "iteration {}"),
            ("env_steps", "{} env steps"),
            (WARM_START, "trained on from {}"),
        )
        if tag in text
    ]
    if origin:
        facts["From"] = ", ".join(origin)
    if variables := tags.get(WITHHELD_TAG):
        named = re.sub(r"\w*[A-Z_]\w*", r"`\g<0>`", re.sub(r"[^\w, ]", "", variables))
        facts["Secrets"] = (
            "left out, and not needed to act. To evaluate it or train on, pass them in "
            f"`env_config`, or set the environment variable {named}"
        )
    if evidence.is_provisional:
        facts["Provisional"] = "ranked by its score from training, which is partly luck"
    return facts | _measurements(tags, evidence)


def _measurements(tags: Mapping[str, str], evidence: Evidence) -> dict[str, str]:
    facts, shown = {}, Remeasurement.from_tags(tags)
    if shown:
        ranks = "" if shown.placing else "; it does not rank"
        what = markdown_text(f"{shown.metric} on {shown.env}")
        facts["Evaluated again"] = f"{_line(shown)} ({what}{ranks})"
    for latest in evidence.measurements[:1]:
        assert latest.placing
        contest = "a playoff" if latest.placing.playoff_of else "a published evaluation"
        result = "" if shown and shown.placing == latest.placing else f", with {_line(latest)}"
        facts["Ranked by"] = f"place {latest.placing.place} in {contest}{result}"
    return facts


def _line(again: Remeasurement) -> str:
    return str(replace(again, actions=markdown_text(again.actions)))
