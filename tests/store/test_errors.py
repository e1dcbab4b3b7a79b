"""The store's errors get their types at its edge. No other error does."""

import pickle
from pathlib import Path

import pytest
from mlflow.exceptions import MlflowException

from rl_tracking import RLTrackingError
from rl_tracking.store import (
    CredentialsError,
    ForbiddenError,
    MissingError,
    RejectedError,
    StoreError,
    UnavailableError,
    connect,
)
from tests.support.journals import full_disk
from tests.support.proxy import DROP, INVALID, Reply


def test_a_typed_error_is_also_mlflows_own_and_can_be_pickled(client):
    with pytest.raises(MlflowException, match="no-such-model") as caught:
        client.get_registered_model("no-such-model")
    for error in (caught.value, pickle.loads(pickle.dumps(caught.value))):
        assert isinstance(error, MissingError) and isinstance(error, RLTrackingError)
        assert (error.error_code, error.get_http_status_code()) == ("RESOURCE_DOES_NOT_EXIST", 404)
        assert "no-such-model" in error.message and "no-such-model" in error.serialize_as_json()


def test_a_full_local_disk_is_not_the_stores_error(client):
    run_id = client.create_run("0").info.run_id
    Path("notes.txt").write_text("mine")
    client.log_artifact(run_id, "notes.txt")
    with pytest.raises(Exception, match="File too large") as caught, full_disk():
        client.log_artifact(run_id, "notes.txt", "again")
    assert isinstance(caught.value, OSError) and not isinstance(caught.value, StoreError)


def test_each_answer_of_a_server_has_its_type(proxy, monkeypatch):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    client = connect(proxy.url, proxy.url)
    for answer, kind in [
        (Reply(404, "RESOURCE_DOES_NOT_EXIST"), MissingError),
        (Reply(401), CredentialsError),
        (Reply(403), ForbiddenError),
        (INVALID, RejectedError),
        (Reply(429), UnavailableError),
        (Reply(503), UnavailableError),
        (DROP, UnavailableError),
    ]:
        proxy.rule = lambda request, answer=answer: answer
        with pytest.raises(kind) as caught:
            client.set_experiment_tag("0", "key", "value")
        assert type(caught.value).__name__ == kind.__name__
