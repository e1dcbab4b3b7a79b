"""An export as a version of NAME-onnx."""

import shutil
from pathlib import Path

import mlflow
import numpy as np
import pytest
from click.testing import CliRunner

from rl_tracking import (
    FormatError,
    export_policy,
    list_models,
    load_best_model,
    load_checkpoint,
    log_model,
    promote,
)
from rl_tracking.cli import main
from tests.support.acting_checkpoints import ppo, save
from tests.support.acting_envs import TeamDiary, module_of

pytestmark = pytest.mark.slow
SCORE = {"score": "9.5", "score_metric": "return", "score_mode": "max", "eval_mean": "8.0"}


@pytest.mark.oldest
def test_the_command_registers_a_stage_with_its_version_and_score(
    players, tmp_path, store, client, monkeypatch
):
    for accuracy, tags in ((0.5, {}), (1.0, SCORE | {"rl_tracking_keep": "true"})):
        checkpoint = players.skilled(tmp_path / str(accuracy), accuracy)
        logged = log_model(checkpoint, registered_model_name="signs", tags=tags, tracking_uri=store)
    promote("signs", "Staging", version=2, tracking_uri=store)
    arguments = ["export", "models:/signs/Staging", "signs.onnx", "--register"]
    result = CliRunner().invoke(main, [*arguments, "--tracking-uri", store], catch_exceptions=False)
    assert "Wrote signs.onnx from models:/signs/2" in result.output
    assert "Registered it as models:/signs-onnx/1, which now holds Staging." in result.output

    version = client.get_model_version("signs-onnx", "1")
    origin = {"exported_from": "models:/signs/2", "source_version": "2"}
    tags = {tag: text for tag, text in version.tags.items() if not tag.startswith("stage_move_")}
    assert tags == SCORE | origin | {"rl_tracking_keep": "true"}
    assert version.aliases == ["staging"]
    assert version.run_id == logged.run_id and version.description.startswith("Score 9.5")
    assert list(list_models("signs-onnx", tracking_uri=store).score) == [9.5]
    with pytest.raises(FormatError, match="exported_from"):
        load_checkpoint("models:/signs-onnx/1", tracking_uri=store)

    shutil.rmtree(client.get_model_version("signs", "2").source.removeprefix("file://"))
    monkeypatch.setenv("MLFLOW_ALLOW_PICKLE_DESERIALIZATION", "false")
    seen = np.float32([[1, 0], [-1, 0]])
    assert list(load_best_model("signs-onnx", tracking_uri=store).predict(seen)[0]) == [1, 0]
    assert list(mlflow.pyfunc.load_model(version.source).predict(seen)["action"]) == [1, 0]


def test_an_untrained_module_has_no_score_and_a_deleted_run_is_not_used(tmp_path, store, client):
    config = ppo(TeamDiary).multi_agent(
        policies={"warm", "cold"}, policy_mapping_fn=module_of, policies_to_train=["warm"]
    )
    checkpoint = save(config, tmp_path / "team")
    logged = log_model(checkpoint, registered_model_name="team", tags=SCORE, tracking_uri=store)
    client.delete_run(logged.run_id)
    options = {"module": "cold", "register": "rival", "tracking_uri": store}
    assert export_policy("models:/team/1", "cold.onnx", **options).model_uri == "models:/rival/1"
    version = client.get_model_version("rival", "1")
    assert "score" not in version.tags and version.tags["agents"] == "blue"
    assert version.run_id != logged.run_id and Path("cold.onnx").exists()
