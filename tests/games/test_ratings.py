"""Checkpoints play each other: ratings, and the gate."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from scipy.stats import spearmanr

from benchmarks.ratings import simulate
from rl_tracking import ArgumentError, list_models, log_model, promote, rate_checkpoints
from rl_tracking.cli import main
from rl_tracking.report import render_page
from rl_tracking.selection import Pair, fit_ratings, schedule
from tests.support.games import MODULES
from tests.support.journals import send
from tests.support.sweeps import warnings, write_sweep


def register(checkpoints, store, **tags):
    for checkpoint in checkpoints:
        log_model(checkpoint, registered_model_name="toy", tags=tags, tracking_uri=store)


def test_a_hundred_checkpoints_are_rated_well_by_a_tenth_of_a_round_robin():
    runs = [simulate(seed) for seed in range(10)]
    assert np.mean([run.coverage for run in runs]) >= 0.93
    assert min(run.rank_correlation for run in runs) >= 0.95
    assert max(run.games for run in runs) <= 4950


@pytest.mark.parametrize("count", [2, 3, 17, 18, 40])
@pytest.mark.parametrize("games", [2, 10, 96, 500])
def test_each_player_gets_about_its_games_and_all_are_linked(count, games):
    matches = schedule(range(count), games, 0)
    assert len({frozenset(match[:2]) for match in matches}) == len(matches)
    played = [sum(2 * m.pairs for m in matches if player in m[:2]) for player in range(count)]
    assert len(set(played)) == 1 and games / 1.5 <= played[0] <= max(4, 1.5 * games)
    assert len(fit_ratings([Pair(*match[:2], 0.5) for match in matches]).places) == count


def test_the_scale_is_elo_and_a_swapped_pair_is_one_observation():
    fit = fit_ratings([Pair(0, 1, 1.0)] * 1000 + [Pair(0, 1, 0.0)] * 100)
    lead, low, high = fit.lead(0, 1)
    assert lead == pytest.approx(400, abs=1)
    one_in_eleven = 1.96 * 400 / np.log(10) / np.sqrt(1100 * 10 / 121)
    assert (high - low) / 2 == pytest.approx(one_in_eleven, rel=0.02)


@pytest.mark.oldest
def test_a_turn_based_game_is_rated_with_varied_games(forked_workers, games):
    ladder = games.ladder("noughts", [1, 3, 0])
    ratings = rate_checkpoints("noughts", games=80)
    table, played = ratings.to_pandas(), ratings.games_to_pandas()
    assert list(table.checkpoint) == [str(ladder[index]) for index in (1, 0, 2)]
    assert table.ci_low[0] > table.ci_high[2] and table.rating.mean() == pytest.approx(1500)
    assert (table.wins + table.draws + table.losses == 80).all()
    assert table.wins.sum() == table.losses.sum() and table.distinct_games.min() > 60
    assert table.worst_opponent[2] == table.checkpoint[0]
    assert (played.groupby("seed").seats.nunique() == 2).all()
    matrix = ratings.win_matrix().to_numpy()
    assert (matrix + matrix.T)[np.triu_indices(3, 1)] == pytest.approx(1)
    assert f"{table.distinct_games.sum() // 2} of them distinct" in str(ratings)


@pytest.mark.usefixtures("local_worker")
class TestInOneProcess:
    def test_true_strengths_come_out_of_a_simultaneous_game_of_chance(self, games):
        levels = np.array([0, 2, 3, 5])
        ratings = rate_checkpoints(games.ladder("lucky", levels), games=300, batch_size=100)
        table = ratings.to_pandas().sort_values("checkpoint")
        truth = 1500 + 100 * (levels - levels.mean())
        assert (abs(table.rating - truth) < 1.5 * (table.ci_high - table.rating)).all()
        assert spearmanr(table.rating, truth)[0] == 1 and ratings.settings["opening_moves"] == 0

    def test_a_game_that_cannot_be_varied_counts_once(self, games):
        ladder = games.ladder("once", [2, 7])
        few, many = (rate_checkpoints(ladder, games=n, env_config={"taboo": -1}) for n in (4, 60))
        assert (few.best.ci_low, few.best.checkpoint) == (many.best.ci_low, str(ladder[1]))
        assert many.best.distinct_games == 2 and "counts once" in str(many)

    def test_those_that_cannot_play_are_out_and_the_rest_are_rated(self, games, caplog):
        ladder = games.ladder("once", [1, 9, 3, 4, 5, 6])  # The env raises at a 9.
        Path(ladder[2], MODULES, "main/module_state.pkl").write_bytes(b"torn")
        shutil.rmtree(ladder[5] / MODULES)
        table = rate_checkpoints(ladder, games=8).to_pandas()
        assert list(table.checkpoint[:3]) == [str(ladder[index]) for index in (4, 3, 0)]
        assert table.error[:3].isna().all() and table.error[3:].notna().all()
        assert warnings(caplog) == [
            "rl_tracking: 3 of 6 checkpoints failed; the table's error column says why"
        ]

    def test_agents_that_are_paid_alike_are_a_team(self, games):
        best = rate_checkpoints(games.ladder("pairs", [6, 2]), games=4).best
        assert (best.wins, best.draws) == (4, 0) and best.checkpoint.endswith("0")

    def test_a_rating_does_not_rank_learners_with_one_seat_and_fixed_opponents(self, games, store):
        for score, checkpoint in zip((2, 1), games.ladder("fixed", [3, 8]), strict=True):
            register([checkpoint], store, score=score, score_opponents="weak")
        ratings = rate_checkpoints("models:/toy", games=4, tracking_uri=store)
        ratings.publish()
        assert ratings.best.checkpoint == "models:/toy/2"
        assert list(list_models("toy", tracking_uri=store).version) == [1, 2]

    def test_a_repeat_plays_again_with_the_same_result(self, games, caplog):
        ladder = games.ladder("noughts", [0, 2])
        first, again = (rate_checkpoints(ladder, games=12).to_json() for _ in range(2))
        assert first == again and not warnings(caplog)

    @pytest.mark.parametrize(
        ("template", "why"), [("three", "this env has 3"), ("unlike", "the roles differ")]
    )
    def test_other_games_say_what_to_pass(self, games, template, why):
        with pytest.raises(ArgumentError, match=f"{why}.*pass opponent="):
            rate_checkpoints(games.ladder(template, [1, 2]))

    @pytest.mark.slow
    def test_published_ratings_rank_versions_and_reach_the_report(self, games, store, client):
        send(write_sweep(store, [1], keep_top_k=0).folder)
        register(games.ladder("noughts", [0, 3, 1]), store, score=0)
        flags = ["--games", "40", "--publish", "--promote", "Staging", "--json"]
        done = CliRunner().invoke(main, ["rate", "models:/toy", *flags, "--tracking-uri", store])
        assert json.loads(done.stdout)[0]["checkpoint"] == "models:/toy/2", done.output
        table = list_models("toy", tracking_uri=store)
        assert list(table.version) == [2, 3, 1] and table.stage[0] == "Staging"
        assert table.eval_metric[0] == "Elo rating" and table.eval_mean[0] > 1500
        assert " Elo rating: " in client.get_model_version("toy", "2").description
        picture = client.download_artifacts(table.eval_run_id[0], "win_matrix.png", ".")
        assert Path(picture).read_bytes().startswith(b"\x89PNG")
        page = render_page(client, "toy")
        assert "Chart: Rating over training" in page and "against models:/toy/2" in page

    @pytest.mark.slow
    @pytest.mark.parametrize("template", ["noughts", "shared"])
    def test_the_gate_plays_challenger_against_holder(self, games, store, template):
        scored = {"score": 0.5, "score_metric": "env_runners/win_rate", "score_source": "training"}
        register(games.ladder(template, [1, 3, 0, 3]), store, **scored)

        def gate(version, **terms):
            terms |= {"gate": True, "seed": 0, "tracking_uri": store}
            return promote("toy", "Production", version=version, **terms)

        assert gate(1).verdict == "promoted"
        won = gate(2)
        counts = [won.evidence[name] for name in ("wins", "draws", "losses")]
        assert won.verdict == "promoted" and sum(counts) == 100
        assert "won {}, drew {} and lost {}".format(*counts) in str(won)
        assert [gate(3).verdict, gate(4).verdict] == ["worse", "not distinguishable"]
        with pytest.raises(ArgumentError, match="between -1 and 1"):
            gate(3, margin=5)

    @pytest.mark.parametrize(
        ("team", "flag", "by_matches"),
        [(True, "--gate", False), (True, "--matches", True), (False, "--no-matches", False)],
    )
    def test_a_flag_overrules_how_the_gate_decides(self, games, store, team, flag, by_matches):
        register(games.ladder("bids", [0, 9]), store)
        promote("toy", "Production", version=1, tracking_uri=store)
        flags = [flag, "--version", "2", "--seed", "0", "--env-config", json.dumps({"team": team})]
        done = CliRunner().invoke(
            main, ["promote", "toy", "Production", *flags, "--tracking-uri", store]
        )
        assert done.exit_code == 0 and ("drew" in done.stdout) == by_matches, done.output

    def test_a_match_that_fails_once_is_played_again(self, games, tmp_path):
        ladder = games.ladder("lucky", [1, 5, 9])
        clean = rate_checkpoints(ladder, games=8)
        failed = tmp_path / "failed"
        shaky = rate_checkpoints(ladder, games=8, env_config={"fails_once": str(failed)})
        assert failed.exists() and shaky.to_json() == clean.to_json()

    @pytest.mark.parametrize("template", ["three", "unlike"])
    def test_elsewhere_the_gate_gives_both_the_holders_opponents(self, games, store, template):
        register(games.ladder(template, [4, 6]), store)
        promote("toy", "Production", version=1, tracking_uri=store)
        gated = promote("toy", "Production", version=2, episodes=12, tracking_uri=store)
        assert gated.verdict == "promoted" and gated.evidence["advantage"] == 4
        assert "models:/toy/1" in gated.evidence["opponent"]
