"""What `rerun` trains, on which seeds and for how long, and where it is tracked."""

from pathlib import Path

import pytest
from click.testing import CliRunner
from ray import tune

from rl_tracking import (
    ArgumentError,
    MLflowRLCallback,
    NotFoundError,
    load_config,
    rerun,
    warm_start,
)
from rl_tracking.cli import main
from rl_tracking.registry import read_versions
from rl_tracking.reruns._options import how_tracked, joint_options
from rl_tracking.reruns._originals import Length, choose
from rl_tracking.reruns._seeds import new_seeds, varied_seeds, with_seeds
from rl_tracking.rllib import OPTIONS_TAG
from rl_tracking.store import connect
from tests.reruns.test_load_config import loop
from tests.support.acting_checkpoints import ppo
from tests.support.acting_envs import Guesses
from tests.support.released import unpack
from tests.support.sweeps import history, runs

RETURN = "env_runners/episode_return_mean"


def streams(seed, runners, envs):
    """The seeds that RLlib gives the envs of training and of evaluation."""
    offsets = range(runners + envs)
    return {seed + offset + phase for offset in offsets for phase in (0, 10**6)}


@pytest.mark.parametrize(
    "used, runners", [([], 2), ([0, 1, 2], 2), ([999, 2001, 1_003_000], 8), ([0, 1000], 1500)]
)
def test_new_seeds_share_no_env_seed_with_any_other(used, runners):
    sizes = {"num_env_runners": str(runners), "num_envs_per_env_runner": "4"}
    earlier = [sizes | {"seed": str(seed)} for seed in used]
    first = new_seeds(3, earlier)
    second = new_seeds(3, earlier + [{"seed": str(seed)} for seed in first])
    every = [streams(seed, runners, 4) for seed in first + second]
    taken = set().union(*(streams(seed, runners, 4) for seed in used))
    assert len(set().union(*every) - taken) == sum(map(len, every))
    assert used != [0, 1, 2] or first == [1000, 2000, 3000]


def test_only_seeds_that_varied_are_renewed():
    repeats = [{"seed": n, "env_config/seed": n, "env_config/map_seed": "3"} for n in "12"]
    assert varied_seeds(repeats) == ["env_config/seed"]
    config = {"seed": 1, "env_config": {"seed": 1, "map_seed": 3}}
    renewed = with_seeds(config, {"seed": 9, "env_config/seed": 9})
    assert renewed == {"seed": 9, "env_config": {"seed": 9, "map_seed": 3}}
    assert config["env_config"]["seed"] == 1


def grid(env, rates, seeds=(1, 2)):
    return [ppo(env).training(lr=lr).debugging(seed=seed) for lr in rates for seed in seeds]


def test_the_best_configurations_train_for_their_full_length(record, client):
    uris = record(
        grid(Guesses, [0.1, 0.2, 0.3]),
        ["lr", "seed"],
        scores=[1, 1, 5, 5, 9, 9],
        lengths=[4, 4, 1, 4, 2, 2],
        keep_top_k=0,
    )
    sweep = runs(client, kind="sweep")[0].info.run_id
    for name in ("toy", "sweep", sweep, f"runs:/{sweep}"):
        choices = choose(client, name, 3)[1]
        assert [each.run.data.params["lr"] for each in choices] == ["0.3", "0.2", "0.1"]
        assert [each.length for each in choices] == [Length(4 * 48, 4)] * 3
    assert len(choose(client, "toy", None)[1]) == 1
    assert choose(client, uris[2], None)[1][0].length == Length(48, 1)
    client.set_terminated(uris[2].removeprefix("runs:/"), "FAILED")
    assert choose(client, uris[2], None)[1][0].length == Length(4 * 48, 4)


def test_iterations_that_last_a_time_are_counted_in_steps():
    timed = ppo(Guesses).reporting(min_time_s_per_iteration=10)
    assert Length(96, 2).stop(ppo(Guesses)) == {"training_iteration": 2}
    assert Length(96, 2).stop(timed) == {"num_env_steps_sampled_lifetime": 96}


def options_of(client, store, uri, **given):
    run = choose(client, uri, None)[1][0].run
    tracked = how_tracked(client, run, load_config(run.info.run_id, tracking_uri=store))
    return joint_options([tracked], given), tracked.model


def test_a_rerun_is_scored_and_kept_private_as_its_original(record, client, store):
    own = {"metric": "training_iteration", "mode": "min", "task": "easy", "save_code": False}
    (uri,) = record([ppo(Guesses)], require={"cost": "<= 2"}, model_name="m", stage=None, **own)
    options, model = options_of(client, store, uri, task="hard")
    assert options.items() >= (own | {"task": "hard", "stage": None}).items()
    assert (options["require"], model) == ({"cost": ["<= 2"]}, "m")

    client.delete_tag(uri.removeprefix("runs:/"), OPTIONS_TAG)  # As after an import
    del own["save_code"]
    assert options_of(client, store, uri)[0] == own | {"stage": None, "secrets": []}


@pytest.mark.usefixtures("no_cluster")
def test_an_earlier_release_left_enough_to_rerun_it():
    store = unpack("c0fba49/store")
    options, model = options_of(connect(store), store, "models:/Levers/Staging")
    assert options == {"task": None, "stage": "Staging", "mode": "max", "secrets": []}
    assert model == "Levers"


def test_what_cannot_be_rerun_is_refused_before_training(record, client, store):
    first, second = record(grid(Guesses, [0.1]), ["seed"], keep_top_k=0)
    for seeds in (0, True, [], [1, 1], [-1], "5", 2.5):
        with pytest.raises(ArgumentError, match="give how many new seeds"):
            rerun(first, seeds, tracking_uri=store)
    with pytest.raises(ArgumentError, match="Give its sweep"):
        rerun(first, top=2, tracking_uri=store)
    with pytest.raises(ArgumentError, match="keep_top_k"):
        rerun(first, keep_topk=2, tracking_uri=store)
    with pytest.raises(NotFoundError, match="toy"):
        rerun("tyo", tracking_uri=store)
    client.set_tag(second.removeprefix("runs:/"), "pbt_exploits", "1")
    for uri in (first, "toy"):
        done = CliRunner().invoke(main, ["rerun", uri, "--tracking-uri", store])
        assert done.exit_code == 1 and "population based training" in done.output


@pytest.mark.slow
@pytest.mark.usefixtures("ray_session")
def test_the_best_of_each_env_goes_into_its_own_model(store, client, capfd):
    envs = ["CartPole-v1", "CartPole-v0"]
    space = ppo(tune.grid_search(envs)).to_dict()
    space["lr"] = tune.grid_search([0.01])
    callback = MLflowRLCallback(store, confirm=False, keep_top_k=1)
    stop, folder = {"training_iteration": 2}, str(Path("tune").absolute())
    run_config = tune.RunConfig("envs", folder, stop=stop, callbacks=[callback], verbose=0)
    tune.Tuner("PPO", param_space=space, run_config=run_config).fit()
    originals = {run.info.run_id: run for run in runs(client, envs[0])}

    results = rerun("envs", 1, tracking_uri=store, storage_path="tune")

    assert len(results) == 2 and not results.errors
    again = [run for run in runs(client, envs[0]) if run.info.run_id not in originals]
    for run in again:
        original = originals.pop(run.data.tags["rerun_of"])
        assert run.data.params == original.data.params | {"seed": "1000"}
        assert run.data.tags["configuration"] == original.data.tags["configuration"]
        assert run.info.run_name.startswith(f"{run.data.params['env']} 0.01 s=1000 ")
        assert run.data.metrics["training_iteration"] == 2
    assert not originals
    for env in envs:
        assert [each.tags["env"] for each in read_versions(client, env)] == [env] * 2
    names = {run.info.run_name for run in runs(client, envs[0], kind="sweep")}
    assert names == {"envs", "rerun of envs"}
    said = capfd.readouterr().err
    assert "new seeds alone" in said and ", and had " in said


@pytest.mark.slow
@pytest.mark.usefixtures("ray_session")
def test_a_warm_started_loop_repeats_on_tune_and_a_failure_is_an_exit_code(store, client):
    def refuse_new_seeds(*, algorithm, **_):
        assert algorithm.config.seed == 1

    loop(ppo("CartPole-v1").debugging(seed=3), store, 1, experiment_name="base")
    config = ppo("CartPole-v1").training(lr=0.05).callbacks(on_train_result=refuse_new_seeds)
    loop(warm_start(config, "models:/base/1", tracking_uri=store), store)
    (original,) = runs(client)

    arguments = ["--seed", "1", "--seed", "2", "--tracking-uri", store, "--storage-path", "tune"]
    done = CliRunner().invoke(main, ["rerun", "models:/toy/Staging", *arguments])

    assert done.exit_code == 1 and "1 of 2 trials did not finish" in done.output
    (same,) = [run for run in runs(client) if run.info.run_name == "seed=1 #0"]
    assert history(client, same, RETURN) == history(client, original, RETURN)
    assert same.data.params == original.data.params
    assert same.data.tags["warm_start_from"] == "models:/base/1"
    loop(load_config(same.info.run_id, tracking_uri=store), store, 1, experiment_name="later")
    assert "rerun_of" not in runs(client, "later")[0].data.tags
