"""How a folder is known again, and how a change in it is noticed. MLflow stores these hashes."""

import hashlib
import json
from collections.abc import Sequence
from functools import partial

from rl_tracking.importer._folders import TrialFolder
from rl_tracking.tracking import TrackingOptions
from rl_tracking.utils.text import digest


def sweep_key(first: TrialFolder) -> str:
    """The key of the sweep that begins with this trial. The folder may move or grow."""
    timestamp = first.results.marks[0].timestamp if first.results.marks else None
    # Tune's ids are short, so two experiments may share one; they do not also share the second.
    told_apart = int(timestamp) if timestamp else json.dumps([first.info.config, first.path.name])
    return digest(f"import {first.info.id} {told_apart}", 24)


def ranking(options: TrackingOptions) -> str:
    metric = f"--metric {options.metric}" if options.metric else "no --metric"
    return f"{metric} and --mode {options.mode}"


def counts_hash(trials: Sequence[TrialFolder], options: TrackingOptions) -> str:
    """A hash of how far each trial has come, and of the options that decide what is imported."""
    counts = [(trial.info.id, len(trial.results.marks), trial.status) for trial in trials]
    choices = options.keep_top_k, options.model_name, options.include, options.exclude
    return digest(repr((sorted(counts), choices, ranking(options))), 16)


def files_hash(trials: Sequence[TrialFolder]) -> str:
    """A hash of the trials' results, configs and errors, and of which checkpoints they have."""
    content = hashlib.sha256()
    for trial in trials:
        content.update(ascii((trial.info.config, trial.error, sorted(trial.checkpoints))).encode())
        if trial.results.marks:
            with trial.results.path.open("rb") as file:
                for block in iter(partial(file.read, 2**20), b""):
                    content.update(block)
    return content.hexdigest()[:16]
