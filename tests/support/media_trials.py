"""Trainables that log more than numbers."""

import sys
import time
from pathlib import Path

import numpy as np
from ray import tune

from rl_tracking import log_artifact


def shade(value):
    return np.full((3, 6, 8), value, np.uint8)


def artist(config):
    """Logs in every way. With `fails`, it logs a last word and crashes before any result."""
    import pandas as pd
    from matplotlib.figure import Figure

    print(f"hello from {config['name']}, whose key is {config['api_key']}")
    print("a complaint", file=sys.stderr)
    Path("own.txt").write_text(config["name"])
    if config["name"] == "fails":
        log_artifact("last_word", "the state before the crash")
        raise ValueError("bad shape\n[[1 2]\n [3 4]]")
    sys.ballast = ballast = np.ones(300_000_000 // 8)  # The first sample may come after the end.
    figure = Figure(figsize=(2, 1), dpi=50)
    figure.subplots().plot([1, 2])
    for iteration in (1, 2, 3):
        until = time.process_time() + 0.1
        while time.process_time() < until:
            ballast[0] += 1
        log_artifact("views/shade", shade(10 * iteration))
        more = {"plot": figure, "table": pd.DataFrame({"cell": ["=1+1"]})} if iteration == 2 else {}
        phase = "warm-up" if iteration < 3 else "done"
        result = {"score": iteration, "timesteps_total": 100 * iteration, "phase": phase}
        tune.report(result | more | {"seen": shade(iteration)})
    log_artifact("after/the end.json", {"n": np.int64(3)})
    log_artifact("odd", object())


def open_a_stray_run(config):
    import mlflow

    mlflow.set_tracking_uri(config["store"])
    mlflow.log_text("lost", "note.txt")


class Reused(tune.Trainable):
    """Logs its name at each stage of an actor's life."""

    def setup(self, config):
        log_artifact("set_up", config["name"])

    def reset_config(self, config):
        self.setup(config)
        return True

    def step(self):
        print(f"stepping {self.config['name']}")
        log_artifact("stepped", self.config["name"])
        if self.config["name"] == "last":
            open_a_stray_run(self.config)
        return {"score": 1, "done": True}
