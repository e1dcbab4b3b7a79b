"""One trial's examination: metrics go in as they come, and its findings are kept up to date."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

from rl_tracking.health import _facts as facts
from rl_tracking.health import _memory as memory
from rl_tracking.health._findings import Finding
from rl_tracking.health._history import History, Settings, grouped
from rl_tracking.health._judging import Judgement

# Until its end, a run gets this long to begin to learn.
_PATIENT_RESULTS, _PATIENT_STEPS = 30, 50_000


class Checkup:
    """Examines one trial. A finding goes if the score recovers, or the memory levels off."""

    def __init__(self, history: History, settings: Settings) -> None:
        self.history, self.settings = history, settings

    @property
    def findings(self) -> list[Finding]:
        return self.history.facts + self.history.symptoms

    def read_result(self, step: int, metrics: Mapping[str, float]) -> None:
        history, groups = self.history, grouped(metrics)
        if not history.results:
            is_warm = bool(self.settings.params.get("warm_start_from"))
            history.began_trained |= is_warm or metrics.get("training_iteration", 1) > 1
        before, history.step = history.step, step
        history.add(metrics, groups, self.settings)
        for finding in facts.not_finite(history, groups):
            # A runner's word of it comes before the result, which has its step.
            early = replace(finding, step=before, is_first_hand=True)
            history.facts = [finding if each == early else each for each in history.facts]
            self._add([finding])
        self._add(facts.lost_runners(history, groups, self.settings))
        is_overdue = history.results >= _PATIENT_RESULTS and history.env_steps >= _PATIENT_STEPS
        if (is_overdue or history.symptoms) and history.results > 1.1 * history.judged_at:
            self._judge(has_ended=False)

    def read_load(self, seconds: float, load: Mapping[str, float]) -> None:
        history = self.history
        memory.note_load(history, seconds, load)
        self._add(memory.memory_growth(history, self.settings, has_ended=False))
        history.facts = [f for f in history.facts if not memory.has_levelled_off(history, f)]

    def read_clues(self, clues: Mapping[str, str]) -> None:
        """Take what a runner has sent apart from the results. It may come after them."""
        self._add(facts.from_clues(clues, self.history.step))

    def read_error(self, traceback: str) -> None:
        self._add(facts.in_error(self.history, traceback))

    def conclude(self) -> None:
        """Say what patience has held back, as the trial ends."""
        self._add(memory.memory_growth(self.history, self.settings, has_ended=True))
        self._judge(has_ended=True)

    def _judge(self, *, has_ended: bool) -> None:
        history = self.history
        history.judged_at = history.results
        found = Judgement(history, self.settings).findings(has_ended=has_ended)
        history.symptoms = list({each.key: each for each in found}.values())

    def _add(self, found: Iterable[Finding]) -> None:
        for finding in found:
            known = {each.key: each for each in self.history.facts}
            if finding.key not in known or finding.is_first_hand > known[finding.key].is_first_hand:
                self.history.facts = list((known | {finding.key: finding}).values())


class Point(NamedTuple):
    """Metrics that were logged together: a result at its step, or else a sample of the load."""

    seconds: float
    step: int | None
    metrics: Mapping[str, float]


def replay(points: Iterable[Point], settings: Settings, error: str = "") -> Checkup:
    """Examine a run from its logged metrics. If it has ended, the caller concludes."""
    checkup = Checkup(History(), settings)
    for seconds, step, metrics in points:
        if step is None:
            checkup.read_load(seconds, metrics)
        else:
            checkup.read_result(step, metrics)
    checkup.read_error(error)
    return checkup
