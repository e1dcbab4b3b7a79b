"""A verdict's way to MLflow. Never regenerate the sample: users' journals look like it."""

import itertools
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from rl_tracking import list_models
from rl_tracking.delivery.journal._journal import Journal, find_journals
from tests.support.journals import drain
from tests.support.proxy import INVALID, LOSE_REPLY
from tests.support.recorded import DATA
from tests.support.sweeps import warnings, weights


@pytest.fixture
def journal():
    """Its training scores are 88, 70 and none, and its playoff ended in the opposite order."""
    # As with `cp` or `scp`, the files get new times.
    copy = shutil.copytree(DATA / "journal_v1_playoff", "copy/sweep", copy_function=shutil.copy)
    return Journal(Path(copy))


def send_to(journal, uri, name):
    to = replace(journal.destination(), tracking_uri=uri, experiment_name=name)
    return drain(journal, destination=to, best_first=True)


def check(uri, name):
    table = list_models(name, tracking_uri=uri)
    assert (list(table.eval_mean), list(table.stage)) == ([438, 350], ["Staging", ""])
    assert table.score[1] == 70 and not table.provisional.any()
    assert weights(f"models:/{name}/Staging", uri) == "best"


@pytest.mark.oldest
def test_the_frozen_journal_stages_its_winner_first(journal, store, client):
    assert send_to(journal, store, "toy").delivered
    check(store, "toy")
    assert list_models("toy", tracking_uri=store).version[0] == 1
    models = client.search_logged_models([client.get_experiment_by_name("toy").experiment_id])
    points = [point for model in models for point in model.metrics]
    assert sorted(p.value for p in points if p.key == "registered/eval_mean") == [350, 438]


def test_lost_replies_double_nothing(journal, proxy, server, name):
    count = itertools.count()
    proxy.rule = lambda request: (
        LOSE_REPLY if request.method != "GET" and next(count) % 4 == 0 else None
    )
    assert send_to(journal, proxy.url, name).delivered
    check(server, name)


def test_a_model_is_listed_on_its_run_once_if_that_reply_is_lost(journal, proxy, server, name):
    lost = iter([LOSE_REPLY])
    proxy.rule = lambda request: next(lost, None) if request.path.endswith("outputs") else None
    assert send_to(journal, proxy.url, name).delivered and next(lost, None) is None
    check(server, name)


def test_a_verdict_that_was_rejected_takes_effect_when_it_is_sent_later(
    journal, proxy, server, name, caplog
):
    def refuses_the_winner(request):
        is_new_version = request.path.endswith("model-versions/create")
        iteration = {"key": "training_iteration", "value": "3"}
        return INVALID if is_new_version and iteration in request.json["tags"] else None

    proxy.rule = refuses_the_winner
    assert send_to(journal, proxy.url, name).rejected == 1
    assert weights(f"models:/{name}/Staging", server) == "fair"
    assert "rl-tracking sync" in warnings(caplog)[-1]
    (set_aside,) = find_journals(Path("copy"))
    assert send_to(set_aside, server, name).delivered
    check(server, name)


def test_a_server_that_takes_no_description_still_gets_the_winner(journal, proxy, server, name):
    proxy.rule = lambda request: INVALID if request.path.endswith("model-versions/update") else None
    assert not send_to(journal, proxy.url, name).rejected
    check(server, name)
