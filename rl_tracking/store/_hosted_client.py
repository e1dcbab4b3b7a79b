"""The MlflowClient for a hosted MLflow. It fits names and lengths to the host's rules."""

import inspect
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from mlflow.entities import Param, RunTag
from mlflow.utils.databricks_utils import get_databricks_host_creds
from mlflow.utils.rest_utils import http_request, verify_rest_response

from rl_tracking.errors import ArgumentError
from rl_tracking.store._errors import is_missing
from rl_tracking.store._global_uris import lending_uris
from rl_tracking.store._hosts import Host, host_of
from rl_tracking.store._long_tags import joined, pieces_of, plain_name, split_tag
from rl_tracking.store._own_client import SelfContainedClient
from rl_tracking.utils.text import shortened

_WHO_AM_I = "/api/2.0/preview/scim/v2/Me"


class HostedClient(SelfContainedClient):
    """A client that callers use as they would a plain MLflow's."""

    def __getattribute__(self, name: str) -> Any:
        member = super().__getattribute__(name)
        if name.startswith("_") or not inspect.ismethod(member):
            return member
        return lending_uris(self)(member)

    @cached_property
    def _host(self) -> Host:
        return host_of(self)

    @cached_property
    def _home_folder(self) -> str | None:
        """The user's folder in a Databricks workspace. None if it will not tell."""
        reply = http_request(get_databricks_host_creds(self.tracking_uri), _WHO_AM_I, "GET")
        # Databricks' client turns a 404 that has no code into a 500, and quotes it.
        if reply.status_code in (400, 403, 404) or "< 404 " in reply.text:
            return None
        user = verify_rest_response(reply, _WHO_AM_I).json().get("userName")
        return f"/Users/{user}" if user else None

    def _experiment_name(self, name: str) -> str:
        name = self._host.experiment_name(name)
        lacks_folder = self._host.has_experiment_paths and not name.startswith("/")
        return f"{self._home_folder or '/Shared'}/{name}" if lacks_folder else name

    def get_experiment_by_name(self, name: str) -> Any:
        return super().get_experiment_by_name(self._experiment_name(name))

    def create_experiment(self, name: str, *args: Any, **kwargs: Any) -> Any:
        try:
            created = super().create_experiment(
                path := self._experiment_name(name), *args, **kwargs
            )
        except Exception as error:
            if not (self._host.has_experiment_paths and is_missing(error)):
                raise
            raise ArgumentError(
                f"The experiment {name!r} cannot be made ({error}). Create its folder, or pass "
                "another experiment_name (--experiment)."
            ) from error
        if path.startswith("/Shared/") and path != name:
            self.notices.warn(
                f"{self._host.name} does not say who you are, so the experiment is {path}, which "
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
        params = [Param(p.key, self._fitted(p, self._host.longest_param)) for p in params]
        tags = [RunTag(tag.key, self._fitted(tag, self._host.longest_tag)) for tag in tags]
        return super().log_batch(run_id, metrics, params, tags, **kwargs)

    def _fitted(self, entry: Any, longest: int) -> str:
        if len(entry.value) > longest:
            self.notices.warn(
                f"{self._host.name} takes {longest:,} characters for {entry.key!r}, so that and "
                "other long params and tags lose their middle. A run's config.json and error.txt "
                "are whole.",
                "shortened",
            )
        return shortened(entry.value, longest)

    def _stored(self, tags: Mapping[str, Any]) -> dict[str, str]:
        if (longest := self._host.registry.longest_tag) is None:
            return dict(tags)
        parts = (split_tag(tag, str(value), longest) for tag, value in tags.items())
        return {tag: value for part in parts for tag, value in part.items()}

    def _read(self, version: Any) -> Any:
        if self._host.registry.longest_tag and isinstance(tags := version.tags, dict):
            whole = joined(tags)
            tags.clear()
            tags.update(whole)
        return version

    def create_model_version(
        self, name: str, source: str, run_id: str | None = None, tags: Any = None, **kwargs: Any
    ) -> Any:
        stored = self._stored(tags or {})
        return self._read(super().create_model_version(name, source, run_id, stored, **kwargs))

    def get_model_version(self, name: str, version: str) -> Any:
        return self._read(super().get_model_version(name, version))

    def get_model_version_by_alias(self, name: str, alias: str) -> Any:
        return self._read(super().get_model_version_by_alias(name, alias))

    def search_model_versions(self, *args: Any, **kwargs: Any) -> Any:
        page = super().search_model_versions(*args, **kwargs)
        for version in page:
            self._read(version)
        return page

    def set_model_version_tag(self, name: str, version: str, key: str, value: str) -> None:
        stored = self._stored({key: value})
        for tag, text in stored.items():
            super().set_model_version_tag(name, version, tag, text)
        if len(stored) > 1:
            self._delete_pieces(name, version, key, stored)

    def delete_model_version_tag(self, name: str, version: str, key: str) -> None:
        super().delete_model_version_tag(name, version, key)
        if self._host.registry.longest_tag:
            self._delete_pieces(name, version, key, {})

    def _delete_pieces(self, name: str, version: str, key: str, kept: Mapping[str, str]) -> None:
        stored = super().get_model_version(name, version).tags
        for piece in pieces_of(plain_name(key), stored) - kept.keys():
            super().delete_model_version_tag(name, version, piece)
