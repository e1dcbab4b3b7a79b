"""Who copied whom in population based training."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from rl_tracking.report.data._trials import Trial


class Exploit(NamedTuple):
    """One copy of another trial's weights."""

    step: int  # On the curve of the trial that copied
    donor: str
    donor_step: int  # By the counters that came with the weights
    changes: dict[str, list[Any]]  # For each param, its old and its new value


class Stretch(NamedTuple):
    """A part of the weights' history, spent in one trial."""

    trial: Trial
    start: int
    end: int | None  # None: to the end of the trial
    exploit: Exploit | None  # How the weights came to the trial


def exploits_of(trial: Trial) -> list[Exploit]:
    exploits = []
    for tag, text in trial.tags.items():
        if tag.startswith("pbt_exploit_at_"):
            with suppress(ValueError, TypeError, KeyError):  # Anyone can edit a tag.
                record = json.loads(text)
                step, donor_step = int(record["step"]), int(record["donor_step"])
                changes = dict(record.get("changes", {}))
                exploits.append(Exploit(step, str(record["donor"]), donor_step, changes))
    return sorted(exploits, key=lambda exploit: exploit.step)


def _step_on_curve(donor: Trial, exploit: Exploit) -> int:
    """Where the copied weights are on the donor's curve.

    The donor's own exploits made its counters jump, so one count may have come round several
    times. The time nearest to the exploit is taken.
    """
    own = exploits_of(donor)
    starts = [(0, 0), *((each.step, each.donor_step) for each in own)]
    ends = [*(each.step for each in own), None]
    places = []
    for (start, count), end in zip(starts, ends, strict=True):
        place = start + exploit.donor_step - count
        if start < place and (end is None or place <= end):
            places.append(place)
    return min(places, key=lambda place: abs(place - exploit.step), default=exploit.step)


def lineage(trial: Trial, population: Sequence[Trial]) -> list[Stretch]:
    """The trials that `trial`'s last weights went through, oldest first."""
    by_id = {member.id: member for member in population}
    stretches: list[Stretch] = []
    end = None
    while True:
        earlier = [each for each in exploits_of(trial) if end is None or each.step < end]
        exploit = earlier[-1] if earlier else None
        stretch = Stretch(trial, exploit.step if exploit else 0, end, exploit)
        if stretch in stretches:
            return stretches
        stretches.insert(0, stretch)
        if exploit is None or exploit.donor not in by_id:
            return stretches
        trial = by_id[exploit.donor]
        end = _step_on_curve(trial, exploit)
