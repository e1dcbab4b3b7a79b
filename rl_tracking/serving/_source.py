"""Where a follower learns who holds its stage, and gets that version's files."""

import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Protocol

from pydantic import Field, StrictStr

from rl_tracking.errors import NotFoundError, RLTrackingError
from rl_tracking.policy import ModuleChoice, check_module
from rl_tracking.registry import (
    Version,
    alias_for,
    download_version,
    find_version,
    holder_of,
    moves_of,
    read_versions,
    required_holder,
)
from rl_tracking.store import Client, absolute_uri, connect, probe_server
from rl_tracking.utils.text import error_text
from rl_tracking.utils.validation import Number, checked

Call = tuple[Any, Any, Any]  # The obs, reward and info of a real step

_Name = Annotated[StrictStr, Field(min_length=1), "give a registered model's name"]
_Seconds = Annotated[Number, Field(gt=0, le=1e6), "give the seconds between two looks, above 0"]


@dataclass(frozen=True)
class Following:
    """What to follow, and how. It means the same in another folder or process."""

    name: str
    stage: str
    every: float
    module: ModuleChoice
    tracking_uri: str
    registry_uri: str | None

    @classmethod
    def of(
        cls,
        name: str,
        stage: str,
        every: float,
        module: ModuleChoice,
        tracking_uri: str | None,
        registry_uri: str | None,
    ) -> "Following":
        import mlflow

        alias_for(stage)
        check_module(module)
        if (
            not (tracking_uri or registry_uri)
            and mlflow.get_registry_uri() != mlflow.get_tracking_uri()
        ):
            registry_uri = mlflow.get_registry_uri()
        registry_uri = registry_uri or os.environ.get("MLFLOW_REGISTRY_URI")
        return cls(
            name=checked("name", name, _Name),
            stage=stage,
            every=checked("every", every, _Seconds),
            module=module,
            tracking_uri=absolute_uri(str(tracking_uri or mlflow.get_tracking_uri())),
            registry_uri=absolute_uri(str(registry_uri)) if registry_uri else None,
        )

    def __str__(self) -> str:
        return f"{self.stage} of {self.name!r}"


class VersionId(NamedTuple):
    """A model that is deleted and made again repeats its numbers, so the time counts too."""

    number: int
    created_ms: int


class Look(NamedTuple):
    """Who holds the stage, and what is in the way of knowing that."""

    holder: VersionId | None
    problem: str | None = None


class Source(Protocol):
    def first(self) -> VersionId:
        """The version to begin with."""

    def look(self, in_use: list[VersionId]) -> Look:
        """The follower says which versions it has, with the one that begins episodes first."""

    def fetch(self, version: VersionId, folder: Path) -> Path:
        """The model folder of a version that has held the stage."""

    def calls_to_try(self, own: list[Call]) -> list[Call]:
        """What to try a new version on, given the follower's own latest calls."""


class Registry:
    """The source that asks MLflow."""

    def __init__(self, following: Following) -> None:
        self._following = following
        self._holders: set[VersionId] = set()  # MLflow's UI moves an alias without a record.

    @cached_property
    def _client(self) -> Client:
        return connect(self._following.tracking_uri, self._following.registry_uri)

    def _answering(self) -> Client:
        """MLflow would retry a dead server for minutes, and be slow to notice its return."""
        probe_server(self._client.registry_uri)
        return self._client

    def first(self) -> VersionId:
        name, stage = self._following.name, self._following.stage
        return self._noted(required_holder(self._answering(), name, stage))

    def look(self, in_use: list[VersionId]) -> Look:
        self._holders.update(in_use)  # Replicas outlive a keeper that an update restarts.
        try:
            holder = holder_of(self._answering(), self._following.name, self._following.stage)
        except Exception as error:  # A store's driver or plugin may raise anything.
            return Look(None, error_text(error, plain=RLTrackingError))
        return Look(self._noted(holder)) if holder else Look(None, "No version holds the stage.")

    def _noted(self, holder: Version) -> VersionId:
        version = VersionId(holder.number, holder.created_ms)
        self._holders.add(version)
        return version

    def fetch(self, version: VersionId, folder: Path) -> Path:
        """A client's state can name any version, whose code would run. So that is checked."""
        client = self._answering()
        found = find_version(client, self._following.name, version.number)
        if not (found and found.created_ms == version.created_ms and self._has_held(version)):
            raise NotFoundError(
                f"Version {version.number} has been deleted, or never held {self._following}."
            )
        return download_version(client, found, folder)

    def calls_to_try(self, own: list[Call]) -> list[Call]:
        return own

    def _has_held(self, version: VersionId) -> bool:
        if version in self._holders or self.look([]).holder == version:
            return True
        moves = moves_of(read_versions(self._client, self._following.name), self._following.stage)
        return any(version.number in (move.version, move.previous) for move in moves)
