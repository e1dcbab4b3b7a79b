"""The options that the callback, `start_run` and `import` share, checked when they are given."""

import inspect
import os
import uuid
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from pydantic import BeforeValidator, Field, StrictStr

from rl_tracking.errors import ArgumentError
from rl_tracking.packing import SaveCode, checked_code_paths
from rl_tracking.registry import alias_for, check_model_name
from rl_tracking.results import PlainConfig, key_text, param_text, safe_key
from rl_tracking.scores import DEFAULT_MODE, Require, joint_require
from rl_tracking.store import check_uri
from rl_tracking.utils.secrets import MASK, masked_uri, remember
from rl_tracking.utils.validation import Number, Whole, checked, checked_fields, checked_secret_keys

# Tune pickles callbacks to disk, so options hold only a handle to their secrets. A copy in this
# process finds them here; a restore in another process reads MLflow's environment variables.
_SECRETS: dict[str, dict[str, str]] = {}
_NOTIFY: dict[str, str | Callable[..., object]] = {}  # A function may hold a webhook's URL too.
NOTIFY_VARIABLE = "RL_TRACKING_SECRET_NOTIFY"


def _as_folder(given: Any) -> str | None:
    if given is None:
        return None
    folder = Path(given).expanduser().absolute()
    if folder.is_file() or not os.fspath(given).strip() or "\0" in str(folder):
        raise ValueError(given)
    return str(folder)


_Text = Annotated[
    str, BeforeValidator(os.fspath), Field(strict=True, pattern=r"^\s*[^\s\x00][^\x00]*$")
]
_Flag = Annotated[
    bool, BeforeValidator(lambda given: {0: False, 1: True}.get(given)), "give True or False"
]
_Patterns = Annotated[
    tuple[StrictStr, ...] | None,
    BeforeValidator(lambda given: [given] if isinstance(given, str) else given),
    "give a list of glob patterns, such as ['env_runners/*']",
]


@dataclass(frozen=True)
class TrackingOptions:
    """The options of one sweep. Tune pickles them, so a new one needs a default."""

    tracking_uri: Annotated[_Text | None, "give text such as 'http://127.0.0.1:5000'"] = None
    registry_uri: Annotated[_Text | None, "give text such as 'sqlite:///mlflow.db'"] = None
    experiment_name: Annotated[
        _Text | None, Field(max_length=500), "give text of 500 characters at most, or None"
    ] = None
    tags: tuple[tuple[str, str], ...] = ()
    secrets_handle: str | None = None
    save_artifact: _Flag = False
    log_params_on_trial_end: _Flag = False
    metric: Annotated[_Text | None, "give text such as 'env_runners/episode_len_mean'"] = None
    mode: Annotated[Literal["max", "min"] | None, "give 'max' or 'min'"] = None
    task: Annotated[
        _Text | None, Field(max_length=200), "give text of 200 characters at most, such as 'maze-2'"
    ] = None
    model_name: str | None = None
    keep_top_k: Annotated[
        Whole | None, Field(ge=0), "give a whole number; None registers every checkpoint, 0 none"
    ] = 5
    stage: str | None = "Staging"
    confirm: Annotated[
        Literal["auto"] | dict[StrictStr, Any] | _Flag,
        Field(union_mode="left_to_right"),
        "give True, False, 'auto', or a dict such as {'budget': 1000, 'timeout': 120}",
    ] = "auto"
    include: _Patterns = None
    exclude: _Patterns = None
    instrument: _Flag = True
    journal_dir: Annotated[
        str | None, BeforeValidator(_as_folder), "give a folder, such as '/scratch/journals'"
    ] = None
    offline: _Flag = False
    drain_timeout: Annotated[
        Number | None, Field(ge=0), "give the most seconds to wait for MLflow at the end, or None"
    ] = None
    save_code: SaveCode = "needed"
    code_paths: tuple[str, ...] = ()
    secrets: tuple[str, ...] = ()
    notify_handle: str | None = None
    require: Require | None = None  # With those in `confirm`

    @classmethod
    def from_pickle(cls, stored: dict[str, Any]) -> "TrackingOptions":
        """Stored options. Those without `task` have "max" for a mode that was not given."""
        was_default = "task" not in stored and stored.get("mode") == DEFAULT_MODE
        return cls(**stored | {"mode": None} if was_default else stored)

    @property
    def logins(self) -> dict[str, str]:
        """Environment variables with which the sender logs in to MLflow."""
        return _SECRETS.get(self.secrets_handle or "", {})

    @property
    def notify(self) -> str | Callable[..., object] | None:
        if self.notify_handle is None:
            return None
        return _NOTIFY.get(self.notify_handle) or os.environ.get(NOTIFY_VARIABLE)

    @property
    def own_secrets(self) -> dict[str, str]:
        """The logins and the webhook, as environment variables."""
        return self.logins | (
            {NOTIFY_VARIABLE: self.notify} if isinstance(self.notify, str) else {}
        )

    @property
    def plain_uris(self) -> dict[str, str]:
        """The URIs that the user gave, and that have no secret in them."""
        uris = {"tracking_uri": self.tracking_uri, "registry_uri": self.registry_uri}
        return {name: uri for name, uri in uris.items() if uri and MASK not in uri}

    @property
    def has_lost_its_secrets(self) -> bool:
        """Whether the secrets stayed behind in the process that built the callback."""
        return self.secrets_handle is not None and not self.logins


def checked_options(
    *,
    tracking_token: Any = None,
    tags: Any = None,
    code_paths: Any = None,
    notify: Any = None,
    **given: Any,
) -> TrackingOptions:
    """The options that a user gave. A wrong one raises an error that names the fix."""
    others = ["tracking_token", "notify"]
    values = vars(TrackingOptions()) | checked_fields(TrackingOptions, given, others)
    values["notify_handle"] = None if notify is None else _put_notify_away(notify)
    check_uri(values["tracking_uri"])
    check_uri(values["registry_uri"])
    if values["model_name"] is not None:
        check_model_name(values["model_name"])
    if values["stage"] is not None:
        alias_for(values["stage"])
    checked("tags", tags, Annotated[Mapping[Any, Any] | None, "give a dict, or None"])
    values["secrets"] = checked_secret_keys(values["secrets"])
    plain_tags = PlainConfig(tags or {}, keys=values["secrets"]).data.items()
    values["tags"] = tuple((safe_key(key_text(k)), param_text(v)) for k, v in plain_tags)
    confirm = values["confirm"] if isinstance(values["confirm"], Mapping) else {}
    values["require"] = joint_require(values["require"], confirm.get("require"))
    values["code_paths"] = checked_code_paths(code_paths)
    values["secrets_handle"] = _put_secrets_away(values, tracking_token)
    return TrackingOptions(**values)


def _is_webhook(text: str) -> bool:
    with suppress(ValueError):
        parts = urlsplit(text)
        is_plain = text.isascii() and text.isprintable() and " " not in text
        return (
            is_plain
            and parts.scheme in ("http", "https")
            and bool(parts.hostname)
            and parts.port != 0
        )
    return False


def _put_notify_away(notify: Any) -> str:
    if isinstance(notify, str):
        notify = notify.strip()  # As it is read from a file
    is_valid = _is_webhook(notify) if isinstance(notify, str) else callable(notify)
    if not is_valid or inspect.iscoroutinefunction(notify):
        raise ArgumentError(
            "notify is not valid: give a webhook's URL that begins with https:// or http://, or a "
            "plain function that takes one notice."
        )
    if isinstance(notify, str):
        remember({notify: NOTIFY_VARIABLE})
    handle = uuid.uuid4().hex
    _NOTIFY[handle] = notify
    return handle


def _put_secrets_away(values: dict[str, Any], token: Any) -> str | None:
    if token is not None and not isinstance(token, str):
        raise ArgumentError("tracking_token is not valid: give the token as text, or None.")
    secrets = {"MLFLOW_TRACKING_TOKEN": token} if token else {}
    for name in ("tracking_uri", "registry_uri"):
        uri = values[name]
        if uri and masked_uri(uri) != uri:
            secrets[f"MLFLOW_{name.upper()}"], values[name] = uri, masked_uri(uri)
    if not secrets:
        return None
    handle = uuid.uuid4().hex
    _SECRETS[handle] = secrets
    return handle
