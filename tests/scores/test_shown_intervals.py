"""People are shown an interval only where it says something, and only as far as episodes reach."""

import json
import math
import re

import numpy as np
import pytest
from click.testing import CliRunner

from rl_tracking import evaluate_checkpoints, list_models, log_model
from rl_tracking.cli import main
from rl_tracking.scores import Contest, Fitness, Mean, Measurement, Objective
from rl_tracking.selection import estimate
from rl_tracking.store import DESCRIPTION_TAG
from tests.support.acting_checkpoints import players  # noqa: F401


def measured(*scores, span=None):
    mean, low, high = estimate(np.array(scores, float))
    return Measurement(
        mean,
        Objective("return"),
        episodes=len(scores),
        low=low,
        high=high,
        contest=Contest("c", 0, 1),
        span=span or (min(scores), max(scores)),
    )


def test_a_few_episodes_show_no_interval():
    two = measured(452, 587)
    assert (round(two.low), round(two.high)) == (-338, 1377)
    assert str(two) == "519.5 over 2 episodes"
    assert str(measured(*range(9))) == "4 over 9 episodes"
    assert str(measured(*range(10))) == "4.5 [2.334, 6.666] over 10 episodes"


def test_an_interval_ends_where_the_episodes_do_and_is_stored_whole():
    ten = measured(*[500] * 8, 210, 350, span=(9, 500))
    stored = Measurement.from_record(json.dumps(ten.to_record()))
    assert stored.high == ten.high > 520
    assert stored.mean == Mean(456, ten.low, 500) and ", 500] over 10" in str(stored)
    assert measured(*[500] * 8, 210, 350, span=(0, 900)).mean.ci_high == ten.high


def test_an_interval_that_covers_every_score_says_nothing():
    assert str(measured(*[500] * 8, 210, 350)) == "456 over 10 episodes"


def test_a_run_of_wins_keeps_its_doubt():
    assert measured(*[1] * 10).mean.ci_low == pytest.approx(0.025**0.1)


def test_a_record_without_a_span_keeps_its_interval():
    record = measured(*[500] * 8, 210, 350).to_record()
    del record["span"]
    assert Measurement.from_record(json.dumps(record)).mean.ci_high == record["ci_high"]


def test_scenarios_follow_the_same_rule():
    fitness = Fitness("mean", {"calm": Mean(490, 460, 527)})
    for episodes, cell in ((10, "490 [460, 500]"), (3, "490")):
        _, rows = fitness.table("return", Mean(490, 460, 527), episodes, (100, 500))
        assert [row[1] for row in rows] == [cell, cell]


@pytest.mark.usefixtures("local_worker")
@pytest.mark.parametrize("episodes", [2, 10])
def test_every_page_shows_the_same_interval(players, store, client, tmp_path, episodes):  # noqa: F811
    tags = {"score": 1, "score_metric": "return", "score_mode": "max"}
    checkpoint = players.skilled(tmp_path / "scratch", 0.96)
    log_model(checkpoint, registered_model_name="signs", tags=tags, tracking_uri=store)
    board = evaluate_checkpoints(
        "models:/signs", episodes=episodes, seed=11, max_concurrent=1, tracking_uri=store
    )
    best, run_id = board.best, board.publish()
    listed = list_models("signs", tracking_uri=store).iloc[0]
    assert listed.eval_ci_high == best.ci_high == board.to_pandas().ci_high[0] > 10
    assert "span" not in board.to_pandas()

    pages = [
        str(board),
        client.get_run(run_id).data.tags[DESCRIPTION_TAG],
        client.get_model_version("signs", "1").description,
        CliRunner().invoke(main, ["list", "signs", "--tracking-uri", store]).output,
    ]
    for page in pages:
        intervals = set(re.findall(r"\[(-?[\d.]+), ([\d.]+)\]", page))
        assert intervals == ({(f"{best.ci_low:.4g}", "10")} if episodes == 10 else set()), page
        assert f"{best.ci_high:.4g}" not in page
    assert math.isnan(best.shown.ci_low) == (episodes == 2)
