"""A trial's console output and the files in its working folder, from the nodes that it ran on."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rl_tracking.tracking.media._encoding import Encoded
from rl_tracking.tracking.media._items import LARGEST_ITEM
from rl_tracking.utils.files import Files
from rl_tracking.utils.text import listed

_LONGEST_OUTPUT = 10 * 10**6  # In bytes. Of more, the end is kept.
_RAYS_MARKS = re.compile(rb"(?m)^:(?:job_id|actor_name|task_name|task_attempt_\w+):.*\n")
_TIMEOUT_S = 60


@dataclass
class TrialProcess:
    """The actor process that a trial ran in, from one start until it stopped or paused."""

    node: str
    group: str
    actor: str
    logs: dict[str, tuple[str, int]]  # For "stdout" and "stderr", Ray's file and where it begins
    log_ends: dict[str, int] | None = None  # Once the actor has gone on to another trial


def _output(process: TrialProcess, stream: str) -> bytes:
    path, start = process.logs[stream]
    end = (process.log_ends or {}).get(stream, Path(path).stat().st_size)
    with Path(path).open("rb") as file:
        start = file.seek(max(start, end - _LONGEST_OUTPUT))
        return _RAYS_MARKS.sub(b"", file.read(max(0, end - start)))


def _read_here(
    folder: str, processes: Sequence[TrialProcess]
) -> tuple[Files, list[Files], list[str]]:
    """The folder's files, each process's output, and the names of the files that had no room."""
    found = (path for path in Path(folder).rglob("*") if path.is_file() and not path.is_symlink())
    files, left_out, room = {}, [], LARGEST_ITEM
    for size, path in sorted((path.stat().st_size, path) for path in found):
        name = path.relative_to(folder).as_posix()
        room -= size
        if room >= 0:
            files[name] = path.read_bytes()
        else:
            left_out.append(name)
    outputs = [{stream: _output(each, stream) for stream in each.logs} for each in processes]
    return files, outputs, left_out


def read_trial_files(folder: str, processes: Sequence[TrialProcess]) -> Encoded:
    """What a trial has left. `folder` has the same path on every node."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    here = ray.get_runtime_context().get_node_id() if ray.is_initialized() else ""
    found, left_out = Encoded(), []
    for node in dict.fromkeys(process.node for process in processes) or [here]:
        own = [process for process in processes if process.node == node]
        if node == here or not here:
            files, outputs, too_large = _read_here(folder, own)
        else:
            there = NodeAffinitySchedulingStrategy(node, soft=False)
            task = ray.remote(_read_here).options(num_cpus=0, scheduling_strategy=there)
            files, outputs, too_large = ray.get(task.remote(folder, own), timeout=_TIMEOUT_S)
        found.files |= files
        left_out += too_large
        for stream, text in (pair for output in outputs for pair in output.items() if pair[1]):
            name = f"console/{stream}.txt"
            found.files[name] = found.files.get(name, b"") + text
    if left_out:
        found.warnings["large files"] = (
            f"A trial's files are over {LARGEST_ITEM / 1e6:.0f} MB, so save_artifact leaves out "
            f"the largest: {listed(left_out)}. SyncConfig(sync_artifacts=True) keeps them in "
            "Tune's storage."
        )
    return found
