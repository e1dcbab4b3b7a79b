"""Sweeps under limits: what they keep, what they stage, and what they say."""

import math
import re
import shlex
from pathlib import Path

import pytest

from rl_tracking import ArgumentError, MLflowRLCallback, instrument, list_models, stage_history
from rl_tracking.cli import main
from rl_tracking.playoff._clock import Clock
from tests.support.journals import send
from tests.support.playoffs import (
    QUICK,
    live_sweep,
    loop,
    problems,
    pulling,
    result_of,
    shortlisted,
    stand_in,
)
from tests.support.roads import DENTS, Road, crawl, race
from tests.support.sweeps import finish, open_tracker, report, scores, tuner

in_one_process = pytest.mark.usefixtures("ray_session", "local_worker")
REQUIRE = {"dents": "<= 1"}


def driving(speeds, is_instrumented=True):
    config = pulling([], Road)
    config.algo_class = type("Driving", (config.algo_class,), {"arms": speeds})
    return instrument(config, info_keys=DENTS) if is_instrumented else config


def said(capsys):
    return capsys.readouterr().err


def staged(store, name="Arms"):
    table = list_models(name, tracking_uri=store)
    return table[table.stage == "Staging"]


@pytest.mark.parametrize(
    ("dents", "kept", "holder"),
    [([0, 1, 0, 5, 3, 9], [1, 2, 3], [3]), ([4, 2, 3, 5], [1, 2, 3], [])],
)
def test_without_a_playoff_the_means_of_training_decide(store, client, dents, kept, holder):
    tracker = open_tracker(store, keep_top_k=3, require=REQUIRE)
    for iteration, count in enumerate(dents, 1):
        result = {"training_iteration": iteration, "episode_return_mean": iteration}
        report(tracker, result | {"dents": count})
    finish(tracker)
    send(Path("journals"))
    assert sorted(scores(client)) == kept and list(staged(store, "toy").score) == holder


def test_the_shortlist_keeps_those_within_a_limit_among_many_higher_scorers(store):
    sweep = live_sweep(store, require={"length": "<= 5"})
    for iteration in range(1, 61):
        result = result_of(iteration, iteration)
        result["evaluation"]["env_runners"]["episode_len_mean"] = 9 if iteration % 7 else 4
        if sweep.log_result("a", result):
            sweep.add_checkpoint("a", lambda folder, at=iteration: stand_in(folder, at))
    assert {*range(7, 61, 7), 60} <= set(shortlisted())
    sweep.close("KILLED")
    send(Path("journals"))
    assert list(list_models("toy", tracking_uri=store).score) == [56, 49, 42, 35, 28]
    assert staged(store, "toy").empty  # Only a playoff can show that they meet it.


@in_one_process
def test_the_best_within_the_limits_takes_the_stage_and_no_other_has_it_before(
    store, capsys, caplog
):
    terms = {"scenarios": {"dry": {}, "ice": {"risk": 0.5}}, "baselines": {"a": crawl, "b": race}}
    config, confirm = driving([1, 2, 3, 6, 5, 6, 5]), QUICK | terms | {"budget": 1200}
    table = loop(config, store, 7, require=REQUIRE, confirm=confirm, keep_top_k=2)
    assert (table.stage[0], table.training_iteration[0]) == ("Staging", 2)
    assert sorted(table.training_iteration) == [2, 3] and not problems(caplog)
    assert len(stage_history("Arms", tracking_uri=store)) == 1
    assert set(table.measurements[0][0]["scenarios"]) == {"dry", "ice"}
    lines = said(capsys)
    assert "It meets its limits in every scenario" in lines
    assert "It beats the baseline a" in lines and "It loses to the baseline b" in lines


@in_one_process
def test_in_tune_the_metrics_of_confirm_are_measured_in_training_too(store, caplog):
    config, confirm = driving([2, 6, 5], is_instrumented=False), QUICK | {"info_keys": DENTS}
    callback = MLflowRLCallback(
        store, journal_dir="journals", model_name="Arms", require=REQUIRE, confirm=confirm
    )
    assert (
        not tuner(config.algo_class, config, callback, stop={"training_iteration": 3}).fit().errors
    )
    table = list_models("Arms", tracking_uri=store)
    assert list(table.training_iteration) == [1, 3, 2] and table.stage[0] == "Staging"
    assert not problems(caplog)


@in_one_process
def test_no_stage_moves_if_none_meets_the_limits(store, capsys):
    loop(driving([1]), store, 1, confirm=QUICK)
    capsys.readouterr()
    # Speed 3 seems safe in training. The holder plays too, and is too slow.
    confirm = QUICK | {"require": REQUIRE | {"return": ">= 3"}, "env_config": {"risk": 0.3}}
    loop(driving([6, 3, 5]), store, 3, confirm=confirm, offline=False)
    assert list(staged(store).version) == [1]
    (line,) = re.findall(".*no stage moves.*", said(capsys))
    assert re.search(r"The closest was version 1, .*return >= 3 is broken", line)


@in_one_process
def test_an_undecided_limit_moves_nothing_until_the_command_decides_it(store, capsys):
    loop(driving([1, 2]), store, 2, require=REQUIRE, confirm=QUICK | {"budget": 100})
    lines = said(capsys)
    assert staged(store).empty and "About 150 episodes would decide it" in lines
    main(
        shlex.split(lines.partition("run: rl-tracking ")[2].splitlines()[0]), standalone_mode=False
    )
    send(Path("journals"))
    assert list(staged(store).training_iteration) == [2]


@in_one_process
@pytest.mark.parametrize("more", [{}, {"scenarios": {"calm": {}, "storm": {"wind": 0.01}}}])
def test_a_safe_sweep_takes_the_stage_from_a_holder_that_breaks_the_limit(store, more, capsys):
    loop(driving([6]), store, 1, confirm=QUICK)
    table = loop(driving([2]), store, 1, require=REQUIRE, confirm=QUICK | more, offline=False)
    assert list(table.version) == [2, 1] and table.stage[0] == "Staging"
    assert "was with version 1, which breaks a limit" in said(capsys)


@in_one_process
def test_a_sweep_without_limits_does_not_displace_a_holder_that_meets_them(store, caplog):
    loop(driving([2]), store, 1, require=REQUIRE, confirm=QUICK)
    loop(driving([6]), store, 1, confirm=QUICK)
    assert list(staged(store).version) == [1]
    assert "was not held to: dents <= 1" in problems(caplog)[-1]


@in_one_process
def test_a_winner_that_had_no_time_for_new_episodes_is_not_staged(store, capsys, monkeypatch):
    monkeypatch.setattr(Clock, "end_of_round", lambda clock, is_final: 0 if is_final else math.inf)
    loop(driving([2, 6]), store, 2, require={"dents": "<= 3"}, confirm=QUICK)
    assert staged(store).empty and "No time was left for new episodes" in said(capsys)


@in_one_process
def test_a_limit_that_nothing_measures_is_named_and_stages_nothing(store, caplog):
    loop(pulling([1, 2], Road), store, 2, require=REQUIRE)
    assert staged(store).empty
    assert any("cannot measure the limit on 'dents'" in line for line in problems(caplog))


@in_one_process
def test_a_baseline_that_is_gone_costs_no_verdict(store, capsys):
    loop(driving([1, 2]), store, 2, confirm=QUICK | {"baselines": {"old": "/no/such/folder"}})
    assert list(staged(store).training_iteration) == [2]
    assert "The baseline old could not play" in said(capsys)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"require": {"dents": 1}}, "such as '<= 2'"),
        ({"confirm": {"scenarios": {"a": {}, "b": {}}, "budget": 10}}, "at least 20"),
        ({"confirm": {"scenarios": {"a": {}}, "matches": True}}, "leave out scenarios="),
    ],
)
def test_wrong_terms_fail_before_training(options, message):
    with pytest.raises(ArgumentError, match=message):
        MLflowRLCallback(**options)
