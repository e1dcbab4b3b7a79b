"""What really differs between trials' params."""

import json
import re
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rl_tracking.report.data._trials import Trial
from rl_tracking.results import leaves, param_text, safe_key
from rl_tracking.scores import names_a_run
from rl_tracking.store import StoreError

if TYPE_CHECKING:
    from mlflow import MlflowClient

UNSET = "default"
# Python writes no number as "007" or "1.10", so those were text.
_NUMBER = re.compile(r"-?(0|[1-9]\d*)(\.0+|\.\d*[1-9])?([eE][+-]?\d{1,3})?")
_MOST_FAILED_READS = 3


def _whole_or_float(text: str) -> float:
    return int(number) if (number := float(text)).is_integer() else number


def _parsed(text: str) -> Any:
    """A param's number or list, with 1.0 as 1. Anything else stays text."""
    if _NUMBER.fullmatch(text) or text.startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(text, parse_float=_whole_or_float)
    return text


def canonical(text: str) -> str:
    """One spelling for all texts of a value."""
    value = _parsed(text)
    return value if isinstance(value, str) else json.dumps(value, sort_keys=True)


def differences(
    settings: Sequence[Mapping[str, str]], searched: Sequence[str]
) -> dict[str, list[str]]:
    """For each param that differs, the searched ones first, its text in each of `settings`."""
    found = {}
    for name in dict.fromkeys([*searched, *sorted({name for each in settings for name in each})]):
        texts = [each.get(name, UNSET) for each in settings]
        spellings: dict[str, str] = {}
        same = {text: spellings.setdefault(canonical(text), text) for text in dict.fromkeys(texts)}
        key = name.rpartition("/")[2]
        values = (None if text in (UNSET, "None") else _parsed(text) for text in same)
        if len(spellings) > 1 and (
            name in searched or not all(names_a_run(key, value) for value in values)
        ):
            found[name] = [same[text] for text in texts]
    return found


def with_defaults(client: "MlflowClient", trials: Sequence[Trial]) -> list[Trial]:
    """The trials, each with its own values of the params that only others have logged."""
    names = {name for trial in trials for name in trial.params}
    configs: dict[Any, dict[str, str]] = {}
    failures = 0
    completed = []
    for trial in trials:
        missing = frozenset(names - trial.params.keys())
        # What a sweep's trials did not log is the same in all, so one config serves them.
        source = trial.run_id if missing & set(trial.searched) else trial.sweep
        key = (source, trial.tags.get("algorithm"), missing)
        if missing and key not in configs and failures < _MOST_FAILED_READS:
            config = _read_config(client, trial.run_id)
            # A reader may have access to metrics alone, and each refusal can be slow.
            failures = failures + 1 if config is None else 0
            configs[key] = {name: text for name, text in (config or {}).items() if name in missing}
        completed.append(replace(trial, defaults=configs.get(key, {})))
    return completed


def _read_config(client: "MlflowClient", run_id: str) -> dict[str, str] | None:
    """A trial's whole config as params, or None if it cannot be read."""
    try:
        with tempfile.TemporaryDirectory(prefix="rl-tracking-") as folder:
            file = Path(client.download_artifacts(run_id, "config.json", folder))
            config = json.loads(file.read_bytes())
    except (OSError, ImportError, ValueError, StoreError):
        return None
    values = dict(leaves(config)) if isinstance(config, dict) else {}
    # Params lack the underscore under which RLlib stores some settings.
    bare = {path.removeprefix("_"): value for path, value in values.items()}
    return {safe_key(path): param_text(value) for path, value in (bare | values).items()}
