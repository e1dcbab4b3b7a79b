"""The score of a game in training, and the version that is staged in the end."""

import math
import shlex
from pathlib import Path

import pytest
from click.testing import CliRunner
from ray.rllib.connectors.env_to_module import FlattenObservations
from ray.rllib.core.rl_module import MultiRLModuleSpec, RLModuleSpec
from ray.rllib.examples.envs.classes.multi_agent.rock_paper_scissors import RockPaperScissors
from ray.rllib.examples.rl_modules.classes import BeatLastHeuristicRLM

from rl_tracking import MLflowRLCallback, instrument, list_models, load_best_model, start_run
from rl_tracking.cli import main
from rl_tracking.playoff._entries import Entries
from rl_tracking.registry._versions import read_versions
from rl_tracking.results import read_score
from rl_tracking.scores import Measurement, Objective, are_opposed
from rl_tracking.selection import Pair, eliminate_by_matches
from tests.support.acting_checkpoints import ppo
from tests.support.games import Bids, Noughts, OnlyWinsPay, drawn_against, game, learning, seated
from tests.support.journals import send
from tests.support.playoffs import problems, train_in_a_loop
from tests.support.sweeps import (
    finish,
    open_tracker,
    report,
    trial,
    tuner,
    warnings,
    weights,
    write_sweep,
)

FROZEN = {"policies": {"main": None, "random": None}, "policies_to_train": ["main"]}


def result_of(iteration, **returns):
    section = {
        "episodes": {"count": 40, "return_mean": sum(returns.values()), "return_std": 0},
        "modules": {name: {"return_mean": value} for name, value in returns.items()},
        "agents": {name: {"return_min": n, "return_max": n} for name, n in returns.items()},
    }
    return {"training_iteration": iteration, "num_healthy_workers": 0, "env_runners": section}


def sweep(store, config, results, **options):
    tracker = open_tracker(store, trial(config=config, is_rllib=True), **options)
    for iteration, returns in enumerate(results, 1):
        report(tracker, result_of(iteration, **returns))
    finish(tracker)
    send(tracker.journal.folder)
    return list_models("toy", tracking_uri=store)


def test_the_learners_return_ranks_and_a_tag_says_so(store, client, caplog):
    table = sweep(store, FROZEN, [{"main": n, "random": -n} for n in (9, 1, 7, 3)])
    assert list(table.score) == [7, 3, 1] and table.stage[0] == "Staging"
    tags = read_versions(client, "toy")[0].tags
    assert tags["score_metric"] == "env_runners/modules/main/return_mean"
    assert (tags["score_modules"], tags["score_opponents"]) == ("main", "random")
    assert not warnings(caplog)


@pytest.mark.parametrize(
    ("rule", "score"),
    [
        (None, 111),
        (["a", "b", "c"], 111),
        ({"a", "b"}, 11),
        ("{'b'}", 10),
        (lambda module, batch: module == "c", 100),
        (lambda module, batch: batch.count > 0, 111),
    ],
)
def test_what_policies_to_train_may_be(rule, score):
    config = {"policies": dict.fromkeys("abc"), "policies_to_train": rule}
    assert read_score(result_of(1, a=1, b=10, c=100), None, False, None, config).value == score


@pytest.mark.parametrize("branch", ["module_episode_returns_mean", "policy_reward_mean"])
def test_rllibs_own_return_by_module_stands_in_for_ours(branch):
    result = {"env_runners": {"episode_return_mean": 0, branch: {"main": 4, "random": -4}}}
    reading = read_score(result, None, False, None, FROZEN)
    assert (reading.value, reading.metric) == (4, f"env_runners/{branch}/main")


def test_returns_that_cancel_keep_the_newest_and_say_so_once(store, caplog):
    results = [{"a": n, "b": 1e-9 * n - n} for n in (9, 8, 1, 2, 3)]
    table = sweep(store, {"policies": dict.fromkeys("ab")}, results, keep_top_k=2)
    assert list(table.training_iteration) == [4, 3] and table.stage[0] == "Staging"
    (said,) = warnings(caplog)
    assert "returns cancel" in said


@pytest.mark.parametrize(
    ("scores", "kept", "said"),
    [
        ([5, 5, 5, 5], [4, 3, 2], 1),
        ([5, 5, 5, 4, 6], [5, 3, 2], 0),
        ([5, 5, 4, 5], [1, 2, 4], 0),
    ],
)
def test_a_constant_score_keeps_the_newest_for_as_long_as_it_lasts(
    store, caplog, scores, kept, said
):
    send(write_sweep(store, scores, keep_top_k=3).folder)
    assert list(list_models("toy", tracking_uri=store).training_iteration) == kept
    assert weights("models:/toy/Staging", store)["iteration"] == kept[0]
    assert len(warnings(caplog)) == said


def test_a_long_constant_score_is_named_once_while_training_goes_on(store, caplog):
    tracker = open_tracker(store, trial(is_rllib=True), keep_top_k=1)
    for iteration in range(1, 22):
        report(tracker, result_of(iteration, only=-200))
        assert len(warnings(caplog)) == (iteration >= 20)
    finish(tracker)
    (said,) = warnings(caplog)
    assert "'env_runners/episodes/return_mean' has been -200" in said


def test_a_constant_score_takes_no_stage_from_an_equal_one(store):
    for scores in ([5], [5, 5, 5]):
        send(write_sweep(store, scores).folder)
    assert weights("models:/toy/Staging", store)["iteration"] == 1


def test_scores_against_later_opponents_lead(store, caplog):
    results = [{"main": 9, "random": -9}, {"main": 3, "v1": -3}, {"main": 2, "v1": -2}]
    table = sweep(store, FROZEN, results, keep_top_k=2)
    assert list(table.score) == [3, 2] and table.stage[0] == "Staging"
    (said,) = warnings(caplog)
    assert "'v1' is new" in said


def test_a_score_against_earlier_opponents_defends_no_stage(store):
    early = open_tracker(store, trial(config=FROZEN, is_rllib=True), keep_top_k=None)
    report(early, result_of(1, main=9, random=-9))
    report(early, result_of(2, main=5, v1=-5))
    finish(early)
    send(early.journal.folder)
    table = sweep(store, FROZEN, [{"main": 7, "random": -7}])
    assert list(table.score[table.stage == "Staging"]) == [7]


def test_sweeps_against_other_opponents_do_not_compare(store):
    sweep(store, FROZEN, [{"main": 2, "random": -2}])
    easy = FROZEN | {"policies": {"main": None, "easy": None}}
    table = sweep(store, easy, [{"main": 9, "easy": -9}])
    assert list(table.score[table.stage == "Staging"]) == [2]


def test_a_shortlist_without_useful_scores_spans_training():
    candidates = Entries(16, 5)
    for iteration in range(1, 201):
        constant = Measurement(0.0, Objective("return"), recency=iteration)
        candidates.trim(16, candidates.new(str(iteration), "a", constant, iteration))
    kept = [candidate.iteration for candidate in candidates.kept]
    assert kept[-5:] == [196, 197, 198, 199, 200]
    assert max(after - before for before, after in zip([0, *kept], kept, strict=False)) <= 40


@pytest.mark.parametrize(
    ("games", "is_contest"),
    [
        ([(1, -1), (0, 0)], True),
        ([(0.9, -1.1), (-1.2, 0.8)] * 5, True),
        ([(1, 0), (0, 1), (0.5, 0.5)] * 4, True),
        ([(1, 0), (0, 1), (1, 0), (0, 0)] * 12, True),
        ([(1, 0), (0, 1)] * 2 + [(0, 0)] * 30, False),
        ([(1, 0), (0, 0)] * 30, False),
        ([(0, 0)] * 20, False),
        ([(3, 3), (-2, -2)] * 10, False),
        ([(1, 10), (10, 1)] * 10, False),
        ([(1, 0), (0, 1), (1, 1), (0, 0)] * 5, False),
    ],
)
def test_what_counts_as_a_contest(games, is_contest):
    assert are_opposed(games) == is_contest


@pytest.mark.oldest
@pytest.mark.parametrize("team", [False, True])
def test_modules_win_draw_and_lose_only_in_a_contest(ray_session, team):
    config = game(mapping=drawn_against("weak"), team=team)
    algo = instrument(config).build_algo()
    result = algo.train()
    algo.stop()
    modules = result["env_runners"]["modules"]
    rates = [
        modules[name].get(f"{kind}_rate")
        for name in ("main", "weak")
        for kind in ("win", "draw", "loss")
    ]
    assert rates == ([None] * 6 if team else [1, 0, 0, 0, 0, 1])
    assert result["checkpoint_score"] == (10 if team else 8)


def test_an_untrained_network_is_the_same_opponent_throughout(ray_session):
    config = ppo(Bids, {"rounds": 2}).multi_agent(
        policies={"main", "idle"},
        policy_mapping_fn=drawn_against("idle"),
        policies_to_train=["main"],
    )
    algo = instrument(config.debugging(seed=None)).build_algo()
    first, second = (algo.train()["rl_tracking"]["opponents"] for _ in range(2))
    algo.stop()
    assert first == second and list(first) == ["idle"]


class Ladder:
    """A tournament in which the higher strength always wins."""

    def __init__(self, strengths):
        self.strengths, self.played = strengths, []

    def play(self, matches, is_final):
        for first, second, count in matches:
            lead = self.strengths[first] - self.strengths[second]
            self.played += [Pair(first, second, 0.5 + (lead > 0) / 2 - (lead < 0) / 2)] * count

    def pairs(self):
        return self.played

    def has_failed(self, player):
        return False


@pytest.mark.parametrize("budget", [10, 40, 400, 4000])
def test_matches_keep_to_the_budget_and_find_the_strongest_that_played(budget):
    ladder = Ladder([3, 8, 1, 9, 4, 2, 7, 5, 0, 6])
    standings = eliminate_by_matches(ladder, range(10), budget)
    assert 2 * len(ladder.played) <= budget
    assert ladder.strengths[standings.order[0]] == max(ladder.strengths[i] for i in standings.order)
    assert standings.winners_score.mean == 1 and (budget < 400 or len(standings.order) == 10)


def test_the_holder_keeps_its_stage_in_a_tie():
    assert eliminate_by_matches(Ladder([1] * 6), range(6), 400, defender=0).order[0] == 0


def train(config, store, iterations, **options):
    train_in_a_loop(config, store, iterations, model_name="toy", **options)


def staged_level(store):
    return load_best_model("toy", "Staging", tracking_uri=store).module["main"].level.item()


def log_wins(*, episode, metrics_logger, **_):
    own = next(agent for agent in ("red", "blue") if episode.module_for(agent) == "main")
    metrics_logger.log_value("win_rate", episode.agent_episodes[own].get_return() > 0, window=9)


@pytest.mark.usefixtures("local_worker")
class TestPlayoffs:
    @pytest.mark.oldest
    def test_the_strongest_is_staged_although_its_win_rate_was_lower(
        self, ray_session, store, capsys
    ):
        """It needs no evaluation: once the opponents have changed, only matches can tell."""
        config = game(mapping=drawn_against("weak"), levels={"main": 0, "weak": 0})
        config = learning(config, main=[1, 2, 8, 5, 4], weak=[0, 0, 9, 9, 1])
        train(config.callbacks(on_episode_end=log_wins), store, 5, metric="env_runners/win_rate")
        assert staged_level(store) == 8
        best = list_models("toy", tracking_uri=store).iloc[0]
        assert best.eval_metric == "match score" and best.eval_mean > 0.9
        assert "by match score" in capsys.readouterr().err

    def test_a_second_sweep_of_pure_self_play_must_beat_the_holder(self, ray_session, store):
        for script, staged in (([0, 3, 1], 3), ([1, 0], 3)):
            config = game(Noughts, seated(red="main", blue="main"), None, {"main": 0})
            config = learning(
                config.evaluation(evaluation_interval=1, evaluation_duration=1), main=script
            )
            confirm = {"budget": 300, "seed": 0}
            train(config, store, len(script), confirm=confirm, offline=script == [0, 3, 1])
            assert staged_level(store) == staged

    def test_a_game_that_pays_only_for_a_win_is_decided_by_matches(self, ray_session, store):
        """The strongest mostly draws against itself, and so has the lowest sum of returns."""
        config = game(OnlyWinsPay, seated(red="main", blue="main"), None, {"main": 0})
        config.training(train_batch_size_per_learner=1000)
        config.evaluation(evaluation_interval=1, evaluation_duration=1)
        train(learning(config, main=[0, 3, 1]), store, 3, confirm={"budget": 300, "seed": 0})
        assert list_models("toy", tracking_uri=store).eval_metric[0] == "match score"
        assert staged_level(store) == 3

    def test_a_learner_with_one_seat_is_measured_against_its_opponents(self, ray_session, store):
        config = learning(game(mapping=seated(red="main", blue="weak")), main=[2, 7, 4])
        train(config, store, 3, confirm={"budget": 40})
        best = list_models("toy", tracking_uri=store).iloc[0]
        assert (best.eval_metric, best.eval_mean, staged_level(store)) == (
            "modules/main/return",
            12,
            7,
        )

    def test_rllibs_rock_paper_scissors_is_ranked_by_the_learner(self, ray_session, store, caplog):
        specs = {"main": RLModuleSpec(), "beat_last": RLModuleSpec(BeatLastHeuristicRLM)}
        config = ppo(RockPaperScissors).training(
            train_batch_size_per_learner=500, num_epochs=5, lr=0.01
        )
        config.env_runners(
            env_to_module_connector=lambda *_: FlattenObservations(
                multi_agent=True, agent_ids={"player1"}
            )
        ).multi_agent(
            policies=set(specs),
            policy_mapping_fn=seated(player1="main", player2="beat_last"),
            policies_to_train=["main"],
        ).rl_module(rl_module_spec=MultiRLModuleSpec(rl_module_specs=specs))
        train(config, store, 6, confirm={"budget": 60})
        table = list_models("toy", tracking_uri=store)
        assert set(table.score_metric) == {"env_runners/modules/main/return_mean"}
        assert table.score.nunique() > 1 and not table.provisional.any() and not problems(caplog)
        assert table.stage[0] == "Staging" and table.eval_mean[0] == table.eval_mean.max()

    def test_all_meet_the_opponent_that_confirm_names(self, ray_session, store):
        config = learning(game(), main=[2, 7, 4])
        train(config, store, 3, confirm={"budget": 40, "opponent": "weak"})
        assert staged_level(store) == 7
        assert list_models("toy", tracking_uri=store).eval_mean[0] == 12

    def test_the_advised_command_finishes_an_interrupted_contest(self, ray_session, store, caplog):
        config = game(Bids, seated(red="main", blue="main"), None, {"main": 0}, rounds=1, luck=200)
        algo = learning(config, main=[2, 7, 9]).build_algo()
        options = {"model_name": "toy", "journal_dir": "journals", "confirm": True}
        with pytest.raises(KeyboardInterrupt), start_run(algo, store, **options) as run:
            for _ in range(3):
                run.log(algo.train())
            raise KeyboardInterrupt
        algo.stop()
        assert staged_level(store) == 7  # The newest with a score
        command = shlex.split(problems(caplog)[-1].partition("run: rl-tracking ")[2])
        done = CliRunner().invoke(main, command)
        assert (command[0], done.exit_code, staged_level(store)) == ("playoff", 0, 9), done.output

    def test_a_rating_of_a_winner_without_a_training_score_is_never_taken_for_a_return(
        self, ray_session, store
    ):
        def self_play(*levels):
            config = game(Bids, seated(red="main", blue="main"), None, {"main": 0}, team=True)
            return learning(config, main=levels)

        train(self_play(2, 7, 8), store, 3, confirm={"budget": 40})
        winner = list_models("toy", tracking_uri=store).iloc[0]
        assert math.isnan(winner.score) and winner.eval_mean == 4 * 8  # Its last weights

        flags = ["--games", "8", "--publish", "--tracking-uri", store]
        done = CliRunner().invoke(main, ["rate", "models:/toy", *flags])
        assert done.exit_code == 0, done.output
        rated = list_models("toy", tracking_uri=store).iloc[0]
        assert rated.version == winner.version and math.isnan(rated.score)
        means = {each["metric"]: each["mean"] for each in rated.measurements}
        assert means["return"] == 32 and means["Elo rating"] > 1500

        train(self_play(9, 9), store, 2, confirm={"budget": 40})
        assert staged_level(store) == 9  # A return of 36 beats 32, whatever the rating was.

    def test_with_three_sides_all_meet_the_last_checkpoint(self, ray_session, store):
        agents = ["red", "blue", "green"]
        config = game(
            mapping=lambda *_, **__: "main", trained=None, levels={"main": 0}, agents=agents
        )
        train(learning(config, main=[2, 7, 4]), store, 3, confirm={"budget": 40})
        assert staged_level(store) == 7
        assert list_models("toy", tracking_uri=store).eval_mean[0] == 6


def test_the_one_line_stages_the_strongest_of_a_tune_sweep(ray_session, local_worker, store):
    config = learning(game(Noughts), main=[0, 3, 1])
    config.evaluation(evaluation_interval=1, evaluation_duration=1)
    tracking = MLflowRLCallback(store, model_name="toy", journal_dir="journals", offline=True)
    tuner(config.algo_class, config, tracking, stop={"training_iteration": 3}).fit()
    send(Path("journals"))
    assert staged_level(store) == 3
