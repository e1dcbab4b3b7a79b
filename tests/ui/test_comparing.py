"""Trials can be told apart, seeds pool, and what the user wrote stays."""

import itertools
import json
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rl_tracking.results import GRID_SCORE, PlainConfig
from rl_tracking.store import DESCRIPTION_TAG, with_parts
from rl_tracking.tracking.runs._run import grid_points, spacing_for
from rl_tracking.tracking.runs._texts import configuration_of, trial_title
from rl_tracking.utils.secrets import masked
from tests.support.journals import send
from tests.support.sweeps import finish, history, open_tracker, report, report_scores, runs, trial

JOURNALS = Path("journals")


def note(client, run):
    return client.get_run(run.info.run_id).data.tags[DESCRIPTION_TAG]


@pytest.mark.oldest
def test_four_trials_are_told_apart_pool_by_seed_and_name_their_best(store, client):
    infos = [
        trial(f"abcde_0000{n}", {"env": "Maze", "lr": lr, "seed": seed}, searched=["lr", "seed"])
        for n, (lr, seed) in enumerate(itertools.product((3e-4, 3e-5), (1, 2)))
    ]
    tracker = open_tracker(store, infos[0], metric="score", keep_top_k=2)
    for n, info in enumerate(infos):
        tracker.start_trial(info)
        for i in (1, 2, 3):
            steps = {"training_iteration": i, "timesteps_total": 4000 * i + (7, -9)[n % 2] * i}
            report(tracker, {"score": 10 * n + i, **steps}, info.id)
        if n == 0:
            send(JOURNALS)  # So that it has versions to lose
    finish(tracker)
    send(JOURNALS)

    found, (sweep,) = runs(client), runs(client, kind="sweep")
    names = ["lr=0.0003 s=1 #0", "lr=0.0003 s=2 #1", "lr=3e-05 s=1 #2", "lr=3e-05 s=2 #3"]
    assert [run.info.run_name for run in found] == names
    assert found[0].data.tags["trial_name"] == "trial_abcde_00000"
    a, b, c, d = (run.data.tags["configuration"] for run in found)
    assert a == b != c == d
    for n, run in enumerate(found):
        steps, values = zip(*history(client, run, GRID_SCORE), strict=True)
        assert steps == (4000, 8000, 12000)
        assert values == pytest.approx([10 * n + i for i in (1, 2, 3)], abs=0.01)
        assert min(run.data.metrics, key=str.lower) == min(run.data.metrics) == GRID_SCORE
    assert [step for step, _ in history(client, found[1], "checkpoint_score")] == [
        3991,
        7982,
        11973,
    ]

    best = client.get_model_version_by_alias("toy", "staging").version
    for text in (
        note(client, found[3]),
        note(client, sweep),
        client.get_registered_model("toy").description,
    ):
        assert f"(#/models/toy/versions/{best}?" in text and "(iteration 3)" in text
    assert "lr = 3e-05, seed = 2" in note(client, found[3])
    assert "lr = 3e-05, seed = 2" in client.get_registered_model("toy").description
    assert "searching over lr, seed" in note(client, sweep) and "Compare the trials" in note(
        client, sweep
    )
    assert "#/models" not in note(client, found[0]) and "still registered" in note(client, found[0])


@pytest.mark.parametrize(
    "space",
    [
        {"gamma": [0.99, 0.999], "seed": [1, 2]},
        {"train_batch_size_per_learner": [4000, 8000], "entropy_coeff": [0.0, 0.01]},
        {"model/fcnet_hiddens": [[64, 64], [64, 32]], "env_config/map_seed": [1, 2]},
        {"gamma": [0.998712345, 0.998792345], "a/lr": [1e-3], "b/lr": [0.1]},
        {"module": ["my_lab.networks.Small", "my_lab.networks.Large"]},
    ],
)
def test_the_first_fourteen_characters_differ(space):
    trials = [dict(zip(space, each, strict=True)) for each in itertools.product(*space.values())]
    assert len({trial_title(each, "same")[:14] for each in trials}) == len(trials)


def test_a_configuration_has_the_fixed_settings_too_but_no_name_of_a_run():
    def of(**fixed):
        return configuration_of("PPO", {"lr": 0.1, **fixed}, {"lr": 0.1})

    assert of(seed=1, log_dir="a") == of(seed=2, log_dir="b") != of(gamma=0.9)


@given(
    st.integers(200, 10**6).map(lambda batch: batch // 100 * 100),
    st.lists(st.tuples(st.integers(-3, 3), st.floats(-1e6, 1e6)), min_size=2, max_size=20),
)
def test_the_grid_has_each_point_once_and_invents_no_score(batch, results):
    spacing, earlier, points = spacing_for(batch, batch), None, []
    for index, (jitter, score) in enumerate(results, 1):
        points += grid_points(earlier, batch * index + jitter, score, spacing)
        earlier = batch * index + jitter, score
    steps, scores = [step for step, _ in points], [score for _, score in results]
    assert steps == list(range(steps[0], steps[-1] + 1, spacing)) and steps[0] % spacing == 0
    assert len(results) - 1 <= len(steps) <= 2 * len(results)
    assert all(min(scores) - 1e-6 <= value <= max(scores) + 1e-6 for _, value in points)


def test_a_restore_loses_no_result_to_a_point_that_is_ahead(store, client):
    """The grid and a model's score can both be at a later step than the last result."""

    def train(tracker, iterations):
        for i in iterations:
            score = {"score": i} if i % 10 == 9 else {}
            report(
                tracker, {"training_iteration": i, "timesteps_total": 1000 * i, "loss": i, **score}
            )

    first = open_tracker(store, metric="score")
    train(first, range(1, 16))
    saved = first.state()
    train(first, range(16, 20))
    first.close("KILLED", quiet=True)
    second = open_tracker(store, state=saved, metric="score")
    train(second, range(16, 40))
    finish(second)
    send(JOURNALS, best_first=True)
    (run,) = runs(client)
    assert history(client, run, "loss") == [(1000 * i, i) for i in range(1, 40)]
    assert history(client, run, GRID_SCORE) == [(9000 * n, 9 * n) for n in (1, 2, 3, 4)]


def test_the_users_notes_tags_and_metrics_are_kept(store, client):
    client.create_registered_model("toy", description="Ask the robotics team.")
    info = trial(config={"env": "Maze"})
    options = {"metric": "score", "tags": {"env": "production", "best_trial_name": "mine"}}
    tracker = open_tracker(store, info, **options)
    report(tracker, {"training_iteration": 1, "score": 1, "best_score": -5})
    send(JOURNALS)
    (run,), (sweep,) = runs(client), runs(client, kind="sweep")
    client.set_tag(sweep.info.run_id, DESCRIPTION_TAG, "My note")
    client.set_tag(run.info.run_id, DESCRIPTION_TAG, f"Above\n\n{note(client, run)}\n\nBelow")
    client.set_tag(run.info.run_id, "algorithm", "renamed")
    saved = tracker.state()
    tracker.close("KILLED", quiet=True)
    tracker = open_tracker(store, info, saved, **options)
    report(tracker, {"training_iteration": 2, "score": 2, "best_score": -6})
    finish(tracker)
    send(JOURNALS, draw=True)

    (run,), (sweep,) = runs(client), runs(client, kind="sweep")
    assert note(client, sweep) == "My note"
    assert client.get_registered_model("toy").description == "Ask the robotics team."
    text = note(client, run)
    assert text.startswith("Above") and "Below" in text and text.count("Best version") == 1
    assert "(iteration 2)" in text
    assert (run.data.tags["env"], run.data.tags["algorithm"]) == ("production", "renamed")
    assert (sweep.data.tags["env"], sweep.data.tags["best_trial_name"]) == ("production", "mine")
    assert history(client, run, "best_score") == [(1, -5), (2, -6)]
    assert history(client, run, "rl_tracking_best_score") == [(1, 1), (2, 2)]
    assert client.get_model_version("toy", "2").tags["env"] == "Maze"


def test_only_the_first_paragraph_of_a_folded_description_has_links():
    parts = {"links": "[L]", "version-a": "[A]", "version-b": "[B]", "health": "H", "error": "E"}
    text = with_parts(with_parts("", parts), {"summary": "S", "settings": "T"})
    assert re.findall(r"(?m)^\[?(\w)\]?$", text) == list("AESHTLB")


def test_an_edited_part_stays_and_a_released_description_is_taken_over():
    ours = with_parts("", {"summary": "Score 1", "version": "Version 1"})
    after = with_parts(
        ours.replace("Score 1", "Score 1, by luck"), {"summary": "x", "version": "V2"}
    )
    assert after.startswith("V2") and "Score 1, by luck" in after and "x\n" not in after
    released = "**Best trial: a**\n\n- Score: 1, at iteration 1\n- Metric: score\n\nMine"
    after = with_parts(released, {"summary": "Score 2"})
    assert after.startswith("Score 2") and after.endswith("Mine") and "Best trial" not in after


@pytest.mark.parametrize(
    ("name", "value", "is_searched", "is_shown"),
    [
        ("second_pass", "greedy", True, True),
        ("eos_token", "<|end_of_text|>", False, True),
        ("move_token", "cross", True, True),
        ("move_token", "cross", False, False),
        ("hf_token", "short", True, False),
        ("service_token", "a8f3" * 8, True, False),
        ("db_pass", "hunter2", True, False),
    ],
)
def test_a_setting_is_not_taken_for_a_secret(name, value, is_searched, is_shown):
    plain = PlainConfig({"env_config": {name: value}}, [f"env_config/{name}"] * is_searched)
    assert (value in json.dumps(plain.data)) == is_shown


def test_trials_over_a_token_keep_their_names_and_do_not_merge(store, client):
    infos = [trial(text, {"eos_token": text}, searched=["eos_token"]) for text in ("end", "stop")]
    tracker = open_tracker(store, infos[0])
    tracker.start_trial(infos[1])
    finish(tracker)
    send(JOURNALS)
    assert [run.data.params["eos_token"] for run in runs(client)] == ["end", "stop"]
    assert len({run.data.tags["configuration"] for run in runs(client)}) == 2
    assert masked("eos_token=end, api_token=abc") == "eos_token=end, api_token=***"


def test_a_clock_that_is_set_back_gives_no_negative_duration(store, client):
    tracker = open_tracker(store, metric="score")
    report_scores(tracker, [1])
    tracker.end_trial("a", "FINISHED", 1000)
    tracker.close("FINISHED", time_ms=1000, quiet=True)
    send(JOURNALS)
    for run in (*runs(client), *runs(client, kind="sweep")):
        assert (run.info.status, run.info.end_time) == ("FINISHED", run.info.start_time)
