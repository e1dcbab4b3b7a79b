"""A real server that does not know the name by which it is reached."""

import pytest

from rl_tracking import RLTrackingError, list_models, load_best_model, load_model
from tests.support.journals import command_here
from tests.support.servers import mlflow_server
from tests.support.sweeps import warnings, write_sweep


@pytest.mark.slow
def test_everyone_is_told_to_allow_the_host(store, tmp_path, caplog):
    with mlflow_server(tmp_path, store, "--allowed-hosts", "mlflow.example.com") as url:
        write_sweep(url, [1])
        assert "events are left" in command_here("sync", "journals", code=1)
        said = warnings(caplog)
        said.append(command_here("list", "toy", "--tracking-uri", url, code=1))
        for read in (
            lambda: load_best_model("toy", tracking_uri=url),
            lambda: load_model("models:/toy/1", tracking_uri=url),
            lambda: list_models("toy", tracking_uri=url),
        ):
            with pytest.raises(RLTrackingError) as raised:
                read()
            said.append(str(raised.value))
    assert len(said) == 5
    for text in said:
        assert "--allowed-hosts" in text and "credentials" not in text
