"""A whole program with made-up secrets everywhere, and a search of all that it stores."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from rl_tracking.cli import main
from rl_tracking.store import connect
from tests.support.leaks import leaks

SECRETS = {
    "in_config": "xQ9zLm" + "7731config",
    "subscription": "9f2c41d07be3" + "5a68c1f04e7d92b3a5c8",
    "appid": "0b1d5e" + "77c3a9f2460de81b",
    "password": "sword" + "fish",
    "in_dsn": "hunter" + "2dsn",
    "shape": "ghp_" + "madeUp0123456789abcdefghijklmnopqrst",
    "named": "acme-" + "trading",
    "in_object": "objEct" + "5512xyzQ",
    "variable": "vAr" + "8841zzQpLm",
    "option": "oPt" + "6620kkWrNb",
    "in_script": "sCr" + "3394ddHyTv",
    "in_source": "sRc" + "1178ppGfEw",
    "in_closure": "cLo" + "9905mmJuAs",
    "in_diff": "AKIA" + "MADEUP0123456789",
    "in_remote": "glpat-" + "madeUp0123456789abcd",
    "in_error": "sk-" + "proj-madeUp0123456789abcdefghijklmn",
    "in_artifact": "aRt" + "4407bbXcVn",
}

SIM = """
import gymnasium as gym, numpy as np

CLIENT_SECRET = "{in_source}"

class Sim(gym.Env):
    observation_space = gym.spaces.Box(0, 1, (1,), np.float32)
    action_space = gym.spaces.Discrete(2)

    def __init__(self, config, licence):
        print("connecting with", config, flush=True)
        if config["fails"]:
            raise PermissionError(f"{{config}} refused: {{licence[:0]}}" + "sk-" + "{error_end}")
        secrets = [config["api_key"], config["eia"], config["account"], licence, CLIENT_SECRET]
        self.pay = float(not any("withheld" in each for each in secrets))

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {{}}

    def step(self, action):
        return np.zeros(1, np.float32), self.pay, True, False, {{}}
"""

TRAIN = """
import json, os, sys
from pathlib import Path
from ray import tune
from ray.rllib.algorithms.ppo import PPOConfig
import rl_tracking, sim

BROKER_TOKEN = "{in_script}"

class Login:
    def __init__(self, password):
        self.password = password

def factory(api_key):
    return lambda config: sim.Sim(config, api_key)

given = json.loads(Path("../given.json").read_text())
tune.register_env("sim", factory(given["in_closure"]))
env_config = {{
    "api_key": given["in_config"],
    "subscription_key": given["subscription"],
    "weather": "https://example.com/data?q=Oslo&appid=" + given["appid"],
    "db": {{"password": given["password"], "dsn": "postgresql://me:%s@db/x" % given["in_dsn"]}},
    "note": given["shape"],
    "account": given["named"],
    "login": Login(given["in_object"]),
    "eia": os.environ["SIM_API_KEY"],
    "quotes": sys.argv[2],
    "broker": "/v1/" + BROKER_TOKEN,
    "sort_key": "price",
    "fails": tune.grid_search([False, True]),
}}

def log(*, algorithm, **_):
    rl_tracking.log_artifact("settings", {{"client_secret": given_artifact, "a": broker}})

given_artifact, broker = given["in_artifact"], BROKER_TOKEN
config = (
    PPOConfig().environment("sim", env_config=env_config).env_runners(num_env_runners=0)
    .training(train_batch_size_per_learner=8, minibatch_size=8, num_epochs=1)
    .rl_module(model_config={{"fcnet_hiddens": [4]}}).callbacks(on_train_result=log)
)
config.evaluation(evaluation_interval=1, evaluation_duration=2)
tracking = rl_tracking.MLflowRLCallback(
    sys.argv[3], secrets=["account"], save_code=True, save_artifact=True, confirm={{"budget": 20}},
    tags={{"who": given["in_config"]}},
)
run_config = tune.RunConfig(
    stop={{"training_iteration": 2}}, callbacks=[tracking], storage_path=os.path.abspath("../tune")
)
tune.Tuner("PPO", param_space=config, run_config=run_config).fit()
"""


def run(*command, folder, **variables):
    done = subprocess.run(
        command, cwd=folder, env=os.environ | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


@pytest.mark.slow
@pytest.mark.usefixtures("projects")  # It takes the model's code out again.
def test_no_byte_of_a_store_an_export_or_a_report_holds_a_secret(tmp_path, new_store, monkeypatch):
    store, project, out = new_store(tmp_path / "store"), tmp_path / "project", tmp_path / "out"
    project.mkdir()
    out.mkdir()
    Path("given.json").write_text(json.dumps(SECRETS))
    (project / "sim.py").write_text(SIM.format(**SECRETS, error_end="%s").replace('"%s"', "END"))
    with (project / "sim.py").open("a") as source:  # Only the error shows this one whole.
        source.write(f"END = {SECRETS['in_error'][:2:-1]!r}[::-1]\n")
    (project / "train.py").write_text(TRAIN.format(**SECRETS))
    (project / "notes.md").write_text("Notes\n")
    remote = f"https://me:{SECRETS['in_remote']}@example.com/sim.git"
    person = "-c", "user.name=test", "-c", "user.email=test@example.com"
    for command in (["init"], ["add", "."], ["commit", "-m."], ["remote", "add", "origin", remote]):
        run("git", *person, *command, folder=project)
    (project / "notes.md").write_text(f"Notes\nUse {SECRETS['in_diff']}\n")

    train = sys.executable, "train.py", "--quotes-token", SECRETS["option"], store
    run(*train, folder=project, SIM_API_KEY=SECRETS["variable"])
    monkeypatch.chdir(out)
    for command in ("export models:/sim/Staging a.onnx --register", "report sim --output a.html"):
        main([*command.split(), "--tracking-uri", store], standalone_mode=False)
    assert (out / "a.onnx").exists() and (out / "a.html").exists()

    assert leaks(SECRETS.values(), out, tmp_path / "store", project / "mlruns") == {}
    in_tunes_files = {
        each for held in leaks(SECRETS.values(), tmp_path / "tune").values() for each in held
    }
    assert in_tunes_files >= {SECRETS[name] for name in ("in_config", "named", "in_error")}
    client = connect(store, store)
    staged = client.get_model_version_by_alias("sim", "staging")
    assert float(staged.tags["eval_mean"]) == 1  # The playoff had the real ones.
    assert "`SIM_API_KEY`" in staged.description
    trial = client.get_run(staged.run_id).data
    assert trial.params["env_config/sort_key"] == "price"
    assert trial.tags["git_remote"] == "https://example.com/sim.git"
    errors = [each.data.tags.get("error", "") for each in client.search_runs(["1"])]
    assert any("refused: ***" in error for error in errors)
    names = {file.name for file in (project / "mlruns").rglob("*")}
    assert names >= {"uncommitted.diff", "settings.json", "stdout.txt", "params.pkl", "sim.py"}
