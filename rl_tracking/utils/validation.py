"""Checking arguments against annotated types, with errors that name the fix."""

import difflib
import operator
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from numbers import Real
from typing import Annotated, Any, get_type_hints

from pydantic import BeforeValidator, TypeAdapter

from rl_tracking.errors import ArgumentError
from rl_tracking.utils.secrets import looks_like_a_key, masked, words_of

_TYPO = 0.75  # One wrong letter in four
# Pydantic alone would take True, 2.0 and "2" as well. A NumPy integer passes.
Whole = Annotated[int, BeforeValidator(lambda n: None if type(n) is bool else operator.index(n))]
Number = Annotated[float, BeforeValidator(lambda n: float(n) if isinstance(n, Real) else None)]


def checked_secret_keys(given: Any) -> tuple[str, ...]:
    """The option `secrets`. Its error quotes nothing, since that may be a secret."""
    keys = [given] if isinstance(given, str) else given or []
    is_a_list = isinstance(keys, list | tuple | set | frozenset)
    if is_a_list and all(
        isinstance(k, str) and words_of(k) and not looks_like_a_key(k) for k in keys
    ):
        return tuple(sorted(keys))
    raise ArgumentError(
        "secrets is not valid: give the names of the config's keys or of environment variables, "
        "and not their values, as in secrets=['account']."
    )


def checked(name: str, value: Any, kind: Any) -> Any:
    """The value as `kind`, an Annotated type whose last part is text that names the fix.

    In that text, `{name}` stands for the argument's name.
    """
    try:
        return TypeAdapter(kind).validate_python(value)
    except (ValueError, TypeError):
        fix = kind.__metadata__[-1].replace("{name}", name)
        raise ArgumentError(f"{name}={masked(repr(value))} is not valid: {fix}.") from None


def checked_fields(
    options: type, given: Mapping[str, Any], others: Sequence[str] = ()
) -> dict[str, Any]:
    """The given values for the fields of a dataclass, each checked if its type is Annotated.

    `others` are options that the caller takes itself, and that a typo may have meant.
    """
    kinds = _fields(options)
    for name in sorted(given.keys() - kinds.keys()):
        hint = did_you_mean(name, [*kinds, *others])
        raise ArgumentError(f"Unknown option {name!r}. {hint}".rstrip())
    return {
        name: checked(name, value, kinds[name]) if hasattr(kinds[name], "__metadata__") else value
        for name, value in given.items()
    }


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A suggestion if one of the known names is close, and else "". A wrong one misleads.

    A name is close if it differs by a typo, or is the only one that has all the given words.
    """
    by_spelling = {each.lower(): each for each in known if each != name}
    close = difflib.get_close_matches(name.lower(), by_spelling, n=1, cutoff=_TYPO)
    if not close:
        words = set(name.lower().split("_"))
        close = [each for each in by_spelling if words <= set(each.split("_"))]
    return f"Did you mean {by_spelling[close[0]]!r}?" if len(close) == 1 else ""


@cache
def _fields(options: type) -> dict[str, Any]:
    return get_type_hints(options, include_extras=True)
