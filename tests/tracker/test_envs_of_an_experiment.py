"""Separate sweeps and loops on several envs share an experiment, and no model."""

import copy
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from rl_tracking import list_models, load_best_model
from rl_tracking.delivery.journal._journal import find_journals
from rl_tracking.store import claim_model, connect
from tests.support.journals import command, drain, send
from tests.support.playoffs import Arms, Cliff, problems, pulling, train_in_a_loop
from tests.support.sweeps import finish, open_tracker, report_scores, trial, warnings, weights
from tests.support.tune_folders import run_import, scored, write_trial


def sweep(store, scores, **options):
    """The journal of a sweep with one trial and one score for each env."""
    infos = [trial(env, {"env": env}) for env in scores]
    tracker = open_tracker(store, infos[0], metric="score", **options)
    for info in infos:
        tracker.start_trial(info)
        report_scores(tracker, [scores[info.id]], info.id)
    finish(tracker)
    return tracker.journal


def staged(client):
    """By model, the score in the weights that hold its stage."""
    names = [model.name for model in client.search_registered_models()]
    return {
        name: weights(f"models:/{name}/Staging", client.tracking_uri)["score"] for name in names
    }


@pytest.mark.parametrize(("first", "second"), ["ab", "ba"])
def test_the_env_that_is_sent_first_keeps_the_name(store, client, caplog, first, second):
    journals = {"a": sweep(store, {"a": 1}), "b": sweep(store, {"b": 1})}
    drain(journals[first])
    (holding,) = drain(journals[second]).holdings
    assert holding.model == f"toy-{second}"
    (message,) = warnings(caplog)
    assert f"go to the model 'toy-{second}'" in message

    drain(sweep(store, {second: 30}))
    drain(sweep(store, {first: 20}))
    assert staged(client) == {"toy": 20, f"toy-{second}": 30}


@pytest.mark.oldest
def test_sweeps_over_envs_find_their_models_in_any_order(store, client):
    drain(sweep(store, {"a": 1, "b": 10}))
    drain(sweep(store, {"b": 20, "a": 2, "c": 100}))
    drain(sweep(store, {"c": 200}))
    assert staged(client) == {"toy": 2, "toy-b": 20, "toy-c": 200}


def test_a_named_task_does_not_put_two_envs_of_one_sweep_together(store, client):
    drain(sweep(store, {"a": 1}, task="same"))
    drain(sweep(store, {"b": 20, "a": 2}, task="same"))
    assert sorted(staged(client).values()) == [2, 20]


def test_a_name_is_taken_before_its_first_version_arrives(store, client):
    assert claim_model(connect(store, None), "toy", "a")
    drain(sweep(store, {"b": 10}))
    drain(sweep(store, {"a": 1}))
    assert staged(client) == {"toy": 1, "toy-b": 10}


@pytest.mark.slow
def test_senders_that_start_together_agree(store, client):
    journals = [sweep(store, {env: score}) for env, score in (("a", 1), ("b", 10))]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda journal: command("sync", journal.folder), journals))
    assert staged(client) in ({"toy": 1, "toy-b": 10}, {"toy": 10, "toy-a": 1})


def test_a_model_with_several_envs_stays_with_that_of_its_stage(store, client):
    drain(sweep(store, {"a": 1}, model_name="toy"))
    drain(sweep(store, {"b": 10}, model_name="toy"))
    drain(sweep(store, {"b": 20}))
    drain(sweep(store, {"a": 2}))
    assert staged(client) == {"toy": 2, "toy-b": 20}


def test_a_restored_sweep_stays_in_its_model_though_the_name_is_free_again(store, client):
    drain(sweep(store, {"a": 1}))
    info = trial("b", {"env": "b"})
    tracker = open_tracker(store, info, metric="score", keep_top_k=1)
    report_scores(tracker, [10], "b")
    saved = copy.deepcopy(tracker.state())
    tracker.close("KILLED")
    send(Path("journals"))
    client.delete_registered_model("toy")

    tracker = open_tracker(store, info, saved, metric="score", keep_top_k=1)
    report_scores(tracker, [20], "b", first_iteration=2)
    finish(tracker)
    send(Path("journals"))
    assert staged(client) == {"toy-b": 20}


def test_imported_sweeps_are_parted_too_and_only_once(store, client):
    def write(env, key, values):
        folder = Path(f"{env}/train_{key}_00000_0")
        write_trial(folder, scored(values, f"{key}_00000"), {"env": env})
        return run_import(env, store, "--metric", "score")

    write("a", "aaaaa", [1, 2])
    write("b", "bbbbb", [10, 20])
    assert "registered: 3" in write("b", "bbbbb", [10, 20, 30])
    assert staged(client) == {"toy": 2, "toy-b": 30}


@pytest.mark.slow
@pytest.mark.usefixtures("ray_session")
@pytest.mark.parametrize("offline", [False, True])
def test_two_loops_each_name_their_own_model(store, caplog, capsys, offline):
    options = {"experiment_name": "toy", "confirm": {"budget": 60, "max_concurrent": 1}}
    train_in_a_loop(pulling([1, 1], Arms), store, 2, **options)
    capsys.readouterr()
    train_in_a_loop(pulling([0, 2], Cliff), store, 2, offline=offline, **options)

    said = "".join(capsys.readouterr())
    if offline:
        assert "this one's is 'toy-Cliff'" in said
    else:
        assert "Staging of 'toy-Cliff' is" in said and "another env has" not in said
        assert "Load it: policy = rl_tracking.load_best_model('toy-Cliff'" in said
    (problem,) = problems(caplog)
    assert "go to the model 'toy-Cliff'" in problem and not find_journals(Path("journals"))
    for name, arm in (("toy", 1), ("toy-Cliff", 2)):
        assert load_best_model(name, "Staging", tracking_uri=store).predict([0.0])[0] == arm
        assert list_models(name, tracking_uri=store).task.nunique() == 1
