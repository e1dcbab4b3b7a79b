"""A winner is chosen on one task, also where the candidates had different ones."""

import shutil

import pytest

from rl_tracking import evaluate_checkpoints, list_models, select_best, start_run
from tests.support.acting_checkpoints import save
from tests.support.known_envs import tiny
from tests.support.playoffs import (
    QUICK,
    Arms,
    live_sweep,
    pulling,
    rllib_trial,
    staged_arm,
    train,
)
from tests.support.sweeps import history, warnings


class Scaled(Arms):
    """Arm k pays k + 1, times the scale."""

    def step(self, action):
        return self.observation_space.low, (action + 1) * self.config["scale"], True, False, {}


@pytest.fixture(scope="module")
def scaled(ray_session, tmp_path_factory):
    """The better policy, which trained at the small scale, and the worse at the large."""
    folder = tmp_path_factory.mktemp("scaled")
    return [
        save(pulling([arm], Scaled, scale=scale), folder / f"arm{arm}", train=True)
        for arm, scale in ((2, 1), (0, 10))
    ]


def test_select_best_has_all_play_one_task(scaled, local_worker):
    own = evaluate_checkpoints(scaled, episodes=2, progress=False).to_pandas()
    assert list(own["mean"]) == [10, 3] and own["diff"].isna()[1]
    best = select_best(scaled, budget=30, progress=False).best
    assert (best.checkpoint, best.mean) == (str(scaled[0]), 30)


def test_the_best_of_a_searched_setting_reaches_the_playoff(scaled, local_worker, store, caplog):
    def copy(folder, checkpoint):
        shutil.copytree(checkpoint, folder, dirs_exist_ok=True)

    small, large = (rllib_trial(name, env_config={"scale": name}) for name in "ab")
    sweep = live_sweep(store, small, confirm=QUICK | {"env_config": {}}, offline=False)
    train(sweep, [(3, scaled[0])], copy)
    for name in "bcdef":
        sweep.start_trial(rllib_trial(name, **large.config))
        train(sweep, [(10 + step / 100, scaled[1]) for step in range(4)], copy, name)
    sweep.close("FINISHED")
    assert staged_arm(store, "toy") == 2
    assert not any("easiest" in each for each in warnings(caplog))


def test_an_evaluation_that_a_loop_runs_itself_is_logged_once(ray_session, store, client):
    config = tiny("PPO", Scaled, batch=10, scale=1).evaluation(evaluation_duration=4)
    algo, metric, measured = config.build_algo(), "evaluation/env_runners/episodes/return_mean", []
    with start_run(algo, store, model_name="own", metric=metric, confirm=False) as run:
        for iteration in (1, 2, 3, 4):
            result = algo.train()
            if iteration in (1, 4):
                result["evaluation"] = algo.evaluate()
                measured.append(result["evaluation"]["env_runners"]["episodes"]["return_mean"])
            run.log(result)
    algo.stop()
    assert history(client, client.get_run(run.run_id), metric) == list(
        zip((10, 40), measured, strict=True)
    )
    assert sorted(list_models("own", tracking_uri=store).training_iteration) == [1, 4]
