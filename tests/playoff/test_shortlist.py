"""What a sweep keeps for its playoff, and what that may cost."""

import os
import shutil
import time
from pathlib import Path

import pytest

from rl_tracking import ArgumentError, MLflowRLCallback
from rl_tracking.playoff import _shortlist
from tests.support.journals import send
from tests.support.playoffs import live_sweep, result_of, rllib_trial, shortlisted, stand_in, train
from tests.support.sweeps import scores, trial, warnings


def numbered(*values):
    return [(score, iteration) for iteration, score in enumerate(values, 1)]


@pytest.fixture
def sweep(store):
    opened = []

    def open_one(*arguments, **options):
        opened.append(live_sweep(store, *arguments, **options))
        return opened[-1]

    yield open_one
    for each in opened:
        each.close("KILLED", quiet=True)


def test_it_has_the_high_scorers_and_the_last_weights_and_only_the_top_k_are_sent(sweep, client):
    live = sweep()
    train(live, numbered(*range(40), *[0] * 19, None), stand_in)
    kept = shortlisted()
    assert len(kept) == 16 and {*range(32, 41), 60} <= set(kept)
    live.close("KILLED", quiet=True)
    send(Path("journals"))
    assert sorted(scores(client)) == [35, 36, 37, 38, 39]
    assert shortlisted() == kept


def test_of_equal_scores_it_has_the_registered_and_the_later(sweep):
    train(sweep(), numbered(9, *[500] * 39), stand_in)
    assert shortlisted() == [*range(2, 7), *range(30, 41)]


def test_the_leading_trials_last_weights_stay_and_not_each_trials(sweep):
    live = sweep(rllib_trial("0"))
    for number in (0, 9, 1, 8, 2, 7, 3, 6, 4, 5):
        live.start_trial(rllib_trial(str(number)))
        script = [(number, [number, step]) for step in range(8)] + [(None, [number, 99])]
        train(live, script, stand_in, str(number))
    assert [number for number, step in shortlisted() if step == 99] == [6, 7, 8, 9]


def test_a_trial_that_is_cut_off_has_recent_weights_for_few_saves(sweep):
    saves = []
    script = numbered(9, *[None] * 999)
    train(sweep(), script, lambda *both: saves.append(stand_in(*both)), ends=False)
    assert max(shortlisted()) > 950 and len(saves) < 110


def test_weights_that_played_beside_training_keep_their_own_score(sweep):
    live = sweep(rllib_trial(evaluation_parallel_to_training=True))
    train(live, numbered(0, 10, 20, 5), stand_in)
    entrants, *_ = live.scored_rankings()[0].shortlist.entrants()
    scored = {each.checkpoint.iteration: each.score and each.score.value for each in entrants}
    assert scored == {1: 10, 2: 20, 3: 5, 4: None}


def large(folder, weights):
    stand_in(folder, weights)
    (folder / "ballast").write_bytes(bytes(10_000))


@pytest.mark.parametrize(("limit", "count"), [(45_000, 4), (1, 2)])
def test_its_bytes_are_bounded_and_the_best_and_the_last_stay(sweep, limit, count):
    train(sweep(confirm={"shortlist_bytes": limit}), numbered(5, 9, *range(8), 0), large)
    assert len(shortlisted()) == count and {2, 11} <= set(shortlisted())


def test_it_gives_way_when_the_disk_fills(sweep, monkeypatch):
    live = sweep()
    train(live, numbered(*range(20)), large, ends=False)
    usage = shutil.disk_usage(".")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=0))
    train(live, numbered(0, 0, 0), large, first_iteration=21)
    assert shortlisted() == []


def test_slow_downloads_take_a_small_share_of_the_loop(sweep, monkeypatch):
    clock, fetched = [time.monotonic()], []
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])

    def download(folder, weights):
        clock[0] += 30
        fetched.append(weights)
        stand_in(folder, weights)

    live = sweep(keep_top_k=1)
    for iteration in range(1, 201):
        clock[0] += 60
        script = [(1 / iteration, iteration)]
        train(live, script, download, first_iteration=iteration, ends=iteration == 200)
    extras = fetched[1:-1]
    assert (fetched[0], fetched[-1]) == (1, 200)
    assert 4 <= len(extras) <= 0.021 * 200 * 60 / 30


def test_a_restore_finds_it_even_from_a_state_that_is_out_of_date(sweep):
    before = sweep()
    train(before, numbered(1, 2), stand_in, ends=False)
    state = before.state()
    train(before, [(9, 3), (3, 4), (4, 5)], stand_in, first_iteration=3, ends=False)
    before.close("KILLED", quiet=True)
    send(Path("journals"))
    files = Path("journals").glob("*.shortlist/*/*/weights.json")
    (torn,) = (file for file in files if file.read_text() == "4")
    torn.unlink()

    after = sweep(state=state)
    train(after, [(9, 3), (0, 44)], stand_in, first_iteration=3)
    assert shortlisted() == [1, 2, 3, 5, 44]
    assert len(after.scored_rankings()[0].shortlist.entrants()[0]) == 5


def test_one_that_nobody_restores_goes_after_a_month(sweep):
    train(sweep(), numbered(1), stand_in)
    (old,) = Path("journals").glob("*.shortlist")
    sweep()
    assert old.exists()
    for path in (old, *old.iterdir()):
        os.utime(path, (0, time.time() - 31 * 86_400))
    sweep()
    assert not old.exists()


def test_one_that_cannot_be_written_costs_no_version(sweep, client, caplog, monkeypatch):
    def no_space(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(_shortlist, "link_tree", no_space)
    live = sweep()
    train(live, numbered(1, 2), stand_in)
    live.close("FINISHED", quiet=True)
    send(Path("journals"))
    assert sorted(scores(client)) == [1, 2]
    assert "no checkpoint with a score could be kept" in warnings(caplog)[-1]


def external_runner():
    from ray.rllib.env.external.env_runner_server_for_external_inference import (
        EnvRunnerServerForExternalInference,
    )

    return {"env_runner_cls": EnvRunnerServerForExternalInference}


@pytest.mark.parametrize(
    ("config", "options", "is_planned", "said"),
    [
        (dict, {}, True, None),
        (dict, {"confirm": False}, False, None),
        (dict, {"stage": None}, False, None),
        (dict, {"stage": None, "confirm": {}}, True, None),
        (dict, {"keep_top_k": 0, "confirm": True}, False, "registers nothing"),
        (lambda: {"evaluation_interval": None}, {}, True, None),
        (lambda: {"custom_evaluation_function": len}, {}, False, "confirm={'env': ...}"),
        (
            lambda: {"custom_evaluation_function": len},
            {"confirm": True},
            False,
            "best training score",
        ),
        (lambda: {"custom_evaluation_function": len}, {"confirm": {"env_config": {}}}, True, None),
        (lambda: {"enable_env_runner_and_connector_v2": False}, {}, False, None),
        (lambda: {"enable_env_runner_and_connector_v2": False}, {"confirm": True}, False, "stack"),
        (lambda: {"env": None}, {}, False, None),
        (lambda: {"env": None}, {"confirm": {"env": "CartPole-v1"}}, True, None),
        (external_runner, {}, False, None),
        (external_runner, {"confirm": True}, False, "external"),
        (dict, {"confirm": {"metric": "retrun"}}, False, "metric 'retrun' is not"),
        (dict, {"confirm": {"metric": "steps", "episode_metrics": {"steps": len}}}, True, None),
    ],
)
def test_when_a_playoff_is_planned(sweep, caplog, config, options, is_planned, said):
    live = sweep(rllib_trial(**config()), **options)
    live.log_result("a", result_of(1, None, done=True))
    live.add_checkpoint("a", lambda folder: stand_in(folder, 1))
    live.end_trial("a", "FINISHED")
    assert shortlisted() == [1] * is_planned
    assert [said in line for line in warnings(caplog)] == [True] * bool(said)


def test_without_a_version_nothing_is_said_of_a_playoff(sweep, caplog):
    live = sweep()
    live.log_result("a", result_of(1, 5))  # Its checkpoint never comes.
    live.close("KILLED", quiet=True)
    (line,) = warnings(caplog)
    assert "nothing is staged" in line


def test_checkpoints_that_cannot_act_are_not_kept_or_marked(sweep, client, caplog):
    live = sweep(trial(), metric="evaluation/env_runners/crashes", confirm=True)
    train(live, numbered(1, 2), lambda folder, _: (folder / "weights.json").write_text("1"))
    assert shortlisted() == []
    live.close("FINISHED", quiet=True)
    send(Path("journals"))
    assert "provisional" not in client.get_model_version_by_alias("toy", "staging").tags
    (line,) = warnings(caplog)
    assert "only checkpoints of RLlib's new API stack can play" in line


@pytest.mark.parametrize(
    ("confirm", "message"),
    [
        ("yes", "give True, False, 'auto', or a dict"),
        (400, "give True, False, 'auto', or a dict"),
        ({"budgt": 100}, "Did you mean 'budget'"),
        ({"env_confg": {}}, "Did you mean 'env_config'"),
        ({"budget": 3}, "at least 10"),
        ({"timeout": 0}, "seconds above 0"),
        ({"timeout": "1m"}, "seconds above 0"),
        ({"final_episodes": 400}, "from 2 to 396"),
        ({"seed": -1}, "seed must be"),
        ({"mode": "best"}, "'max' or 'min'"),
        ({"metric": 3}, "the name of an episode metric"),
        ({"env": 3}, "an id, a class or a factory"),
        ({"episodes": 10}, "give budget"),
        ({"register_as": "x"}, "model_name"),
    ],
)
def test_a_wrong_confirm_raises_when_the_callback_is_built(confirm, message):
    with pytest.raises(ArgumentError, match=message):
        MLflowRLCallback(confirm=confirm)
