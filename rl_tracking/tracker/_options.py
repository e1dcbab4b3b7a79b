"""The options that the callback, `start_run` and `import` share, checked when they are given."""

import difflib
import math
import os
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from rl_tracking._secrets import masked
from rl_tracking.errors import ArgumentError
from rl_tracking.registry import alias_for, check_model_name
from rl_tracking.results import PlainConfig, key_text, param_text, safe_key
from rl_tracking.store import check_uri

# Tune pickles callbacks to disk, so options hold only a handle to their secrets. A copy in this
# process finds them here; a restore in another process reads MLflow's environment variables.
_SECRETS: dict[str, dict[str, str]] = {}


@dataclass(frozen=True)
class TrackingOptions:
    """Pickled with the callback, so a new field needs a default."""

    tracking_uri: str | None = None
    registry_uri: str | None = None
    experiment_name: str | None = None
    tags: tuple[tuple[str, str], ...] = ()
    secrets_handle: str | None = None
    save_artifact: bool = False
    log_params_on_trial_end: bool = False
    metric: str | None = None
    mode: str = "max"
    model_name: str | None = None
    keep_top_k: int | None = 5
    stage: str | None = "Staging"
    include: tuple[str, ...] | None = None
    exclude: tuple[str, ...] | None = None
    instrument: bool = True
    journal_dir: str | None = None
    offline: bool = False
    drain_timeout: float | None = None

    @property
    def secrets(self) -> dict[str, str]:
        """Environment variables for the sender."""
        return _SECRETS.get(self.secrets_handle or "", {})

    @property
    def has_lost_its_secrets(self) -> bool:
        """Whether they stayed behind in the process that built the callback."""
        return self.secrets_handle is not None and not self.secrets


def _require(holds: bool, name: str, value: Any, fix: str) -> None:
    if not holds:
        raise ArgumentError(f"{name}={masked(repr(value))} is not valid: {fix}.")


def _text(name: str, value: Any, example: str) -> str | None:
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    is_text = isinstance(value, str) and bool(value.strip()) and "\0" not in value
    _require(value is None or is_text, name, value, f"give text such as {example!r}, or None")
    return None if value is None else str(value)


def _patterns(name: str, value: Any) -> tuple[str, ...] | None:
    if value is None:
        return None
    patterns = [value] if isinstance(value, str) else value
    is_list = isinstance(patterns, Sequence | set) and all(isinstance(p, str) for p in patterns)
    _require(is_list, name, value, "give a list of glob patterns, such as ['env_runners/*']")
    return tuple(patterns)


def checked_options(
    *, tracking_token: Any = None, tags: Any = None, **given: Any
) -> TrackingOptions:
    values = vars(TrackingOptions()) | given
    known = [*(vars(TrackingOptions()).keys() - {"secrets_handle"}), "tracking_token"]
    for name in given.keys() - set(known):
        nearest = difflib.get_close_matches(name, known, n=1, cutoff=0)[0]
        raise ArgumentError(f"There is no option {name!r}. Did you mean {nearest!r}?")
    for name, example in (
        ("tracking_uri", "http://127.0.0.1:5000"),
        ("registry_uri", "sqlite:///mlflow.db"),
        ("experiment_name", "cartpole"),
        ("metric", "evaluation/env_runners/episode_return_mean"),
        ("journal_dir", "/scratch/journals"),
    ):
        values[name] = _text(name, values[name], example)
    check_uri(values["tracking_uri"])
    check_uri(values["registry_uri"])
    for name in ("save_artifact", "log_params_on_trial_end", "instrument", "offline"):
        _require(values[name] in (True, False), name, values[name], "give True or False")
    for name in ("include", "exclude"):
        values[name] = _patterns(name, values[name])

    experiment, mode = values["experiment_name"], values["mode"]
    _require(len(experiment or "") <= 500, "experiment_name", experiment, "500 characters at most")
    _require(mode in ("max", "min"), "mode", mode, "give 'max' or 'min'")
    keep, timeout = values["keep_top_k"], values["drain_timeout"]
    _require(
        keep is None
        or (isinstance(keep, Integral) and not isinstance(keep, bool) and int(keep) >= 0),
        *("keep_top_k", keep, "give a whole number; None registers every checkpoint, 0 none"),
    )
    values["keep_top_k"] = None if keep is None else int(keep)
    _require(
        timeout is None
        or (isinstance(timeout, Real) and not math.isnan(timeout) and float(timeout) >= 0),
        *("drain_timeout", timeout, "give the most seconds to wait for MLflow at the end, or None"),
    )
    if values["model_name"] is not None:
        check_model_name(values["model_name"])
    if values["stage"] is not None:
        alias_for(values["stage"])
    if values["journal_dir"]:
        folder = Path(values["journal_dir"]).expanduser().absolute()
        _require(not folder.is_file(), "journal_dir", str(folder), "it is a file; give a folder")
        values["journal_dir"] = str(folder)
    _require(tags is None or isinstance(tags, Mapping), "tags", tags, "give a dict, or None")
    plain_tags = PlainConfig(tags or {}).data.items()
    values["tags"] = tuple((safe_key(key_text(k)), param_text(v)) for k, v in plain_tags)
    values["secrets_handle"] = _put_secrets_away(values, tracking_token)
    return TrackingOptions(**values)


def _put_secrets_away(values: dict[str, Any], token: Any) -> str | None:
    if token is not None and not isinstance(token, str):
        raise ArgumentError("tracking_token is not valid: give the token as text, or None.")
    secrets = {"MLFLOW_TRACKING_TOKEN": token} if token else {}
    for name in ("tracking_uri", "registry_uri"):
        if (uri := values[name]) and masked(uri) != uri:
            secrets[f"MLFLOW_{name.upper()}"], values[name] = uri, masked(uri)
    if not secrets:
        return None
    _SECRETS[handle := uuid.uuid4().hex] = secrets
    return handle
