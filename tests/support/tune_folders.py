"""Trainables whose checkpoints say what they are, and Tune folders written from given results."""

import csv
import json
import logging
import tempfile
import time
from pathlib import Path

from click.testing import CliRunner
from ray import tune

from rl_tracking.cli import main

EPOCH = 1_700_000_000
WARNING = "rl_tracking: "  # Each begins so.


def reporting(config):
    for iteration, score in enumerate(config["scores"], 1):
        with tempfile.TemporaryDirectory() as folder:
            weights = {"score": score, "iteration": iteration}
            Path(folder, "weights.json").write_text(json.dumps(weights))
            saved = tune.Checkpoint.from_directory(folder) if iteration % 2 == 0 else None
            tune.report({"score": score}, checkpoint=saved)


class Climber(tune.Trainable):
    """Its score grows by `rate`. With `crash_at` it fails there once, and then climbs faster."""

    def setup(self, config):
        self.score, self.bonus = 0, 0

    def step(self):
        if self.iteration + 1 == self.config.get("crash_at") and not self.bonus:
            raise RuntimeError("a planned crash")
        time.sleep(self.config["rate"] / 1000)  # Instant steps could all take the same time.
        self.score += self.config["rate"] + self.bonus
        return {"score": self.score}

    def save_checkpoint(self, folder):
        weights = {"score": self.score, "iteration": self.iteration}
        Path(folder, "weights.json").write_text(json.dumps(weights))

    def load_checkpoint(self, folder):
        self.score = json.loads(Path(folder, "weights.json").read_text())["score"]
        self.bonus = 0.5 if "crash_at" in self.config else 0

    def reset_config(self, new_config):
        self.setup(new_config)
        return True


def scored(scores, trial_id="abcde_00000"):
    """Results as Tune fills them in for a function that saves a checkpoint with each."""
    return [
        {
            "score": score,
            "timestamp": EPOCH + 10 * iteration,
            "checkpoint_dir_name": f"checkpoint_{iteration - 1:06d}",
            "done": False,
            "training_iteration": iteration,
            "trial_id": trial_id,
            "time_this_iter_s": 10.25,
            "time_total_s": 10.25 * iteration,
            "iterations_since_restore": iteration,
        }
        for iteration, score in enumerate(scores, 1)
    ]


def _flat(result, prefix=""):
    for key, value in result.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}/")
        else:
            yield f"{prefix}{key}", value


def write_trial(folder, results, config=None, files=("result.json",), every_column=False):
    """Like Tune, progress.csv has the first result's columns, unless `every_column`."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "params.json").write_text(json.dumps(config or {}))
    if "result.json" in files:
        lines = (json.dumps(result | {"config": config or {}}) + "\n" for result in results)
        (folder / "result.json").write_text("".join(lines))
    if "progress.csv" in files:
        rows = [dict(_flat(result)) for result in results]
        columns = {name: None for row in rows[: None if every_column else 1] for name in row}
        with (folder / "progress.csv").open("w", newline="") as file:
            writer = csv.DictWriter(file, columns, extrasaction="ignore", lineterminator="\n")
            writer.writeheader()
            writer.writerows(rows)
    for result in results:
        if name := result.get("checkpoint_dir_name"):
            (folder / name).mkdir(exist_ok=True)
            weights = {"score": result["score"], "iteration": result["training_iteration"]}
            (folder / name / "weights.json").write_text(json.dumps(weights))
    return folder


def run_import(folder, store, *arguments, experiment="toy", exit_code=0):
    """What the command printed."""
    command = ["import", str(folder), "--experiment", experiment, "--tracking-uri", store]
    logger = logging.getLogger("rl_tracking")
    logger.addHandler(logging.lastResort)  # Python's way to stderr, which pytest's handlers replace
    try:
        outcome = CliRunner().invoke(main, [*command, *arguments], catch_exceptions=False)
    finally:
        logger.removeHandler(logging.lastResort)
    assert outcome.exit_code == exit_code, outcome.output
    return outcome.output
