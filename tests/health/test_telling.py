"""Findings on the runs, in the terminal, in the report and from `diagnose`."""

import json
import math
import pickle
from functools import partial
from pathlib import Path

import pytest
from click.testing import CliRunner
from mlflow.entities import Metric

from rl_tracking import NotFoundError, diagnose
from rl_tracking.cli import main
from rl_tracking.report import render_page
from rl_tracking.results import flatten
from rl_tracking.tracking import Counters
from rl_tracking.utils.text import root_cause
from tests.support.journals import send
from tests.support.sick import CLIPPED, SOUND, results
from tests.support.sweeps import finish, open_tracker, runs, trial, warnings

FLAT, RISING = [20] * 10, [20 + 10 * i for i in range(10)]
NAN = SOUND | {"total_loss": math.nan}
WRAPPED = """Failure # 1 (occurred at 2027-01-01_10-00-00)
ray::PPO.train() (pid=1)
  File "env.py", line 3, in step
    raise ConnectionError("<b>hung</b> up")
ConnectionError: <b>hung</b> up

The above exception was the direct cause of the following exception:

ray::PPO.train() (pid=1)
  File "env_runner.py", line 9, in _try_env_step
    raise RuntimeError from e
RuntimeError
"""


def log(tracker, name, every_result):
    tracker.start_trial(trial(name))
    for result in every_result:
        tracker.log_result(name, result)


def sweep(store, **options):
    """Two clipped trials, a healthy one, one with NaN and one that fails."""
    tracker = open_tracker(store, keep_top_k=0, **options)
    curves = {"a": results(FLAT), "b": results(FLAT), "c": results(RISING), "d": results([1], NAN)}
    for name, every_result in (curves | {"e": []}).items():
        log(tracker, name, every_result)
    tracker.run_of("e").add_error(WRAPPED)
    tracker.end_trial("e", "FAILED")
    finish(tracker)
    send(Path("journals"))


def command(*arguments):
    return CliRunner().invoke(main, ["diagnose", *arguments])


def test_a_sweep_says_each_kind_once_and_keeps_every_finding(store, client, caplog, capsys):
    sweep(store, is_live=True)
    said = [line for line in warnings(caplog) if "Offline" not in line]
    assert [line.split()[1:4] for line in said] == [
        ["not_finite", "in", "trial_d,"],
        ["value_clipping", "in", "trial_a,"],
    ]
    assert "value_clipping: trial_a, trial_b; not_finite: trial_d" in capsys.readouterr().err

    tags = [run.data.tags for run in runs(client)]
    assert [each["health"] for each in tags] == [
        *["value_clipping"] * 2,
        "ok",
        "not_finite",
        "failed",
    ]
    notes = [each["mlflow.note.content"] for each in tags]
    assert "at step 10,000" in notes[0] and "at step" not in notes[2]
    assert notes[4].startswith("**Last error:** ConnectionError&#58; &#60;b&#62;hung")
    [parent] = runs(client, kind="sweep")
    assert "3 of 5 trials are sick, and 1 failed" in parent.data.tags["mlflow.note.content"]
    sick = client.search_runs([parent.info.experiment_id], "tags.health LIKE '%value_clipping%'")
    assert len(sick) == 2

    table = diagnose("toy", sweep="sweep", tracking_uri=store).sort_values("trial")
    assert list(table) == ["run_id", "trial", "kind", "step", "message"]
    assert table[["trial", "kind", "step"]].to_numpy().tolist() == [
        ["trial_a", "value_clipping", 10_000],
        ["trial_b", "value_clipping", 10_000],
        ["trial_d", "not_finite", 1000],
    ]
    shown = command("toy", "--tracking-uri", store)
    assert shown.exit_code == 3 and "trial_e: failed\n  ConnectionError" in shown.output
    assert len(json.loads(command("toy", "--json", "--tracking-uri", store).stdout)) == 3
    page = render_page(client, "toy")
    assert "3 of 5 trials" in page and "vf_clip_param" in page and "&lt;b&gt;hung" in page


def test_metrics_that_are_not_logged_are_still_examined(store):
    sweep(store, exclude=["learners/*"])
    assert len(diagnose("toy", tracking_uri=store)) == 3


def test_a_finding_goes_when_the_run_learns_after_all(store, client):
    tracker = open_tracker(store, keep_top_k=0)
    log(tracker, "a", results([20] * 50))
    saved = pickle.loads(pickle.dumps(tracker.state()))
    tracker.close("KILLED", quiet=True)
    send(Path("journals"))
    assert runs(client)[0].data.tags["health"] == "value_clipping"

    tracker = open_tracker(store, keep_top_k=0, state=saved)
    log(tracker, "a", results([200] * 20, first=51))
    finish(tracker)
    send(Path("journals"))
    [run], [parent] = runs(client), runs(client, kind="sweep")
    assert run.data.tags["health"] == "ok" and "vf" not in run.data.tags["mlflow.note.content"]
    assert parent.data.tags["sick_trials"] == "0"
    table, shown = diagnose("toy", tracking_uri=store), command("toy", "--tracking-uri", store)
    assert table.empty and "kind" in table
    assert (shown.exit_code, shown.output) == (0, "No finding in 1 trial.\n")


def test_a_restored_trial_is_judged_from_its_beginning(store):
    tracker = open_tracker(store, keep_top_k=0)
    log(tracker, "a", results(FLAT[:5]))
    saved = tracker.state()
    tracker.close("KILLED", quiet=True)
    tracker = open_tracker(store, keep_top_k=0, state=saved)
    log(tracker, "a", results(FLAT[:5], first=6))
    finish(tracker)
    send(Path("journals"))
    assert list(diagnose("toy", tracking_uri=store)["kind"]) == ["value_clipping"]


def test_weights_that_pbt_copied_have_learned_elsewhere(store):
    tracker = open_tracker(store, keep_top_k=0)
    log(tracker, "b", results(RISING))
    log(tracker, "a", results(FLAT))
    tracker.note_copy("a", "b", Counters(10, 10_000))
    for result in results([110] * 10, first=11):
        tracker.log_result("a", result)
    finish(tracker)
    send(Path("journals"))
    assert diagnose("toy", tracking_uri=store).empty


def test_another_loggers_runs_are_examined_from_their_metrics(store, client):
    experiment = client.create_experiment("theirs")
    padded = dict.fromkeys(CLIPPED, math.nan)
    every = {
        "flat": results(FLAT),
        "good": [*results(RISING), *results([120], padded, first=11)],
        "infinite": results([20], SOUND | {"vf_loss": math.inf}),
    }
    for name, its_results in every.items():
        run_id = client.create_run(experiment, run_name=name).info.run_id
        rows = [(each["training_iteration"], flatten(each)) for each in its_results]
        client.log_batch(run_id, [Metric(k, v, i, i) for i, row in rows for k, v in row.items()])
        client.set_terminated(run_id)
    table = diagnose("theirs", tracking_uri=store)
    assert sorted(zip(table["trial"], table["kind"], strict=True)) == [
        ("flat", "value_clipping"),
        ("infinite", "not_finite"),
    ]
    with pytest.raises(NotFoundError, match="Experiments: theirs"):
        diagnose("their", tracking_uri=store)


def test_an_imported_sweep_of_the_old_stack(store):
    folder = Path("old/sweep/PPO_abcde_00000")
    folder.mkdir(parents=True)
    stats = {"vf_loss": 9.9, "vf_explained_var": 0.0, "kl": 0.01, "cur_lr": 5e-5, "entropy": 1.4}
    rows = [
        {
            "training_iteration": i,
            "timesteps_total": 4000 * i,
            "episode_reward_mean": -1200.0 + i % 2,
            "episode_reward_min": -1700.0,
            "episode_reward_max": -800.0,
            "episodes_this_iter": 20,
            "info": {"learner": {"default_policy": {"learner_stats": stats}}},
        }
        for i in range(1, 11)
    ]
    (folder / "result.json").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    arguments = ["import", "old", "--experiment", "old", "--tracking-uri", store]
    assert CliRunner().invoke(main, arguments).exit_code == 0
    assert list(diagnose("old", tracking_uri=store)["kind"]) == ["value_clipping"]


def test_the_root_cause_is_the_first_link_of_the_last_failure():
    assert root_cause(WRAPPED) == "ConnectionError: <b>hung</b> up"
    explained = WRAPPED.replace("RuntimeError\n", "RuntimeError: no map\n")
    assert (
        root_cause(explained) == "ConnectionError: <b>hung</b> up (raised as RuntimeError: no map)"
    )
    bare = '  File "/project/env.py", line 7, in step\n    assert ok\nAssertionError\n'
    assert root_cause(bare) == "AssertionError: in env.py, line 7"
    again = 'Failure # 2\n  File "a.py"\n    f()\nKeyError: 1\n'
    assert root_cause(WRAPPED + again) == "KeyError: 1"


def test_the_report_examines_earlier_runs_only_if_they_are_few(store, client, monkeypatch):
    sweep(store)
    client.delete_tag(runs(client)[0].info.run_id, "rl_tracking_findings")
    assert "3 of 5 trials" in render_page(client, "toy")
    monkeypatch.setattr("rl_tracking.report._page._MOST_RESULTS_EXAMINED", 9)
    page = render_page(client, "toy")
    assert "2 of 4 trials" in page and "examines 1 more trial" in page


@pytest.mark.parametrize("is_early", [True, False])
def test_a_runners_error_explains_its_exit_whichever_arrives_first(store, client, is_early):
    exited = (
        "Failure # 1 (occurred at noon)\nray.exceptions.ActorDiedError: The actor died "
        "unexpectedly before finishing this task.\nThe actor is dead because its worker process "
        "has died. Worker exit detail: Worker exits unexpectedly. Worker exits with an exit code 1."
    )
    tracker = open_tracker(store, keep_top_k=0)
    tracker.start_trial(trial("b"))
    for name, error in (("a", exited), ("b", "KeyError: 1")):
        run = tracker.run_of(name)
        steps = [partial(run.note_runner_error, "OSError: no map"), partial(run.add_error, error)]
        for step in steps if is_early else reversed(steps):
            step()
        tracker.end_trial(name, "FAILED")
    finish(tracker)
    send(Path("journals"))
    causes = [root_cause(run.data.tags["error"]) for run in runs(client)]
    assert causes == ["OSError: no map", "KeyError: 1"]
