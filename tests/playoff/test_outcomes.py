"""Real playoffs and a real registry. Training is scripted: (its score, the weights' accuracy)."""

import math
import re
import shlex
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest
import ray
from click.testing import CliRunner

from rl_tracking import evaluate_checkpoints, list_models, load_best_model, load_model, promote
from rl_tracking.cli import main
from rl_tracking.report._page import render_page
from rl_tracking.store import logged_model_id
from tests.support.acting_envs import HANG, RAISE
from tests.support.journals import drain, send
from tests.support.playoffs import QUICK, live_sweep, rllib_trial, train
from tests.support.sweeps import files_under, runs, warnings
from tests.support.workers import in_this_process

LUCKY = [(88, 0.5), (61, 1.0), (70, 0.3)]
slow = pytest.mark.slow
in_one_process = pytest.mark.usefixtures("local_worker")


@pytest.fixture
def sweep(players, store, caplog):
    def save(folder, weights):
        (players.skilled if isinstance(weights, float) else players.stubborn)(folder, weights)

    def run(script, status="FINISHED", first=None, meanwhile=None, confirm=QUICK, **options):
        caplog.clear()
        if confirm:  # The scores are made up, so the check against them would stop the playoff.
            confirm = {"env_config": {}} | confirm
        live = live_sweep(options.pop("uri", store), first, confirm=confirm, **options)
        train(live, script, save)
        if meanwhile:
            meanwhile(live)
        live.close(status, quiet=True)
        if live.journal.exists() and "uri" not in options:
            send(live.journal.folder)

    return run


def table(store):
    return list_models("toy", tracking_uri=store)


def staged(store):
    return table(store).query("stage == 'Staging'").iloc[0]


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


def has_versions(client, count):
    return lambda: len(client.search_model_versions()) >= count


@in_one_process
@pytest.mark.oldest
def test_the_truly_best_is_staged_and_leads_everywhere(sweep, store, client, caplog, capsys):
    def while_training(live):
        drain(live.journal)
        assert (staged(store).score, staged(store).provisional) == (88, True)
        assert "Provisional" in client.get_model_version_by_alias("toy", "staging").description
        listed = CliRunner().invoke(main, ["list", "toy", "--tracking-uri", store]).output
        assert "holds Staging, and has only its training score" in listed

    sweep([*LUCKY, (20, 0.1), (None, 0.2)], keep_top_k=2, meanwhile=while_training)
    assert not warnings(caplog) and not list(Path("journals").iterdir())
    best, other = table(store).itertuples()
    assert (best.stage, best.score, best.eval_mean, best.eval_episodes) == ("Staging", 61, 10, 60)
    assert (best.score_actions, best.eval_actions) == ("sampled", "greedy")
    assert other.score == 88 and other.eval_mean < 8 and not table(store).provisional.any()
    assert promote("toy", "Production", tracking_uri=store).version == best.version
    assert load_best_model("toy", tracking_uri=store).predict([1e-2, -1])[0] == 1

    card = client.get_model_version("toy", str(best.version)).description
    assert card.startswith("Score 10, measured again") and "61, 3 episodes" in card
    assert "cannot rule out a failure in up to 6% of episodes" in card
    card = client.get_model_version("toy", str(other.version)).description
    assert "Provisional" not in card and "place 2 in a playoff" in card
    page = render_page(client, "toy").partition("Versions of the model")[2]
    assert page.index(">61<") < page.index(">88<") and "with greedy actions<" in page
    (parent,) = runs(client, kind="sweep")
    assert "iteration 2" in parent.data.tags["mlflow.note.content"].partition("\n")[0]
    assert "playoff/episodes.csv" in files_under(client, parent)

    said = capsys.readouterr().err
    assert "Offline: runs go to" in said and "iteration 2 won a playoff of 5" in said
    assert re.search(
        r"10 \[9\.\d+, 10\] over 60 episodes with greedy actions; all scored the", said
    )
    assert "could not be told" not in said and "when it samples" not in said


@slow
@in_one_process
def test_unscored_last_weights_win_offline_and_load_by_the_printed_line(sweep, store, capsys):
    sweep([(88, 0.5), (70, 0.3), (None, 1.0), (None, 1.0)], keep_top_k=2)
    best, other = table(store).itertuples()
    assert (best.stage, best.training_iteration, best.eval_mean) == ("Staging", 4, 10)
    assert table(store).score.isna()[0] and other.score == 88
    said = capsys.readouterr().err
    assert re.search(r"rule these out: trial_a at iteration 3 \(10 over \d+ episodes\)\.", said)
    scope = {"rl_tracking": __import__("rl_tracking")}
    exec(re.search(r"policy = .*", said)[0], scope)
    assert scope["policy"].predict([1e-2, -1])[0] == 1

    sweep([(9, 0.1)], confirm=False)  # The measured score stands in for the one that it lacks.
    assert staged(store).version == best.version


@slow
@in_one_process
def test_a_confirmed_holder_waits_for_the_playoff_and_loses_only_to_a_better(
    sweep, store, client, caplog, capsys
):
    sweep([(99, 0.2), (5, 0.8)])
    holder = staged(store)

    def while_training(_):
        until(has_versions(client, 4))
        assert staged(store).version == holder.version

    sweep([(500, 0.3), (400, 0.1)], offline=False, meanwhile=while_training)
    assert (staged(store).version, table(store).version[0]) == (holder.version, holder.version)
    assert f"is version {holder.version} (not of this sweep" in capsys.readouterr().err
    assert not warnings(caplog)

    sweep([(2, 0.1), (1, 1.0)], offline=False)
    assert staged(store).score == table(store).score[0] == 1 and not warnings(caplog)
    assert len(table(store)) == 6


@slow
@in_one_process
def test_an_unconfirmed_holder_plays_for_its_stage_against_a_lucky_score(sweep, store, client):
    sweep([(10, 1.0)], confirm=False)

    def while_training(_):
        until(has_versions(client, 3))
        assert staged(store).version == 1

    sweep([(500, 0.3), (400, 0.1)], offline=False, meanwhile=while_training)
    assert (staged(store).version, staged(store).eval_mean, table(store).version[0]) == (1, 10, 1)
    logged = client.get_logged_model(logged_model_id(client.get_model_version("toy", "1").source))
    assert [each.value for each in logged.metrics if each.key == "registered/eval_mean"] == [10]


@slow
@in_one_process
def test_training_scores_decide_against_a_holder_that_does_not_play(sweep, store, caplog):
    sweep([(80, RAISE)], confirm=False)
    sweep([(70, 0.3), (60, 1.0)], offline=False)
    cause, outcome = warnings(caplog)
    assert "Version 1 of 'toy' could not join" in cause and "simulator broke" in cause
    assert "training scores decide" in outcome and staged(store).version == 1

    sweep(LUCKY)  # Offline, it cannot be fetched. The sweep's 88 beats it, and the winner has 61.
    (line,) = warnings(caplog)
    assert "decide (its 80 against the sweep's best, 88)" in line and staged(store).score == 61


@slow
@in_one_process
def test_the_advised_command_lets_a_better_version_take_a_confirmed_holders_stage(
    sweep, store, caplog
):
    sweep([(5, 0.5)])
    sweep([(88, 1.0)], "KILLED", offline=False)
    assert staged(store).version == 1
    (advice,) = (line for line in warnings(caplog) if "To have them play" in line)
    arguments = shlex.split(advice.partition(" rl-tracking ")[2])
    done = CliRunner().invoke(main, [*arguments, "--tracking-uri", store])
    assert done.exit_code == 0, done.output
    assert (staged(store).version, staged(store).headline) == (2, 10)


@slow
@in_one_process
def test_one_that_left_after_a_few_bad_episodes_is_no_tie(sweep, capsys):
    sweep([(9, 0.0)] * 15 + [(1, 0.7)], confirm=QUICK | {"budget": 120, "seed": 0})
    said = capsys.readouterr().err
    assert "iteration 16 won" in said and "The runner-up was" in said


@slow
@in_one_process
def test_a_holder_of_another_task_neither_plays_nor_moves(sweep, store, caplog):
    sweep([(1, 0.1)], confirm=False, task="hard")
    sweep(LUCKY, offline=False)
    (line,) = warnings(caplog)
    assert "cannot be compared" in line
    assert staged(store).version == 1 and staged(store).eval_run_id is None
    assert not staged(store).eval_ranks


@slow
@in_one_process
@pytest.mark.parametrize("ending", ["interrupted", "killed"])
def test_without_a_playoff_a_provisional_score_challenges_at_last(sweep, store, caplog, ending):
    sweep([(5, 1.0)], confirm=False)

    def while_training(live):
        drain(live.journal)
        assert staged(store).score == 5
        if ending == "killed":
            live.recording.writer.close()
            drain(live.journal)
            assert staged(store).score == 88 and "training scores decide" in warnings(caplog)[0]

    sweep(LUCKY, "KILLED", meanwhile=while_training)
    assert (staged(store).score, staged(store).provisional) == (88, True)
    assert any("training was interrupted" in line for line in warnings(caplog))


@pytest.mark.parametrize(
    ("script", "options", "reason"),
    [
        (LUCKY, {"metric": "evaluation/env_runners/crashes"}, "cannot give the score"),
        ([(88, RAISE), (61, RAISE), (5, 1.0)], {}, "simulator broke"),
        ([(88, HANG), (61, HANG)], {"confirm": QUICK | {"step_timeout": 1}}, "env hung"),
        (LUCKY, {"confirm": {"env": "Nowhere-v0"}}, "No env is known"),
        (
            LUCKY,
            {"confirm": {"timeout": 2, "env_config": {"steps": -1, "delay": 1e-3}}},
            "'timeout'",
        ),
    ],
)
def test_if_it_cannot_finish_the_provisional_choice_stands(
    sweep, forked_workers, store, caplog, script, options, reason
):
    sweep(script, **options)
    check_that_training_decided(store, caplog, reason)


@slow
def test_nor_does_it_wait_longer_for_a_worker_than_it_may(sweep, store, caplog, capsys):
    sweep(LUCKY, confirm={"timeout": 0.5, "worker_timeout": 0}, offline=False)
    check_that_training_decided(store, caplog, "no worker started")
    said = capsys.readouterr().err
    assert "Staging of 'toy' keeps version 1 (trial_a at iteration 1), which has the best" in said


def check_that_training_decided(store, caplog, reason):
    (line,) = warnings(caplog)
    assert reason in line and "best training score counts as this sweep's best" in line
    assert (staged(store).score, staged(store).provisional) == (88, True)
    assert table(store).eval_mean.isna().all()
    kept = [path.suffix for path in Path("journals").iterdir()]
    assert kept == [".shortlist"] * ("rl-tracking playoff" in line)


@slow
def test_with_no_free_cpu_the_advised_command_finishes_it_later(ray_session, sweep, store, caplog):
    hog = ray.util.placement_group([{"CPU": ray.cluster_resources()["CPU"]}])
    try:
        ray.get(hog.ready(), timeout=60)
        sweep(LUCKY, confirm={"timeout": 2, "worker_timeout": 1, "budget": 100})
    finally:
        ray.util.remove_placement_group(hog)
    (line,) = warnings(caplog)
    assert "1 free CPU" in line and staged(store).score == 88
    command = shlex.split(line.partition("run: rl-tracking ")[2])
    with in_this_process():
        done = CliRunner().invoke(main, [*command, "--max-concurrent", "1"])
    assert done.exit_code == 0, done.output
    send(Path("journals"))
    assert staged(store).score == table(store).score[0] == 61


@slow
@in_one_process
def test_a_slow_env_shrinks_the_playoff_and_a_broken_candidate_is_named(
    sweep, store, caplog, capsys
):
    script = [(88, 0.3), (70, RAISE), *[(20, 0.1)] * 12, (None, 1.0)]
    sweep(script, confirm={"timeout": 12, "max_concurrent": 1, "env_config": {"delay": 0.015}})
    assert (staged(store).training_iteration, staged(store).eval_mean) == (15, 10)
    assert 2 <= staged(store).eval_episodes < 30
    assert "shortened to fit" in capsys.readouterr().err
    (line,) = warnings(caplog)
    assert "The playoff left out trial_a at iteration 2, which could not play" in line


@slow
def test_on_a_busy_machine_the_same_verdict_comes_later(sweep, store, caplog, capsys):
    busy = []

    def load_the_machine(_):
        spin = [sys.executable, "-c", "while True: pass"]
        busy.extend(subprocess.Popen(spin) for _ in range(2 * psutil.cpu_count()))

    try:
        sweep(LUCKY, confirm={"timeout": 5, "budget": 100}, meanwhile=load_the_machine)
    finally:
        for process in busy:
            process.kill()
            process.wait()
    assert (staged(store).score, staged(store).eval_mean) == (61, 10)
    assert not warnings(caplog) and "shortened" not in capsys.readouterr().err


@in_one_process
@pytest.mark.parametrize("confirm", [QUICK, False])
def test_weights_that_are_not_finite_are_never_registered(sweep, store, caplog, confirm):
    sweep([(5, 0.8), (99, math.nan), (98, math.nan)], confirm=confirm, keep_top_k=None)
    assert list(table(store).score) == [5] and staged(store).score == 5
    (line,) = warnings(caplog)
    assert "not finite at iteration 2" in line


def test_ctrl_c_ends_the_playoff_and_nothing_else(sweep, forked_workers, store, caplog, tmp_path):
    def press():
        until((tmp_path / "resets").exists)
        signal.raise_signal(signal.SIGINT)

    threading.Thread(target=press, daemon=True).start()
    sweep(LUCKY, confirm=QUICK | {"env_config": {"delay": 0.1, "resets_in": str(tmp_path)}})
    assert "it was interrupted" in warnings(caplog)[0] and staged(store).score == 88


@slow
@in_one_process
def test_a_minimised_score_and_sampled_actions_that_do_better(sweep, store, capsys):
    sweep([(1, 1.0), (2, 0.9), (3, 1.0)], mode="min", keep_top_k=None)
    best = staged(store)
    assert best.score == 2 and best.eval_ci_low < best.eval_mean < best.eval_ci_high < 10
    sweep([(1, 1.0)], mode="min", model_name="other", confirm=QUICK | {"seed": 0})
    assert "plays clearly better when it samples" in capsys.readouterr().err


@slow
@in_one_process
def test_each_env_has_a_playoff_of_its_own(players, store):
    live = live_sweep(store, confirm=QUICK | {"budget": 60, "env_config": {}}, keep_top_k=1)
    live.start_trial(rllib_trial("b", env="other"))
    train(live, LUCKY, players.skilled)
    train(live, [(9, 0.2), (8, 1.0)], players.skilled, "b")
    live.close("FINISHED", quiet=True)
    send(Path("journals"))
    for name, score in (("toy", 61), ("toy-other", 8)):
        (only,) = list_models(name, tracking_uri=store).itertuples()
        assert (only.stage, only.score, only.eval_mean) == ("Staging", score, 10)


@slow
@in_one_process
def test_a_published_score_ranks_only_on_the_versions_own_objective_and_task(
    sweep, store, client, caplog
):
    def publish(source="models:/toy", **options):
        evaluate_checkpoints(source, max_concurrent=1, tracking_uri=store, **options).publish()
        return list(table(store).score)

    sweep(LUCKY, confirm=False)
    for number, mean in (("1", 1), ("2", 2), ("3", 3)):  # As the released `publish` wrote them
        for tag, value in {"eval_mean": mean, "eval_metric": "return", "eval_episodes": 9}.items():
            client.set_model_version_tag("toy", number, tag, value)
    assert list(table(store).score) == [88, 70, 61] and list(table(store).eval_mean) == [1, 3, 2]
    assert publish(env_config={"pay": 2}) == publish(mode="min") == [88, 70, 61]
    assert not table(store).eval_ranks.any()

    assert publish() == [61, 88, 70] and table(store).eval_ranks.all()
    assert sum("does not change which version is best" in line for line in warnings(caplog)) == 2
    assert promote("toy", "Production", tracking_uri=store).version == 2
    assert publish("models:/toy/2") == publish(mode="min") == [61, 88, 70]
    assert "place 1 in a published evaluation" in client.get_model_version("toy", "2").description
    assert load_model("models:/toy/3", tracking_uri=store)
