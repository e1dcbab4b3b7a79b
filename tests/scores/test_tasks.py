"""What a task is, and which scores compare."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from rl_tracking.scores import Measurement, Objective, Task, comparable_groups

MAZE = {"size": 8, "rewards": {"goal": 1}}
RETURN = "evaluation/env_runners/episode_return_mean"


def task(**more):
    return Task.of("Maze", MAZE | more)


@pytest.mark.parametrize(
    "more",
    [
        {"seed": 3, "env_seed": 4, "randomSeed": 5},
        {"port": 5005, "base_port": "6000", "host": "node-3"},
        {"log_dir": "/a", "logdir": "/b", "output_path": "/c", "video_folder": "/d"},
        {"simulator": {"port": 2000, "seed": 1}},
        {"run_id": "x", "worker_id": 2, "render_mode": "rgb_array"},
        {"device": "cpu", "torch_seed": None, "ports": [5005, 5006], "seeds": (1, 2)},
        {"device": "cuda:0", "host": "127.0.0.1", "carla_host": "sim.example.com", "ip": "::1"},
        {"device": torch.device("cuda", 1), "host": "localhost", "sim_host": "tcp://sim:5555"},
        {"trial_id": "3f2a1_00002", "job_id": 4815162, "exp_name": "ppo_2", "run_name": "again"},
        {"output_file": "out/trips.xml", "save_path": "/tmp/run.1", "seed": 3.0, "verbose": 0},
        {"size": 8.0},
        {"size": np.int64(8)},
    ],
)
def test_what_only_names_a_run_leaves_the_task_as_it_is(more):
    assert task(**more) == task()


@pytest.mark.parametrize(
    "more",
    [
        {"size": 4},
        {"size": "8"},
        {"rewards": {"goal": 2}},
        {"num_seeds": 3},
        {"map_seed": 3},
        {"dungeon_seed": 3},
        {"port": "Rotterdam"},
        {"num_ports": 4},
        {"support": 1},
        {"data_path": "/prices/2020.csv"},
        {"log_returns": True},
        {"device": "ibm_5q"},
        {"device": "cpu_cluster"},
        {"device": 27},
        {"host": "bat"},
        {"host": "H5N1"},
        {"ip": 0.8},
        {"target_ip": "10.0.0.7"},
        {"ports": 4},
        {"seed": "wheat"},
        {"initial_seeds": 4},
        {"random_state": True},
        {"trial_id": "NCT04280705"},
        {"job_id": 3},
        {"experiment_name": "push"},
        {"save_file": "saves/level2.state"},
        {"input_log_file": "traces/monday.log"},
        {"out_dir": -1},
        {"log_level": 0.5},
    ],
)
def test_any_other_setting_makes_another_task(more):
    assert task(**more) != task()
    assert next(iter(more)) in task().difference(task(**more))


def test_the_values_that_are_part_of_a_task_tell_two_apart():
    assert task(device="ibm_5q") != task(device="ibm_27q")
    assert task(host="human") != task(host="bat")


def test_a_task_has_the_name_that_released_versions_hold():
    assert task(seed=1, device="cuda:0", host="localhost", log_dir="/a").name == "Maze-da166852"


@dataclass
class Easy:
    size: int = 4


@dataclass
class Hard:
    size: int = 4


class Level:
    def __init__(self, size):
        self.size, self.itself = size, self


def scaled(factor):
    return lambda reward: factor * reward


@pytest.mark.parametrize(
    "make",
    [
        lambda n: (Easy, Hard)[n](),
        Easy,
        Level,
        scaled,
        lambda n: partial(round, ndigits=n),
        lambda n: pd.DataFrame({"price": [0] * 1000 + [n] + [0] * 1000, "day": "x"}),
        lambda n: Path(f"/maps/{n}"),
    ],
)
def test_an_object_counts_by_what_it_holds(make):
    assert task(level=make(0)) == task(level=make(0)) != task(level=make(1))


def test_long_values_differ_in_their_middle_and_fit_a_tag():
    walls, door = np.zeros(10_000), np.zeros(10_000)
    door[5000] = 1
    assert task(walls=walls) == task(walls=walls.copy()) != task(walls=door)
    assert task(walls=list(walls)) != task(walls=list(door))
    wide = task(**{f"key_{n}": n for n in range(2000)})
    assert len(wide.to_tag()) < 5000 and Task.from_tag(wide.to_tag()) == wide


def test_a_name_unites_tasks_or_parts_them_and_no_secret_is_stored():
    assert Task.of("Maze", {"size": 4}, task().name) == task()
    assert Task.of("Maze", MAZE, "new reward") != task()
    assert "hunter2" not in task(api_key="hunter2").to_tag()


def test_scores_come_back_from_their_tags():
    objective = Objective("loss", "min", task(), "Maze")
    score = Measurement(-0.1, objective, "evaluation", 3, "greedy", ranking="abc", era=2)
    assert Measurement.from_tags(score.to_tags()) == score


@pytest.mark.parametrize("text", ["", "nan", "inf", "high"])
def test_an_edited_tag_is_no_score(text):
    assert Measurement.from_tags({"score": text}) is None


@pytest.mark.parametrize("text", ["mine", "[]", "3", '{"name": 1}', "null"])
def test_an_edited_task_tag_is_a_name(text):
    assert Objective.from_tags({"rl_tracking_task": text}).task == Task(text)


def test_a_score_without_a_task_compares_by_metric_mode_and_env():
    old = Objective("evaluation/episode_reward_mean", "max", None, "Maze")
    assert old.why_incomparable(Objective(RETURN, "max", task(size=4), "Maze")) is None
    assert "env differs" in old.why_incomparable(Objective(RETURN, "max", task(), "Cave"))
    assert "score_mode" in old.why_incomparable(Objective(RETURN, "min", task(), "Maze"))


def test_a_score_without_a_task_joins_no_two_tasks():
    sweeps = [None, task(), task(size=4), task()]
    groups = comparable_groups(range(4), lambda n: Objective(RETURN, "max", sweeps[n]), lambda n: n)
    assert groups == [[0, 1, 3], [2]]
