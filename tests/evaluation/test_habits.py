"""Envs with habits, played by RLlib's own evaluation runners and by us."""

import math
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from ray import tune

from rl_tracking import evaluate_checkpoints, select_best
from rl_tracking.evaluation import EvaluationOptions, play
from tests.support import habits
from tests.support.acting_checkpoints import ppo, save
from tests.support.known_envs import sharing_a_module
from tests.support.local import without_a_cluster
from tests.support.servers import free_port
from tests.support.workers import in_forked_processes, in_this_process

EPISODES = 24


def single(env, **env_config):
    config = ppo(env, env_config).evaluation(evaluation_interval=1)
    config.seed = None  # As by default. Some of these envs would refuse RLlib's seed.
    return config


def pair(inner, env=habits.Pair, **env_config):
    return sharing_a_module(single(env, inner=inner, **env_config))


def registered(factory):
    tune.register_env(factory.__name__, factory)
    return single(factory.__name__)


def remote(config, runners=2):
    """Training has only the runner of index 0, so only the evaluation's indices can pass."""
    return config.evaluation(evaluation_num_env_runners=runners)


def side_by_side(config, envs=3, mode="sync"):
    return config.env_runners(num_envs_per_env_runner=envs, gym_env_vectorize_mode=mode)


def by_port(make):
    evaluations = {"env_config": {"ports": {1: free_port(), 2: free_port()}}}
    config = make(habits.PortByRunner, ports={0: free_port()})
    return remote(config).evaluation(evaluation_config=evaluations)


IN_ONE_RUNNER = {
    "recorded days": lambda: single(habits.Days),
    "own generator": lambda: single(habits.SelfSeeded, seed=3),
    "lives": lambda: single(habits.Lives),
    "a rare inspection": lambda: single(habits.RareInspection),
    "late wear": lambda: single(habits.Wear),
    "state from the last episode": lambda: single(habits.CarriesOver),
    "a wrapper's statistics": lambda: registered(habits.normalized),
    "one simulator": lambda: single(habits.SharedSimulator),
    "own parameter name": lambda: single(habits.OwnParameterName, price=12),
    "seed is a scenario": lambda: single(habits.SeedIsScenario),
    "pops its config": lambda: single(habits.PopsItsConfig, prices=[1, 2, 3, 4]).evaluation(
        evaluation_config={"env_config": {"prices": [8]}}
    ),
    "a registered time limit": lambda: single("habits/Cut-v0"),
    "a callback prepares it": lambda: single(habits.Plain).callbacks(habits.TurnsUpThePrice),
    "own runner": lambda: single(habits.Plain).env_runners(env_runner_cls=habits.PricingRunner),
    "envs that differ": lambda: side_by_side(single(habits.Plain)).callbacks(
        on_environment_created=habits.a_price_for_each_env
    ),
    "days in two envs": lambda: side_by_side(single(habits.Days), 2),
    "vector entry point": lambda: side_by_side(
        single("habits/Vectorized-v0"), mode="vector_entry_point"
    ),
    "pair, recorded days": lambda: pair(habits.Days),
    "pair, own generator": lambda: pair(habits.SelfSeeded, seed=3),
    "pair, one simulator": lambda: pair(habits.SharedSimulator),
    "pair, seed is a scenario": lambda: pair(habits.SeedIsScenario),
    "pair, a callback prepares it": lambda: pair(habits.Plain).callbacks(habits.TurnsUpThePrice),
    "pair, opens in turn": lambda: pair(habits.Plain, habits.TakesTurnsToOpen),
}
IN_SEVERAL_PROCESSES = {
    "async": lambda: side_by_side(single(habits.SharedSimulator), 2, "async"),
    "days of the process": lambda: remote(single(habits.DaysOfTheProcess), 1),
    "starts once in a process": lambda: remote(single(habits.StartsOnce), 1),
    "a map for each runner": lambda: remote(single(habits.MapByRunner)),
    "a shard for each runner": lambda: remote(single(habits.ShardByRunner)),
    "a port for each runner": lambda: by_port(single),
    "pair, a map for each runner": lambda: remote(pair(habits.MapByRunner)),
}


def by_rllib(config, folder, episodes=EPISODES):
    """Save a checkpoint, and give the returns of its evaluation runners' first episodes."""
    algo, runners = config.build_algo(), config.evaluation_num_env_runners

    def sample(runner):
        played = runner.sample(num_episodes=episodes // (runners or 1), explore=False)
        return [episode.get_return() for episode in played]

    try:
        algo.save_to_path(folder)
        group = algo.eval_env_runner_group
        group.sync_weights(from_worker_or_learner_group=algo.learner_group, inference_only=True)
        return np.concatenate(group.foreach_env_runner(sample, local_env_runner=not runners))
    finally:
        algo.stop()


def by_us(source, episodes=EPISODES, **options):
    board = evaluate_checkpoints(source, episodes=episodes, progress=False, **options)
    assert not board.to_pandas().error.any(), board
    return board.episodes_to_pandas()


@pytest.fixture(scope="session")
def played_by_rllib(built_once):
    """A function from a habit to a checkpoint, and the sorted returns that RLlib's runner got."""

    def play_and_save(habit, folder):
        with without_a_cluster():
            np.save(folder / "returns", by_rllib(IN_ONE_RUNNER[habit](), folder / "checkpoint"))

    def get(habit):
        folder = built_once(f"habit {habit}", partial(play_and_save, habit))
        return folder / "checkpoint", sorted(np.load(folder / "returns.npy"))

    tune.register_env(habits.normalized.__name__, habits.normalized)
    return get


@pytest.mark.oldest
@pytest.mark.parametrize("habit", IN_ONE_RUNNER)
def test_we_get_the_returns_that_rllibs_runner_gets(played_by_rllib, local_worker, habit):
    checkpoint, theirs = played_by_rllib(habit)
    assert sorted(by_us(checkpoint)["return"]) == pytest.approx(theirs)


@pytest.mark.parametrize("habit", ["recorded days", "envs that differ", "pair, own generator"])
def test_play_gets_them_too(played_by_rllib, habit):
    checkpoint, theirs = played_by_rllib(habit)
    ours = play(checkpoint, None, EvaluationOptions(), range(EPISODES), None, False)
    assert sorted(episode.total_reward for episode in ours) == pytest.approx(theirs)


@pytest.mark.parametrize("habit", IN_SEVERAL_PROCESSES)
def test_we_get_the_returns_of_runners_in_other_processes(ray_session, tmp_path, habit):
    theirs = sorted(by_rllib(IN_SEVERAL_PROCESSES[habit](), tmp_path / "a"))
    workers = 3 if "each runner" in habit else 1
    with in_this_process() if habit == "async" else in_forked_processes():
        ours = by_us([tmp_path / "a", copy_of(tmp_path / "a")], max_concurrent=workers)
    for _, played in ours.groupby("checkpoint"):
        assert sorted(played["return"]) == pytest.approx(theirs)


def test_rays_workers_play_all_habits_in_one_evaluation(ray_session, played_by_rllib):
    theirs = dict(map(played_by_rllib, IN_ONE_RUNNER))
    for checkpoint, played in by_us(list(theirs), max_concurrent=2).groupby("checkpoint"):
        assert sorted(played["return"]) == pytest.approx(theirs.pop(Path(checkpoint))), checkpoint
    assert not theirs


def copy_of(checkpoint):
    return shutil.copytree(checkpoint, checkpoint.with_name(f"{checkpoint.name}-copy"))


@pytest.fixture
def saved(tmp_path):
    return partial(save, folder=tmp_path / "checkpoint")


def test_an_env_on_the_global_generator_is_paired_and_near_rllibs(
    no_cluster, local_worker, tmp_path
):
    theirs = by_rllib(single(habits.GlobalGenerator), tmp_path / "a", 200)
    ours = by_us([tmp_path / "a", copy_of(tmp_path / "a")], 200)["return"].to_numpy()
    assert list(ours[:200]) == list(ours[200:]) and len(set(ours)) == 200
    assert ours.mean() == pytest.approx(theirs.mean(), abs=4 * theirs.std() / 10)


def test_each_round_and_the_final_measurement_have_days_of_their_own(
    no_cluster, local_worker, tmp_path
):
    days = by_rllib(single(habits.SelfSeeded, seed=3), tmp_path / "a", 200)
    source = [tmp_path / "a", copy_of(tmp_path / "a"), copy_of(tmp_path / "a-copy")]
    board = select_best(source, budget=150, seed=7, progress=False)
    for _, played in board.episodes_to_pandas().groupby("checkpoint"):
        assert list(played["return"]) == pytest.approx(list(days[played.seed - 7]))
        assert played.seed.is_unique
    assert board.best.episodes == 30


@pytest.mark.parametrize("rough", [False, True])
def test_numpys_generators_without_a_seed_give_all_the_same_luck(saved, local_worker, rough):
    checkpoint = saved(single(habits.Terrain, by="numpy", rough=rough))
    returns = list(by_us([checkpoint, copy_of(checkpoint)])["return"])
    assert returns[:EPISODES] == returns[EPISODES:] and len(set(returns)) == EPISODES


def test_all_play_the_same_env_if_it_draws_something_that_we_cannot_seed(saved, forked_workers):
    checkpoint = saved(single(habits.Terrain, by="system"))
    returns = list(by_us([checkpoint, copy_of(checkpoint)], max_concurrent=2)["return"])
    assert returns[:EPISODES] == returns[EPISODES:]


def test_luck_that_we_cannot_seed_is_said_to_be_unpaired(saved, local_worker):
    board = evaluate_checkpoints(saved(single(habits.Terrain, by="system", rough=True)))
    assert board.settings["paired"] is False and "unpaired" in repr(board)


def test_refused_seeds_are_said_to_be_unpaired(saved, local_worker):
    board = evaluate_checkpoints(saved(single(habits.SeedIsScenario)))
    assert board.settings["paired"] is False and "unpaired" in repr(board)


def test_one_episode_over_and_over_gives_no_interval(saved, local_worker):
    board = evaluate_checkpoints(saved(single(habits.Plain)), episodes=50)
    assert math.isnan(board.best.ci_low) and math.isnan(board.best.ci_high)
    assert "The seeds had no effect" in repr(board) and "rule out" not in repr(board)


@pytest.mark.parametrize(("batch_size", "most"), [(None, 1), (5, 5)])
def test_a_seeded_env_is_made_twice_unless_batch_size_asks_for_more(
    saved, local_worker, tmp_path, batch_size, most
):
    checkpoint = saved(single(habits.Seeded))
    options = {"env_config": {"log": str(tmp_path / "made")}, "batch_size": batch_size}
    played = by_us([checkpoint, copy_of(checkpoint)], 100, **options)
    prices = [np.random.default_rng(seed).integers(100) for seed in range(100)]
    assert list(played["return"] // habits.STEPS) == 2 * prices
    assert len((tmp_path / "made").read_text().splitlines()) == 2 * most


def test_an_env_that_fails_beside_another_is_played_alone(saved, forked_workers):
    config = single(habits.OneLicence, port=free_port()).evaluation(evaluation_interval=None)
    played = by_us(saved(config), 100, max_concurrent=2, env_config={"delay": 0.05})
    prices = [np.random.default_rng(seed).integers(100) for seed in range(100)]
    assert list(played["return"] // habits.STEPS) == prices


OWN_CLUSTER = """
import sys, time
from pathlib import Path
import ray
from ray._private.state import state
from rl_tracking import evaluate_checkpoints
from tests.support import habits
from tests.support.acting_checkpoints import ppo, save

ray.init(num_cpus=2, num_gpus=1, resources={"licence": 4}, include_dashboard=False)
config = ppo(habits.Seeded).evaluation(evaluation_config={
    "custom_resources_per_env_runner": {"licence": 2}, "num_gpus_per_env_runner": 0.25
})
checkpoint = save(config, Path("checkpoint").absolute())
other_job = ray.util.placement_group([{"CPU": 1}])
ray.get(other_job.ready())
options = {"env_config": {"log": str(Path("made").absolute()), "ray": True}, "episodes": 200}
assert evaluate_checkpoints(checkpoint, **options).best.episodes == 200
print(len(state.actor_table(None)))
"""


@pytest.mark.slow
@pytest.mark.oldest
def test_workers_ask_for_what_runners_did_and_none_waits_for_a_new_node():
    done = subprocess.run([sys.executable, "-c", OWN_CLUSTER], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    (needs,) = set(Path("made").read_text().splitlines())
    assert eval(needs) == {"CPU": 1, "GPU": 0.25, "licence": 2}
    assert done.stdout.split()[-1] == "1"  # An autoscaler adds nodes for actors that wait.
