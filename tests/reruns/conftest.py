import pytest
from ray.rllib.algorithms.ppo import PPO

from rl_tracking.tracking import TrialInfo
from tests.support.acting_checkpoints import save
from tests.support.journals import send
from tests.support.projects import project, projects  # noqa: F401
from tests.support.sweeps import finish, open_tracker, runs


@pytest.fixture
def record(store, client, tmp_path, no_cluster):
    """Tracks configs as the trials of one sweep, without training. Returns their runs' URIs.

    Only the first has a version. Each reports its score for `lengths` iterations of 48 steps.
    """

    def sweep(configs, searched=(), *, scores=None, lengths=None, algorithm=PPO, **options):
        before = len(list(tmp_path.glob("checkpoint*")))
        defaults = algorithm.get_default_config().to_dict()
        trials = [
            TrialInfo(
                f"abcd{before}_{number:05}",
                f"trial {number}",
                algorithm.__name__,
                config if isinstance(config, dict) else config.to_dict(),
                searched,
                defaults,
                is_rllib=True,
            )
            for number, config in enumerate(configs)
        ]
        options = {"confirm": False, "keep_top_k": 1} | options
        tracker = open_tracker(store, trials[0], is_live=True, **options)
        for number, trial in enumerate(trials):
            tracker.start_trial(trial)
            for iteration in range(1, 1 + (lengths[number] if lengths else 1)):
                result = {
                    "training_iteration": iteration,
                    "num_env_steps_sampled_lifetime": 48 * iteration,
                    "episode_return_mean": (scores[number] if scores else -number) + iteration / 99,
                }
                tracker.log_result(trial.id, result)
            if number == 0 and options["keep_top_k"]:
                config = algorithm.get_default_config().update_from_dict(dict(trial.config))
                config.algo_class = algorithm
                tracker.add_checkpoint(trial.id, lambda folder, c=config: save(c, folder))
        (tmp_path / f"checkpoint{before}").touch()
        finish(tracker)
        send(tmp_path / "journals")
        ids = {run.data.tags["trial_id"]: run.info.run_id for run in runs(client)}
        return [f"runs:/{ids[trial.id]}" for trial in trials]

    return sweep
