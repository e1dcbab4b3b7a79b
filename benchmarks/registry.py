"""A new best, a promotion and a load, in a model with 10 versions and in one with 1,000.

A new best is its upload, version, stage move and description, and the pruning of another. The
promotion names its version, and the load is `load_checkpoint` of a tiny checkpoint.

The peer is the fewest calls of MLflow's client that do the same, with no history, top k or checks.
On SQLite, and over HTTP to PostgreSQL (see scripts/install-services).
"""

import logging
import os
import statistics
import sys
import tempfile
import time
import warnings
from collections import defaultdict
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import mlflow

from rl_tracking.scores import Tag
from rl_tracking.store import connect

sys.path.insert(0, str(Path(__file__).parents[1]))
from rl_tracking import load_checkpoint, promote
from rl_tracking.delivery.sender._registrar import Registrar
from rl_tracking.registry._versions import read_versions
from tests.support.journals import drain
from tests.support.servers import mlflow_server, postgres, wait_for
from tests.support.sweeps import finish, open_tracker, report_scores

SIZES, ROUNDS, KEEP = (10, 1000), 15, 5
seconds = defaultdict(list)


@contextmanager
def timing(*what):
    began = time.perf_counter()
    yield
    seconds[what].append(time.perf_counter() - began)


class Model:
    """Earlier sweeps' versions, and a sweep under way whose top k is full."""

    def __init__(self, uri, size):
        self.client, self.uri, self.size, self.name = (
            connect(uri, uri, create=True),
            uri,
            size,
            f"m{size}",
        )
        self.tracker = open_tracker(uri, experiment_name=self.name, metric="score")
        report_scores(self.tracker, range(1, KEEP + 1))
        drain(self.tracker.journal)
        self.sample = sample = read_versions(self.client, self.name)[0]
        for index in range(size - KEEP):
            tags = {tag: text for tag, text in sample.tags.items() if "stage_move" not in tag}
            tags |= {Tag.RANKING: f"{index // KEEP:032x}", "score": "0"}
            source = f"{self.root}/earlier/{index}"
            self.client.create_model_version(self.name, source, sample.run_id, tags)

    @property
    def root(self):
        return self.client.get_run(self.sample.run_id).info.artifact_uri

    def ours(self, turn):
        def timed(registrar, event):
            # A sender that has been running has no backlog of metrics, and knows the run.
            wait_for(lambda: self.tracker.journal.is_delivered("runs"))
            registrar._delivery.runs.get(event.run)
            with timing("A new best", "ours", self.size):
                return register(registrar, event)

        register = Registrar.register
        report_scores(self.tracker, [KEEP + turn], first_iteration=KEEP + turn)
        with patch.object(Registrar, "register", timed):
            drain(self.tracker.journal)
        with timing("A promotion", "ours", self.size):
            assert promote(self.name, "Production", version=6 + turn % 2, tracking_uri=self.uri)
        with timing("A load by stage", "ours", self.size):
            checkpoint = load_checkpoint(f"models:/{self.name}/Staging", tracking_uri=self.uri)
        assert f'"score": {KEEP + turn}' in Path(checkpoint.path, "weights.json").read_text()
        return Path(checkpoint.path).parent

    def bare(self, turn, folder):
        client, name, run_id = self.client, self.name, self.sample.run_id
        source = f"{self.root}/bare/{turn}"
        with timing("A new best", "bare", self.size):
            client.log_artifacts(run_id, str(folder), f"bare/{turn}")
            number = client.create_model_version(name, source, run_id, {"score": "0"}).version
            client.set_registered_model_alias(name, "bare", number)
        with timing("A promotion", "bare", self.size):
            client.set_registered_model_alias(name, "other", number)
            client.transition_model_version_stage(name, number, "Archived")
        with tempfile.TemporaryDirectory() as target, timing("A load by stage", "bare", self.size):
            mlflow.artifacts.download_artifacts(f"models:/{name}@bare", dst_path=target)
        client.delete_model_version(name, number)


def compare(label, uri):
    seconds.clear()
    mlflow.set_tracking_uri(uri)
    mlflow.set_registry_uri(uri)
    models = [Model(uri, size) for size in SIZES]
    for turn in range(1, ROUNDS + 1):
        for model in models:
            model.bare(turn, model.ours(turn))
    for model in models:
        finish(model.tracker)
        assert len(read_versions(model.client, model.name)) == model.size
    for what in dict.fromkeys(key[0] for key in seconds):
        figures = []
        for who in ("ours", "bare"):
            few, many = (1000 * statistics.median(seconds[what, who, size]) for size in SIZES)
            figures.append(f"{who} {few:.0f} ms, {many:.0f} ms ({many / few:.2f})")
        print(f"{label}. {what}: {'; '.join(figures)}", flush=True)


with tempfile.TemporaryDirectory() as folder:
    os.chdir(folder)
    os.environ["MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT"] = "true"
    os.environ["MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR"] = "false"
    logging.getLogger("mlflow").setLevel(logging.ERROR)
    warnings.simplefilter("ignore", FutureWarning)
    compare("SQLite", f"sqlite:///{folder}/mlflow.db")
    with postgres() as database, mlflow_server(folder, database) as url:
        compare("HTTP to PostgreSQL", url)
