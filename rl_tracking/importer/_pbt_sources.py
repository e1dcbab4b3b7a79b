"""Which result a restarted trial went on from: its own after a retry, another's under PBT."""

from collections.abc import Sequence
from typing import Any

from rl_tracking.importer._folders import TrialFolder
from rl_tracking.results import as_number
from rl_tracking.tracking import Counters, iteration_of

# A spreadsheet keeps about nine digits.
_PRECISION = 1e-8


class PbtSources:
    """Finds the result that a trial's weights came from, by the `time_total_s` that they carry."""

    def __init__(self, trials: Sequence[TrialFolder]) -> None:
        self._by_iteration: dict[int | None, list[tuple[str, float, int | None]]] = {}
        for trial in trials:
            for mark in trial.results.marks:
                if mark.time_total is not None:
                    entry = trial.info.id, mark.time_total, mark.env_steps
                    self._by_iteration.setdefault(mark.iteration, []).append(entry)

    def source_of(self, trial_id: str, result: dict[str, Any]) -> tuple[str, Counters] | None:
        """The id and the counters of another trial's result, if `result` follows on from it."""
        iteration = iteration_of(result)
        total, last = (as_number(result.get(key)) for key in ("time_total_s", "time_this_iter_s"))
        if iteration is None or total is None or last is None:
            return None
        matches = [
            (donor != trial_id, abs(time - (total - last)), donor, steps)
            for donor, time, steps in self._by_iteration.get(iteration - 1, [])
            if abs(time - (total - last)) <= _PRECISION * max(total, 1)
        ]
        if not matches:
            return None
        is_other, _, donor, steps = min(matches, key=lambda match: match[:3])
        return (donor, Counters(iteration - 1, steps)) if is_other else None
