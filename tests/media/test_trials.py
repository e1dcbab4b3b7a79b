"""Artifacts, load and files on their way from real trials to their runs."""

import re
from pathlib import Path

import pytest
from PIL import Image
from ray import tune

from rl_tracking import ArgumentError, MLflowRLCallback, NotFoundError, find_run, start_run
from rl_tracking.tracking.media import _transport
from tests.support.journals import send
from tests.support.media_trials import Reused, artist
from tests.support.sweeps import files_under, runs, tuner, warnings

pytestmark = pytest.mark.usefixtures("ray_session")


def fit(trainable, space, store, *arguments, **run_options):
    options = {"experiment_name": "toy", "journal_dir": "journals", "offline": True}
    callback = MLflowRLCallback(store, keep_top_k=0, save_artifact=True, **options)
    results = tuner(trainable, space, callback, *arguments, **run_options).fit()
    send(Path("journals"))
    heard, left = _transport.look()
    # A stopping actor may have been about to post its load.
    assert not heard and {item.kind for item in left} <= {"load"}
    return results


def folder_of(run):
    return Path(run.info.artifact_uri.removeprefix("file://"))


def images(run, key):
    """The first pixel's red, by step."""
    paths = folder_of(run).glob(f"images/{key.replace('/', '?')}?step*.png")
    return {
        int(re.search(r"step\W(\d+)", p.name)[1]): Image.open(p).getpixel((0, 0))[0] for p in paths
    }


@pytest.mark.oldest
def test_a_functions_media_load_output_and_files_are_on_its_run(store, client, caplog):
    space = {"name": tune.grid_search(["works", "fails"]), "api_key": "hunter2222"}
    syncing = tune.SyncConfig(sync_artifacts=True)
    results = fit(artist, space, store, log_to_file=True, sync_config=syncing)

    works, fails = (find_run(result, tracking_uri=store) for result in results)
    assert (works.info.run_name, fails.info.run_name) == ("name=works #0", "name=fails #1")
    assert images(works, "views/shade") == {100: 10, 200: 20, 300: 30}
    assert images(works, "seen") == {100: 1, 200: 2, 300: 3}
    assert list(images(works, "plot")) == [200]
    assert works.data.tags["mlflow.loggedImages"] == "True"
    assert not any(key.startswith("seen") for key in works.data.metrics)

    def text(run, pattern):
        (path,) = folder_of(run).glob(pattern)
        return path.read_text()

    assert text(works, "tables/table/*200.csv") == "cell\n'=1+1\n"
    assert text(works, "text/phase/*") == "[step 100] warm-up\n[step 300] done\n"
    assert '"n": 3' in text(works, "after/the end.json")
    assert text(fails, "last_word.txt") == "the state before the crash"
    assert sum("'odd' is left out: it is a object" in each for each in warnings(caplog)) == 1

    for run, name in ((works, "works"), (fails, "fails")):
        assert text(run, "own.txt") == name
        for path in ("stdout", "console/stdout.txt"):
            assert text(run, path).endswith(f"hello from {name}, whose key is ***\n")
        assert "a complaint" in text(run, "console/stderr.txt")
    assert "**Last error:** ValueError&#58; bad shape\n" in fails.data.tags["mlflow.note.content"]

    def peak(key):
        return max(point.value for point in client.get_metric_history(works.info.run_id, key))

    assert 300 < peak("system/memory_usage_megabytes") < 900
    assert peak("system/cpu_utilization_percentage") > 15

    by_id = find_run(works.data.tags["trial_id"], tracking_uri=store)
    assert by_id.info.run_id == works.info.run_id
    with pytest.raises(NotFoundError, match="rl-tracking status"):
        find_run("it's gone", tracking_uri=store)
    with pytest.raises(ArgumentError, match="get_best_result"):
        find_run(results)


def test_a_reused_actor_keeps_its_trials_apart_and_a_stray_run_is_pointed_out(
    store, client, caplog
):
    space = {"name": tune.grid_search(["first", "second", "last"]), "store": store}
    settings = tune.TuneConfig(
        reuse_actors=True, max_concurrent_trials=1, trial_name_creator=lambda t: t.config["name"]
    )
    saving = tune.CheckpointConfig(checkpoint_at_end=False)
    results = fit(Reused, space, store, settings, checkpoint_config=saving)
    assert not results.errors
    assert len({result.metrics["pid"] for result in results}) == 1
    assert [run.info.run_name for run in runs(client)] == ["first", "second", "last"]
    for run in runs(client):
        name, folder = run.info.run_name, folder_of(run)
        assert {(folder / f"{each}.txt").read_text() for each in ("set_up", "stepped")} == {name}
        assert re.findall("stepping .*", (folder / "console/stdout.txt").read_text()) == [
            f"stepping {name}"
        ]
        assert "system/memory_usage_megabytes" in run.data.metrics
    assert sum("rl_tracking.log_artifact(name, value)" in each for each in warnings(caplog)) == 1


def test_a_loop_gets_its_runners_artifacts_and_knows_its_run(store, client):
    from ray.rllib.algorithms.ppo import PPOConfig

    from rl_tracking import log_artifact

    def on_sample_end(env_runner, **_):
        log_artifact(f"runner_{env_runner.worker_index}", "sampled")

    config = PPOConfig().environment("CartPole-v1").env_runners(num_env_runners=1)
    config.training(train_batch_size_per_learner=128, num_epochs=1)
    algo = config.callbacks(on_sample_end=on_sample_end).build_algo()
    with start_run(algo, store, journal_dir="journals", keep_top_k=0) as run:
        client.set_tag(run.run_id, "env", "mine")
        run.log(algo.train())
        log_artifact("notes", "from the block")
    with start_run(algo, store, journal_dir="offline", offline=True) as offline:
        assert offline.run_id is None
    algo.stop()

    stored = client.get_run(run.run_id)
    assert {"runner_1.txt", "notes.txt"} <= set(files_under(client, stored))
    assert stored.data.tags["env"] == "mine"
    assert stored.data.metrics["system/memory_usage_megabytes"] > 100
    assert find_run(stored.data.tags["trial_id"]).info.run_id == run.run_id
