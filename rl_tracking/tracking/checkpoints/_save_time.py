"""The time that checkpoints may take which are saved only in case they turn out to be good."""

import time


class _Allowance:
    """A few seconds, and then a share of the training time."""

    def __init__(self, grace_s: float, share: float) -> None:
        self.latest_s = 0.0  # What the latest checkpoint took, whatever it was for
        self.spent_s = 0.0
        self._grace_s, self._share = grace_s, share

    def covers_another(self, elapsed_s: float, part: float) -> bool:
        return self.spent_s + self.latest_s <= part * (self._grace_s + self._share * elapsed_s)


class SaveTime:
    """Keeps account for one ranking of a sweep that has trained for `trained_s` so far."""

    def __init__(self, trained_s: float) -> None:
        self._began = time.monotonic() - trained_s
        self._copying = _Allowance(2, 0.02)  # Holds up the driver
        self._saving = _Allowance(10, 0.03)  # Holds up one trial
        self._asked_at: dict[str, float] = {}  # By run, while its trial is open

    def note_result(self, run: str) -> None:
        self._asked_at[run] = time.monotonic()

    def forget(self, run: str) -> None:
        self._asked_at.pop(run, None)

    def covers_another(self, part: float = 1) -> bool:
        """Whether one more fits into this part of the time."""
        elapsed = time.monotonic() - self._began
        return all(each.covers_another(elapsed, part) for each in (self._copying, self._saving))

    def note_cost(self, run: str, began: float, *, is_extra: bool) -> None:
        """Note that a checkpoint, whose copying `began` then, is on the local disk."""
        trials = max(1, len(self._asked_at))
        self._saving.latest_s = (began - self._asked_at.get(run, began)) / trials
        self._copying.latest_s = time.monotonic() - began
        for allowance in (self._copying, self._saving) if is_extra else ():
            allowance.spent_s += allowance.latest_s
