"""Aliases, also for a registry that has only MLflow's legacy stages.

There the legacy stage is the truth, since people move it with the host's own tools. A tag on the
version stands in for what a stage cannot say: another name, or Staging beside Production.
"""

import warnings
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from rl_tracking.store._client import Client
from rl_tracking.store._errors import ForbiddenError, MissingError, UnsupportedError
from rl_tracking.store._hosts import Feature
from rl_tracking.store._model_versions import versions_named
from rl_tracking.utils.clock import now_ms
from rl_tracking.utils.text import digest

# A version has many aliases but one legacy stage, so the first of these that it holds wins.
LEGACY_STAGES = {"production": "Production", "staging": "Staging", "archived": "Archived"}
_TAG = "rl_tracking_alias_"


def _owner(version: Any) -> str:
    """Tells a version from a copy that has inherited its tags."""
    return digest(f"{version.name} {version.version}")


def _is_at_least(stage: str, alias: str) -> bool:
    """Whether a legacy stage is the alias's own, or one that wins over it."""
    stages = list(LEGACY_STAGES.values())
    return stage in stages[: stages.index(LEGACY_STAGES[alias]) + 1]


def tagged_aliases(version: Any) -> dict[str, int]:
    """The aliases that a version has by its tags, each with the time that it got it."""
    found = {}
    for tag, text in version.tags.items():
        if tag.startswith(_TAG):
            since, owner, alias = [*text.split(), "", "", ""][:3]
            was_moved = alias in LEGACY_STAGES and not _is_at_least(version.current_stage, alias)
            if since.isdecimal() and owner == _owner(version) and not was_moved:
                found[alias] = int(since)
    return found


def _tag_for(alias: str) -> str:
    return f"{_TAG}{digest(alias)}"


def _holders(versions: Iterable[Any], alias: str) -> list[Any]:
    """The versions that claim an alias. The last has it, as in MLflow's `models:/NAME/STAGE`."""
    legacy, versions = LEGACY_STAGES.get(alias), sorted(versions, key=lambda v: int(v.version))
    tagged = [each for each in versions if alias in tagged_aliases(each)]
    tagged.sort(key=lambda each: tagged_aliases(each)[alias])
    if legacy == "Archived":  # Many versions share that stage.
        return tagged or [each for each in versions if each.current_stage == legacy][-1:]
    staged = [each for each in versions if legacy and each.current_stage == legacy]
    return [each for each in tagged if not legacy or each.current_stage != legacy] + staged


def _uses_aliases(client: Client, name: str) -> bool:
    """Whether a model goes by real aliases. If it has some, their refusal was a proxy's."""
    if client.supports(Feature.ALIASES):
        return True
    try:
        return client.host.has(Feature.ALIASES) and bool(client.get_registered_model(name).aliases)
    except MissingError:
        return False


def aliased_version(client: Client, name: str, alias: str) -> Any:
    """MLflow's record of the version that has an alias. None also if the model is missing."""
    with suppress(ForbiddenError):
        for spelling in dict.fromkeys((alias, alias.lower())):
            if client.supports(Feature.ALIASES):
                with client.attempting(Feature.ALIASES):
                    return client.get_model_version_by_alias(name, spelling)
    if _uses_aliases(client, name):
        return None
    return next(reversed(_holders(versions_named(client, name), alias.lower())), None)


def set_alias(client: Client, name: str, alias: str, number: int, vacated: str) -> None:
    """Move an alias. If that moves a legacy stage, its former holder gets the stage `vacated`."""
    if _uses_aliases(client, name):
        try:
            client.set_registered_model_alias(name, alias, str(number))
            return
        except UnsupportedError as error:
            client.note_refusal(Feature.ALIASES, error)
            if _uses_aliases(client, name):
                raise
    _set_without_aliases(client, name, alias, number, vacated)


def _set_without_aliases(client: Client, name: str, alias: str, number: int, vacated: str) -> None:
    target, versions = client.get_model_version(name, str(number)), versions_named(client, name)
    former = [each for each in _holders(versions, alias) if int(each.version) != number]
    since = max([now_ms(), *(tagged_aliases(v).get(alias, 0) + 1 for v in former)])
    text = f"{since} {_owner(target)} {alias}"
    client.set_model_version_tag(name, str(number), _tag_for(alias), text)
    legacy = LEGACY_STAGES.get(alias)
    if legacy is None:
        client.notices.warn(
            f"This registry has no aliases, and {alias!r} is none of its stages. So it is kept "
            "in a tag, which rl_tracking loads by, but MLflow's own loaders do not.",
            "no aliases",
        )
    elif not _is_at_least(target.current_stage, alias):
        # Of two moves at once, archiving leaves one holder. Moving the other off could leave none.
        transition(client, name, number, legacy, is_exclusive=legacy != "Archived")
    is_staging_free = all(each.current_stage != "Staging" for each in versions if each != target)
    for each in former:
        if legacy and each.current_stage == legacy != "Archived":
            keeps = legacy == "Production" and is_staging_free and "staging" in tagged_aliases(each)
            transition(client, name, int(each.version), "Staging" if keeps else vacated)
        if _tag_for(alias) in each.tags:
            client.delete_model_version_tag(name, str(each.version), _tag_for(alias))


def transition(
    client: Client, name: str, number: int, stage: str, *, is_exclusive: bool = False
) -> None:
    """Set a version's legacy stage. If that `is_exclusive`, its other holders are archived."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # Stages are deprecated, but work.
        client.transition_model_version_stage(name, str(number), stage, is_exclusive)


def stages_of_model(client: Client, model: Any) -> dict[str, int]:
    """The versions that hold the aliases and legacy stages of a model from a search."""
    if callable(model.aliases):  # Unity Catalog's searches leave them out.
        model = client.get_registered_model(model.name)
    latest = model.latest_versions or ()
    staged = {alias: v.version for v in latest for alias in tagged_aliases(v)}
    staged |= {v.current_stage.lower(): v.version for v in latest}
    held = {stage: staged[stage] for stage in ("production", "staging") if stage in staged}
    return {alias: int(number) for alias, number in sorted((held | model.aliases).items())}
