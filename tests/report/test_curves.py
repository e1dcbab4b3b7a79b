import json
import math

import numpy as np
import pytest
from mlflow.entities import Metric
from scipy import stats

from rl_tracking import ArgumentError, NotFoundError, learning_curves
from rl_tracking.report.data._ancestry import lineage
from rl_tracking.report.data._pooling import final_value, pool
from rl_tracking.report.data._studies import studies_of
from rl_tracking.report.data._trials import History, Trial


def history(steps, values):
    return History(np.array(steps, float), np.array(values, float))


@pytest.mark.oldest
def test_seeds_are_pooled_with_students_interval(known_store):
    curves = learning_curves("grid", tracking_uri=known_store)

    assert list(curves["params.rate"].unique()) == ["10", "1"]
    best = curves[curves["params.rate"] == "10"]
    assert list(best["step"]) == [1002, 2002, 3002, 4002]
    assert list(best["seeds"]) == [3] * 4
    assert list(best["mean"]) == pytest.approx([11, 21, 31, 41], abs=0.02)
    last = best.iloc[-1]
    expected = stats.t.interval(0.95, 2, loc=41, scale=stats.sem([40, 41, 42]))
    assert (last["ci_low"], last["ci_high"]) == pytest.approx(expected)


def test_single_trials_and_other_metrics_are_as_logged(known_store):
    curves = learning_curves("grid", pool_seeds=False, sweep="sweep", tracking_uri=known_store)
    one = curves[curves["configuration"] == "trial_r1s1"]
    assert list(zip(one["step"], one["mean"], strict=True)) == [
        (1000 * i + 1, i + 1) for i in range(1, 5)
    ]
    assert curves["configuration"].nunique() == 6 and curves["ci_low"].isna().all()
    red = learning_curves("grid", "env_runners/agents/red/return_mean", tracking_uri=known_store)
    assert list(red["mean"]) == [1, 2, 3, 4]


def test_members_of_a_population_are_not_seeds(known_store):
    curves = learning_curves("population", tracking_uri=known_store)
    assert list(curves["configuration"].unique()) == ["trial_c", "trial_b", "trial_a"]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"experiment": "gird"}, NotFoundError, "Experiments: grid"),
        ({"experiment": "Default"}, NotFoundError, "rl-tracking import"),
        ({"experiment": "grid", "metric": "return_mean"}, NotFoundError, "keys: env_runners/agen"),
        ({"experiment": "grid", "sweep": "it's"}, NotFoundError, "Its sweeps: sweep"),
        ({"experiment": "grid", "metric": ["score"]}, ArgumentError, "give one name"),
    ],
)
def test_a_wrong_name_lists_the_right_ones(known_store, arguments, error, message):
    with pytest.raises(error, match=message):
        learning_curves(**arguments, tracking_uri=known_store)


def test_every_page_of_a_history_is_read(store, client, monkeypatch):
    monkeypatch.setattr(
        "mlflow.tracking._tracking_service.client.GET_METRIC_HISTORY_MAX_RESULTS", 7
    )
    run = client.create_run(client.create_experiment("long"), tags={"rl_tracking_kind": "trial"})
    values = [*range(50), math.nan, math.inf]
    points = [Metric("checkpoint_score", v, 100 - step, step) for step, v in enumerate(values)]
    client.log_batch(run.info.run_id, points)
    assert list(learning_curves("long", tracking_uri=store)["mean"]) == values[:50]


def test_our_score_is_read_where_the_user_has_one_of_its_name(store, client):
    run = client.create_run(client.create_experiment("own"), tags={"rl_tracking_kind": "trial"})
    points = [Metric("checkpoint_score", 7, 1, 1), Metric("rl_tracking_checkpoint_score", 3, 1, 1)]
    client.log_batch(run.info.run_id, points)
    assert list(learning_curves("own", tracking_uri=store)["mean"]) == [3]
    assert list(learning_curves("own", "checkpoint_score", tracking_uri=store)["mean"]) == [7]


def test_a_seed_that_stopped_is_not_extended():
    band = pool([[history([10, 20, 30], [1, 2, 3])], [history([5, 15, 20], [2, 4, 6])]])
    assert (list(band.mean), list(band.seeds)) == ([2, 4, 3], [2, 2, 1])
    assert np.isnan(band.low[-1])


def test_the_final_value_is_the_last_tenth():
    assert final_value(history(range(20), [100] * 18 + [1, 3])) == 2


def fake(name, params=None, metric="score", **tags):
    tags = {"trial_id": name, "algorithm": "PPO"} | tags
    return Trial(name, name, "FINISHED", params or {}, tags, {"training_iteration": 1}, metric)


def studies(*pairs):
    scores = {trial.run_id: history([1], [score]) for trial, score in pairs}
    return studies_of([trial for trial, _ in pairs], scores)


def test_a_repeated_seed_counts_once_and_unseeded_trials_each_count():
    (study,) = studies(
        (fake("a", {"lr": "1", "seed": "1"}), 0),
        (fake("b", {"lr": "1", "seed": "1"}), 2),
        (fake("c", {"lr": "1", "seed": "2"}), 5),
        *((fake(name, {"env_config/seed": "7"}), 1) for name in "xyz"),
    )
    assert [(each.label, sorted(each.finals)) for each in study.ranked] == [
        ("lr=1", [1, 5]),
        ("lr=default", [1, 1, 1]),
    ]


def test_scores_that_cannot_be_compared_are_ranked_apart():
    found = studies(
        (fake("a", {"lr": "1"}, "loss", score_mode="min"), 9),
        (fake("b", {"lr": "2"}, "loss", score_mode="min"), 1),
        (fake("c", metric="env_runners/episodes/return_mean", env="A"), 1),
        (fake("d", metric="env_runners/episode_return_mean", env="A"), 2),
        (fake("e", metric="env_runners/episode_return_mean", env="B"), 3),
    )
    assert [[trial.id for trial in study.scored] for study in found] == [
        ["b", "a"],
        ["d", "c"],
        ["e"],
    ]


def test_a_lineage_ignores_what_the_donor_copied_later():
    def copied(step, donor):
        record = {"step": step, "donor": donor, "donor_step": step}
        return {f"pbt_exploit_at_{step}": json.dumps(record)}

    a = fake("a", **copied(20, "c"), **copied(60, "b"), pbt_exploit_at_1="edited by hand")
    population = [a, fake("b", **copied(40, "a")), fake("c", **copied(80, "b"))]
    assert [(s.trial.id, s.start, s.end) for s in lineage(a, population)] == [
        ("c", 0, 20),
        ("a", 20, 40),
        ("b", 40, 60),
        ("a", 60, None),
    ]
