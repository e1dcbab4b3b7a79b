"""One number for a version, and one order, in a real registry. Training is scripted.

A script has pairs of a score in training and the weights' accuracy. Their return is 10 times that.
"""

import copy
import re
from pathlib import Path

import pytest
from click.testing import CliRunner

from rl_tracking import evaluate_checkpoints, list_models, load_best_model, promote
from rl_tracking.cli import main
from rl_tracking.report import render_page
from rl_tracking.store import DESCRIPTION_TAG, logged_model_id
from tests.support.acting_checkpoints import players  # noqa: F401
from tests.support.journals import drain, send
from tests.support.playoffs import QUICK, live_sweep, train
from tests.support.sweeps import (
    finish,
    history,
    open_tracker,
    report,
    report_scores,
    runs,
    trial,
    warnings,
    weights,
    write_sweep,
)

JOURNALS = Path("journals")
# The scores are made up, so the check against them would stop the playoff.
PLAYOFF = QUICK | {"env_config": {}, "budget": 120}


@pytest.fixture
def sweep(players, local_worker, store, caplog):  # noqa: F811
    """An offline sweep, which is then sent. So it meets no other sweep's holder."""

    def run(script, status="FINISHED", confirm=PLAYOFF, **options):
        caplog.clear()
        live = live_sweep(store, confirm=confirm, **options)
        train(live, script, players.skilled)
        live.close(status, quiet=True)
        send(live.journal.folder)

    return run


def table(store):
    return list_models("toy", tracking_uri=store)


def staged(store):
    return table(store).query("stage.str.contains('taging')").iloc[0]


def publish(store, source="models:/toy", **options):
    board = evaluate_checkpoints(source, max_concurrent=1, tracking_uri=store, **options)
    board.publish("again")
    return board


@pytest.mark.parametrize(
    ("status", "confirm", "reason"),
    [
        ("FINISHED", PLAYOFF, "does not show it to be better"),
        ("FINISHED", False, "has only a score from training"),
        ("KILLED", PLAYOFF, "has only a score from training"),
    ],
)
def test_a_confirmed_holder_outlasts_a_lucky_score(sweep, store, caplog, status, confirm, reason):
    sweep([(7, 0.7)])
    sweep([(100, 0.45), (99, 0.2)], status, confirm)
    assert staged(store).version == table(store).version[0] == 1
    assert "stays with version 1, which is confirmed at" in warnings(caplog)[-1]
    assert reason in warnings(caplog)[-1]
    assert promote("toy", "Production", tracking_uri=store).version == 1


def test_a_sweep_that_is_measured_to_be_better_takes_the_stage_at_sync(sweep, store, caplog):
    sweep([(100, 0.45)])
    sweep([(7, 1.0)])
    assert (staged(store).version, table(store).version[0], warnings(caplog)) == (2, 2, [])


def test_while_it_trains_a_sweep_leaves_anothers_stage_alone(store):
    drain(write_sweep(store, [5]))
    tracker = open_tracker(store, metric="score")
    report_scores(tracker, [9])
    send(JOURNALS)
    assert list(table(store).score) == [9, 5] and staged(store).score == 5
    finish(tracker)
    send(JOURNALS)
    assert weights("models:/toy/Staging", store)["score"] == 9


def test_a_few_episodes_do_not_overrule_many(sweep, store):
    sweep([(1, 0.6), (2, -0.4)], confirm=False)  # Their errors differ, so luck can decide.
    long = publish(store, episodes=200).to_pandas()
    boards = (
        evaluate_checkpoints(
            "models:/toy", episodes=2, seed=seed, max_concurrent=1, tracking_uri=store
        )
        for seed in range(0, 60, 2)
    )
    next(each for each in boards if each.best.checkpoint != long.checkpoint[0]).publish("again")
    listed = table(store)
    assert list(listed.uri) == list(long.checkpoint) and list(listed.score) == [1, 2]
    assert list(listed.eval_mean) == list(listed.headline) == list(long["mean"])
    assert [[each["episodes"] for each in own] for own in listed.measurements] == [[200, 2]] * 2


def test_an_evaluation_after_the_playoff_shows_one_number_everywhere(sweep, store, client):
    sweep([(88, 0.3), (61, 0.8)])
    earlier = staged(store).headline
    mean = publish(store, episodes=97).best.mean
    best = staged(store)
    version = client.get_model_version("toy", str(best.version))
    assert mean != earlier and best.headline == best.eval_mean == mean
    assert float(version.tags["eval_mean"]) == mean and float(version.tags["score"]) == 61
    assert version.description.startswith(f"Score {mean:.4g}, measured again")
    assert f"Also measured: {earlier:.4g}" in version.description

    points = client.get_logged_model(logged_model_id(version.source)).metrics
    again = sorted((p.step, p.value) for p in points if p.key == "registered/eval_mean")
    assert again[-1][1] == mean and len({step for step, _ in again}) == len(again)
    line = CliRunner().invoke(main, ["list", "toy", "--tracking-uri", store]).output.split("\n")[1]
    assert float(line.split()[2]) == pytest.approx(mean, rel=1e-3)
    page = render_page(client, "toy").partition("Versions of the model")[2]
    assert page.index(f">{mean:.4g}<") < page.index(">61<")

    pages = [run.data.tags[DESCRIPTION_TAG] for run in (*runs(client), *runs(client, kind="sweep"))]
    for text in (*pages, client.get_registered_model("toy").description):
        assert f"/versions/{best.version}?" in text
        numbers = re.findall(r"(?<![\w.])\d+\.?\d*(?![\w.])", re.sub(r"<!--.*|\(#.*?\)", "", text))
        assert {f"{earlier:.4g}", f"{mean:.4g}"}.isdisjoint(numbers)


def test_pages_link_to_the_version_that_a_published_evaluation_made_the_best(sweep, store, client):
    sweep([(88, 0.3), (61, 0.8)], confirm=False)
    publish(store, episodes=20)
    best = table(store).iloc[0]
    assert best.score == 61
    for run in (*runs(client), *runs(client, kind="sweep")):
        assert f"/versions/{best.version}?" in run.data.tags[DESCRIPTION_TAG]


@pytest.mark.parametrize("confirm", [PLAYOFF, False])
def test_an_evaluation_on_another_config_is_kept_beside(sweep, store, client, caplog, confirm):
    sweep([(8, 1.0)], confirm=confirm)
    before = client.get_model_version("toy", "1").tags.get("eval_mean")
    publish(store, episodes=200, env_config={"pay": 3})
    (row,) = table(store).itertuples()
    version = client.get_model_version("toy", "1")
    assert (row.headline, before) == ((10, "10.0") if confirm else (8, None))
    assert version.tags.get("eval_mean") == before and row.measurements[-1]["mean"] == 30
    assert "Also measured: 30 over 200 episodes" in version.description
    assert "does not change which version is best" in warnings(caplog)[-1]
    assert load_best_model("toy", tracking_uri=store)


def test_episodes_that_were_cut_short_are_kept_beside(sweep, store, caplog):
    sweep([(8, 1.0)], confirm=False)
    publish(store, episodes=5, max_episode_steps=3)
    (row,) = table(store).itertuples()
    assert (row.headline, row.eval_metric, row.measurements[0]["mean"]) == (8, None, 3)
    assert "cut at 3 steps, which is not the task" in warnings(caplog)[-1]
    publish(store, episodes=4, max_episode_steps=50)
    assert table(store).headline[0] == 10


def test_a_playoff_on_another_config_says_so_and_takes_no_confirmed_stage(sweep, store, caplog):
    sweep([(7, 0.7)])
    sweep([(100, 0.45)], confirm=PLAYOFF | {"env_config": {"pay": 3}})
    holder, other = table(store).itertuples()
    assert (holder.version, holder.stage) == (1, "Staging") and other.headline > holder.headline
    assert "pay" in other.headline_basis and "pay" not in holder.headline_basis
    assert re.search("to be better, since they were measured on .*pay", warnings(caplog)[-1])


@pytest.mark.parametrize("pace", ["at once", "live", "restored"])
def test_the_best_score_is_against_the_latest_opponents(store, client, pace):
    config = {"policies": ["main", "old"], "policies_to_train": ["main"]}
    info, metric = trial(config=config), "env_runners/modules/main/return_mean"

    def play(iteration, score, opponent):
        modules = {"main": {"return_mean": score}, "old": {"return_mean": -score}}
        result = {"training_iteration": iteration, "env_runners": {"modules": modules}}
        report(tracker, result | {"rl_tracking": {"opponents": {"old": opponent}}})
        if pace != "at once":
            send(JOURNALS)

    tracker = open_tracker(store, info, metric=metric)
    play(1, 9, "weak")
    if pace == "restored":
        saved = copy.deepcopy(tracker.state())
        tracker.close("KILLED", quiet=True)
        tracker = open_tracker(store, info, saved, metric=metric)
    play(2, 3, "strong")
    play(3, 2, "strong")
    finish(tracker)
    send(JOURNALS)
    (parent,), (run,) = runs(client, kind="sweep"), runs(client)
    assert float(parent.data.tags["best_score"]) == parent.data.metrics["best_score"] == 3
    assert history(client, run, "best_score") == [(1, 9), (2, 3), (3, 3)]
    assert staged(store).score == 3
