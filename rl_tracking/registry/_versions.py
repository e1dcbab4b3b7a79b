"""Model versions, read with their aliases and ranked by score."""

import difflib
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from rl_tracking.errors import ArgumentError, NotFoundError
from rl_tracking.registry._client import error_code, every_page
from rl_tracking.results._names import safe_model_name
from rl_tracking.results._scores import same_metric

if TYPE_CHECKING:
    from mlflow import MlflowClient

# Some registries take only letters, digits and "_" in a tag's name.
KEY_TAG = "rl_tracking_key"
SWEEP_TAG = "rl_tracking_sweep"
KEEP_TAG = "rl_tracking_keep"


@dataclass(frozen=True)
class Version:
    name: str
    number: int
    tags: Mapping[str, str]
    source: str
    run_id: str | None
    stage: str | None  # The legacy stage; the aliases are the truth.
    aliases: tuple[str, ...]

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


def aliases_of(client: "MlflowClient", name: str) -> dict[str, int]:
    try:
        model = client.get_registered_model(name)
    except Exception as error:
        if error_code(error) not in ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE"):
            raise
        names = [model.name for model in every_page(client.search_registered_models)]
        nearest = difflib.get_close_matches(name, names, n=20, cutoff=0)
        known = f"Registered models: {', '.join(nearest)}" if names else "The registry is empty"
        more = f" and {len(names) - 20} more" if len(names) > 20 else ""
        raise NotFoundError(f"There is no model named {name!r}. {known}{more}.") from None
    return {alias: int(number) for alias, number in model.aliases.items()}


def _version(entity: Any, aliases: Mapping[str, int]) -> Version:
    number = int(entity.version)
    return Version(
        name=entity.name,
        number=number,
        tags=dict(entity.tags),
        source=entity.source,
        run_id=entity.run_id or None,
        stage=None if entity.current_stage in (None, "", "None") else entity.current_stage,
        aliases=tuple(sorted(alias for alias, holder in aliases.items() if holder == number)),
    )


def read_versions(
    client: "MlflowClient", name: str, tagged: tuple[str, str] | None = None
) -> list[Version]:
    """A model's versions, oldest first. `tagged` is one of our tags and its hexadecimal value."""
    aliases = aliases_of(client, name)
    # Filters cannot escape a quote, so an awkward name is matched here instead.
    by_name = "" if set(name) & set("'\"\\") else f"name = '{name}'"
    by_tag = f"tags.{tagged[0]} = '{tagged[1]}'" if tagged else ""
    try:
        query = " AND ".join(filter(None, (by_name, by_tag)))
        found = list(every_page(client.search_model_versions, query, max_results=1000))
    except Exception as error:
        if not tagged or error_code(error) != "INVALID_PARAMETER_VALUE":
            raise
        found = list(every_page(client.search_model_versions, by_name, max_results=1000))
    versions = (_version(entity, aliases) for entity in found if entity.name == name)
    return sorted(
        (version for version in versions if not tagged or version.tags.get(tagged[0]) == tagged[1]),
        key=lambda version: version.number,
    )


def is_deleted(client: "MlflowClient", version: Version) -> bool:
    try:
        client.get_model_version(version.name, str(version.number))
    except Exception as error:
        if error_code(error) != "RESOURCE_DOES_NOT_EXIST":
            raise
        return True
    return False


def numbered(versions: list[Version], name: str, number: int | str) -> Version:
    for version in versions:
        if str(version.number) == str(number).removeprefix("v"):
            return version
    known = ", ".join(str(version.number) for version in versions) or "none"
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


def check_model_name(name: str) -> None:
    if not isinstance(name, str) or not name.strip(". ") or name.startswith(".."):
        raise ArgumentError(f"{name!r} cannot name a model. Use a name such as 'cartpole-ppo'.")
    if set(name) & set("/:@?#\0\t\r\n") or len(name) > 250:
        raise ArgumentError(
            f"{name!r} cannot name a model: a models:/ URI has no room for any of / : @ ? # or "
            f"for more than 250 characters. Use {safe_model_name(name)!r}."
        )
