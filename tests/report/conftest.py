import pytest

from tests.support.report_data import write_grid, write_population


@pytest.fixture(scope="session")
def known_store(new_store, built_once):
    """A store with the experiments `grid` and `population`. Tests only read it."""

    def build(folder):
        store = new_store(folder)
        write_grid(store, folder / "journals")
        write_population(store, folder / "journals")

    return f"sqlite:///{built_once('known-sweeps', build) / 'mlflow.db'}"
