"""Small trainables with scripted results. They import little, so their actors start quickly."""

import json
import tempfile
import threading
import time
from pathlib import Path

from ray import tune


def wait_for(path):
    while not path.exists():
        time.sleep(0.05)


class Scripted(tune.Trainable):
    """Reports `scores` in turn. Its checkpoint says which score its "weights" had."""

    def setup(self, config):
        self.score = None

    def step(self):
        config, iteration = self.config, self.iteration + 1
        crashed = config.get("crash_marker") and Path(config["crash_marker"])
        if iteration == config.get("crash_at") and not (crashed and crashed.exists()):
            if crashed:
                crashed.touch()
            raise RuntimeError(f"boom at {iteration} {config.get('api_key', '')}")
        if iteration == config.get("wait_at"):
            wait_for(Path(config["wait_for"]))
        time.sleep(config.get("sleep", 0))
        scores = config["scores"]
        self.score = scores[self.iteration]
        return {"eval": {"score": self.score}, "done": iteration == len(scores)}

    def save_checkpoint(self, folder):
        weights = {"score": self.score, "iteration": self.iteration}
        (Path(folder) / "weights.json").write_text(json.dumps(weights))

    def load_checkpoint(self, folder):
        self.score = json.loads((Path(folder) / "weights.json").read_text())["score"]

    def reset_config(self, config):
        self.setup(config)
        return True


class Releasing(tune.Callback):
    """Ends a trial's `wait_for` once Tune has given the trial up. Tune would wait 10 s for it."""

    def on_trial_start(self, trial, **info):
        def release():
            while trial.status != "TERMINATED":
                time.sleep(0.05)
            Path(trial.config["wait_for"]).touch()

        threading.Thread(target=release, daemon=True).start()


class Unsaveable(Scripted):
    def save_checkpoint(self, folder):
        raise TypeError("cannot pickle this")


class NeverSaves(tune.Trainable):
    def step(self):
        return {"eval": {"score": self.iteration}, "done": self.iteration == 2}


class Climber(tune.Trainable):
    """Climbs by `lr` each iteration, so a larger one is better."""

    def setup(self, config):
        self.height = 0.0

    def step(self):
        self.height += self.config["lr"]
        return {"height": self.height, "used_lr": self.config["lr"], "timesteps_this_iter": 10}

    def save_checkpoint(self, folder):
        (Path(folder) / "weights.json").write_text(json.dumps({"score": self.height}))

    def load_checkpoint(self, folder):
        self.height = json.loads((Path(folder) / "weights.json").read_text())["score"]

    def reset_config(self, config):
        self.setup(config)
        return True


class Paced(Climber):
    """Each step and save leaves a file such as "weak save 2"; `waits` holds it up for another."""

    def reach(self, action, iteration):
        moment = f"{self.config['name']} {action} {iteration}"
        Path(self.config["folder"], moment).touch()
        if awaited := self.config["waits"].get(moment):
            wait_for(Path(self.config["folder"], awaited))

    def step(self):
        self.reach("step", self.iteration + 1)
        self.height += {"weak": 0.01, "strong": 1, "copy": 3}[self.config["name"]]
        return {"height": self.height}

    def save_checkpoint(self, folder):
        self.reach("save", self.iteration)
        super().save_checkpoint(folder)


def scripted_function(config):
    for iteration, score in enumerate(config["scores"], 1):
        with tempfile.TemporaryDirectory() as folder:
            weights = {"score": score, "iteration": iteration}
            (Path(folder) / "weights.json").write_text(json.dumps(weights))
            saves = iteration in config.get("saves_at", [iteration])
            checkpoint = tune.Checkpoint.from_directory(folder) if saves else None
            tune.report({"eval": {"score": score}}, checkpoint=checkpoint)


class Moody(Scripted):
    """Its saves fail at the iterations in `failing`, and it asks for those in `asks_at` itself."""

    def step(self):
        asks = (
            {"should_checkpoint": True}
            if self.iteration + 1 in self.config.get("asks_at", ())
            else {}
        )
        return super().step() | asks

    def save_checkpoint(self, folder):
        if log := self.config.get("save_log"):
            with Path(log).open("a") as file:
                file.write(f"{self.iteration}\n")
        if self.iteration in self.config.get("failing", ()):
            raise OSError("the disk hiccuped")
        super().save_checkpoint(folder)
        if self.iteration == self.config.get("blocked_at"):
            # Tune copies what it can to its storage, and then fails at this.
            Path(folder, "z").mkdir()
            target = Path(self._storage.trial_fs_path, f"checkpoint_{self.iteration - 1:06d}")
            target.mkdir()
            (target / "z").touch()
