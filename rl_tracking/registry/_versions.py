"""Model versions, read from the registry with their aliases and scores."""

import difflib
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING, Any

from rl_tracking.errors import NotFoundError
from rl_tracking.registry._folded_tags import unfolded
from rl_tracking.scores import Evidence, Score
from rl_tracking.store import Feature, attempting, error_code, every_page, supports

if TYPE_CHECKING:
    from mlflow import MlflowClient

KEEP_TAG = "rl_tracking_keep"
_MISSING = ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE")
_NEWEST = 10


@dataclass(frozen=True)
class Version:
    """One version of a registered model."""

    name: str
    number: int
    tags: Mapping[str, str]
    source: str
    run_id: str | None
    stage: str | None  # The legacy stage; the aliases are the truth.
    aliases: tuple[str, ...]
    created_ms: int = 0
    description: str = ""

    @property
    def is_copy(self) -> bool:
        """Whether `copy_model_version` made it, with the tags and the files of its original."""
        return self.source.startswith("models:/")

    @property
    def uri(self) -> str:
        return f"models:/{self.name}/{self.number}"

    @cached_property
    def evidence(self) -> Evidence:
        return Evidence(self.tags)

    @property
    def tagged_score(self) -> Score | None:
        return self.evidence.trained

    @property
    def score(self) -> float | None:
        return self.tagged_score.value if self.tagged_score else None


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
        tags=unfolded(entity.tags),
        source=entity.source,
        run_id=entity.run_id or None,
        stage=None if entity.current_stage in (None, "", "None") else entity.current_stage,
        aliases=tuple(sorted(entity.aliases if aliases is None else aliases)),
        created_ms=entity.creation_timestamp or 0,
        description=entity.description or "",
    )


def _query(name: str, by_tag: str = "") -> str:
    # Filters cannot escape a quote, so an awkward name is matched in the reply instead.
    by_name = "" if set(name) & set("'\"\\") else f"name = '{name}'"
    return " AND ".join(filter(None, (by_name, by_tag)))


def search_entities(
    client: "MlflowClient",
    query: str,
    narrower: str | None = None,
    needs: Feature = Feature.TAG_FILTERS,
    limit: int | None = None,
) -> list[Any]:
    """MLflow's versions for the `narrower` query if the store has what it needs, else `query`."""

    def search(text: str) -> list[Any]:
        found = every_page(client.search_model_versions, text, max_results=limit or 1000)
        return list(islice(found, limit))

    if narrower and supports(client, needs):
        with attempting(client, needs):
            return search(narrower)
    return search(query)


def search_versions(
    client: "MlflowClient", name: str, tagged: tuple[str, str] | None = None
) -> list[Version]:
    """A model's versions without their aliases, oldest first.

    `tagged` is one of our tags and its hexadecimal value. Copies that inherited it are left out.
    """
    by_tag = tagged and _query(name, f"tags.{tagged[0]} = '{tagged[1]}'")
    found = search_entities(client, _query(name), by_tag, Feature.TAG_FILTERS)
    versions = [version_from(entity, ()) for entity in found if entity.name == name]
    if tagged:
        versions = [v for v in versions if v.tags.get(tagged[0]) == tagged[1] and not v.is_copy]
    return sorted(versions, key=lambda version: version.number)


def read_versions(
    client: "MlflowClient", name: str, tagged: tuple[str, str] | None = None
) -> list[Version]:
    """A model's versions with their aliases, oldest first. A missing model is an error."""
    return versions_of_model(client, registered_model(client, name), tagged)


def versions_of_model(
    client: "MlflowClient", model: Any, tagged: tuple[str, str] | None = None
) -> list[Version]:
    name, aliases = model.name, sorted(model.aliases.items())
    return [
        replace(version, aliases=tuple(a for a, held in aliases if int(held) == version.number))
        for version in search_versions(client, name, tagged)
    ]


def newest_with_tag(client: "MlflowClient", name: str, tag: str) -> list[Version]:
    """The few versions with this tag that changed last, without their aliases."""
    found = search_entities(client, _query(name), _query(name, f"tags.{tag} != ''"), limit=_NEWEST)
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
