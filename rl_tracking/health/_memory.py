"""Memory that will run out, told from what only fills: a cache, a queue or a replay buffer."""

from collections.abc import Iterator, Mapping
from itertools import pairwise

from rl_tracking.health._findings import Finding
from rl_tracking.health._history import RUN, History, Memory, Settings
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
        if not memory.samples or seconds > memory.samples[-1][0]:
            memory.samples.append((seconds, used, history.env_steps))
        if len(memory.samples) > _MOST_SAMPLES:  # So the samples cover ever more time.
            del memory.samples[:-_FEWEST_SAMPLES:2]


def memory_growth(history: History, settings: Settings, *, has_ended: bool) -> Iterator[Finding]:
    for role, memory in history.memory.items():
        (began, before, _), (now, used, _) = memory.samples[0], memory.samples[-1]
        is_due = has_ended or now - began > _PATIENCE_S or used - before > (memory.free or 0) / 4
        if (
            is_due
            and role in _HOLDERS
            and (message := _running_out(history, role, memory, settings))
        ):
            yield Finding("memory_growth", history.step, message, role)


def has_levelled_off(history: History, finding: Finding) -> bool:
    """Whether memory that grew has stayed as it was for half of the time. A restart lowers it."""
    memory = history.memory.get(finding.subject)
    if finding.kind != "memory_growth" or memory is None:
        return False
    (began, before, _), (now, used, _) = memory.samples[0], memory.samples[-1]
    lately = [size for seconds, size, _ in memory.samples if seconds >= (began + now) / 2]
    return len(lately) > 3 and max(lately) - min(lately) < (used - before) / 20


def _running_out(history: History, role: str, memory: Memory, settings: Settings) -> str | None:
    run = history.of(RUN)
    has_buffer = role == "" and any("q_max" in each for each in history.series.values())
    is_filling = (has_buffer or (role == "" and "stored" in run)) and not (
        "evicted" in run and run["evicted"].highest > 0
    )
    is_sac = any("alpha_value" in each for each in history.series.values())
    capacity = settings.number("replay_buffer_config/capacity", 1e6 if is_sac else 5e4)
    is_filling = is_filling and ("evicted" in run or history.env_steps < capacity)
    samples = memory.samples
    if has_buffer and not is_filling:
        samples = [each for each in samples if each[2] > capacity]
    if len(samples) < _FEWEST_SAMPLES or memory.free is None:
        return None
    (began, before, steps_before), (now, used, steps) = samples[0], samples[-1]
    growth, rate = used - before, (used - before) / (now - began)
    if growth < max(_LEAST_GROWTH_MB, _LEAST_GROWTH * before):
        return None
    # A cache or a queue levels off, and a leak goes on in each part of the time.
    marks = [samples[(len(samples) - 1) * part // 3] for part in range(4)]
    if any(b[1] - a[1] < rate / 2 * (b[0] - a[0]) for a, b in pairwise(marks)):
        return None
    seen = (
        f"The memory of {_HOLDERS[role]} grew steadily from {amount(before)} to {amount(used)} MB "
        f"in {duration(now - began)}. At that rate the {amount(memory.free)} MB that are free last "
        f"{duration(memory.free / rate)}."
    )
    if is_filling:
        a_step = growth / max(steps - steps_before, 1)
        if a_step * (capacity - steps) <= memory.free:
            return None
        fitting = float(f"{(steps + memory.free / a_step) / 2:.1g}")
        return (
            f"{seen} The replay buffer, of {amount(capacity)} steps, will not be full by then. Try "
            f"a capacity of {fitting:.0f} in replay_buffer_config, unless the env leaks."
        )
    if memory.free / rate > _HORIZON_S:
        return None
    return (
        f"{seen} An env, a callback or a module probably keeps something of every step. Look for "
        "a list that is never cleared, and for tensors that are kept without detach()."
    )
