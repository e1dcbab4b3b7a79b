"""The public signatures and flags, as plain data."""

import inspect
from dataclasses import fields, is_dataclass

import rl_tracking
from rl_tracking._loop import Run
from rl_tracking.cli import main
from rl_tracking.evaluation._options import EvaluationOptions
from rl_tracking.evaluation._promotion import Promotion
from rl_tracking.registry._holders import Move
from rl_tracking.registry._logging import LoggedModel

ONLY_RETURNED = "Policy", "Leaderboard", "Ratings"  # No user calls their constructors.


def _parameters(function):
    return {
        name: {
            "kind": parameter.kind.name,
            "position": None
            if parameter.kind.name.endswith(("KEYWORD_ONLY", "VAR_KEYWORD"))
            else n,
            "default": "required"
            if parameter.default is parameter.empty
            else repr(parameter.default),
        }
        for n, (name, parameter) in enumerate(inspect.signature(function).parameters.items())
    }


def interface():
    """For each function, method, attribute and command, its parameters."""
    found = {}
    returned = {kind.__name__: kind for kind in (Run, Promotion, Move, LoggedModel)}
    public = {name: getattr(rl_tracking, name) for name in rl_tracking.__all__}
    for name, value in (public | returned).items():
        is_error = inspect.isclass(value) and issubclass(value, Exception)
        is_called = name in public and not is_error and name not in ONLY_RETURNED
        found[name] = _parameters(value) if is_called else {}
        if is_error:
            found |= {f"{name} is a {base.__name__}": {} for base in value.__mro__[1:]}
        elif inspect.isclass(value):
            members = dict.fromkeys(f.name for f in fields(value)) if is_dataclass(value) else {}
            for base in reversed(value.__mro__):
                if base.__module__.startswith("rl_tracking"):
                    members |= vars(base)
            for member, body in members.items():
                if not member.startswith("_"):
                    found[f"{name}.{member}"] = (
                        _parameters(body) if inspect.isfunction(body) else {}
                    )
    found["the options of evaluate_checkpoints"] = {
        name: {"default": parameter["default"]}
        for name, parameter in _parameters(EvaluationOptions).items()
    }
    for name, command in main.commands.items():
        found[f"rl-tracking {name}"] = {
            flag: {
                "kind": parameter.type.name,
                "default": "required" if parameter.required else repr(info["default"]),
            }
            for parameter in command.params
            for info in [parameter.to_info_dict()]
            for flag in [*parameter.opts, *parameter.secondary_opts]
        }
    return found
