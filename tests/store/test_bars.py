"""Loading draws no download bar, and leaves MLflow's own downloads as they were."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from rl_tracking import log_model, promote
from tests.support.acting_checkpoints import ppo, save
from tests.support.journals import send
from tests.support.sweeps import write_sweep

pytestmark = [pytest.mark.slow, pytest.mark.oldest]

VARIABLE = "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR"
# MLflow draws its bars if tqdm is installed, which is not among our requirements.
TQDM = """
class tqdm:
    def __init__(self, *args, desc="", **options):
        print("BAR", desc, flush=True)

    def __getattr__(self, name):
        return lambda *args: None
"""
PROGRAM = f"""
import os, sys, types
import mlflow
import ray
import rl_tracking as rl
from rl_tracking.report import render_page
from rl_tracking.store import connect
from tests.support.acting_checkpoints import ppo

sys.modules["tqdm.auto"] = types.ModuleType("tqdm.auto")
exec({TQDM!r}, vars(sys.modules["tqdm.auto"]))

name, local, server = sys.argv[1:]
uri = f"models:/{{name}}/Staging"
for store in ({{"tracking_uri": local}}, {{"tracking_uri": server}}):
    rl.load_best_model(name, stage="Staging", **store)
    rl.load_model(uri, **store)
    rl.load_checkpoint(uri, **store)
    rl.warm_start(ppo("CartPole-v1"), uri, **store)
    rl.follow(name, "Staging", **store).close()
    render_page(connect(**store), f"{{name}}-sweep")
rl.export_policy(uri, "policy.onnx", env=False, **store)
ray.init(num_cpus=1, include_dashboard=False)
rl.evaluate_checkpoints(uri, episodes=1, **store)
assert "{VARIABLE}" not in os.environ

print("THE USER'S OWN", flush=True)
mlflow.set_tracking_uri(server)
mlflow.artifacts.download_artifacts(f"models:/{{name}}/1")
for os.environ["{VARIABLE}"] in ("true", "false"):
    print("SET", flush=True)
    rl.load_model(uri, **store)
"""


def test_no_way_of_loading_draws_a_bar_unless_the_user_asks(store, server, name, tmp_path):
    checkpoint = save(ppo("CartPole-v1"), tmp_path / "checkpoint")
    for uri in (store, server):
        log_model(checkpoint, registered_model_name=name, tracking_uri=uri)
        promote(name, "Staging", version=1, tracking_uri=uri)
        send(write_sweep(uri, [1, 2], experiment_name=f"{name}-sweep").folder)
    variables = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    variables.pop(VARIABLE, None)
    command = [sys.executable, "-c", PROGRAM, name, store, server]
    done = subprocess.run(command, capture_output=True, text=True, env=variables)
    assert done.returncode == 0, done.stderr
    ours, _, later = done.stdout.partition("THE USER'S OWN")
    assert "BAR" not in ours
    assert ["BAR" in part for part in later.split("SET")] == [True, True, False]
    assert "INFO mlflow" not in done.stderr and "alembic" not in done.stderr
