"""A version's description: a short model card, in Markdown."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace

from rl_tracking.flavor import WITHHELD_TAG
from rl_tracking.registry._fitness import fitness_markdown, picture_markdown
from rl_tracking.registry._folded_tags import folded
from rl_tracking.registry._versions import Version, version_from
from rl_tracking.rllib import WARM_START
from rl_tracking.scores import (
    EVAL_TAGS,
    GATE,
    MATCH_SCORE,
    PLAYOFF,
    RATING,
    TRAINED_TAG,
    Evidence,
    Measurement,
    Tag,
    Task,
    contest_of,
    direction,
    sample_text,
)
from rl_tracking.store import Client
from rl_tracking.utils.text import markdown_text

EXPORT_KIND, EXPORTED_FROM = "export", "exported_from"
_LOAD_IT = "\n\nLoad it:\n"
_TITLE = re.compile(
    rf"(?m)^(?:Score \S+(?:, measured again)?|No score|\S+ (?:{MATCH_SCORE}|{RATING})): "
)
_ABOUT_SCORES = re.compile(
    r"(?m)\n?^- (?:Evaluated again|Ranked by|Also measured|First score|Evidence|Provisional"
    r"|Limits): .*$"
)
_END_OF_FITNESS = "<!-- rl_tracking fitness -->"
_FITNESS = re.compile(rf"(?s)\n\n\*\*Fit to ship\?\*\* .*?{_END_OF_FITNESS}")
_MOST_MEASUREMENTS_LISTED = 8
_LONGEST_CARD = 5000  # MLflow's column


def model_card(name: str, number: int, tags: Mapping[str, str], acts: bool) -> str:
    variable, function = ("policy", "load_model") if acts else ("checkpoint", "load_checkpoint")
    uri = f"models:/{name}/{number}"
    evidence = Evidence.from_tags(tags)
    title = _title_start(evidence) + what_it_is(tags)
    facts = _lines([*_facts(tags, evidence).items(), *_score_facts(evidence)])
    return f"{title}\n{facts}{_LOAD_IT}\n    {variable} = rl_tracking.{function}({uri!r})"


def write_card(client: Client, version: Version, kind: str) -> None:
    """Describe a version. `kind` is its checkpoint's, which decides how it is loaded."""
    card = model_card(
        version.name, version.number, version.tags, acts=kind in ("new-stack", EXPORT_KIND)
    )
    card = _with_fitness(client, version, card)
    client.update_model_version(version.name, str(version.number), card)


def _with_fitness(client: Client, version: Version, card: str) -> str:
    """A card with the version's latest scenarios, limits and baselines, before how to load it."""
    played = version.evidence.judged
    if played is None:
        return card
    facts, load_it, rest = card.partition(_LOAD_IT)
    where = markdown_text(f"{played.source}, {played.sample}")
    each = " in each scenario" if played.fitness and played.fitness.scenarios else ""
    picture = picture_markdown(client, version, played)
    room = _LONGEST_CARD - len(card + picture) - 200
    parts = f"**Fit to ship?** ({where}{each})", fitness_markdown(played, max(0, room)), picture
    return "\n\n".join([facts, *filter(None, parts), _END_OF_FITNESS]) + load_it + rest


def add_measurements(
    client: Client, version: Version, played: Iterable[Measurement], *, ends_wait: bool
) -> Version:
    """Add to a version's evidence, and have `eval_*` show the strongest. Safe to repeat.

    With `ends_wait`, its sweep's playoff is over, so it is no longer provisional.
    """
    name, number = version.name, str(version.number)
    # Twice, since another process may be adding its own, which may be the stronger.
    for _ in range(2):
        entity = client.get_model_version(name, number)
        version = version_from(entity)
        evidence = version.evidence.with_more(played)
        gone = {*EVAL_TAGS, *([Tag.PROVISIONAL] if ends_wait or evidence.placed else [])}
        tags = {tag: text for tag, text in version.tags.items() if tag not in gone}
        tags |= evidence.played_tags()
        if tags == version.tags:
            break
        stored = folded(tags, entity.tags)
        for tag, value in stored.items():
            if entity.tags.get(tag) != value:
                client.set_model_version_tag(name, number, tag, value)
        for tag in entity.tags.keys() - stored.keys():
            client.delete_model_version_tag(name, number, tag)
    return replace(version, tags=tags)


def update_card(client: Client, version: Version) -> None:
    """Have a version's description show its evidence. The user may have written the rest."""
    evidence = version.evidence
    card = _TITLE.sub(lambda _: _title_start(evidence), version.description, count=1)
    facts, load_it, rest = _ABOUT_SCORES.sub("", _FITNESS.sub("", card)).partition(_LOAD_IT)
    card = (facts + _lines(_score_facts(evidence))).lstrip() + load_it + rest
    card = _with_fitness(client, version, card)
    if card != version.description:
        client.update_model_version(version.name, str(version.number), card)


def what_it_is(tags: Mapping[str, str]) -> str:
    env = f" on {markdown_text(tags[Tag.ENV])}" if Tag.ENV in tags else ""
    return markdown_text(tags.get("algorithm", "Checkpoint")) + env


def _title_start(evidence: Evidence) -> str:
    """The registry's table shows the first few characters as they are, so those are the score."""
    if evidence.headline is None:
        return "No score: "
    if evidence.headline.objective.metric in (MATCH_SCORE, RATING):
        return f"{evidence.headline_text}: "
    again = ", measured again" if evidence.placed else ""
    return f"Score {evidence.headline_text}{again}: "


def _lines(facts: Iterable[tuple[str, str]]) -> str:
    return "".join(f"\n- {label}: {text}" for label, text in facts)


def _facts(tags: Mapping[str, str], evidence: Evidence) -> dict[str, str]:
    """What never changes."""
    text = {tag: markdown_text(value) for tag, value in tags.items()}
    objective, facts = evidence.objective, {}
    if EXPORTED_FROM in tags:
        who = f", its module {text['module']} for {text.get('agents')}" if "module" in tags else ""
        facts["ONNX export of"] = f"{text[EXPORTED_FROM]}{who}, with greedy actions"
    if evidence.headline and objective.metric:
        facts["Metric"] = f"{text[Tag.METRIC]} ({direction(objective.mode)} is better)"
    if evidence.headline and objective.task and objective.task != Task.of(objective.env, {}):
        facts["Task"] = markdown_text(str(objective.task))
    if evidence.headline and objective.opponents:
        facts["Opponents"] = text[Tag.OPPONENTS]
    if trained := text.get(TRAINED_TAG):
        facts["Who plays"] = (
            f"{trained}, seated as in training"
            if ", " in trained
            else f"{trained}, in every seat that training ever gave it, while any other seat "
            "keeps its module from training"
        ) + ". Pass module= to choose."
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
    return facts


def _score_facts(evidence: Evidence) -> list[tuple[str, str]]:
    """The headline's line comes first."""
    facts, shown, score = [], evidence.shown, evidence.trained
    if shown and evidence.placed:
        kind = "a playoff" if shown.source == PLAYOFF else "a published evaluation"
        facts.append(("Evaluated again", _result(shown, ranks=True)))
        facts.append(("Ranked by", f"place {contest_of(shown).place} in {kind}"))
    if score is None:
        facts.append(("Evidence", "No score was measured for these weights in training"))
    elif evidence.placed or score.source:
        sample = (
            f"{sample_text(score.episodes, '')} from {markdown_text(score.source or 'training')}"
        )
        if score.actions:
            sample += f", with {markdown_text(score.actions)} actions"
        first = "First score", f"{score.value:g}, {sample}"
        facts.append(first if evidence.placed else ("Evidence", sample))
    if score and score.breach and not evidence.judged:
        facts.append(("Limits", "not met in training"))
    if evidence.is_provisional:
        facts.append(("Provisional", "ranked by its score from training, which is partly luck"))
    others = [each for each in evidence.strongest_first if each is not evidence.headline]
    others = [each for each in others if each.source != GATE or each is evidence.judged]
    for each in others[:_MOST_MEASUREMENTS_LISTED]:
        facts.append(("Also measured", _result(each, ranks=each not in evidence.unranked)))
    return facts


def _result(played: Measurement, *, ranks: bool) -> str:
    objective = played.objective
    what = f"{objective.metric} on {objective.env}" if objective.env else objective.metric
    if objective.opponents:
        what += f" against {objective.opponents}"
    notes = [markdown_text(what[:200]), "" if ranks else "it does not decide which version is best"]
    said = "; ".join(filter(None, notes))
    result = replace(played, actions=markdown_text(played.actions))
    return f"{result} ({said})" if said else str(result)
