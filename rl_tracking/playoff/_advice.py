"""What a sweep says about a playoff that has no verdict: why, and how to finish it later."""

import json
from collections.abc import Mapping
from typing import Any

from rl_tracking import evaluation
from rl_tracking._secrets import MASK
from rl_tracking.delivery import shell_command
from rl_tracking.packing import is_registered_here
from rl_tracking.playoff._lines import flags_of
from rl_tracking.playoff._plan import Plan
from rl_tracking.playoff._running import Ending
from rl_tracking.results import PlainConfig
from rl_tracking.tracker import TrackingOptions

_TERMS_WITH_FLAGS = ("metric", "mode", "max_episode_steps", "batch_size", "module", "opponent")


def why_no_playoff(ending: Ending, status: str, plan: Plan, options: TrackingOptions) -> str | None:
    """The line for a playoff that was planned. None if it has a verdict, or is no news."""
    is_playable = ending.top.shortlist and ending.top.shortlist.is_playable
    if ending.verdict or not (is_playable or plan.is_asked_for):
        return None
    if ending.top.best_score is None:
        return None  # A warning has said why nothing is registered.
    reason = {"KILLED": "training was interrupted", "FAILED": "training failed"}.get(status)
    line = (
        f"The playoff{f' of {ending.model!r}' if ending.model else ''} has no verdict: "
        f"{reason or ending.failure}. Training scores decide, so the provisional choice stands."
    )
    if not is_playable:
        return line
    if reason and plan.can_be_restored and plan.shortlists:
        line += f" Tuner.restore goes on with the shortlist in {plan.shortlists.folder}."
    how = _how_to_finish(ending, plan.terms, options)
    return f"{line} To finish it later with the registered versions, {how}"


def _how_to_finish(ending: Ending, terms: evaluation.PlayoffTerms, options: TrackingOptions) -> str:
    """A command that plays by the same rules, or what to do where no command can."""
    source = f"models:/{ending.model or 'NAME'}"
    opponent, module = terms.options.get("opponent"), terms.options.get("module")
    is_text = isinstance(opponent or "", str) and isinstance(module or "", str)
    if callable(terms.env) or terms.options.get("episode_metrics") or not is_text:
        return f"give {source!r} and confirm's keywords to select_best, and promote its winner."
    values = {name: terms.options.get(name) for name in _TERMS_WITH_FLAGS}
    if ending.lacks_a_metric:
        values |= {"metric": "return", "mode": None}
    env_config = _json_of(ending.env_config or terms.options.get("env_config"))
    values |= {"env": terms.env, "env_config": env_config, "promote": options.stage}
    arguments = ["evaluate", source, "--budget", str(terms.budget), "--publish"]
    if terms.matches or (
        terms.matches is None
        and ending.top.is_contest
        and not any(map(values.get, ("metric", "mode", "opponent")))
    ):
        arguments = ["rate", source, "--publish"]
    arguments += [] if terms.options.get("deterministic", True) else ["--sample"]
    arguments += flags_of(values | options.plain_uris)
    env = terms.env or ending.top.ranking.env
    is_packed = options.save_code and not terms.env
    if isinstance(env, str) and not is_packed and is_registered_here(env):
        return f"register {env!r} and then run: from rl_tracking.cli import main; main({arguments})"
    return f"run: {shell_command(*arguments)}"


def _json_of(env_config: Mapping[Any, Any] | None) -> str | None:
    """The config that every version is to play, if a command line can hold it."""
    plain = PlainConfig(env_config or {}).data
    text = json.dumps(plain)
    is_exact = plain and MASK not in text and len(text) < 300 and repr(plain) == repr(env_config)
    return text if is_exact else None
