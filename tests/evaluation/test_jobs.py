"""Whole evaluations: their table, failures, workers and resuming."""

import csv
import io
import json
import math
import threading
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from ray.rllib.core.rl_module.rl_module import RLModuleSpec

from rl_tracking import ArgumentError, CheckpointError, evaluate_checkpoints, load_model, save_model
from rl_tracking.evaluation.workers._scheduler import Unfinished
from tests.support import acting_envs
from tests.support.acting_checkpoints import WEIGHTS, ppo, save
from tests.support.acting_envs import STEPS, Diary, Signs
from tests.support.workers import in_this_process

ODD_NAME = "[bold]<b>\x1b[2J"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("sweep")


@pytest.fixture(scope="module")
def board(players, folder):
    for name, accuracy in {"fair": 0.7, "perfect": 1.0, ODD_NAME: 0.2, "torn": 1.0}.items():
        players.skilled(folder / name, accuracy)
    (folder / "torn" / WEIGHTS).write_bytes(b"\x80\x04")
    (folder / "checkpoint_000009").mkdir()
    players.stubborn(folder / "raise", acting_envs.RAISE)
    players.stubborn(folder / "still", 0)
    with in_this_process():
        return evaluate_checkpoints(
            folder,
            env_config={"resets_in": str(folder), "api_key": "hunter22"},
            episodes=12,
            seed=50,
            episode_metrics={
                "=rights": lambda episode: sum(episode.get_actions()),
                "first": lambda episode: episode.get_observations(0)[0],
                "never": lambda episode: None,
            },
            work_dir=folder / "work",
        )


def rows(board):
    return {Path(row["checkpoint"]).name: row for row in json.loads(board.to_json())}


def by_hand(checkpoint, seed):
    policy, env, total = load_model(checkpoint), Signs({}), 0
    observation, _ = env.reset(seed=seed)
    for _ in range(10):
        observation, reward, *_ = env.step(policy.predict(observation)[0])
        total += reward
    return total


@pytest.mark.oldest
def test_scores_are_those_of_the_loaded_policy_on_the_evaluation_config(board, folder):
    assert list(rows(board))[:4] == ["perfect", "fair", "still", ODD_NAME]
    assert (board.best.checkpoint, board.best["mean"]) == (str(folder / "perfect"), 10)
    assert (board.best.ci_low, board.best.ci_high, board.best.std) == (10, 10, 0)

    returns = np.array([by_hand(folder / "fair", seed) for seed in range(50, 62)])
    episodes = board.episodes_to_pandas()
    assert episodes[episodes.checkpoint.str.endswith("fair")]["return"].tolist() == list(returns)
    fair = rows(board)["fair"]
    assert [fair[name] for name in ("mean", "std", "q10", "episodes", "diff")] == pytest.approx(
        [returns.mean(), returns.std(ddof=1), np.quantile(returns, 0.1), 12, returns.mean() - 10]
    )
    assert fair["ci_low"] < fair["mean"] < fair["ci_high"]
    assert fair["diff_low"] < fair["diff"] < fair["diff_high"] < 0


def test_a_constant_sample_says_what_it_cannot_rule_out(board):
    assert "12 episode(s) cannot rule out a failure in up to 26% of episodes" in repr(board)
    assert "with greedy actions" in repr(board)


def test_episode_metrics_see_the_same_whole_episodes_for_every_checkpoint(board):
    played = board.to_pandas().query("episodes > 0")
    first = np.mean([Signs({}).reset(seed=seed)[0][0] for seed in range(50, 62)])
    assert played["custom_metrics/first_mean"].tolist() == pytest.approx([first] * 4)
    assert rows(board)["still"]["custom_metrics/=rights_mean"] == 0
    assert played["custom_metrics/never_mean"].isna().all()


def test_each_failure_is_a_row_with_its_reason(board):
    errors = {name: row["error"] for name, row in rows(board).items() if row["error"]}
    assert errors.keys() == {"torn", "raise", "checkpoint_000009"}
    assert errors["torn"].startswith(f"{WEIGHTS} is damaged")
    assert "RuntimeError: the simulator broke" in errors["raise"]
    assert "not the checkpoint of an RLlib algorithm" in errors["checkpoint_000009"]


def test_names_stay_text_and_secrets_stay_out(board, folder):
    text, page = repr(board), board._repr_html_()
    assert "[bold]<b>\\x1b[2J" in text and "\x1b" not in text
    assert "[bold]&lt;b&gt;" in page and "<b>" not in page
    assert "Failed: raise: RuntimeError" in text
    assert "hunter22" not in text + page + str(board.settings)
    assert not list((folder / "work").iterdir())


def test_csv_holds_numbers_as_numbers_and_formulas_as_text(board, tmp_path, monkeypatch):
    changed = replace(board._rows[1], checkpoint="=1+1", error="@SUM(A1)")
    monkeypatch.setattr(board, "_rows", [board.best, changed])
    board.to_csv(tmp_path / "new/board.csv")
    _, row = csv.DictReader(io.StringIO((tmp_path / "new/board.csv").read_text()))
    assert (row["checkpoint"], row["error"]) == ("'=1+1", "'@SUM(A1)")
    assert float(row["diff"]) == changed.diff < 0


def test_sampled_results_are_the_same_for_any_number_of_workers(forked_workers, players, tmp_path):
    source = [players.team(), players.skilled(tmp_path / "fair", 0.7)]
    options = {"episodes": 6, "batch_size": 2, "deterministic": False, "resume": False}
    one, two = (evaluate_checkpoints(source, max_concurrent=n, **options) for n in (1, 2))
    assert one.to_json() == two.to_json()
    assert one.episodes_to_pandas().equals(two.episodes_to_pandas())

    greedy = [by_hand(tmp_path / "fair", seed) for seed in range(6)]
    assert one.episodes_to_pandas()["return"].tolist()[6:] != greedy
    team = one.best
    agents = [team[f"agents/{agent}/return_mean"] for agent in ("blue", "red", "rose")]
    assert agents[0] == 10 * STEPS
    assert sum(agents) == pytest.approx(team.mean)
    assert team.std > 0


class Priced(Signs):
    """What it pays is in a data file."""

    def __init__(self, config):
        super().__init__(config | {"pay": int(Path(config["prices"]).read_text())})


@pytest.mark.parametrize("change", [None, "data", "weights", "seed", "resume"])
def test_an_interrupted_job_resumes_only_if_its_episodes_come_out_the_same(
    players, tmp_path, monkeypatch, local_worker, caplog, change
):
    source = [players.skilled(tmp_path / str(accuracy), accuracy) for accuracy in (0.6, 0.9)]
    (prices := tmp_path / "prices").write_text("1")
    options = {"env_config": {"prices": str(prices), "api_key": "hunter22"}, "episodes": 30}
    add = Unfinished.add

    def add_then_interrupt(self, *batch):
        add(self, *batch)
        if self.file.read_text().count("\n") == 2:
            self.file.write_text(self.file.read_text() + '\n["torn by a ki')
            assert "hunter22" not in self.file.read_text()
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Unfinished, "add", add_then_interrupt)
        evaluate_checkpoints(source, Priced, **options)
    prices.write_text(str(pay := 7 if change == "data" else 1))
    if change == "weights":
        players.skilled(source[0], 0.3)
    seed = 3 if change == "seed" else 0
    board = evaluate_checkpoints(source, Priced, seed=seed, resume=change != "resume", **options)
    truth = [pay * by_hand(each, seed + n) for each in reversed(source) for n in range(30)]
    assert board.episodes_to_pandas()["return"].tolist() == truth
    assert ("reused 20 episodes" in caplog.text) == (change is None)
    assert not list(Path(".rl_tracking/evaluations").iterdir())


class DailyPrices(Signs):
    day = -1

    def reset(self, **options):
        self.day += 1
        self._config["pay"] = int(Path(self._config["prices"]).read_text().split()[self.day])
        return super().reset(**options)


def test_it_does_not_resume_if_only_later_days_have_changed(
    players, tmp_path, monkeypatch, local_worker
):
    source = [players.skilled(tmp_path / name, 1.0) for name in "ab"]
    (prices := tmp_path / "prices").write_text("1 " * 30)
    options, add = {"env_config": {"prices": str(prices)}, "episodes": 20}, Unfinished.add

    def add_then_interrupt(self, *batch):
        add(self, *batch)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Unfinished, "add", add_then_interrupt)
        evaluate_checkpoints(source, DailyPrices, **options)
    prices.write_text("1 " * 10 + "-3 " * 20)
    assert (
        list(evaluate_checkpoints(source, DailyPrices, **options).to_pandas()["mean"]) == [-10] * 2
    )


def test_a_finished_evaluation_is_played_again(players, tmp_path, local_worker):
    source, means = players.skilled(tmp_path / "perfect", 1.0), []
    for pay in ("1", "-5"):
        (tmp_path / "prices").write_text(pay)
        config = {"prices": str(tmp_path / "prices")}
        means.append(evaluate_checkpoints(source, Priced, env_config=config).best.mean)
    assert means == [10, -50]


@pytest.mark.parametrize("name", ["length", "return", "win_rate"])
def test_a_function_named_like_a_built_in_metric_ranks_only_if_asked_for(
    players, tmp_path, local_worker, name
):
    source = players.skilled(tmp_path / "perfect", 1.0)
    options = {"episodes": 2, "episode_metrics": {name: lambda episode: -7}}
    own = evaluate_checkpoints(source, metric=name, **options)
    assert (own.best.mean, own.best["return_mean"], own.best.length_mean) == (-7, 10, 10)
    assert own.settings["metric"] == f"custom_metrics/{name}"
    assert own._layout()[0][-2:] == ["return_mean", f"custom_metrics/{name}_mean"]
    assert evaluate_checkpoints(source, **options).best.mean == 10


def test_with_no_playable_checkpoint_best_says_why(tmp_path):
    (tmp_path / "checkpoint_000000").mkdir()
    board = evaluate_checkpoints(tmp_path)
    assert len(board) == 1 and math.isnan(board.to_pandas()["mean"][0])
    with pytest.raises(CheckpointError, match="not the checkpoint of an RLlib algorithm"):
        board.best  # noqa: B018


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"episodes": 0}, "episodes must be a whole number of at least 1"),
        ({"seed": -1}, "seed must be"),
        ({"metric": "coins"}, r"one of \['return', 'length', 'agents"),
        ({"metric": "custom_metrics/length"}, "pass episode_metrics={'length': func}"),
        ({"mode": "best"}, "'max' or 'min'"),
        ({"episode_metrics": [len]}, "dict by name"),
        ({"max_concurrent": 0}, "max_concurrent"),
        ({"max_steps": 5}, "Unknown option 'max_steps'.*max_episode_steps"),
        ({"env": "CartPole-v99"}, "No env is known as 'CartPole-v99'"),
        ({"env": Signs({})}, "an id, a class or a factory"),
        ({"env_config": {"lock": threading.Lock()}}, "env_config cannot be sent"),
    ],
)
def test_a_wrong_argument_fails_before_any_work(tmp_path, options, message):
    (tmp_path / "checkpoint_000000").mkdir()
    with pytest.raises(ArgumentError, match=message):
        evaluate_checkpoints(tmp_path, **options)


def test_each_model_plays_with_its_own_code(forked_workers, tmp_path, monkeypatch):
    source = """
import torch
from tests.support.acting_envs import HandMade
class Own(HandMade):
    def _forward(self, batch, **_):
        return {{"actions": torch.full([len(batch["obs"])], {})}}
"""
    Path("own_choice.py").write_text(source.format(0))
    monkeypatch.syspath_prepend(tmp_path)
    spec = RLModuleSpec(__import__("own_choice").Own)
    checkpoint = save(ppo(Diary).rl_module(rl_module_spec=spec), tmp_path / "checkpoint")
    for action in (1, 2):
        Path("own_choice.py").write_text(source.format(action))
        save_model(checkpoint, f"models/{action}", code_paths=["own_choice.py"])
    metrics = {"action": lambda episode: episode.get_actions(0)}
    board = evaluate_checkpoints(
        "models", episode_metrics=metrics, metric="action", max_concurrent=1
    )
    assert board.to_pandas()["mean"].tolist() == [2, 1]


@pytest.mark.oldest
def test_one_of_rays_workers_that_dies_is_replaced(ray_session, players, tmp_path):
    board = evaluate_checkpoints(
        players.stubborn(Path("dies once"), acting_envs.DIE_ONCE),
        env_config={"resets_in": str(tmp_path)},
        episode_metrics={"actions": lambda episode: sum(episode.get_actions())},
        max_concurrent=1,
    )
    assert Path("died").exists() and board.best.episodes == 10
    assert board.best["custom_metrics/actions_mean"] == 10 * acting_envs.DIE_ONCE


def test_an_env_that_always_hangs_or_takes_its_worker_down_gets_a_row(forked_workers, players):
    for action in ("DIE", "HANG", "HANG_DEAF"):
        players.stubborn(Path("all", action), getattr(acting_envs, action))
    players.skilled(Path("all/perfect"), 1.0)
    board = evaluate_checkpoints("all", step_timeout=0.5)
    errors = {name: row["error"] for name, row in rows(board).items()}
    assert board.best.mean == 10
    assert "The worker died" in errors["DIE"] and "The worker died" in errors["HANG_DEAF"]
    assert "hung in" in errors["HANG"] and "acting_envs.py" in errors["HANG"]
