"""What runners measure, and how real trials fall sick and die."""

from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from ray import tune
from ray.exceptions import RayActorError
from ray.rllib.connectors.env_to_module import FlattenObservations
from ray.rllib.connectors.env_to_module.observation_preprocessor import (
    SingleAgentObservationPreprocessor,
)

from rl_tracking import MLflowRLCallback, diagnose, instrument, start_run
from rl_tracking.cli import main
from rl_tracking.utils.text import markdown_text
from tests.support.journals import command_here, send
from tests.support.known_envs import tiny
from tests.support.sick import Pair, Sensor
from tests.support.sweeps import history, runs, tuner

pytestmark = pytest.mark.usefixtures("ray_session")
OPTIONS = {"experiment_name": "toy", "journal_dir": "journals", "offline": True, "keep_top_k": 0}


class Cleaning(SingleAgentObservationPreprocessor):
    def preprocess(self, observation, episode):
        return np.nan_to_num(observation) / 100


def sensor(algorithm, *pieces, **options):
    return tiny(algorithm, Sensor, **options).env_runners(
        env_to_module_connector=lambda *_, **__: [FlattenObservations(), *(p() for p in pieces)]
    )


def first_result(config):
    algo = instrument(config).build_algo()
    result = algo.train()
    algo.stop()
    return result["env_runners"]


@pytest.mark.parametrize("algorithm", ["PPO", "DQN"])
def test_scales_and_seconds(algorithm):
    measured = first_result(sensor(algorithm, sleep=0.005))
    assert measured["scale"] == {"observation": 700, "reward_min": 1, "reward_max": 10}
    assert measured["seconds"]["env"] >= 0.005 * 50 and measured["seconds"]["inference"] > 0
    assert "not_finite" not in measured


def test_observations_count_as_the_network_gets_them():
    measured = first_result(sensor("PPO", Cleaning, fault="observation", at=5))
    assert measured["scale"]["observation"] == 7 and "not_finite" not in measured


def test_agents_and_modules_are_told_apart():
    config = tiny("PPO", Pair).multi_agent(
        policies={"near", "far"}, policy_mapping_fn=lambda agent, *_, **__: agent
    )
    measured = first_result(config)
    assert measured["not_finite"] == {"reward": {"far": {"runners": 1}}}
    assert [measured["scale"][name]["observation"] for name in ("near", "far")] == [0.5, 900]


def test_how_trials_fall_sick_and_die(store, client):
    faults = ["none", "observation", "reward", "error"]
    config = sensor("PPO", at=70, fault=tune.grid_search(faults))
    stop = {"training_iteration": 3}
    tuner("PPO", config, MLflowRLCallback(store, **OPTIONS), stop=stop).fit()
    send(Path("journals"))
    tags = {run.data.params["env_config/fault"]: run.data.tags for run in runs(client)}
    health = [tags[fault]["health"] for fault in faults]
    assert health == ["ok", "not_finite, failed", "not_finite", "failed"]
    assert "Last error:** ConnectionError" in tags["error"]["mlflow.note.content"]
    assert "**Time:** env " in tags["none"]["mlflow.note.content"]
    observation, reward = diagnose("toy", tracking_uri=store).sort_values("trial")["message"]
    assert "in the observation['lidar'][2]." in observation and "in the reward." in reward


def test_a_remote_runner_that_cannot_make_its_env_and_a_process_that_is_killed(store, client):
    config = sensor("PPO", at=1, fault=tune.grid_search(["constructor", "kill"]))
    runners = tune.sample_from(lambda config: int(config["env_config"]["fault"] == "constructor"))
    space = config.to_dict() | {"num_env_runners": runners}
    tuner("PPO", space, MLflowRLCallback(store, **OPTIONS), stop={"training_iteration": 1}).fit()
    send(Path("journals"))
    unbuilt, killed = (run.data.tags["mlflow.note.content"].split("\n")[0] for run in runs(client))
    assert unbuilt == "**Last error:** FileNotFoundError&#58; track.xml"
    assert "killed, as for lack of memory" in killed


def loop(store, config, goes_on):
    algo = config.build_algo()
    with start_run(algo, store, **OPTIONS) as run:
        while goes_on(algo):
            run.log(algo.train())
    algo.stop()
    send(Path("journals"))
    return diagnose("toy", tracking_uri=store)


def test_a_remote_runner_says_what_it_died_of(store):
    config = sensor("PPO", runners=1, fault="error", at=70)
    config.fault_tolerance(delay_between_env_runner_restarts_s=0)
    [finding] = loop(store, config, lambda algo: algo.iteration < 2).itertuples()
    assert finding.kind == "lost_runners" and "ConnectionError: the simulator" in finding.message


def assert_that_all_name_the_envs_error(store, client, notices):
    send(Path("journals"))
    cause = "ConnectionError: the simulator hung up"
    [run] = runs(client)
    assert f"**Last error:** {markdown_text(cause)}\n" in run.data.tags["mlflow.note.content"]
    [failure] = (each["text"] for each in notices if each["event"] == "failure")
    assert failure.endswith(f" failed: {cause}")
    diagnosis = CliRunner().invoke(main, ["diagnose", "toy", "--tracking-uri", store]).output
    command_here("report", "toy", "--output", "report.html", "--tracking-uri", store)
    failed_trials = Path("report.html").read_text().partition("Failed trials")[2]
    for text in (" ".join(diagnosis.split()), failed_trials):
        assert cause in text and "RuntimeError" not in text and "exit code" not in text


@pytest.mark.parametrize("runners", [0, 1])
def test_a_loop_that_its_env_ends_names_the_envs_error(store, client, runners):
    config = sensor("PPO", runners=runners, fault="error", at=70)
    algo, notices = config.fault_tolerance(restart_failed_env_runners=False).build_algo(), []
    with (
        pytest.raises((RuntimeError, RayActorError)),
        start_run(algo, store, notify=notices.append, **OPTIONS) as run,
    ):
        for _ in range(2):
            run.log(algo.train())
    algo.stop()
    assert_that_all_name_the_envs_error(store, client, notices)


def test_a_trial_that_its_remote_runner_ends_names_the_envs_error(store, client):
    config, notices = sensor("PPO", runners=1, fault="error", at=70), []
    config.fault_tolerance(restart_failed_env_runners=False)
    callback = MLflowRLCallback(store, notify=notices.append, **OPTIONS)
    tuner("PPO", config, callback, stop={"training_iteration": 2}).fit()
    assert_that_all_name_the_envs_error(store, client, notices)


def test_a_leak_in_a_remote_runner_beside_a_remote_learner(store, client):
    config = sensor("PPO", runners=1, leak=300_000, sleep=0.005).learners(num_learners=1)
    table = loop(store, config, lambda algo: algo.iteration < 40)
    assert list(table["kind"]) == ["memory_growth"] and "remote env runners" in table["message"][0]
    [run] = runs(client)
    growth = {}
    for role in ("env_runners", "learners"):
        used = [x for _, x in history(client, run, f"system/{role}/memory_usage_megabytes")]
        growth[role] = used[-1] - used[2]
        assert run.data.metrics[f"system/{role}/cpu_utilization_percentage"] > 0
    assert growth["env_runners"] > 100 > growth["learners"]
    assert not any("gpu" in key for key in run.data.metrics)
