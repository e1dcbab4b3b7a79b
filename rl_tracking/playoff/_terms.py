"""What `confirm` asks of a playoff, checked when the callback is built."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Annotated, Any

from pydantic import Field, StrictBool

from rl_tracking.errors import ArgumentError
from rl_tracking.evaluation import (
    SEED_LIMIT,
    EvaluationOptions,
    check_matches,
    is_custom,
    played_as,
    whole,
)
from rl_tracking.selection import DEFAULT_MATCH_BUDGET, SMALLEST_BUDGET
from rl_tracking.utils.validation import Number, Whole, checked, checked_fields

DEFAULT_BUDGET, LARGEST_DEFAULT_BUDGET = 400, 4000  # The first for each `_FEWEST_SECONDS`
_FEWEST_SECONDS, _SHARE_OF_THE_SWEEP = 20, 0.05
_AS_GOOD_AS_NO_LIMIT_S = 4e6  # Windows cannot wait longer.
_ELSEWHERE = {
    "register_as": "the playoff registers its winner under model_name",
    **dict.fromkeys(
        ("episodes", "games", "match_budget"), "give budget, the number of episodes in all"
    ),
}


@dataclass(frozen=True)
class PlayoffTerms:
    """The keywords of `select_best`, a limit on time, and one on the shortlist's files."""

    budget: Annotated[
        Whole | None,
        Field(ge=SMALLEST_BUDGET, le=SEED_LIMIT // 4),
        f"give a whole number of episodes, at least {SMALLEST_BUDGET}",
    ] = None
    match_budget: int = DEFAULT_MATCH_BUDGET  # In place of `budget`, where matches decide
    final_episodes: int | None = None
    seed: int | None = None
    timeout: Annotated[Number | None, Field(gt=0), "give a number of seconds above 0"] = None
    worker_timeout: Annotated[
        Number, Field(ge=0, le=100_000), "give a number of seconds, such as 600"
    ] = 300
    shortlist_bytes: Annotated[Number, Field(ge=0), "give a number of bytes, such as 10e9"] = 2e9
    env: Annotated[str | Callable[..., Any] | None, "give an id, a class or a factory"] = None
    matches: Annotated[StrictBool | None, "give True, False, or None to decide by the game"] = None
    options: Mapping[str, Any] = field(default_factory=dict)  # Those of EvaluationOptions

    @classmethod
    def of(cls, confirm: Any) -> "PlayoffTerms":
        given = dict(confirm) if isinstance(confirm, Mapping) else {}
        given = {name: value for name, value in given.items() if value is not None}
        for name in sorted(given.keys() & _ELSEWHERE.keys()):
            raise ArgumentError(f"confirm takes no {name!r}: {_ELSEWHERE[name]}.")
        shared = [each.name for each in fields(EvaluationOptions)]
        options = {name: given.pop(name) for name in shared if name in given}
        terms = cls(**checked_fields(cls, given | {"options": options}, shared))
        terms = replace(terms, match_budget=terms.budget) if terms.budget else terms
        check_matches(options, terms.matches)
        is_name = isinstance(options.get("metric"), str)  # `instrument` may bring that metric.
        EvaluationOptions.of(**options | ({"metric": None} if is_name else {}))
        if terms.final_episodes is not None:
            checked(
                "final_episodes",
                terms.final_episodes,
                whole(2, (terms.budget or DEFAULT_BUDGET) - 4),
            )
        if terms.seed is not None:
            checked("seed", terms.seed, whole(0, SEED_LIMIT - 2 * terms.match_budget))
        return terms

    @property
    def borrowed_metric(self) -> str | None:
        """The metric that it names, if only `instrument` can have the function for it."""
        metric: str | None = self.options.get("metric")
        name = metric and (played_as(metric) or metric)
        return (
            name
            if is_custom(name) and name not in self.options.get("episode_metrics", ())
            else None
        )

    @property
    def names_the_env(self) -> bool:
        """Whether the user has said what is to be played, whatever RLlib has measured."""
        return self.env is not None or "env_config" in self.options

    def budget_for(self, seconds: float) -> int:
        by_time = int(DEFAULT_BUDGET * seconds / _FEWEST_SECONDS)
        return self.budget or min(max(DEFAULT_BUDGET, by_time), LARGEST_DEFAULT_BUDGET)

    def seconds_for(self, sweep_seconds: float) -> float:
        seconds = self.timeout or max(_FEWEST_SECONDS, _SHARE_OF_THE_SWEEP * sweep_seconds)
        return min(seconds, _AS_GOOD_AS_NO_LIMIT_S)
