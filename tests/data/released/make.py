"""How the samples beside this file were made, with the code of commit 256e826. Never run it again.

`store` ran on MLflow 3.1; `sweep`, `checkpoint` and `interface` on MLflow 3.18 and Ray 2.61.
Each ran in ROOT/NAME, a prefix that the tests replace in the database's dump.
"""

import json
import os
import shutil
import sqlite3
import sys
from pathlib import Path

ROOT, HERE = Path("/tmp/rl-tracking-sample"), Path(__file__).parent.absolute()
STORE = "sqlite:///mlflow.db"
SWEEP = """
import time
import ray
from rl_tracking import MLflowRLCallback
from tests.support.sweeps import tuner
from tests.support import trainables

class Scripted(trainables.Scripted):
    def step(self):
        time.sleep({2: 20, 4: 1000}.get(self.iteration, 0))
        return super().step()

ray.init(num_cpus=1, include_dashboard=False)
callback = MLflowRLCallback(
    "sqlite:///mlflow.db", experiment_name="toy", metric="eval/score", keep_top_k=2
)
space = {"scores": [1, 5, 2, 7, 3, 9]}
tuner(Scripted, space, callback).fit()
"""


def store():
    """Scores 1, 3 and 2. Version 2 is Staging, and version 1 Production after a rollback."""
    from rl_tracking import promote, rollback
    from tests.support.journals import send
    from tests.support.sweeps import write_sweep

    send(write_sweep(STORE, [1, 3, 2]).folder)
    for version in (1, 3):
        promote("toy", "Production", version=version, tracking_uri=STORE)
    rollback("toy", "Production", tracking_uri=STORE)


def sweep():
    """MLflow has two results when the sender stops, and Tune four when all is killed."""
    import psutil

    from tests.support.servers import wait_for

    def has(pattern, text=b""):
        return any(text in path.read_bytes() for path in Path().glob(pattern))

    def is_sent():
        (folder,) = Path("journals").iterdir()
        return not list(folder.glob("staged/*"))

    os.environ |= {"RL_TRACKING_JOURNAL_DIR": "journals", "TUNE_GLOBAL_CHECKPOINT_S": "0.2"}
    driver = psutil.Popen([sys.executable, "-c", SWEEP])
    wait_for(lambda: has("mlruns/**/weights.json", b": 5") and is_sent())
    (sender,) = [child for child in driver.children() if "rl_tracking._sender" in child.cmdline()]
    sender.suspend()
    wait_for(lambda: has("tune/sweep/experiment_state*", b"checkpoint_000003".hex().encode()))
    wait_for(lambda: has("tune/sweep/callback-states*", b"@\x1c\0\0\0\0\0\0"))  # The float 7
    for process in [sender, driver, *driver.children(recursive=True)]:
        process.kill()


def checkpoint():
    from rl_tracking import instrument, shape_rewards
    from tests.support import released_code
    from tests.test_main_job import tiny_ppo

    config = instrument(tiny_ppo(), episode_metrics={"steps": released_code.steps})
    algo = shape_rewards(config, released_code.stay_central).build_algo()
    algo.train()
    algo.save_to_path(str(Path.cwd()))
    checkout = str(HERE.parents[2]).encode()  # Pickled lambdas name their source file.
    for path in Path().rglob("*.pkl"):
        path.write_bytes(path.read_bytes().replace(checkout, b"/".ljust(len(checkout), b"x")))


if __name__ == "__main__" and sys.argv[1] == "interface":
    from tests.support.interface import interface

    lines = [f" {json.dumps(name)}: {json.dumps(value)}" for name, value in interface().items()]
    (HERE / "interface.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
elif __name__ == "__main__":
    os.environ["LOGNAME"] = "user"
    (folder := ROOT / sys.argv[1]).mkdir(parents=True)
    os.chdir(folder)
    globals()[sys.argv[1]]()
    if Path("mlflow.db").exists():
        Path("mlflow.sql").write_text("\n".join(sqlite3.connect("mlflow.db").iterdump()))
        Path("mlflow.db").unlink()
    shutil.make_archive(str(HERE / sys.argv[1]), "zip")
