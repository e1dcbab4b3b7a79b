"""Model versions, read from the registry with their aliases and scores."""

import difflib
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from rl_tracking.errors import ArgumentError, NotFoundError
from rl_tracking.registry._folded_tags import unfolded
from rl_tracking.scores import Evidence, Tag
from rl_tracking.store import (
    KEY_TAG,
    Client,
    ForbiddenError,
    MissingError,
    every_page,
    newest_versions_with,
    tagged_aliases,
    versions_named,
    versions_tagged,
)

KEEP_TAG = "rl_tracking_keep"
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

    @property
    def stages_text(self) -> str:
        """Its legacy stage and its other aliases, for a table."""
        legacy = [self.stage] if self.stage else []
        aliases = [alias for alias in self.aliases if alias != (self.stage or "").lower()]
        return ", ".join(legacy + aliases)

    @cached_property
    def evidence(self) -> Evidence:
        holds_stage = bool(self.aliases) or self.stage not in (None, "Archived")
        return Evidence.from_tags(self.tags, holds_stage=holds_stage)

    @property
    def score(self) -> float | None:
        """The value of its score from training."""
        return self.evidence.trained.value if self.evidence.trained else None


def registered_model(client: Client, name: str) -> Any:
    """MLflow's record of a model. A SQL store reads all of its versions for this."""
    if not name:
        raise ArgumentError("Give the name of a model. `rl-tracking list` shows them.")
    if problem := client.why_no_model(name):
        raise problem
    try:
        return client.get_registered_model(name)
    except (MissingError, ForbiddenError) as error:
        is_hidden = isinstance(error, ForbiddenError)
        names = [model.name for model in every_page(client.search_registered_models)]
        if is_hidden and name in names:
            raise
        nearest = difflib.get_close_matches(name, names, n=20, cutoff=0)
        known = f"Registered models: {', '.join(nearest)}" if names else "The registry is empty"
        more = f" and {len(names) - 20} more" if len(names) > 20 else ""
        yours = " that you may see" if is_hidden else ""
        raise NotFoundError(f"There is no model named {name!r}{yours}. {known}{more}.") from None


def version_from(entity: Any, aliases: Iterable[str] | None = None) -> Version:
    aliases = entity.aliases if aliases is None else aliases
    return Version(
        name=entity.name,
        number=int(entity.version),
        tags=unfolded(entity.tags),
        source=entity.source,
        run_id=entity.run_id or None,
        stage=None if entity.current_stage in (None, "", "None") else entity.current_stage,
        aliases=tuple(sorted({*aliases, *tagged_aliases(entity)})),
        created_ms=entity.creation_timestamp or 0,
        description=entity.description or "",
    )


def search_versions(
    client: Client, name: str, tagged: tuple[str, str] | None = None
) -> list[Version]:
    """A model's versions without their aliases, oldest first.

    `tagged` is one of our tags and its hexadecimal value. Copies that inherited it are left out.
    """
    if tagged is None:
        found = versions_named(client, name)
    else:
        found = versions_tagged(client, name, *tagged, is_fixed=tagged[0] in (KEY_TAG, Tag.RANKING))
    versions = (version_from(entity, ()) for entity in found)
    versions = (version for version in versions if not (tagged and version.is_copy))
    return sorted(versions, key=lambda version: version.number)


def read_versions(client: Client, name: str) -> list[Version]:
    """A model's versions with their aliases, oldest first. A missing model is an error."""
    return versions_of_model(client, registered_model(client, name))


def versions_of_model(client: Client, model: Any) -> list[Version]:
    versions = search_versions(client, model.name)
    # An alias that a tag stands in for is out of date if the registry names another holder.
    holders = {alias: v.number for v in versions for alias in v.aliases}
    holders |= {
        alias: v.number
        for v in versions
        if (alias := (v.stage or "").lower()) in holders and alias != "archived"
    }
    holders |= {alias: int(number) for alias, number in model.aliases.items()}
    held = sorted(holders.items())
    return [replace(v, aliases=tuple(a for a, n in held if n == v.number)) for v in versions]


def newest_with_tag(client: Client, name: str, tag: str) -> list[Version]:
    """The few versions with this tag that changed last, without their aliases."""
    return [version_from(each, ()) for each in newest_versions_with(client, name, tag, _NEWEST)]


def find_version(client: Client, name: str, number: int | str) -> Version | None:
    try:
        return version_from(client.get_model_version(name, str(number)))
    except MissingError:
        return None
    except ForbiddenError:
        with suppress(NotFoundError):
            registered_model(client, name)
            raise
        return None


def is_deleted(client: Client, version: Version) -> bool:
    return find_version(client, version.name, version.number) is None


def numbered(client: Client, name: str, number: int | str) -> Version:
    digits = str(number).removeprefix("v")
    if re.fullmatch(r"[0-9]{1,9}", digits) and (version := find_version(client, name, digits)):
        return version
    known = ", ".join(str(version.number) for version in read_versions(client, name)) or "none"
    raise NotFoundError(f"Model {name!r} has no version {number}. Its versions: {known}.")
