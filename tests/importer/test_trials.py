"""What a folder says of a trial: its algorithm, its score and its failure."""

from pathlib import Path

import pytest
from click.testing import CliRunner

from rl_tracking.cli import main
from rl_tracking.importer import LeftOut
from rl_tracking.importer._folders import read_experiment
from rl_tracking.importer._warnings import _why_not_evaluated, is_evaluated
from rl_tracking.utils.notices import Notices
from rl_tracking.utils.text import exception_line
from tests.support.sweeps import history, runs
from tests.support.tune_folders import WARNING, run_import, scored, write_trial

RLLIB = {"num_healthy_workers": 0}


def read(folder):
    return read_experiment(folder.parent, [folder], Notices(), LeftOut(), lambda: None)[0]


@pytest.mark.parametrize(
    ("name", "extra", "algorithm"),
    [
        ("model1_lr0.01", RLLIB, "unknown"),
        ("Model1_final", RLLIB, "unknown"),
        ("model1_Maze_abcde_00000_0_2024-05-01_12-00-00", RLLIB, "unknown"),
        ("model1_20240501_best", {}, "unknown"),
        ("PPOish_run", RLLIB, "unknown"),
        ("APEX_DDPG_Maze_0_2018-05-01_12-00-00x1y2", RLLIB, "APEX_DDPG"),
        ("MyAlgo_Maze_abcde_00000_0_2024-05-01_12-00-00", RLLIB, "MyAlgo"),
        ("train_fn_Maze_1a2b3c4d_1_2024-05-01_12-00-00", {}, "train_fn"),
    ],
)
def test_only_a_name_that_tune_gave_says_the_algorithm(tmp_path, name, extra, algorithm):
    results = [scored([1])[0] | extra]
    trial = write_trial(tmp_path / name, results, {"env": "Maze"}, files=["progress.csv"])
    assert read(trial).info.algorithm == algorithm


@pytest.mark.parametrize("extra", [{}, RLLIB | {"episode_reward_mean": float("nan")}])
def test_offline_rl_without_params_is_scored_by_its_evaluation(tmp_path, store, client, extra):
    results = [
        {"training_iteration": n, "evaluation": {"episode_reward_mean": 10 * n}} | extra
        for n in (1, 2)
    ]
    trial = write_trial(tmp_path / "sweep" / "a", results, files=["progress.csv"])
    (trial / "params.json").unlink()
    assert WARNING not in run_import(trial, store)
    assert history(client, runs(client)[0], "checkpoint_score") == [(1, 10), (2, 20)]


@pytest.mark.parametrize(
    ("file", "interval", "evaluation", "cause"),
    [
        ("result.json", 5, {}, "ended before the first evaluation"),
        ("progress.csv", 5, {}, "ended before the first evaluation"),
        ("result.json", 5, {"episode_reward_mean": float("nan")}, "ended before the first"),
        ("progress.csv", 2, {}, "had only a progress.csv"),
        ("result.json", 2, {}, "reported no evaluation return"),
        ("result.json", 1, RLLIB | {"episode_reward_mean": float("nan")}, "with a finite return"),
    ],
)
def test_why_a_trial_has_no_evaluation(tmp_path, file, interval, evaluation, cause):
    results = [result | RLLIB | {"evaluation": evaluation} for result in scored([1, 2, 3])]
    trial = read(write_trial(tmp_path / "a", results, {"evaluation_interval": interval}, [file]))
    assert not is_evaluated(trial) and cause in _why_not_evaluated(trial)


FAILURE = "Failure # 1 (occurred at 2024-05-01_12-00-00)\n"
STACK = '\x1b[36mray::T.train()\x1b[39m (pid=1)\n  File "t.py", line 9, in step\n    f()\n'
CAUSED = "\nThe above exception was the direct cause of the following exception:\n\n"


@pytest.mark.parametrize(
    ("text", "line"),
    [
        (f"{STACK}ValueError: invalid values:\n[[nan]\n [nan]]", "ValueError: invalid values:"),
        (f"{STACK}KeyError: 'a'\n{CAUSED}{STACK}Diverged: at 3\nError: a hint", "Diverged: at 3"),
        (f"{STACK}KeyError: 'a'\n{FAILURE}{STACK}gym.error.NameNotFound", "gym.error.NameNotFound"),
        (f"{STACK}ray.exceptions.RayTaskError(OSError): {STACK}OSError: full", "OSError: full"),
        (f"{STACK}RuntimeError: in a worker\n{STACK}KeyError: 1", "RuntimeError: in a worker"),
        (
            f"{STACK}ray.tune.error.TuneError: no metric\nKeys: a",
            "ray.tune.error.TuneError: no metric",
        ),
        (f"{STACK}ValueError: \nOn the next line\nand on", "ValueError: On the next line"),
        (f"{STACK}ValueError: a\nb".replace("\n", "\r\n"), "ValueError: a"),
        (
            "The actor died unexpectedly.\n\tpid: 1\nIt may be memory.",
            "The actor died unexpectedly.",
        ),
    ],
)
def test_the_line_that_names_a_failure(text, line):
    assert exception_line(f"{FAILURE}{text}\n") == line


def test_the_report_shows_the_first_line_of_a_long_failure(tmp_path, store, client):
    trial = write_trial(tmp_path / "sweep" / "a", scored([1]))
    (trial / "error.txt").write_text(f"{FAILURE}{STACK}ValueError: bad loc\n" + " [nan]\n" * 2000)
    (write_trial(trial.with_name("b"), []) / "error.txt").write_text(f"{STACK}Stuck: at\n[1]")
    run_import(trial.parent, store, "--metric", "score", "--keep-top-k", "0")

    CliRunner().invoke(main, ["report", "toy", "--tracking-uri", store], catch_exceptions=False)

    page = Path("report.html").read_text("utf-8")
    assert ">ValueError: bad loc</td>" in page and ">Stuck: at</td>" in page
    assert "\x1b" not in runs(client)[1].data.tags["error"]
