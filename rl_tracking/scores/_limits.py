"""A limit on the mean of a metric, as `require` gives it."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rl_tracking.errors import ArgumentError
from rl_tracking.utils.secrets import masked

Require = Mapping[str, str | Sequence[str]]  # By metric, one condition or several

MET, UNDECIDED, BROKEN = "met", "undecided", "broken"
_SIGNS = {"<=": "<=", "≤": "<=", "<": "<", ">=": ">=", "≥": ">=", ">": ">"}
_CONDITION = rf"\s*({'|'.join(_SIGNS)})\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*"


@dataclass(frozen=True)
class Limit:
    """The mean of `metric` must stay on one side of `bound`."""

    metric: str
    sign: str
    bound: float

    @classmethod
    def of(cls, metric: Any, condition: Any) -> "Limit":
        match = isinstance(condition, str) and re.fullmatch(_CONDITION, condition)
        if not (isinstance(metric, str) and metric and match and math.isfinite(float(match[2]))):
            raise ArgumentError(
                f"require[{metric!r}]={masked(repr(condition))} is not valid: give a metric's "
                "name with one sign and one number as text, such as '<= 2' or '>= 0.95'."
            )
        return cls(metric, _SIGNS[match[1]], float(match[2]))

    @property
    def is_upper(self) -> bool:
        return self.sign.startswith("<")

    def as_cost(self, value: Any) -> Any:
        """A number or an array, turned so that higher is worse. Turning it twice gives it back."""
        return value if self.is_upper else -value

    def allows(self, value: float) -> bool:
        is_inside = self.as_cost(value) < self.as_cost(self.bound)
        return bool(is_inside or (value == self.bound and self.sign.endswith("=")))

    def excess(self, mean: float) -> float:
        """How far a mean is beyond it, as a share of the bound. Above 0 unless it is allowed."""
        if math.isnan(mean):
            return math.inf
        share = float(self.as_cost(mean - self.bound) / (abs(self.bound) or 1))
        return share if self.allows(mean) else max(share, math.ulp(1))

    @property
    def condition(self) -> str:
        return f"{self.sign} {self.bound:.15g}"

    def __str__(self) -> str:
        return f"{self.metric} {self.condition}"


def limits_of(require: Any) -> list[Limit]:
    """The limits in a `require`, or an error that names the fix."""
    if require is not None and not isinstance(require, Mapping):
        raise ArgumentError(
            f"require={masked(repr(require))} is not valid: give each metric its limit, as in "
            "{'violations': '<= 2'}."
        )
    limits = (
        Limit.of(metric, condition)
        for metric, given in (require or {}).items()
        for condition in (given if isinstance(given, list | tuple) and given else [given])
    )
    return list(dict.fromkeys(limits))


def joint_require(*requires: Any) -> dict[str, list[str]] | None:
    """One `require` with all the limits of several."""
    joint: dict[str, list[str]] = {}
    for limit in (limit for each in requires for limit in limits_of(each)):
        joint.setdefault(limit.metric, []).append(limit.condition)
    return joint or None


def joint_verdict(verdicts: Iterable[str]) -> str:
    """The verdict on limits that must all hold. It is empty if there are none."""
    found = set(verdicts)
    return next((each for each in (BROKEN, UNDECIDED, MET) if each in found), "")
