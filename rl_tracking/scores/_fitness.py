"""Whether a policy is fit to ship: its scenarios, limits and baselines, as data and in words."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import BeforeValidator, PlainSerializer, TypeAdapter

from rl_tracking.scores._limits import BROKEN, MET, Limit, joint_verdict
from rl_tracking.utils.text import interval_text, number_text

# JSON has no NaN, which stands for what is not known.
_Number = Annotated[
    float,
    BeforeValidator(lambda number: math.nan if number is None else number),
    PlainSerializer(lambda number: float(number) if math.isfinite(number) else None),
]

FEWEST_FOR_AN_INTERVAL = 10  # Fewer episodes show too little of how scores are spread.
Span = tuple[float, float]  # The lowest and the highest score of any episode in an evaluation


@dataclass(frozen=True)
class Mean:
    """A mean with its interval."""

    mean: _Number
    ci_low: _Number
    ci_high: _Number

    def shown(self, episodes: int | None, span: Span | None = None) -> "Mean":
        """The same for people to read. Decisions and stored numbers use the whole interval.

        The interval is cut to the `span`. It is NaN where it says nothing: if it rests on a few
        episodes, has no width, or covers every score that was seen.
        """
        low, high = self.ci_low, self.ci_high
        says_nothing = not low < high or (episodes or math.inf) < FEWEST_FOR_AN_INTERVAL
        if span and span[0] < span[1]:  # A run of wins alone does not bound the rate of losses.
            low, high = max(low, span[0]), min(high, span[1])
            says_nothing = says_nothing or (low, high) == span or not low < high
        return Mean(self.mean, math.nan, math.nan) if says_nothing else Mean(self.mean, low, high)

    @property
    def interval_text(self) -> str:
        return interval_text(self.ci_low, self.ci_high) if self.ci_low < self.ci_high else ""

    def __str__(self) -> str:
        return f"{number_text(self.mean)} {self.interval_text}".strip()


@dataclass(frozen=True)
class LimitResult:
    """One limit in one scenario."""

    metric: str
    condition: str
    scenario: str
    verdict: str
    mean: _Number
    at_worst: _Number  # The end of the one-sided interval. NaN if nothing bounds it.
    advice: str = ""  # What would decide it

    @property
    def limit(self) -> Limit:
        return Limit.of(self.metric, self.condition)

    @property
    def numbers(self) -> str:
        if self.verdict == BROKEN or math.isnan(self.at_worst):
            return number_text(self.mean)
        side = "most" if self.limit.is_upper else "least"
        return f"{number_text(self.mean)} (at {side} {number_text(self.at_worst)})"

    def __str__(self) -> str:
        where = f" in {self.scenario}" if self.scenario else ""
        numbers = "no value" if math.isnan(self.mean) else self.numbers
        return f"{self.limit} is {self.verdict}, with {numbers}{where}"


@dataclass(frozen=True)
class BaselineResult:
    """A baseline on a policy's own episodes."""

    mean: _Number = math.nan
    advantage: Mean = Mean(math.nan, math.nan, math.nan)  # The policy's, paired by seed
    scenarios: dict[str, _Number] = field(default_factory=dict)
    limits: str = ""  # Its own verdict on them
    episodes: int = 0
    error: str = ""

    @property
    def is_beaten(self) -> bool:
        return self.advantage.ci_low > 0


@dataclass(frozen=True)
class Point:
    """Another player of the same evaluation, for a picture. Only a baseline has a name."""

    name: str
    score: _Number
    limited: list[_Number]  # For each limit, its mean in its worst scenario


@dataclass(frozen=True)
class Fitness:
    """What an evaluation with scenarios, limits or baselines has shown, beside the score."""

    aggregate: str = ""
    scenarios: dict[str, Mean] = field(default_factory=dict)
    limits: list[LimitResult] = field(default_factory=list)
    baselines: dict[str, BaselineResult] = field(default_factory=dict)
    others: list[Point] = field(default_factory=list)

    def to_record(self) -> dict[str, Any]:
        record: dict[str, Any] = _ADAPTER.dump_python(self, exclude_defaults=True)
        return record

    @staticmethod
    def from_record(record: Any) -> "Fitness | None":
        """The fitness among a record's keys, if there is one. Raises ValueError if damaged."""
        fitness = _ADAPTER.validate_python(record)
        for result in fitness.limits:
            Limit.of(result.metric, result.condition)
        return fitness if fitness != Fitness() else None

    @property
    def verdict(self) -> str:
        """On all limits in all scenarios. It is empty if there are none."""
        return joint_verdict(each.verdict for each in self.limits)

    @property
    def excess(self) -> float:
        """How far its worst mean is beyond a limit; see `Limit.excess`."""
        return max((each.limit.excess(each.mean) for each in self.limits), default=0)

    @property
    def tightest(self) -> list[LimitResult]:
        """For each limit, the scenario that decides it."""
        by_limit: dict[Limit, list[LimitResult]] = {}
        for result in self.limits:
            by_limit.setdefault(result.limit, []).append(result)
        return [
            max(own, key=lambda r: (r.verdict == BROKEN, r.verdict != MET, r.limit.excess(r.mean)))
            for own in by_limit.values()
        ]

    @property
    def unmet_text(self) -> str:
        """The limits that are not met, and what would decide them."""
        unmet = [each for each in self.tightest if each.verdict != MET]
        advice = "" if self.verdict == BROKEN else next((e.advice for e in unmet if e.advice), "")
        return f"{'; '.join(map(str, unmet))}. {advice}".strip()

    def sentences(self) -> Iterator[str]:
        """Whether it meets the limits, and whether it beats each baseline."""
        if self.verdict == MET:
            where = " in every scenario" if self.scenarios else ""
            yield f"It meets its limits{where}: {'; '.join(map(str, self.tightest))}."
        elif self.limits:
            how = "breaks a limit" if self.verdict == BROKEN else "is not shown to meet its limits"
            yield f"It {how}: {self.unmet_text}"
        for name, baseline in self.baselines.items():
            yield _about_a_baseline(name, baseline)

    def table(
        self, metric: str, score: Mean, episodes: int | None = None, span: Span | None = None
    ) -> tuple[list[str], list[list[str]]]:
        """A header, and a row for each scenario and for all of them.

        `score` is that of all. `episodes` and `span` are as for `Mean.shown`.
        """
        tightest, baselines = self.tightest, self.baselines.values()
        header = ["Scenario", metric, *(str(each.limit) for each in tightest), *self.baselines]
        rows = [
            [
                name,
                str(own.shown(episodes, span)),
                *(f"{r.verdict}: {r.numbers}" for r in self.limits if r.scenario == name),
                *(number_text(each.scenarios.get(name, math.nan)) for each in baselines),
            ]
            for name, own in self.scenarios.items()
        ]
        last = [
            f"({self.aggregate})",
            str(score.shown(episodes, span)),
            *(r.verdict if rows else f"{r.verdict}: {r.numbers}" for r in tightest),
            *(f"{'' if b.is_beaten else 'not '}beaten: {number_text(b.mean)}" for b in baselines),
        ]
        return (header, [*rows, last]) if rows else (header[1:], [last[1:]])


_ADAPTER = TypeAdapter(Fitness)


def _about_a_baseline(name: str, baseline: BaselineResult) -> str:
    if baseline.error:
        return f"The baseline {name} could not play: {baseline.error.rstrip('.')}."
    how = "beats" if baseline.is_beaten else "is not shown to beat"
    how = "loses to" if baseline.advantage.ci_high < 0 else how
    advantage = baseline.advantage.shown(baseline.episodes)
    breaks = " and breaks a limit" if baseline.limits == BROKEN else ""
    return (
        f"It {how} the baseline {name}, which scores {number_text(baseline.mean)}{breaks}. "
        f"Its advantage on the same {baseline.episodes} seeds is {advantage}."
    )
