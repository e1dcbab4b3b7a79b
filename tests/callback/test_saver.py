"""The checkpoints that we ask for never cost a trial, in the orders of events where they could."""

import pytest
from ray import tune
from ray.tune.schedulers import PopulationBasedTraining

from tests.support.sweeps import scores, warnings
from tests.support.trainables import Paced


@pytest.fixture
def population(callback, fit, tmp_path):
    """Trains a strong trial and a weak one that copies it, and says how far each came."""

    def explore(config):
        (tmp_path / "copied").touch()
        return config | {"name": "copy"}

    def train(waits, iterations, num_to_keep=None, **pbt_options):
        scheduler = PopulationBasedTraining(
            "training_iteration",
            "height",
            "max",
            quantile_fraction=0.5,
            custom_explore_fn=explore,
            **pbt_options,
        )
        results = fit(
            Paced,
            {"name": tune.grid_search(["strong", "weak"]), "folder": str(tmp_path), "waits": waits},
            callback(metric="height", keep_top_k=2),
            tune.TuneConfig(scheduler=scheduler, reuse_actors=True),
            stop={"training_iteration": iterations},
            checkpoint_config=tune.CheckpointConfig(num_to_keep=num_to_keep),
        )
        assert not results.errors
        return [result.metrics["training_iteration"] for result in results]

    return train


COPIED_WHILE_SAVING = {"strong step 2": "weak save 2", "weak save 2": "copied"}


@pytest.mark.oldest
def test_a_trial_that_is_copied_while_it_saves_trains_to_its_end(population, client, caplog):
    assert population(COPIED_WHILE_SAVING, 4, perturbation_interval=2, synch=True) == [4, 4]
    assert scores(client) == [5, 8]
    assert all("Offline" in warning for warning in warnings(caplog))


def test_so_it_does_if_tunes_insides_have_changed(population, client, caplog, monkeypatch):
    monkeypatch.setattr("rl_tracking.callback._tune_internals._DECISIONS", "renamed")
    assert population(COPIED_WHILE_SAVING, 4, perturbation_interval=2, synch=True) == [4, 4]
    assert sorted(scores(client)) == [4, 8]
    assert caplog.text.count("With this release of Ray") == 1


def test_num_to_keep_does_not_lose_the_checkpoint_that_is_to_be_copied(population, client, caplog):
    waits = {
        "strong step 4": "weak step 5",
        "weak step 8": "strong step 8",
        "strong step 8": "copied",
    }
    assert population(waits, 9, num_to_keep=3, perturbation_interval=4) == [9, 9]
    assert max(scores(client)) == 19
    assert caplog.text.count("Remove num_to_keep") == 1
