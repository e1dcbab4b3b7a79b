"""TEMPORARY: use Measurement, Contest and playoff_tags."""

import json
from dataclasses import dataclass
from typing import NamedTuple

from rl_tracking.scores._measurement import Measurement, Objective


class Placing(NamedTuple):
    contest: str
    time_ms: int
    place: int
    playoff_of: str = ""


@dataclass(frozen=True)
class Remeasurement:
    mean: float
    ci_low: float
    ci_high: float
    episodes: int
    metric: str
    env: str
    run_id: str = ""
    actions: str = ""
    placing: Placing | None = None

    def __str__(self) -> str:
        m = Measurement(
            self.mean, Objective(""), "", self.episodes, self.actions, self.ci_low, self.ci_high
        )
        return str(m)

    def to_tags(self) -> dict[str, str]:
        tags = {f"eval_{k}": str(v) for k, v in vars(self).items() if v != "" and k != "placing"}
        row = [
            *(self.placing or ()),
            self.mean,
            self.ci_low,
            self.ci_high,
            self.episodes,
            "",
            self.actions,
        ]
        return tags | {"rl_tracking_placings": json.dumps([row])}
