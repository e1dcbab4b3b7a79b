"""Findings that speak at once, whatever the score does: NaN, lost runners, and memory."""

import re
from collections.abc import Iterator, Mapping
from itertools import pairwise

from rl_tracking.health._findings import Finding
from rl_tracking.health._history import (
    RUN,
    Groups,
    History,
    Memory,
    Settings,
    has_trained,
    is_finite,
    memory_by_role,
)
from rl_tracking.health._wording import amount, duration, of_module
from rl_tracking.results import FREE_MEMORY, SYSTEM_METRICS
from rl_tracking.utils.text import counted, root_cause

_UNSTABLE = (
    "The updates have probably diverged. Try an lr a tenth as large, and grad_clip=0.5; keep "
    "rewards and observations within about 10, and check a custom module for log(0)."
)
_NAN_ERRORS = re.compile(  # Torch's, when it is to sample from NaN
    "normal expects all elements of std|invalid multinomial distribution|probability tensor"
)
_CRASHED = (
    "An env may have crashed its process, or the node ran out of memory. The runner's log has the "
    "cause. With num_env_runners=0, it shows as the trial's own error."
)
# In the order in which one leads to another
_PLACES = {
    "observation": "The env computes it so. Fix that part, or replace it with np.nan_to_num.",
    "reward": "The env computes it so, and it spoils that episode's return and the update. Look "
    "for a division by 0 or a log in the reward.",
    "action": f"The network made it from finite observations. {_UNSTABLE}",
}
_MOST_SAMPLES, _FEWEST_SAMPLES = 48, 8
_LEAST_GROWTH_MB, _LEAST_GROWTH = 150, 0.2
_HORIZON_S = 24 * 3600
_HOLDERS = {
    "": "the trial's process",
    "env_runners/": "the remote env runners",
    "evaluation_runners/": "the evaluation runners",
    "learners/": "the remote learners",
}


def not_finite_at(place: str, step: int, phase: str = "") -> Finding:
    """`place` is as a runner names it, such as "observation/lidar/3"."""
    what, *parts = place.split("/")
    shown = what + "".join(f"[{part if part.isdecimal() else repr(part)}]" for part in parts)
    where = f"{shown[:120]}{' in evaluation' if phase else ''}"
    advice = _PLACES.get(what, "")
    message = f"A NaN or infinity first appeared in the {where}. {advice}"
    return Finding("not_finite", step, message, is_first_hand=True)


def not_finite(history: History, groups: Groups) -> Iterator[Finding]:
    """The first is where it began."""
    by_phase = groups.get("not_finite", {})
    for what in _PLACES if by_phase else ():
        for phase, places in sorted(by_phase.items()):
            for place in (each for each in places if each.startswith(what)):
                yield not_finite_at(place, history.step, phase)
    for module, values in groups.get("learner", {}).items():
        bad = [name for name in values if name.endswith("loss") and not is_finite(values[name])]
        if bad and has_trained(values):
            name = min(bad, key=lambda name: (name == "total_loss", name))
            seen = "NaN" if values[name] != values[name] else "infinite"
            message = f"The {name}{of_module(module)} is {seen}. {_not_the_env(history)}"
            yield Finding("not_finite", history.step, message)


def in_error(history: History, traceback: str) -> Iterator[Finding]:
    """Some facts end a trial before its result, with an error that does not name them."""
    cause = root_cause(traceback)
    if _NAN_ERRORS.search(cause) or ("Expected parameter" in cause and "nan" in traceback):
        message = f"The network's output became NaN, which ended the trial. {_not_the_env(history)}"
        yield Finding("not_finite", history.step, message)
    if "doesn't have an env" in cause and history.runners.get(""):
        yield Finding("lost_runners", history.step, f"Every env runner died. {_CRASHED}")


def _not_the_env(history: History) -> str:
    is_watched = "reward_max" in history.of(RUN)
    env = "No env had given one." if is_watched else "An env may have given a NaN. If not:"
    return f"{env} {_UNSTABLE}"


def lost_runners(history: History, groups: Groups, settings: Settings) -> Iterator[Finding]:
    for phase, values in groups.get("runners", {}).items():
        healthy = values.get("healthy_workers", float("nan"))
        if not is_finite(healthy):
            continue
        setting = "evaluation_num_env_runners" if phase else "num_env_runners"
        wanted = max(settings.number(setting, 0), history.runners.get(phase, 0), healthy)
        history.runners[phase] = wanted
        restarts, runner = values.get("remote_worker_restarts", 0), _runner(phase)
        if healthy < wanted:
            seen = f"{wanted - healthy:.0f} of {counted(int(wanted), runner)} died"
            seen += "" if healthy else ", so nothing is sampled"
        elif restarts > 0:
            seen = f"RLlib has restarted {counted(int(restarts), f'dead {runner}')}"
        else:
            continue
        yield Finding("lost_runners", history.step, f"{seen}. {_CRASHED}", phase)


def _runner(phase: str) -> str:
    return "evaluation runner" if phase else "env runner"


def from_clues(clues: Mapping[str, str], step: int) -> Iterator[Finding]:
    """What a runner has said of itself."""
    phase = clues.get("phase", "")
    if "not_finite" in clues:
        yield not_finite_at(clues["not_finite"], step, phase)
    if "runner_error" in clues:
        message = (
            f"An {_runner(phase)} died of {clues['runner_error'][:200].rstrip('.')}. Fix that, or "
            "have a failed env made anew with config.fault_tolerance("
            "restart_failed_sub_environments=True)."
        )
        yield Finding("lost_runners", step, message, phase, is_first_hand=True)


def memory_growth(
    history: History, seconds: float, load: Mapping[str, float], settings: Settings
) -> Iterator[Finding]:
    """Note a sample of the load. What is built before the first result is no growth."""
    for prefix, used in memory_by_role(load).items() if history.results else ():
        role = prefix.removeprefix(SYSTEM_METRICS)
        memory = history.memory.setdefault(role, Memory())
        memory.free = load.get(prefix + FREE_MEMORY)
        if memory.samples and seconds <= memory.samples[-1][0]:
            continue
        memory.samples.append((seconds, used, history.env_steps))
        if len(memory.samples) > _MOST_SAMPLES:  # So the samples cover ever more time.
            del memory.samples[:-_FEWEST_SAMPLES:2]
        if role in _HOLDERS and (message := _running_out(history, role, memory, settings)):
            yield Finding("memory_growth", history.step, message, role)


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
