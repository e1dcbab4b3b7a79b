"""The one ranking, on evidence that is written to tags and read back as a registry would."""

import json
import math
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rl_tracking.results import Metric
from rl_tracking.scores import (
    PLAYOFF,
    PUBLISHED,
    RATING,
    Contest,
    Evidence,
    Measurement,
    Objective,
    Task,
    challenge,
    ranked,
    sweep_top_k,
    top_k,
)

MAZE, CAVE = Task("Maze"), Task("Cave")
OWN = Objective("evaluation/env_runners/episode_return_mean", "max", MAZE)


def played(contest, place, mean, episodes, margin=5, sweep="", **more):
    """Contests are numbered in their order. With a `sweep`, it is that one's playoff."""
    objective = Objective(
        more.get("metric", "return"), more.get("mode", "max"), more.get("task", MAZE)
    )
    mean = float(mean)
    return Measurement(
        mean,
        objective,
        source=PLAYOFF if sweep else PUBLISHED,
        episodes=episodes,
        actions=more.get("actions", "greedy"),
        low=mean - margin,
        high=mean + margin,
        contest=Contest(str(contest), contest, place, sweep),
    )


def tags_of(score, measurements, sweep="a", objective=OWN):
    """Each measurement is added to the tags that the earlier ones have left."""
    tags = objective.to_tags() | {"rl_tracking_sweep": sweep}
    if score is not None:
        tags |= Measurement(score, objective).to_tags()
    for each in measurements:
        tags |= Evidence.from_tags(tags).with_more([each]).played_tags()
    return tags


def version(score, *measurements, sweep="a", staged=False, objective=OWN):
    return Evidence.from_tags(tags_of(score, measurements, sweep, objective), holds_stage=staged)


def order(*versions):
    """Their positions, best first."""
    return ranked(range(len(versions)), versions.__getitem__)


def test_a_played_number_is_never_compared_with_one_from_training():
    lucky, good = version(88, played(1, 2, 308, 50)), version(61, played(1, 1, 438, 50))
    assert order(lucky, good, version(70), version(99)) == [3, 1, 0, 2]


def test_a_confirmed_holder_leads_a_lucky_score_that_nobody_staged():
    holder = version(70, played(1, 1, 70, 60, sweep="a"), staged=True)
    assert order(holder, version(100, sweep="b")) == [0, 1]
    assert order(holder, version(100, sweep="b", staged=True)) == [1, 0]


@pytest.mark.parametrize(("mode", "expected"), [("max", [0, 1, 2]), ("min", [1, 2, 0])])
def test_sweeps_that_never_met_go_by_what_they_played_and_a_loser_stays_behind(mode, expected):
    own, lucky = replace(OWN, mode=mode), 100 if mode == "max" else 0
    versions = [
        version(70, played(1, 1, 70, 60, sweep="a", mode=mode), objective=own),
        version(50, played(2, 1, 45, 60, sweep="b", mode=mode), sweep="b", objective=own),
        version(100, played(2, 2, lucky, 2, 0, sweep="b", mode=mode), sweep="b", objective=own),
    ]
    assert order(*versions) == expected


@pytest.mark.parametrize(("episodes", "expected"), [(10, [0, 1]), (1000, [1, 0]), (2000, [1, 0])])
def test_the_longer_contest_decides_and_of_equals_the_later(episodes, expected):
    safe = version(1, played(1, 1, 90, 1000, 0), played(2, 2, 90, episodes, 0))
    risky = version(2, played(1, 2, 62, 1000, 12), played(2, 1, 100, episodes, 0))
    assert order(safe, risky) == expected
    assert risky.headline.value == (62 if episodes == 10 else 100)


def test_a_winner_that_more_episodes_show_to_have_been_lucky_holds_nobody_back():
    runner_up = version(1, played(1, 2, 90, 40, 0, sweep="a"))
    won = played(1, 1, 100, 60, 4, sweep="a")
    assert order(version(2, won, played(2, 1, 62, 1000, 12)), runner_up) == [1, 0]
    close = version(1, played(1, 2, 101, 4, 0, sweep="a"))
    assert order(version(2, won, played(2, 1, 98, 1000, 1)), close) == [0, 1]


def test_a_holder_keeps_its_stage_against_a_winner_whose_fresh_episodes_are_clearly_worse():
    def outcome(fresh):
        holder = version(70, played(1, 1, 70, 60, 1, "a"), played(2, 2, 70, 20, 1, "b"))
        winner = version(100, played(2, 1, fresh, 60, 12, "b"), sweep="b")
        return challenge(winner, holder)[0], order(holder, winner)

    assert outcome(45) == (False, [0, 1])
    assert outcome(68) == (True, [1, 0])  # The shared seeds say more than a gap within the noise.


@pytest.mark.parametrize(
    ("measurement", "moves"),
    [
        (None, False),
        (played(2, 1, 45, 60, sweep="b"), False),
        (played(2, 1, 72, 60, sweep="b"), False),
        (played(2, 1, 90, 60, sweep="b"), True),
        (played(2, 1, 90, 1, sweep="b"), False),
        (played(2, 1, 90, 10, math.nan, sweep="b"), False),
        (played(2, 1, 90, 40, math.nan, sweep="b"), True),
        (played(2, 1, 90, 60, sweep="b", task=CAVE), False),
        (played(2, 1, 90, 60, sweep="b", metric="length"), False),
        (played(2, 1, 90, 60, sweep="b", actions="sampled"), False),
        (played(2, 1, 1612, 96, metric=RATING), False),
    ],
)
def test_a_confirmed_holder_loses_only_to_one_that_is_measured_to_be_better(measurement, moves):
    holder = version(70, played(1, 1, 70, 60, sweep="a"))
    challenger = version(100, *filter(None, [measurement]), sweep="b")
    assert challenge(challenger, holder)[0] is moves


@pytest.mark.parametrize(
    ("confirmed", "contest", "moves"),
    [
        ({}, {}, True),
        ({}, {"task": CAVE}, False),
        ({}, {"metric": "cost"}, False),
        ({}, {"mode": "min"}, False),
        ({"task": CAVE}, {"task": CAVE}, True),
        ({"task": CAVE}, {}, True),
    ],
)
@pytest.mark.parametrize("confirmed_by", ["a", "c"])
def test_a_playoff_by_other_rules_does_not_undo_a_confirmation(
    confirmed, contest, moves, confirmed_by
):
    confirmation = played(1, 1, 70, 60, sweep=confirmed_by, **confirmed)
    holder = version(70, confirmation, played(2, 2, 70, 90, sweep="b", **contest), staged=True)
    winner = version(100, played(2, 1, 72, 90, sweep="b", **contest), sweep="b")
    assert challenge(winner, holder)[0] is moves
    assert order(holder, winner) == ([1, 0] if moves else [0, 1])
    assert moves or holder.headline == confirmation


@pytest.mark.parametrize(
    ("episodes", "actions", "ranks"),
    [(2, "greedy", False), (200, "greedy", True), (2, "sampled", True)],
)
def test_a_short_evaluation_does_not_overrule_a_long_one_from_training(episodes, actions, ranks):
    def evaluated(score, place, mean):
        trained = Measurement(score, OWN, "evaluation", 200, actions)
        return Evidence.from_tags(
            tags_of(None, [played(1, place, mean, episodes)]) | trained.to_tags()
        )

    good, poor = evaluated(66, 2, -36), evaluated(15, 1, 152)
    assert (order(good, poor), good.headline.value) == (([1, 0], -36) if ranks else ([0, 1], 66))


def test_a_rating_orders_those_that_were_rated_and_is_no_return():
    rated = [
        version(None, played(1, 1, 10, 60, 1, "a"), played(2, 1, 1612, 96, metric=RATING)),
        version(5, played(2, 2, 1388, 96, metric=RATING)),
    ]
    later = version(3, played(3, 1, 20, 60, 1, "b"), sweep="b")
    assert order(*rated, later) == [2, 0, 1]
    assert challenge(later, rated[0])[0] and rated[0].headline_text == "1612 Elo rating"


def test_verdicts_chain_through_a_version_that_was_in_both_and_a_circle_loses_none():
    def rating(contest, place):
        return played(contest, place, 1500, 50, metric=RATING)

    middle = version(50, rating(1, 1), rating(2, 2))
    assert order(version(99, rating(1, 2)), middle, version(10, rating(2, 1))) == [2, 1, 0]
    circle = [version(n, rating(n, 1), rating((n + 1) % 3, 2)) for n in range(3)]
    assert sorted(order(*circle)) == [0, 1, 2]


def test_another_task_or_way_of_acting_is_kept_beside_the_headline():
    own = played(1, 1, 70, 60, sweep="a")
    others = played(2, None, 5, 500, task=CAVE), played(3, 1, 40, 500, actions="sampled")
    evidence = version(1, own, *others)
    assert evidence.headline == own and len(evidence.played) == 3
    assert tags_of(1, [own, *others])["eval_mean"] == "70.0"
    assert "eval_mean" not in tags_of(1, others[:1])


def test_publishing_changes_no_sweeps_top_k():
    versions = [version(88, played(1, 2, 308, 50)), version(61, played(1, 1, 438, 50))]
    assert sweep_top_k(versions, 1, lambda each: each) == versions[:1]


def test_release_0_1_keeps_its_long_evaluation_when_a_measurement_is_added():
    placings = [
        ["r2-0", 2, 1, "", 100.0, 100.0, 100.0, 10, "r2", "greedy"],
        ["r1-0", 1, 2, "", 62.0, 50.0, 74.0, 1000, "r1", "greedy"],
    ]
    stored = tags_of(1, []) | {"rl_tracking_placings": json.dumps(placings)}
    stored |= {"eval_mean": "100.0", "eval_episodes": "10", "eval_run_id": "r2"}
    before = Evidence.from_tags(stored | {"eval_metric": "return", "eval_env": "Maze"})
    after = Evidence.from_tags(stored | before.with_more([played(3, 1, 80, 20)]).played_tags())
    assert [each.value for each in before.strongest_first] == [62, 100]
    assert [each.value for each in after.strongest_first] == [62, 80, 100]


@pytest.mark.parametrize("tag", ["rl_tracking_placings", "rl_tracking_measured_1"])
@pytest.mark.parametrize("text", ["", "7", "{", "[[]]", '[["a", 1, 1, ""]]', '[{"a": 1}]', "null"])
def test_an_edited_measurement_ranks_nothing(tag, text):
    assert not Evidence.from_tags({"score": "1", tag: text}).played


@st.composite
def registries(draw):
    """Each version's score from training, sweep, stage and measurements."""
    count = draw(st.integers(2, 6))
    sweeps = [draw(st.sampled_from("ab")) for _ in range(count)]
    measurements = [[] for _ in range(count)]
    for contest in range(draw(st.integers(0, 5))):
        players = draw(st.lists(st.integers(0, count - 1), min_size=1, unique=True))
        sweep = draw(st.sampled_from(["", "a", "b"]))
        kind = draw(st.sampled_from([{}, {}, {"metric": RATING}, {"actions": "sampled"}]))
        for place, player in enumerate(players, 1):
            numbers = draw(st.integers(0, 40)), draw(st.sampled_from([2, 10, 60, 1000]))
            measurements[player].append(played(contest, place, *numbers, sweep=sweep, **kind))
    scores = [draw(st.none() | st.integers(0, 5)) for _ in range(count)]
    return list(
        zip(scores, sweeps, [draw(st.booleans()) for _ in scores], measurements, strict=True)
    )


@settings(max_examples=300)
@given(registries(), st.randoms(use_true_random=False))
def test_the_order_and_the_tags_do_not_depend_on_the_order_of_arrival(registry, chance):
    def stored(arrange):
        return [tags_of(score, arrange(each), sweep) for score, sweep, _, each in registry]

    def order_of(tags):
        pairs = zip(tags, registry, strict=True)
        return order(*(Evidence.from_tags(own, holds_stage=row[2]) for own, row in pairs))

    in_order = stored(list)
    twice_and_shuffled = stored(lambda each: chance.sample(2 * each, 2 * len(each)))
    assert twice_and_shuffled == in_order
    assert order_of(twice_and_shuffled) == order_of(in_order)
    assert sorted(order_of(in_order)) == list(range(len(registry)))
    for tags, row in zip(in_order, registry, strict=True):
        assert Evidence.from_tags(tags).played == frozenset(row[3])


@settings(max_examples=300)
@given(registries())
def test_no_two_take_the_stage_from_each_other_and_a_played_challenge_follows_the_order(registry):
    versions = [version(score, *each, sweep=sweep) for score, sweep, _, each in registry]
    for first in versions:
        for second in (each for each in versions if each.placed and first.placed):
            if challenge(first, second)[0]:
                assert not challenge(second, first)[0]
                assert order(first, second) == [0, 1] and order(second, first) == [1, 0]


@given(st.lists(st.integers(0, 99), min_size=1, max_size=8, unique=True), st.data())
def test_without_contradictions_the_order_is_that_of_the_true_means(means, data):
    """However the versions are split over contests and sweeps, and whatever training said."""
    measurements = [[played(100 + n, 1, mean, 30)] for n, mean in enumerate(means)]
    for contest in range(data.draw(st.integers(0, 4))):
        players = data.draw(st.lists(st.integers(0, len(means) - 1), unique=True))
        episodes = data.draw(st.sampled_from([10, 1000]))
        for place, player in enumerate(sorted(players, key=lambda n: -means[n]), 1):
            measurements[player].append(played(contest, place, means[player], episodes))
    versions = [version(data.draw(st.integers(0, 99)), *each) for each in measurements]
    assert [means[n] for n in order(*versions)] == sorted(means, reverse=True)


@given(st.lists(st.none() | st.integers(0, 4), max_size=12), st.integers(1, 5))
def test_a_top_k_is_the_same_in_one_go_and_one_by_one(merits, keep):
    kept = []
    for index in range(len(merits)):
        kept = sorted(top_k([*kept, index], keep, merits.__getitem__))
    best = top_k(range(len(merits)), keep, merits.__getitem__)
    assert sorted(best) == kept
    if scored := [merit for merit in merits if merit is not None]:
        assert best[0] == merits.index(max(scored))
    elif merits:
        assert best[0] == len(merits) - 1


@pytest.mark.parametrize(
    ("key", "name"),
    [
        ("evaluation/env_runners/episodes/return_mean", "return"),
        ("episode_reward_mean", "return"),
        ("env_runners/episode_len_mean", "length"),
        ("env_runners/agent_episode_returns_mean/red", "agents/red/return"),
        ("evaluation/env_runners/modules/a+b/win_rate", "modules/a+b/win_rate"),
        ("env_runners/custom_metrics/mistakes_mean", "mistakes"),
        ("env_runners/custom_metrics/length_mean", "custom_metrics/length"),
        ("env_runners/custom_metrics/return_mean_mean", "custom_metrics/return_mean_mean"),
        ("evaluate/custom_metrics/win_rate_mean", "custom_metrics/win_rate"),
        ("evaluate/return_mean", "return"),
    ],
)
def test_a_logged_key_keeps_its_namespace_where_it_is_played(key, name):
    metric = Metric.logged(key)
    assert str(metric) == name and Metric.asked_for(name) == replace(metric, phase="")


@pytest.mark.parametrize("key", ["env_runners/length_mean", "env_runners/win_rate", "loss"])
def test_a_key_that_the_user_logged_is_none_of_ours(key):
    assert Metric.logged(key).namespace == ""
