"""What the callback and its media rely on, of the insides of Tune, Ray and MLflow."""

import inspect
import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import ray
from ray import tune
from ray.experimental import internal_kv
from ray.tune.schedulers import PopulationBasedTraining, ResourceChangingScheduler
from ray.tune.search import ConcurrencyLimiter, Searcher
from ray.tune.utils.util import UtilMonitor

from rl_tracking import MLflowRLCallback
from rl_tracking.callback import _tune_internals as internals
from rl_tracking.rllib import call_in_trial, ended_jobs, follow_trainable, maker_of_group, portable
from rl_tracking.tracking.media import _transport
from rl_tracking.tracking.media._encoding import encode
from rl_tracking.tracking.media._items import item_of
from tests.support.journals import send
from tests.support.sweeps import history, runs, tuner, warnings
from tests.support.trainables import Scripted, Unsaveable

pytestmark = pytest.mark.oldest


class Once(Searcher):
    def suggest(self, trial_id):
        return {"scores": [5, 9, 1]}

    def on_trial_complete(self, *arguments, **options):
        pass


class Probe(tune.Callback):
    """Tries each private name in the hook that uses it, and keeps what it gave or raised."""

    def __init__(self):
        self.found = {}

    def note(self, name, function):
        try:
            self.found[name] = function()
        except Exception as error:
            self.found[name] = error

    def on_trial_start(self, trial, **info):
        watch = portable("rl_tracking.tracking.media._in_trial", "watch_trial", False)
        self.note("process", lambda: call_in_trial(trial, watch).result(60)[0])
        self.note("maker", lambda: maker_of_group(self.found["process"].group))
        self.note("objective", internals.tune_objective)
        self.note("scheduler", lambda: type(internals.scheduler()))

    def on_checkpoint(self, trial, **info):
        self.note("saving", lambda: internals.metrics_being_saved()["training_iteration"])
        self.note("controller", internals._controller)
        self.note("decision", lambda: internals.decisions_after_saves()[trial.trial_id])

    def on_trial_complete(self, trial, **info):
        self.note("saves", lambda: self.reordered(internals.CheckpointList(trial), trial))
        self.note("donors", internals.donor_checkpoints)

    @staticmethod
    def reordered(listed, trial):
        """The iterations of Tune's best and latest, once we have changed both."""
        listed.sort_by_score()
        listed.saves = listed.saves[::-1]
        listed.latest = listed.saves[0]
        manager = trial.run_metadata.checkpoint_manager
        reversed_best = manager.best_checkpoint_result
        listed.sort_by_score()
        saves = reversed_best, manager.best_checkpoint_result, manager.latest_checkpoint_result
        return [save.metrics["training_iteration"] for save in saves]


@pytest.fixture(scope="module")
def found(ray_session, tmp_path_factory):
    """What a probe found in one sweep, by name. It raises what the probe met."""
    pbt = PopulationBasedTraining(
        "training_iteration", perturbation_interval=9, custom_explore_fn=dict
    )
    saving = tune.CheckpointConfig(
        checkpoint_frequency=1,
        checkpoint_score_attribute="eval/score",
        checkpoint_score_order="max",
    )
    settings = tune.TuneConfig(
        metric="training_iteration", mode="min", scheduler=ResourceChangingScheduler(pbt, None)
    )
    probe, storage = Probe(), str(tmp_path_factory.mktemp("tune"))
    space = {"scores": [5, 9, 1]}
    tuner(Scripted, space, probe, settings, checkpoint_config=saving, storage_path=storage).fit()

    def get(name):
        if isinstance(probe.found[name], Exception):
            raise probe.found[name]
        return probe.found[name]

    return get


def test_tune_run_has_metric_mode_and_checkpoint_config_as_locals(found):
    objective = found("objective")
    assert objective.metric == "training_iteration"
    assert set(objective.modes) == {("training_iteration", "min"), ("eval/score", "max")}


def test_a_searcher_has_metric_and__mode_also_within_a_limiter():
    searcher = ConcurrencyLimiter(Once("loss", "min"), 1).searcher
    assert (searcher.metric, searcher._mode) == ("loss", "min")


def test_the_controller_has_scheduler_alg_with_its__base_scheduler(found):
    assert found("scheduler") is PopulationBasedTraining


def test_the_controller_has__cached_trial_decisions(found):
    assert found("decision") == "STOP"


def test_the_controller_has__callbacks_and_counts_each_trials_saves(found):
    controller = found("controller")
    assert Probe in map(type, controller._callbacks._callbacks)
    assert controller._checkpoint_manager._trial_num_checkpoints_since_last_sync["new"] == 0


def test_tunes_reporter_and_storage_announce_a_checkpoint():
    from ray.train._internal.storage import StorageContext
    from ray.tune.experimental.output import TuneTerminalReporter

    assert TuneTerminalReporter.__module__ == "ray.tune.experimental.output"
    assert "saved a checkpoint" in inspect.getsource(TuneTerminalReporter.on_checkpoint)
    said = inspect.getsource(StorageContext.persist_current_checkpoint)
    assert 'logger.info(f"Checkpoint successfully created' in said


def test__process_trial_save_has_checkpoint_value_as_a_local(found):
    assert found("saving") == 3


def test_the_checkpoint_manager_goes_by__checkpoint_results_and__latest_checkpoint_result(found):
    assert found("saves") == [3, 2, 2]


def test_pbt_has__trial_state_with_a_last_checkpoint(found):
    assert found("donors") == []


def test_a_worker_names_its_log_files(found):
    assert {
        stream for stream, (path, _) in found("process").logs.items() if Path(path).is_file()
    } == {"stdout", "stderr"}


def test_the_table_of_placement_groups_has_creator_actor_id(found):
    assert found("maker") == ""  # A driver made it.


def test_the_table_of_jobs_says_which_have_ended(ray_session):
    assert ray.get_runtime_context().get_job_id() not in ended_jobs()


def test_internal_kv_puts_lists_gets_and_deletes(ray_session):
    for key in ("contract/a", "contract/b"):
        _transport._store("put", key, b"1")
    assert len(_transport._store("list", "contract/")) == 2
    assert _transport._store("get", "contract/a") == b"1"
    assert [bool(_transport._store("del", "contract/a")) for _ in range(2)] == [True, False]
    _transport._store("del", "contract/", del_by_prefix=True)
    assert _transport._store("list", "contract/") == []


def test_a_trainable_asks_its__monitor_at_each_result_and_as_it_stops():
    calls, methods = [], dict(vars(UtilMonitor))
    followed, other = Scripted({"scores": [1, 2]}), Scripted({"scores": [1]})
    for name in ("replaced", "latest"):
        follow_trainable(followed, lambda name=name: calls.append(name))
    other.train()
    followed.train()
    followed.stop()
    assert calls == ["latest"] * 2
    assert dict(vars(UtilMonitor)) == methods


def test_without_a__monitor_nothing_is_followed():
    follow_trainable(trainable := SimpleNamespace(), print)
    assert vars(trainable) == {}


def test_a_save_ends_in__report_class_trainable_checkpoint(tmp_path):
    assert internals.can_forgive_saves()
    trainable = Unsaveable({"scores": [1]})
    trainable._storage = SimpleNamespace(current_checkpoint_index=0)
    internals.forgiving_next_save()(trainable)
    assert trainable.save().checkpoint is None
    with pytest.raises(TypeError, match="cannot pickle"):  # Only the next is forgiven.
        trainable.save()


def test_without_these_names_a_sweep_trains_and_is_tracked(
    ray_session, store, client, caplog, monkeypatch
):
    monkeypatch.setattr(internals, "Trainable", object)
    monkeypatch.setattr(internals, "_caller_locals", lambda *_: {})
    monkeypatch.setattr(_transport, "_store", lambda action, *_, **__: getattr(internal_kv, action))
    callback = MLflowRLCallback(
        store, experiment_name="toy", metric="eval/score", journal_dir="journals", offline=True
    )
    saving = tune.CheckpointConfig(checkpoint_at_end=False)
    assert (
        not tuner(Unsaveable, {"scores": [1, 2]}, callback, checkpoint_config=saving).fit().errors
    )
    send(Path("journals"))
    assert history(client, runs(client)[0], "eval/score") == [(1, 1), (2, 2)]
    assert sum("With this release of Ray" in each for each in warnings(caplog)) == 1


def test_an_image_is_named_as_by_mlflows_log_image(client):
    def form(path):
        return re.sub(r"(timestamp\W)\d+(\W)[\w-]+", r"\1TIME\2ID", path)

    pixels, run_id = np.zeros((4, 4, 3), np.uint8), client.create_run("0").info.run_id
    client.log_image(run_id, pixels, key="views/top", step=7, synchronous=True)
    theirs = {form(each.path) for each in client.list_artifacts(run_id, "images")}
    assert set(map(form, encode(item_of("views/top", pixels), 7).files)) == theirs
