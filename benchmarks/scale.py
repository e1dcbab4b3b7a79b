"""The driver's cost per result at 100 and 1,000 trials, and memory as results pile up."""

import gc
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import ray
from _replay import results, trials

from rl_tracking import MLflowRLCallback

AT_ONCE = 10


def megabytes():
    gc.collect()
    return psutil.Process().memory_info().rss / 2**20


def replay(trial_count, replayed, journal_dir):
    """Seconds per result in all hooks, starts and ends included, and the memory gained."""
    callback = MLflowRLCallback(journal_dir=journal_dir, offline=True, instrument=False)
    sweep = trials(trial_count, Path.cwd())
    callback.setup()
    before, began = megabytes(), time.perf_counter()
    for first in range(0, trial_count, AT_ONCE):
        running = sweep[first : first + AT_ONCE]
        for trial in running:
            callback.on_trial_start(iteration=0, trials=sweep, trial=trial)
        for result in replayed:
            for trial in running:
                callback.on_trial_result(iteration=0, trials=sweep, trial=trial, result=result)
                callback.on_step_end(iteration=0, trials=sweep)
        for trial in running:
            callback.on_trial_complete(iteration=0, trials=sweep, trial=trial)
    seconds, gained = time.perf_counter() - began, megabytes() - before
    callback.on_experiment_end(trials=sweep)
    return seconds / trial_count / len(replayed), gained


def peak_of_sync(journal_dir):
    command = [sys.executable, "-m", "rl_tracking", "sync", journal_dir]
    peak = 0
    with psutil.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            peak = max(peak, process.memory_info().rss)
            time.sleep(0.05)
    assert process.returncode == 0
    return peak / 2**20


with tempfile.TemporaryDirectory() as folder:
    os.chdir(folder)
    ray.init(num_cpus=1, include_dashboard=False)
    hundred = results(100)
    few = statistics.median(replay(100, hundred, "few")[0] for _ in range(3))
    many, gained = replay(1000, hundred, "many")
    print(f"Per result: {few * 1e6:.0f} us at 100 trials, {many * 1e6:.0f} us at 1,000", end=" ")
    print(f"({many / few:.2f}); the 100,000 results gained the driver {gained:.1f} MB")
    for count in (300, 3000):
        gained = replay(1, results(count), f"backlog-{count}")[1]
        peak = peak_of_sync(f"backlog-{count}")
        print(f"One trial, {count} results: driver +{gained:.1f} MB, peak of sync {peak:.0f} MB")
