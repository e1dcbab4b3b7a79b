import pytest

from tests.support.report_data import write_grid, write_population


@pytest.fixture(scope="session")
def known_store(new_store, tmp_path_factory):
    """A store with the experiments `grid` and `population`. Tests only read it."""
    folder = tmp_path_factory.mktemp("known")
    store = new_store(folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        write_grid(store, folder / "journals")
        write_population(store, folder / "journals")
    return store
