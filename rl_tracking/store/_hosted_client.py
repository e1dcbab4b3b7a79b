"""The client for a hosted MLflow. It fits names and lengths to the host's rules."""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from rl_tracking.errors import ArgumentError
from rl_tracking.store import _mlflow_internals as internals
from rl_tracking.store._client import Client
from rl_tracking.store._errors import INVALID, MissingError, RejectedError
from rl_tracking.utils.text import digest, shortened

_HEAD = re.compile(r"(.*)~([0-9a-f]{6})", re.DOTALL)
_PIECE = re.compile(r"(.+)__[0-9a-f]{6}_\d+")


class HostedClient(Client):
    """A client that callers use as they would a plain MLflow's."""

    @cached_property
    def _home_folder(self) -> str:
        user = self.request("who_am_i", internals.databricks_user, self.tracking_uri)
        return f"/Users/{user}" if user else "/Shared"

    def _experiment_name(self, name: str) -> str:
        name = self.host.experiment_name(name)
        lacks_folder = self.host.has_experiment_paths and not name.startswith("/")
        return f"{self._home_folder}/{name}" if lacks_folder else name

    def get_experiment_by_name(self, name: str) -> Any:
        return self._mlflow.get_experiment_by_name(self._experiment_name(name))

    def create_experiment(self, name: str, *args: Any, **kwargs: Any) -> Any:
        path = self._experiment_name(name)
        try:
            created = self._mlflow.create_experiment(path, *args, **kwargs)
        except RejectedError as error:
            lacks_folder = isinstance(error, MissingError) or error.error_code == INVALID
            if not (self.host.has_experiment_paths and lacks_folder):
                raise
            raise ArgumentError(
                f"The experiment {name!r} cannot be made ({error}). Create its folder, or pass "
                "another experiment_name (--experiment)."
            ) from error
        if path.startswith("/Shared/") and path != name:
            self.notices.warn(
                f"{self.host.name} does not say who you are, so the experiment is {path}, which "
                "all of its users see. To choose, pass experiment_name='/Users/YOU/NAME' "
                "(--experiment)."
            )
        return created

    def log_batch(
        self,
        run_id: str,
        metrics: Sequence[Any] = (),
        params: Sequence[Any] = (),
        tags: Sequence[Any] = (),
        **kwargs: Any,
    ) -> Any:
        from mlflow.entities import Param, RunTag

        params = [Param(p.key, self._fitted(p, self.host.longest_param)) for p in params]
        tags = [RunTag(tag.key, self._fitted(tag, self.host.longest_tag)) for tag in tags]
        return self._mlflow.log_batch(run_id, metrics, params, tags, **kwargs)

    def _fitted(self, entry: Any, longest: int) -> str:
        if len(entry.value) > longest:
            self.notices.warn(
                f"{self.host.name} takes {longest:,} characters for {entry.key!r}, so that and "
                "other long params and tags lose their middle. A run's config.json and error.txt "
                "are whole.",
                "shortened",
            )
        return shortened(entry.value, longest)

    def _stored(self, tags: Mapping[str, Any]) -> dict[str, str]:
        longest = self.host.registry.longest_tag
        if longest is None:
            return dict(tags)
        parts = (split_tag(tag, str(value), longest) for tag, value in tags.items())
        return {tag: value for part in parts for tag, value in part.items()}

    def _read(self, version: Any) -> Any:
        if self.host.registry.longest_tag and isinstance(version.tags, dict):
            whole = joined(version.tags)
            version.tags.clear()
            version.tags.update(whole)
        return version

    def create_model_version(
        self, name: str, source: str, run_id: str | None = None, tags: Any = None, **kwargs: Any
    ) -> Any:
        stored = self._stored(tags or {})
        return self._read(self._mlflow.create_model_version(name, source, run_id, stored, **kwargs))

    def get_model_version(self, name: str, version: str) -> Any:
        return self._read(self._mlflow.get_model_version(name, version))

    def get_model_version_by_alias(self, name: str, alias: str) -> Any:
        return self._read(self._mlflow.get_model_version_by_alias(name, alias))

    def search_model_versions(self, *args: Any, **kwargs: Any) -> Any:
        page = self._mlflow.search_model_versions(*args, **kwargs)
        for version in page:
            self._read(version)
        return page

    def set_model_version_tag(self, name: str, version: str, key: str, value: str) -> None:
        stored = self._stored({key: value})
        for tag, text in stored.items():
            self._mlflow.set_model_version_tag(name, version, tag, text)
        if len(stored) > 1:
            self._delete_pieces(name, version, key, stored)

    def delete_model_version_tag(self, name: str, version: str, key: str) -> None:
        self._mlflow.delete_model_version_tag(name, version, key)
        if self.host.registry.longest_tag:
            self._delete_pieces(name, version, key, {})

    def _delete_pieces(self, name: str, version: str, key: str, kept: Mapping[str, str]) -> None:
        stored = self._mlflow.get_model_version(name, version).tags
        for piece in _pieces_of(_plain_name(key), stored) - kept.keys():
            self._mlflow.delete_model_version_tag(name, version, piece)


def _plain_name(tag: str) -> str:
    return re.sub(r"[.,=/:-]", "_", tag).strip()


def split_tag(tag: str, value: str, longest: int) -> dict[str, str]:
    """The tags that store one, in the order of writing. No value has a space at either end.

    A long value is cut into pieces. The tag keeps the first, and ends with a hash that names the
    others. So writing the tag last replaces the whole value at once.
    """
    tag, value = _plain_name(tag), value.strip()
    if len(value) <= longest:
        return {tag: value}
    size, key = longest - 7, digest(value)
    first, *rest = (value[start : start + size] for start in range(0, len(value), size))
    pieces = {f"{tag}__{key}_{index}": f"~{text}~" for index, text in enumerate(rest)}
    return pieces | {tag: f"{first}~{key}"}


def _pieces_of(tag: str, stored: Mapping[str, str]) -> set[str]:
    return {name for name in stored if (piece := _PIECE.fullmatch(name)) and piece[1] == tag}


def joined(stored: Mapping[str, str]) -> dict[str, str]:
    tags = {tag: value for tag, value in stored.items() if not _PIECE.fullmatch(tag)}
    for tag, value in tags.items():
        if head := _HEAD.fullmatch(value):
            names = (f"{tag}__{head[2]}_{index}" for index in range(len(stored)))
            if rest := [stored[name][1:-1] for name in names if name in stored]:
                tags[tag] = "".join([head[1], *rest])
    return tags
