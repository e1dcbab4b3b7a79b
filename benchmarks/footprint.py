"""Checkpoints on disk, and uploads, for a trial whose score keeps rising with some noise.

The peer on disk is Tune's own top 5: a checkpoint each iteration, with `num_to_keep`. The peer for
uploads is one for each score that enters the top 5. Arguments are the numbers of iterations.
A step takes 50 ms and a checkpoint 2 MB. The final versions are checked to be the five best.
"""

import heapq
import os
import random
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import ray
from ray import tune

from rl_tracking import MLflowRLCallback, list_models

KEEP, STEP_S, CHECKPOINT_BYTES = 5, 0.05, 2_000_000


class Rising(tune.Trainable):
    def step(self):
        time.sleep(STEP_S)
        scores = self.config["scores"]
        return {"score": scores[self.iteration], "done": self.iteration + 1 == len(scores)}

    def save_checkpoint(self, folder):
        Path(folder, "weights").write_bytes(bytes(CHECKPOINT_BYTES))


class Peak(tune.Callback):
    """Counts Tune's storage and the journal together. A hard link is no second checkpoint."""

    def __init__(self, folder):
        self.folder, self.peak = folder, 0

    def on_checkpoint(self, **info):
        files = set()
        for part in ("tune", "journals"):
            for parent, _, names in os.walk(self.folder / part):
                with suppress(FileNotFoundError):
                    if "weights" in names:
                        files.add(Path(parent, "weights").stat().st_ino)
        self.peak = max(self.peak, len(files))


def fit(folder, scores, callbacks, **saving):
    """The peak number of checkpoints, those left at the end, and the seconds."""
    peak, began = Peak(folder), time.perf_counter()
    run_config = tune.RunConfig(
        storage_path=str(folder / "tune"),
        callbacks=[*callbacks, peak],
        checkpoint_config=tune.CheckpointConfig(**saving),
        verbose=0,
    )
    assert (
        not tune.Tuner(Rising, param_space={"scores": scores}, run_config=run_config).fit().errors
    )
    return peak.peak, len(list(folder.glob("tune/**/weights"))), time.perf_counter() - began


def entries_into_the_top(scores):
    top, entries = [float("-inf")] * KEEP, 0
    for score in scores:
        entries += heapq.heappushpop(top, score) != score
    return entries


def compare(iterations, folder):
    chance = random.Random(0)
    scores = [step + chance.gauss(0, 5) for step in range(iterations)]
    store = f"sqlite:///{folder}/mlflow.db"
    callback = MLflowRLCallback(
        store, metric="score", model_name="rising", journal_dir=folder / "ours/journals"
    )
    peak, left, seconds = fit(folder / "ours", scores, [callback])
    saving = {"checkpoint_frequency": 1, "num_to_keep": KEEP, "checkpoint_score_attribute": "score"}
    peer_peak, _, peer_seconds = fit(folder / "peer", scores, [], **saving)
    versions = list_models("rising", tracking_uri=store)
    assert sorted(versions.score) == sorted(scores)[-KEEP:]
    uploads, entries = versions.version.max(), entries_into_the_top(scores)
    print(
        f"{iterations} iterations: peak {peak} checkpoints against {peer_peak} "
        f"({peak / peer_peak:.1f}), {left} left; {uploads} uploads against {entries} "
        f"({uploads / entries:.3f}); {seconds:.0f} s against {peer_seconds:.0f} s",
        flush=True,
    )


ray.init(num_cpus=1, include_dashboard=False)
for count in map(int, sys.argv[1:] or [300, 3000]):
    with tempfile.TemporaryDirectory() as name:
        os.chdir(name)
        compare(count, Path(name))
