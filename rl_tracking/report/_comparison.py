"""What `compare` gives, as data and in words."""

import math
from dataclasses import asdict, dataclass
from typing import Any

from rl_tracking.report.data._studies import Configuration, Study, step_text
from rl_tracking.report.data._suites import Scale
from rl_tracking.scores import direction
from rl_tracking.utils.text import counted, interval_text, number_text

BETTER, NOT_WORSE, WORSE, UNDECIDED = "better", "not worse", "worse", "undecided"
# Where a seed either learns or fails, two good ones meet two bad ones in up to 6% of equal recipes.
FEWEST_SEEDS = 3


@dataclass(frozen=True)
class Estimate:
    """A number and its 95% interval, which is NaN with too few seeds."""

    value: float
    ci_low: float
    ci_high: float

    def __str__(self) -> str:
        interval = interval_text(self.ci_low, self.ci_high) if self.ci_low < self.ci_high else ""
        return f"{number_text(self.value)} {interval}".strip()


@dataclass(frozen=True)
class Side:
    """One side's configuration on one env."""

    configuration: str
    mean: float
    scores: list[float]  # Of each seed

    def __str__(self) -> str:
        seeds = counted(len(self.scores), "seed")
        return f"{number_text(self.mean)} ({self.configuration}, {seeds})"


@dataclass(frozen=True)
class EnvComparison:
    """Both sides on one env."""

    env: str
    metric: str
    mode: str
    step: float
    step_unit: str
    a: Side
    b: Side
    range: tuple[float, float] | None  # The scores that count as 0 and 1, if there are several envs

    @classmethod
    def of(
        cls, study: Study, a: Configuration, b: Configuration, scale: Scale | None
    ) -> "EnvComparison":
        sides = [Side(each.label, each.score, each.finals) for each in (a, b)]
        return cls(
            env=study.task,
            metric=study.metric,
            mode=study.mode,
            step=study.step,
            step_unit=study.step_unit,
            a=sides[0],
            b=sides[1],
            range=(float(scale.zero), float(scale.one)) if scale else None,
        )

    def __str__(self) -> str:
        what = f"{self.metric} ({direction(self.mode)} is better)"
        where = f"{self.env}: " if self.env else ""
        heading = f"{where}{what} at {step_text(self.step, self.step_unit)}"
        scale = "; 0 is {} and 1 is {}".format(*map(number_text, self.range)) if self.range else ""
        return f"{heading}\n  {self.a} against {self.b}{scale}"


@dataclass(frozen=True)
class Comparison:
    """Whether `a` beats `b`. It is true only if that is shown."""

    a: str
    b: str
    verdict: str  # "better", "worse", "undecided", or within a negative margin "not worse"
    margin: float
    lead: Estimate  # Of `a`. It is positive where `a` is better, also if lower scores are.
    seeds_needed: int | None  # For each side and env, if more would likely decide it
    obstacles: list[str]  # What keeps `a` from passing, whatever its lead
    envs: list[EnvComparison]
    notes: list[str]
    # Over several envs
    iqm_a: Estimate | None = None
    iqm_b: Estimate | None = None
    probability_of_improvement: Estimate | None = None

    @property
    def passed(self) -> bool:
        return self.verdict in (BETTER, NOT_WORSE)

    def __bool__(self) -> bool:
        return self.passed

    def to_dict(self) -> dict[str, Any]:
        """As JSON data, with None for NaN."""

        def without_nan(items: list[tuple[str, Any]]) -> dict[str, Any]:
            return {k: None if isinstance(v, float) and math.isnan(v) else v for k, v in items}

        return {"passed": self.passed, **asdict(self, dict_factory=without_nan)}

    def __str__(self) -> str:
        lines = [f"{self._answer()} {self._advice()}".strip(), ""]
        if self.iqm_a:
            lines += [
                f"Interquartile mean over {len(self.envs)} envs: {self.iqm_a} against {self.iqm_b}",
                f"Probability of improvement: {self.probability_of_improvement}",
            ]
        return "\n".join([*lines, *map(str, self.envs), *self.notes])

    def _answer(self) -> str:
        a, b, size = self.a, self.b, number_text(abs(self.margin))
        by = f" by more than {size}" if self.margin > 0 else ""
        claims = {
            BETTER: f"{a} beats {b}{by}",
            UNDECIDED: f"{a} is not shown to beat {b}{by}",
            NOT_WORSE: f"{a} is not more than {size} worse than {b}",
            WORSE: f"{a} is worse than {b}",
        }
        if self.margin < 0:
            claims[UNDECIDED] = f"{a} may be more than {size} worse than {b}"
        interval = ", with its 95% interval" if self.lead.ci_low < self.lead.ci_high else ""
        where = " in normalised scores" if self.iqm_a else ""
        return f"{claims[self.verdict]}. Its lead{where} is {self.lead}{interval}."

    def _advice(self) -> str:
        if self.verdict != UNDECIDED:
            return ""
        said = list(self.obstacles)
        each = "each side" if len(self.envs) == 1 else "each side and env"
        if self.seeds_needed == FEWEST_SEEDS:
            said.append(f"A test takes at least {FEWEST_SEEDS} seeds for {each}.")
        elif self.seeds_needed:
            said.append(f"If that lead is real, {self.seeds_needed} seeds for {each} would do.")
        elif not said and self.lead.value > self.margin:
            said.append("That is too near the margin for any sane number of seeds to decide.")
        elif not said:
            said.append("If that is its true lead, more seeds will not help.")
        return " ".join(said)
