"""Findings that speak at once, whatever the score does: a NaN, and lost runners."""

import re
from collections.abc import Iterator, Mapping

from rl_tracking.health._findings import Finding
from rl_tracking.health._history import (
    RUN,
    Groups,
    History,
    Settings,
    has_trained,
    is_finite,
)
from rl_tracking.health._wording import of_module
from rl_tracking.utils.text import counted, root_cause

_UNSTABLE = (
    "The updates have probably diverged. Try an lr a tenth as large, and grad_clip=0.5; keep "
    "rewards and observations within about 10, and check a custom module for log(0)."
)
_NAN_ERRORS = re.compile(  # Torch's, when it is to sample from NaN
    "normal expects all elements of std|invalid multinomial distribution|probability tensor"
    "|Expected parameter (?:loc|logits|probs) "
)
_CRASHED = (
    "An env may have crashed its process, or the node ran out of memory. The runner's log has the "
    "cause. With num_env_runners=0, it shows as the trial's own error."
)
# In the order in which one leads to another
_PLACES = {
    "observation": "The env computes it so. Fix that part, or replace it with np.nan_to_num.",
    "reward": "The env computes it so. Look there for a division by 0, or a log.",
    "action": f"The network made it from finite observations. {_UNSTABLE}",
}


def _not_finite_at(place: str, step: int, phase: str = "") -> Finding:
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
                yield _not_finite_at(place, history.step, phase)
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
    if _NAN_ERRORS.search(cause):
        message = f"The network's output became NaN, which ended the trial. {_not_the_env(history)}"
        yield Finding("not_finite", history.step, message)
    if "doesn't have an env" in cause and history.runners.get(""):
        yield Finding("lost_runners", history.step, f"Every env runner died. {_CRASHED}")


def _not_the_env(history: History) -> str:
    is_watched = "reward_max" in history.of(RUN)
    env = (
        "No env had given one."
        if is_watched
        else "An env may have given a NaN, which was not watched."
    )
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
        yield _not_finite_at(clues["not_finite"], step, phase)
    if "runner_error" in clues:
        error = clues["runner_error"][:200].rstrip(".")
        message = (
            f"An {_runner(phase)} died of {error}. Fix that. If an env fails at times, have it "
            "made anew with config.fault_tolerance(restart_failed_sub_environments=True)."
        )
        if "not_finite" in clues or _NAN_ERRORS.search(error):
            yield Finding("not_finite", step, f"The network's output became NaN. {_UNSTABLE}")
            message = f"An {_runner(phase)} died of a NaN. See not_finite for where it came from."
        yield Finding("lost_runners", step, message, phase, is_first_hand=True)
