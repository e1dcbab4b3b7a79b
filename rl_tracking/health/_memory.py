"""Memory that will run out, told from what only fills: a cache, a queue or a replay buffer."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import pairwise

from rl_tracking.health._findings import Finding
from rl_tracking.health._history import History, Memory, Sample, Settings
from rl_tracking.health._wording import amount, duration
from rl_tracking.results import FREE_MEMORY, MEMORY, PRIVATE_MEMORY, SYSTEM_METRICS

_MOST_SAMPLES, _FEWEST_SAMPLES = 48, 8
_LEAST_GROWTH_MB, _LEAST_GROWTH = 150, 0.2
_HORIZON_S = 24 * 3600
_PATIENCE_S = 60  # An env may be loading its data.
_HOLDERS = {
    "": "the trial's process",
    "env_runners/": "the remote env runners",
    "evaluation_runners/": "the evaluation runners",
    "learners/": "the remote learners",
}


def _by_role(load: Mapping[str, float]) -> dict[str, float]:
    """By the prefix of their metrics, what processes hold. What they share is Ray's store."""
    used = {}
    for name in (MEMORY, PRIVATE_MEMORY):
        for key, value in load.items():
            if key.endswith(f"/{name}"):
                used[key.removesuffix(name)] = value
    return used


def note_load(history: History, seconds: float, load: Mapping[str, float]) -> None:
    """What is built before the first result is no growth."""
    for prefix, used in _by_role(load).items() if history.results else ():
        memory = history.memory.setdefault(prefix.removeprefix(SYSTEM_METRICS), Memory())
        memory.free = load.get(prefix + FREE_MEMORY)
        samples = memory.samples
        if samples and seconds <= samples[-1][0]:
            continue
        samples.append((seconds, used, history.env_steps))
        if len(samples) > _MOST_SAMPLES:  # The most crowded one goes, so they cover the run evenly.
            del samples[min(range(1, _MOST_SAMPLES), key=partial(_gap_around, samples))]


def _gap_around(samples: Sequence[Sample], index: int) -> float:
    return samples[index + 1][0] - samples[index - 1][0]


def memory_growth(history: History, settings: Settings, *, has_ended: bool) -> Iterator[Finding]:
    for role in (role for role in _HOLDERS if role in history.memory):
        samples, free = history.memory[role].samples, history.memory[role].free
        capacity = _buffers_capacity(history, settings) if role == "" else 0
        # After a restore, the buffer may begin empty again.
        samples = [(time, used, steps - samples[0][2]) for time, used, steps in samples]
        is_filling = samples[-1][2] < capacity
        if not is_filling:
            samples = [each for each in samples if each[2] >= capacity]
        # A leak may begin late, or after a jump.
        latest = (samples[-len(samples) // part :] for part in (1, 2, 4))
        growing = next(filter(_grows_steadily, latest), None)
        if growing is None or free is None:
            continue
        seconds, growth = (growing[-1][i] - growing[0][i] for i in (0, 1))
        if has_ended or seconds > _PATIENCE_S or growth > free / 4:
            message = _running_out(role, growing, free, capacity if is_filling else None)
            if message:
                yield Finding("memory_growth", history.step, message, role)


def has_levelled_off(history: History, finding: Finding) -> bool:
    """Whether memory that grew has stayed as it was for half of the time. A restart lowers it."""
    memory = history.memory.get(finding.subject)
    if finding.kind != "memory_growth" or memory is None:
        return False
    (began, before, _), (now, used, _) = memory.samples[0], memory.samples[-1]
    lately = [size for seconds, size, _ in memory.samples if seconds >= (began + now) / 2]
    return len(lately) > 3 and max(lately) - min(lately) < (used - before) / 20


def _buffers_capacity(history: History, settings: Settings) -> float:
    """The steps that the replay buffer takes, or 0 without one."""
    names = {name for series in history.series.values() for name in series}
    if names.isdisjoint({"stored", "q_max"}):
        return 0
    return settings.number("replay_buffer_config/capacity", 1e6 if "alpha_value" in names else 5e4)


def _grows_steadily(samples: Sequence[Sample]) -> bool:
    """A cache or a queue levels off, and a leak goes on in each third of the time."""
    if len(samples) < _FEWEST_SAMPLES:
        return False
    (began, before, _), (now, used, _) = samples[0], samples[-1]
    rate = (used - before) / (now - began)
    thirds = (bisect_left(samples, (began + (now - began) * part / 3,)) for part in (1, 2))
    marks = [samples[index] for index in (0, *thirds, -1)]
    is_steady = all(b[1] - a[1] >= rate / 2 * (b[0] - a[0]) for a, b in pairwise(marks))
    return is_steady and used - before >= max(_LEAST_GROWTH_MB, _LEAST_GROWTH * before)


def _running_out(
    role: str, samples: Sequence[Sample], free: float, capacity: float | None
) -> str | None:
    """`capacity` is that of a replay buffer that is still filling."""
    (began, before, steps_before), (now, used, steps) = samples[0], samples[-1]
    growth, rate = used - before, (used - before) / (now - began)
    seen = (
        f"The memory of {_HOLDERS[role]} grew steadily from {amount(before)} to {amount(used)} MB "
        f"in {duration(now - began)}. At that rate the {amount(free)} MB that are free last "
        f"{duration(free / rate)}."
    )
    if capacity:
        a_step = growth / max(steps - steps_before, 1)
        if a_step * (capacity - steps) <= free:
            return None
        fitting = float(f"{(steps + free / a_step) / 2:.1g}")
        return (
            f"{seen} The replay buffer, of {amount(capacity)} steps, will not be full by then. Try "
            f"a capacity of {fitting:.0f} in replay_buffer_config, unless the env leaks."
        )
    if free / rate > _HORIZON_S:
        return None
    return (
        f"{seen} An env, a callback or a module probably keeps something of every step. Look for "
        "a list that is never cleared, and for tensors that are kept without detach()."
    )
