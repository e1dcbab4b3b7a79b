"""A store that MLflow 3.18 wrote. A newer MLflow migrates it as it opens it."""

from pathlib import Path

import pytest

from tests.support.journals import command
from tests.support.released import unpack
from tests.support.sweeps import weights, write_sweep


@pytest.mark.slow
def test_a_sweep_goes_into_an_older_database_which_keeps_its_versions():
    store = unpack("c0fba49/store")
    write_sweep(store, [1, 2], offline=False)
    assert not list(Path("journals").iterdir())
    assert weights("models:/toy/Staging", store)["score"] == 2
    listed = command("list", "Levers").splitlines()[1:3]
    assert [line.split()[:2] for line in listed] == [["1", "Staging"], ["2", "20.54"]]
