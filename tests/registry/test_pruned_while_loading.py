"""Loading the best version while its sweep runs on, and prunes it."""

import itertools
import json
from pathlib import Path

import pytest

from rl_tracking import NotFoundError, load_checkpoint
from rl_tracking.registry._logging import log_model
from rl_tracking.registry._retention import delete_version
from rl_tracking.registry._stages import move_stage
from rl_tracking.registry._versions import read_versions
from rl_tracking.store import connect
from rl_tracking.store._artifacts import delete_files

FILES = ["filters/state.json", "weights.json"]


@pytest.fixture
def improve(server, name):
    """Does what a sweep with keep_top_k=1 does with a better checkpoint. Returns its score."""
    client, scores = connect(server, server), itertools.count(1)
    Path("checkpoint/filters").mkdir(parents=True)

    def register():
        score = next(scores)
        for file in FILES:
            Path("checkpoint", file).write_text(json.dumps(score))
        log_model("checkpoint", registered_model_name=name, tracking_uri=server)
        move_stage(client, name, "Staging", score, "sweep")
        for old in read_versions(client, name)[:-1]:
            assert delete_version(client, name, old.number)
            delete_files(client, old.source)
        return score

    register()
    return register


def once_during_the_download(proxy, action):
    def rule(request):
        if request.path.endswith("filters"):  # MLflow takes a folder that is gone for an empty one.
            proxy.rule = lambda request: None
            action()

    proxy.rule = rule


def test_a_stage_loads_whole_from_its_new_holder(proxy, name, improve):
    once_during_the_download(proxy, improve)
    folder = load_checkpoint(f"models:/{name}/Staging", tracking_uri=proxy.url).path
    assert [json.loads(Path(folder, file).read_text()) for file in FILES] == [2, 2]


def test_a_numbered_version_says_that_it_is_gone(proxy, name, improve):
    once_during_the_download(proxy, improve)
    with pytest.raises(NotFoundError, match=r"no version 1\. Its versions: 2"):
        load_checkpoint(f"models:/{name}/1", tracking_uri=proxy.url)
