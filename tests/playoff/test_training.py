"""The one line around real RLlib, whose weights follow a script."""

import logging
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from ray import tune

from rl_tracking import MLflowRLCallback, list_models, start_run
from tests.support.journals import command, send
from tests.support.playoffs import (
    QUICK,
    Arms,
    Pulling,
    live_sweep,
    loop,
    problems,
    pulling,
    staged_arm,
    stand_in,
    train,
)
from tests.support.sweeps import tuner

slow = pytest.mark.slow
in_one_process = pytest.mark.usefixtures("ray_session", "local_worker")


@slow
def test_a_steady_70_beats_a_lucky_100(ray_session, store, caplog):
    config = pulling([0] * 24 + [1]).debugging(seed=None)
    callback = MLflowRLCallback(store, journal_dir="journals", confirm=QUICK, keep_top_k=3)
    assert not tuner(Pulling, config, callback, stop={"training_iteration": 25}).fit().errors
    table = list_models("Arms", tracking_uri=store)
    assert staged_arm(store) == 1 and len(table) == 3 and table.score.max() == 100
    assert (table.stage[0], table.score[0], table.eval_mean[0]) == ("Staging", 70, 70)
    assert not problems(caplog) and not list(Path("journals").iterdir())


@in_one_process
@pytest.mark.parametrize(("named", "arm", "mean"), [({}, 1, 70), ({"level": 1}, 2, 500)])
def test_under_a_curriculum_all_play_one_level(store, named, arm, mean):
    config = pulling([2, 2, 1, 2], levels={3: 9})
    config.evaluation(evaluation_config={"env_config": {"level": 1}})
    table = loop(config, store, 4, confirm=QUICK | {"env_config": named})
    assert sorted(table.score) == [10, 70, 500, 500]
    assert (staged_arm(store), table.eval_mean[0], table.eval_env.nunique()) == (arm, mean, 1)


@in_one_process
def test_a_plain_loops_last_weights_play_without_a_score(store):
    config = pulling([2] * 44 + [1]).evaluation(evaluation_interval=2)
    table = loop(config, store, 45, confirm=QUICK)
    assert (staged_arm(store), table.training_iteration[0], len(table)) == (1, 45, 5)


class DiesOnce(tune.Callback):
    def on_step_end(self, iteration, trials, **info):
        if trials[0].last_result.get("training_iteration", 0) >= 4 and not Path("died").exists():
            Path("died").touch()
            raise RuntimeError("a planned crash")


@in_one_process
def test_the_shortlist_lasts_through_a_restore(store, caplog):
    config = pulling([2, 1, 2, 2, 2, 2], level=1).evaluation(evaluation_config={"env_config": {}})
    confirm = QUICK | {"env_config": {"level": 9}}
    options = {"confirm": confirm, "keep_top_k": 1, "offline": True}
    callback = MLflowRLCallback(store, journal_dir="journals", **options)
    with pytest.raises(RuntimeError, match="planned crash"):
        tuner(Pulling, config, callback, also=[DiesOnce()], stop={"training_iteration": 6}).fit()
    send(Path("journals"))
    assert "Tuner.restore goes on" in problems(caplog)[0] and staged_arm(store) == 2
    assert not tune.Tuner.restore(str(Path("tune/sweep").absolute()), Pulling).fit().errors
    send(Path("journals"))
    (only,) = list_models("Arms", tracking_uri=store).itertuples()
    assert (only.training_iteration, only.eval_mean, only.stage) == (2, 70, "Staging")


WITHOUT_RAY = """
import os, sys, psutil, ray, rl_tracking
from tests.support.playoffs import Arms, pulling

class Chatty(Arms):
    def reset(self, **options):
        print("a line on standard output")
        return super().reset(**options)

ray.init(num_cpus=1, include_dashboard=False)
runners = int(sys.argv[2])
config = pulling([2, 1, 2], level=1).environment(Chatty).evaluation(evaluation_interval=None)
algo = config.env_runners(num_env_runners=runners).build_algo()
confirm = {"timeout": 120, "env_config": {"level": 9}}
with rl_tracking.start_run(algo, sys.argv[1], journal_dir="journals", confirm=confirm) as run:
    for _ in range(3):
        run.log(algo.train())
    if not runners:
        algo.stop()
        ray.shutdown()
assert ray.is_initialized() == bool(runners) and "mlflow" not in sys.modules
ray.shutdown()
everyone = [process.info for process in psutil.process_iter(["ppid", "cmdline"])]  # Zombies too.
assert not [p for p in everyone if p["ppid"] == os.getpid() and "import serve" in str(p["cmdline"])]
"""


@slow
@pytest.mark.parametrize("runners", ["0", "1"])
def test_without_ray_or_with_its_cpus_in_own_runners_a_plain_loop_uses_a_child(store, runners):
    Path("train.py").write_text(WITHOUT_RAY)
    done = subprocess.run(
        [sys.executable, "train.py", store, runners], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "at iteration 2). It scores 70 over" in done.stderr
    assert staged_arm(store, "Chatty") == 1
    assert not Path(".rl_tracking").exists() and not list(Path("journals").iterdir())


@slow
@pytest.mark.parametrize("save_code", ["needed", False])
def test_the_advice_for_a_registered_env_finishes_it_in_a_new_process(
    store, caplog, ray_session, save_code
):
    tune.register_env("Arms", Arms)
    config = pulling([2, 1], level=1).environment("Arms")
    loop(
        config,
        store,
        2,
        confirm={"timeout": 0.1, "worker_timeout": 0, "budget": 60, "env_config": {"level": 9}},
        save_code=save_code,
    )
    assert staged_arm(store) == 2
    command(*shlex.split(problems(caplog)[-1].partition("run: rl-tracking ")[2]))
    send(Path("journals"))
    assert not list(Path("journals").iterdir())
    assert staged_arm(store) == 1


def test_it_says_where_runs_go_what_is_uploaded_and_what_is_staged(
    server, name, capsys, ray_session
):
    uri = server.replace("://", "://ann:hunter22@")
    algo = pulling([1, 1]).evaluation(evaluation_interval=None).build_algo()
    with start_run(algo, uri, experiment_name=name, journal_dir="journals", confirm=False) as run:
        run.log(algo.train())
        run.log(algo.train())
    algo.stop()
    said = [line for line in capsys.readouterr().err.splitlines() if "rl_tracking: " in line]
    first, code, staged, load = said
    assert "Models carry the sources of tests" in code
    assert first.endswith(f"{name!r} at {server}/#/experiments?experimentSearchFilter={name}")
    assert f"Staging of {name!r} is version 1" in staged and "with sampled actions" in staged
    assert load.endswith(f"load_best_model({name!r}, stage='Staging')")


def test_the_loggers_level_silences_it(store, capsys, caplog):
    caplog.set_level(logging.WARNING, "rl_tracking")
    live = live_sweep(store, confirm=False)
    train(live, [(1, 1)], stand_in)
    live.close("FINISHED", quiet=True)
    assert "rl_tracking" not in capsys.readouterr().err
