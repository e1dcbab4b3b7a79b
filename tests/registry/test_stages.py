import json
from pathlib import Path

import pytest

from rl_tracking import (
    ArgumentError,
    NotFoundError,
    list_models,
    load_best_model,
    load_checkpoint,
    log_model,
    promote,
    rollback,
    stage_history,
)
from tests.support.journals import send
from tests.support.sweeps import weights, write_sweep


@pytest.fixture
def uri(store):
    """A store whose model `toy` has versions 1 to 3, with scores 1, 3 and 2."""
    write_sweep(store, [1, 3, 2], stage=None)
    send(Path("journals"))
    return {"tracking_uri": store}


@pytest.mark.oldest
def test_promote_twice_and_roll_back(uri, store, client):
    promote("toy", "Production", version=1, **uri)
    assert promote("toy", "Production", **uri).version == 2
    assert rollback("toy", "Production", **uri).version == 1
    assert weights("models:/toy/Production", store)["score"] == 1
    assert [v.version for v in client.get_latest_versions("toy", ["Production"])] == [1]
    moves = stage_history("toy", **uri)
    assert list(moves.action) == ["promote", "promote", "rollback"]
    assert list(moves.version) == [1, 2, 1]
    assert list(moves.previous[1:]) == [1, 2]


def test_each_rollback_goes_one_further_back(uri):
    for version in (1, 2, 3):
        promote("toy", "champion", version=version, **uri)
    assert [rollback("toy", "champion", **uri).version for _ in range(2)] == [2, 1]
    with pytest.raises(NotFoundError, match="before version 1"):
        rollback("toy", "champion", **uri)


def test_staging_a_version_never_takes_it_out_of_production(uri, client):
    promote("toy", "Production", version=2, **uri)
    promote("toy", "Staging", version=2, **uri)
    assert list_models("toy", **uri).stage[0] == "Production, staging"
    promote("toy", "Production", version=3, **uri)
    assert list(list_models("toy", **uri).stage) == ["Staging", "Production", ""]


def test_a_stage_that_other_tools_set_is_found(uri, store, client):
    client.transition_model_version_stage("toy", "3", "Production")
    assert weights("models:/toy/Production", store)["score"] == 2
    assert promote("toy", "Production", version=1, **uri).previous == 3


def test_unknown_names_list_those_that_exist(uri, tmp_path):
    promote("toy", "Staging", **uri)
    with pytest.raises(NotFoundError, match="Registered models: toy"):
        load_best_model("tyo", **uri)
    with pytest.raises(NotFoundError, match="Stages in use: staging"):
        load_best_model("toy", "Production", **uri)
    with pytest.raises(NotFoundError, match="Its versions: 1, 2, 3"):
        load_checkpoint("models:/toy/9", **uri)
    with pytest.raises(ArgumentError, match="models:/NAME/Staging"):
        load_checkpoint("models:/toy", **uri)
    with pytest.raises(NotFoundError, match="no MLflow store"):
        list_models("toy", tracking_uri="sqlite:///typo.db")
    assert not (tmp_path / "typo.db").exists()


@pytest.mark.oldest
def test_log_model_into_a_separate_registry(store, new_store, tmp_path):
    Path("checkpoint").mkdir()
    Path("checkpoint/weights.json").write_text(json.dumps({"score": 4}))
    uris = {"tracking_uri": store, "registry_uri": new_store(tmp_path / "registry")}
    logged = log_model("checkpoint", registered_model_name="mine", tags={"score": 4}, **uris)
    assert logged.registered_model_version == 1
    assert logged.model_uri == "models:/mine/1"
    stored = Path(load_checkpoint("models:/mine/latest", **uris).path, "weights.json")
    assert json.loads(stored.read_text()) == {"score": 4}
    with pytest.raises(NotFoundError, match="The registry is empty"):
        list_models("mine", tracking_uri=store)
    with pytest.raises(ArgumentError, match="Pass another name"):
        log_model("checkpoint", run_id=logged.run_id, **uris)
    with pytest.raises(ArgumentError, match="no folder inside a run"):
        log_model("checkpoint", "../up", **uris)
