"""Model versions, read with their aliases and ranked by score."""

import difflib
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from rl_tracking.errors import NotFoundError
from rl_tracking.results import same_metric
from rl_tracking.store import error_code, every_page, is_unsupported

if TYPE_CHECKING:
    from mlflow import MlflowClient

SWEEP_TAG = "rl_tracking_sweep"
KEEP_TAG = "rl_tracking_keep"
_MISSING = ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE")
_NEWEST = 10


@dataclass(frozen=True)
class Version:
    name: str
    number: int
    tags: Mapping[str, str]
    source: str
    run_id: str | None
    stage: str | None  # The legacy stage; the aliases are the truth.
    aliases: tuple[str, ...]
    created_ms: int = 0

    @property
    def is_copy(self) -> bool:
        """`copy_model_version` gives a copy the tags and the files of its original."""
        return self.source.startswith("models:/")

    @property
    def uri(self) -> str:
        return f"models:/{self.name}/{self.number}"

    @property
    def score(self) -> float | None:
        return score_in(self.tags)


def score_in(tags: Mapping[str, str]) -> float | None:
    try:
        score = float(tags["score"])
    except (KeyError, ValueError):
        return None
    return score if math.isfinite(score) else None


def merit(tags: Mapping[str, str]) -> float:
    """The score, turned so that higher is better; no score is the worst."""
    if (score := score_in(tags)) is None:
        return -math.inf
    return -score if tags.get("score_mode") == "min" else score


def why_incomparable(first: Version, second: Version) -> str | None:
    for version in (first, second):
        if version.score is None:
            return f"version {version.number} has no score"
    if first.tags.get(SWEEP_TAG, first.number) == second.tags.get(SWEEP_TAG, second.number):
        return None
    for tag in ("score_metric", "score_mode", "env"):
        ours, theirs = first.tags.get(tag, ""), second.tags.get(tag, "")
        if not same_metric(ours, theirs) and (tag == "score_metric" or (ours and theirs)):
            return f"their {tag} differs ({ours!r} and {theirs!r})"
    return None


def best_first(versions: Iterable[Version]) -> list[Version]:
    """Scores that can be compared with the newest one lead. Of equal scores, the older does."""
    remaining = sorted(versions, key=lambda version: -version.number)
    ranked: list[Version] = []
    while newest := next((version for version in remaining if version.score is not None), None):
        group = [version for version in remaining if not why_incomparable(newest, version)]
        ranked += sorted(group, key=lambda version: (-merit(version.tags), version.number))
        taken = {version.number for version in group}
        remaining = [version for version in remaining if version.number not in taken]
    return ranked + remaining


def registered_model(client: "MlflowClient", name: str) -> Any:
    """MLflow's record of a model. A SQL store reads all of its versions for this."""
    try:
        return client.get_registered_model(name)
    except Exception as error:
        if error_code(error) not in _MISSING:
            raise
        names = [model.name for model in every_page(client.search_registered_models)]
        nearest = difflib.get_close_matches(name, names, n=20, cutoff=0)
        known = f"Registered models: {', '.join(nearest)}" if names else "The registry is empty"
        more = f" and {len(names) - 20} more" if len(names) > 20 else ""
        raise NotFoundError(f"There is no model named {name!r}. {known}{more}.") from None


def version_from(entity: Any, aliases: Iterable[str] | None = None) -> Version:
    return Version(
        name=entity.name,
        number=int(entity.version),
        tags=dict(entity.tags),
        source=entity.source,
        run_id=entity.run_id or None,
        stage=None if entity.current_stage in (None, "", "None") else entity.current_stage,
        aliases=tuple(sorted(entity.aliases if aliases is None else aliases)),
        created_ms=entity.creation_timestamp or 0,
    )


def _query(name: str, by_tag: str = "") -> str:
    # Filters cannot escape a quote, so an awkward name is matched in the reply instead.
    by_name = "" if set(name) & set("'\"\\") else f"name = '{name}'"
    return " AND ".join(filter(None, (by_name, by_tag)))


def search_versions(
    client: "MlflowClient", name: str, tagged: tuple[str, str] | None = None
) -> list[Version]:
    """A model's versions without their aliases, oldest first.

    `tagged` is one of our tags and its hexadecimal value. Copies that inherited it are left out.
    """
    try:
        query = _query(name, f"tags.{tagged[0]} = '{tagged[1]}'" if tagged else "")
        found = list(every_page(client.search_model_versions, query, max_results=1000))
    except Exception as error:
        if not tagged or error_code(error) != "INVALID_PARAMETER_VALUE":
            raise
        found = list(every_page(client.search_model_versions, _query(name), max_results=1000))
    versions = [version_from(entity, ()) for entity in found if entity.name == name]
    if tagged:
        versions = [v for v in versions if v.tags.get(tagged[0]) == tagged[1] and not v.is_copy]
    return sorted(versions, key=lambda version: version.number)


def read_versions(
    client: "MlflowClient", name: str, tagged: tuple[str, str] | None = None
) -> list[Version]:
    """As `search_versions`, with aliases. A model that is not there is an error."""
    aliases = sorted(registered_model(client, name).aliases.items())
    return [
        replace(version, aliases=tuple(a for a, held in aliases if int(held) == version.number))
        for version in search_versions(client, name, tagged)
    ]


def newest_with_tag(client: "MlflowClient", name: str, tag: str) -> list[Version]:
    """The few versions with this tag that changed last, without their aliases."""
    try:
        found = client.search_model_versions(_query(name, f"tags.{tag} != ''"), _NEWEST)
    except Exception as error:
        if not is_unsupported(error):
            raise
        found = client.search_model_versions(_query(name), _NEWEST)
    return [version_from(each, ()) for each in found if each.name == name and tag in each.tags]


def find_version(client: "MlflowClient", name: str, number: int | str) -> Version | None:
    try:
        return version_from(client.get_model_version(name, str(number)))
    except Exception as error:
        if error_code(error) not in _MISSING:
            raise
        return None


def is_deleted(client: "MlflowClient", version: Version) -> bool:
    return find_version(client, version.name, version.number) is None


def numbered(client: "MlflowClient", name: str, number: int | str) -> Version:
    digits = str(number).removeprefix("v")
    if re.fullmatch(r"[0-9]{1,9}", digits) and (version := find_version(client, name, digits)):
        return version
    known = ", ".join(str(version.number) for version in read_versions(client, name)) or "none"
    raise NotFoundError(f"Model {name!r} has no version {number}. Its versions: {known}.")


def best_of(versions: list[Version], name: str) -> Version:
    ranked = best_first(versions)
    if not ranked or ranked[0].score is None:
        known = ", ".join(str(version.number) for version in versions) or "none"
        raise NotFoundError(
            f"No version of {name!r} has a score, so none is the best. Name a version ({known}), "
            "or train with metric=... so that checkpoints get one."
        )
    return ranked[0]
