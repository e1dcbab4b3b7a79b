"""What a policy must show, from a command's options and from a team's YAML file."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

import click

from rl_tracking.cli._common import FILE, given_options, option_group
from rl_tracking.errors import ArgumentError

GATE_KEYS = ("margin", "episodes", "confidence", "bounds", "seed")
_USUAL = "baselines, scenarios, aggregate, require, info_keys and episodes"


def _by_name(example: str, read: Callable[[str], Any] = str) -> Callable[..., Any]:
    """A callback that makes a dict of an option's repeats."""
    fix = f"give it as in {example}."

    def parse(_: Any, __: Any, texts: tuple[str, ...]) -> dict[str, Any] | None:
        named = {}
        for text in texts:
            match = re.fullmatch("(.+?)=(.*)", text, re.DOTALL)
            if not match:
                raise click.BadParameter(fix)
            name = match[1].strip()
            if name in named:
                raise click.BadParameter(f"{name!r} is given twice. Keep one.")
            try:
                named[name] = read(match[2].strip())
            except ValueError:
                raise click.BadParameter(fix) from None
        return named or None

    return parse


def _limits(_: Any, __: Any, texts: tuple[str, ...]) -> dict[str, list[str]] | None:
    require: dict[str, list[str]] = {}
    for text in texts:
        match = re.fullmatch("([^<>≤≥=]+)=?([<>≤≥].*)", text)
        if not match:
            raise click.BadParameter("give it as in 'violations <= 2', in quotes.")
        require.setdefault(match[1].strip(), []).append(match[2])
    return require or None


terms_options = option_group(
    click.option(
        "--terms",
        "terms_file",
        type=FILE,
        help="A YAML file of keywords, such as scenarios and require. Options add to it.",
    ),
    click.option(
        "--baseline",
        "baselines",
        metavar="NAME=WHO",
        multiple=True,
        callback=_by_name("rule=my_module:my_function"),
        help="Who else plays: random, MODULE:NAME or a model URI. Repeatable.",
    ),
    click.option(
        "--scenario",
        "scenarios",
        metavar="NAME=JSON",
        multiple=True,
        callback=_by_name("""'storm={"wind": 20}', or 'calm={}'""", json.loads),
        help="Changes to the env's config, which every seed is played with. Repeatable.",
    ),
    click.option(
        "--aggregate",
        type=click.Choice(["mean", "worst"]),
        help="Rank by the scenarios' mean, or by the worst one. [default: mean]",
    ),
    click.option(
        "--require",
        metavar="LIMIT",
        multiple=True,
        callback=_limits,
        help="A limit on a metric's mean, such as 'violations <= 2'. Repeatable.",
    ),
    click.option(
        "--info-key",
        "info_keys",
        metavar="KEY=HOW",
        multiple=True,
        callback=_by_name("violations=sum"),
        help="A metric from the env's info: its sum, last, mean, max or min. Repeatable.",
    ),
    click.option(
        "--episode-metric",
        "episode_metrics",
        metavar="NAME=FUNCTION",
        multiple=True,
        callback=_by_name("waste=my_module:my_function"),
        help="A metric from a function of the episode, as MODULE:NAME. Repeatable.",
    ),
)


def over(terms: Mapping[str, Any], options: Mapping[str, Any]) -> dict[str, Any]:
    """A command's options over a file's terms. Two dicts are joined, and all limits hold."""
    from rl_tracking.scores import joint_require

    both = {**options, **terms}
    for name, value in given_options(options).items():
        are_dicts = isinstance(value, dict) and isinstance(terms.get(name), dict)
        both[name] = terms[name] | value if are_dicts else value
    if terms.get("require"):
        both["require"] = joint_require(terms["require"], options.get("require"))
    return both


def read_terms(file: Path | None) -> dict[str, Any]:
    """The keywords in a file. A mistake names the file, the key and the fix."""
    if file is None:
        return {}
    from rl_tracking.cli._yaml import read_yaml
    from rl_tracking.evaluation import EvaluationOptions, GateTerms
    from rl_tracking.utils.validation import did_you_mean

    try:
        terms = read_yaml(file.expanduser())
        if not (isinstance(terms, dict) and terms):
            raise ArgumentError(
                "it has no keys. Write one key to a line, as in: require: {violations: '<= 2'}"
            )
        terms = {str(key): value for key, value in terms.items()}
        others = ("env", "budget", *GATE_KEYS)
        options = {key: value for key, value in terms.items() if key not in others}
        known = [each.name for each in fields(EvaluationOptions)]
        for key in options.keys() - known:
            hint = did_you_mean(key, [*known, *others]) or f"The usual keys are {_USUAL}."
            raise ArgumentError(f"Unknown key {key!r}. {hint}")
        for key in (key for key, value in terms.items() if value is None):
            raise ArgumentError(f"{key} is empty. Indent what belongs to it, or take it out.")
        EvaluationOptions.of(**options | {"metric": None})  # A version may bring that metric.
        GateTerms.of(**{key: terms.get(key) for key in GATE_KEYS if key != "episodes"})
    except ArgumentError as error:
        raise ArgumentError(f"{file}: {error}") from None
    return terms
