"""A version lacks its secrets, acts without them, and plays and trains once it has them."""

import json
import pickle
import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.ppo import PPOConfig

from rl_tracking import (
    CheckpointError,
    evaluate_checkpoints,
    load_checkpoint,
    load_model,
    log_model,
    save_model,
    start_run,
    warm_start,
)
from tests.support.acting_checkpoints import ppo, save
from tests.support.journals import drain, send
from tests.support.leaks import leaks
from tests.support.sweeps import finish, open_tracker, trial
from tests.support.tune_folders import run_import, scored, write_trial

KEY, ACCOUNT = "xQ9zLm" + "7731madeUp", "ac" + "me"
SETTINGS = {"api_key": KEY, "account": ACCOUNT, "url": f"https://example.com/{KEY}", "pay": 3}
VARIABLES = {"RL_TRACKING_SECRET_API_KEY": KEY, "RL_TRACKING_SECRET_ACCOUNT": ACCOUNT}
OFFLINE = {"offline": True, "journal_dir": "journals", "confirm": False}


class Market(gym.Env):
    """It pays only with the right login, and quotes the login when it is told to fail."""

    observation_space = gym.spaces.Box(0, 1, (1,), np.float32)
    action_space = gym.spaces.Discrete(2)

    def __init__(self, config):
        if config.get("fails"):
            raise PermissionError(f"{config['account']} may not use {config['url']}")
        self.pay = config["pay"] * all(config.get(key) == SETTINGS[key] for key in SETTINGS)

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), self.pay, True, False, {}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return save(ppo(Market, SETTINGS), tmp_path_factory.mktemp("market"), train=True)


@pytest.fixture(scope="module")
def model(checkpoint, tmp_path_factory):
    save_model(checkpoint, folder := tmp_path_factory.mktemp("model"), secrets=["account"])
    return folder


def in_pickles(folder):
    """A short secret stands in many texts by chance, so only the pickles are searched for it."""
    return leaks([KEY], folder) | leaks([f"\x04{ACCOUNT}"], *Path(folder).rglob("*.pkl"))


def test_it_acts_without_them_and_the_checkpoint_stays_as_it_was(checkpoint, model):
    assert len(in_pickles(checkpoint)) >= 2 and in_pickles(model) == {}
    assert load_model(model).predict([0.0])[0] == load_model(checkpoint).predict([0.0])[0]


def test_evaluation_takes_them_from_env_config_or_variables(model, local_worker, monkeypatch):
    def play(**options):
        return evaluate_checkpoints(model, episodes=2, progress=False, **options).to_pandas()

    error = play(env_config={"api_key": KEY}).error[0]
    assert "RL_TRACKING_SECRET_ACCOUNT (for env_config/account)" in error and "API" not in error
    assert play(env_config={"api_key": KEY, "account": ACCOUNT})["mean"][0] == 3
    for variable, secret in VARIABLES.items():
        monkeypatch.setenv(variable, secret)
    assert play()["mean"][0] == 3
    assert in_pickles(model) == {}


def test_load_checkpoint_gives_them_back_or_names_their_variables(no_cluster, model, monkeypatch):
    with pytest.raises(CheckpointError, match=r"_ACCOUNT .* RL_TRACKING_SECRET_API_KEY"):
        load_checkpoint(model)
    monkeypatch.setenv("RL_TRACKING_SECRET_API_KEY", KEY)
    whole = load_checkpoint(model, env_config={"account": ACCOUNT})
    algo = Algorithm.from_checkpoint(whole.path)
    assert algo.train()["env_runners"]["episode_return_mean"] == 3
    algo.stop()
    save_model(whole, "again")
    assert in_pickles("again") == {}


def test_a_warm_start_gets_them_and_uploads_none(no_cluster, model, store, client):
    config = PPOConfig().env_runners(num_env_runners=0)
    config.training(train_batch_size_per_learner=8, minibatch_size=8, num_epochs=1)
    with pytest.raises(CheckpointError, match="RL_TRACKING_SECRET_API_KEY"):
        warm_start(config, model)
    config.environment(env_config={"api_key": KEY, "account": ACCOUNT})
    algo = warm_start(config, model).build_algo()
    with start_run(algo, store, model_name="child", **OFFLINE) as run:
        assert run.log(algo.train())["env_runners"]["episode_return_mean"] == 3
    algo.stop()
    send(Path("journals"))
    assert in_pickles("mlruns") == {} == leaks([KEY], "mlflow.db")
    run_id = client.get_model_version("child", "1").run_id
    assert client.get_run(run_id).data.params["env_config/account"] == "***"


def test_a_secret_that_only_its_author_recognised_stays_one(no_cluster, store, monkeypatch):
    """Its key is harmless, and the colleague has no variable that holds it."""
    monkeypatch.setenv("SIM_API_KEY", KEY)
    save_model(save(ppo(Market, {"feed": KEY, "pay": 0}), Path("own").absolute()), "model")
    monkeypatch.delenv("SIM_API_KEY")
    config = PPOConfig().environment(env_config={"feed": KEY}).env_runners(num_env_runners=0)
    config.training(train_batch_size_per_learner=8, minibatch_size=8, num_epochs=1)
    algo = warm_start(config, "model").build_algo()
    with start_run(algo, store, model_name="child", **OFFLINE) as run:
        run.log(algo.train())
    algo.stop()
    with monkeypatch.context() as as_the_sender:  # It knows only what the journal tells it.
        as_the_sender.setattr("rl_tracking.utils.secrets._texts._remembered", {})
        send(Path("journals"))
    assert leaks([KEY], "mlruns", "mlflow.db") == {}
    with pytest.raises(CheckpointError, match=r"SIM_API_KEY \(for env_config/feed"):
        load_checkpoint("models:/child/1", tracking_uri=store)


def test_a_restore_without_the_variable_still_knows_its_secret(store, monkeypatch):
    monkeypatch.setenv("SIM_API_KEY", KEY)
    tracker = open_tracker(store, trial(config={"feed": KEY}))
    finish(tracker)
    monkeypatch.delenv("SIM_API_KEY")
    restored = open_tracker(store, trial(config={"feed": KEY}), tracker.state())
    restored.start_trial(trial("b", {"feed": KEY}))
    restored.log_result("b", {"training_iteration": 1, f"calls/{KEY}": 3})
    finish(restored)
    assert KEY not in repr(tracker.state()) and leaks([KEY], "journals") == {}


def test_loading_says_if_the_policys_own_code_lacks_a_value(project, caplog):
    network = project.folder / project.name / "network.py"
    project.write(f"{project.name}/network.py", f"{network.read_text()}\nAPI_KEY = '{KEY}'\n")
    model = project.model()
    project.hide()
    caplog.clear()
    load_model(model)
    assert "network.py" in caplog.text and "RL_TRACKING_SECRET_API_KEY" in caplog.text


def test_what_an_evaluation_stores_has_none(checkpoint, local_worker, store, client):
    options = {"episodes": 2, "progress": False, "secrets": ["account"], "tracking_uri": store}
    failed = evaluate_checkpoints(checkpoint, env_config={"fails": True}, **options)
    assert "*** may not use https://example.com/***" in failed.to_pandas().error[0]
    failed.publish("market")
    board = evaluate_checkpoints(checkpoint, env_config={"api_key": KEY}, **options)
    board.publish("market")
    board.register_best("market")
    registering = {"registered_model_name": "logged", "tracking_uri": store}
    log_model(checkpoint, secrets="account", tags={"note": KEY}, **registering)
    assert in_pickles("mlruns") == {} == leaks([KEY, ACCOUNT], "mlflow.db")
    description = client.get_model_version("market", "1").description
    assert all(f"`{variable}`" in description for variable in VARIABLES)


def test_an_import_stores_none_and_leaves_the_folder(checkpoint, store):
    folder = Path("sweep/train_abcde_00000_0_2023-11-14_22-13-20")
    write_trial(folder, scored([1]), {"env_config": SETTINGS})
    shutil.copytree(checkpoint, folder / "checkpoint_000000", dirs_exist_ok=True)
    run_import("sweep", store, "--metric", "score", "--secret", "account")
    assert in_pickles("mlruns") == {} == leaks([KEY, ACCOUNT], "mlflow.db")
    assert len(in_pickles(folder / "checkpoint_000000")) == len(in_pickles(checkpoint))


def test_a_journal_that_is_sent_from_elsewhere_still_loses_them(store, monkeypatch):
    monkeypatch.setenv("SIM_API_KEY", KEY)
    config = {"eia": KEY, "sim_pass": "swordfish"}
    tracker = open_tracker(store, trial(config=config), metric="score")
    tracker.log_result("a", {"training_iteration": 1, "score": 1})
    state = {"logins": [f"me/{KEY}"], "sim_pass": "swordfish"}
    tracker.add_checkpoint("a", lambda folder: (folder / "a.pkl").write_bytes(pickle.dumps(state)))
    finish(tracker)
    assert [Path(name).name for name in leaks([KEY, "swordfish"], "journals")] == ["a.pkl"]
    monkeypatch.delenv("SIM_API_KEY")
    drain(tracker.journal)
    assert leaks([KEY, "swordfish"], "mlruns", "mlflow.db") == {}
    with pytest.raises(CheckpointError, match="SIM_API_KEY"):
        load_checkpoint("models:/toy/1", tracking_uri=store)


def test_a_secret_that_is_a_plain_word_is_masked_in_a_trials_files(store):
    config = {"account": ACCOUNT, "sim_pass": "swordfish", "level": "hard"}
    tracker = open_tracker(store, trial(config=config), secrets=["account"])
    Path("logs").mkdir()
    Path("logs/params.json").write_text(json.dumps(config))
    tracker.run_of("a").add_folder(Path("logs"))
    finish(tracker)
    drain(tracker.journal)
    (stored,) = Path("mlruns").rglob("params.json")
    assert json.loads(stored.read_text()) == {"account": "***", "sim_pass": "***", "level": "hard"}
