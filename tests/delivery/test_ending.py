"""Which checkpoints are uploaded when, and how the wait at a sweep's end ends."""

import io
import os
import signal
import sys
import threading
import time
from pathlib import Path

import pytest

from tests.support.journals import drain, following, send, senders
from tests.support.proxy import Reply
from tests.support.servers import wait_for
from tests.support.sweeps import (
    finish,
    open_tracker,
    report,
    report_scores,
    runs,
    scores,
    trial,
    warnings,
    weights,
    write_sweep,
)

JOURNALS = Path("journals")


def uploads(proxy):
    return sum(r.method == "PUT" and r.path.endswith("weights.json") for r in proxy.requests)


def test_a_thousand_improvements_make_few_uploads_and_lose_none_of_the_top(proxy, remote, name):
    tracker = open_tracker(proxy.url, experiment_name=name, metric="score", keep_top_k=3)
    with following(tracker.journal):
        for score in range(1, 1001):
            report_scores(tracker, [score], first_iteration=score)
            if score <= 5:
                wait_for(lambda: tracker.journal.is_delivered("files"))
        wait_for(lambda: 1000 in scores(remote, name))  # The stage moves on while training runs.
        assert tracker.journal.events_left() >= 2
        finish(tracker)
    assert 8 <= uploads(proxy) <= 15
    assert sorted(scores(remote, name)) == [998, 999, 1000]
    assert weights(f"models:/{name}/Staging", proxy.url)["score"] == 1000
    assert not list(JOURNALS.iterdir())


def test_without_a_top_k_nothing_is_skipped_or_waits(store, client):
    tracker = open_tracker(store, metric="score", keep_top_k=None)
    with following(tracker.journal):
        report_scores(tracker, [1, 2, 3, 4, 5, 6, 9, 7, 8])
        wait_for(lambda: tracker.journal.is_delivered("files"))
        finish(tracker)
    assert scores(client) == [1, 2, 3, 4, 5, 6, 9, 7, 8]
    assert weights("models:/toy/Staging", store)["score"] == 9


def test_the_best_is_staged_ahead_of_every_backlog(proxy, remote, name, caplog):
    """No metric gets through, so the Start of the best trial still waits behind them."""
    proxy.rule = lambda request: Reply(503) if "log-batch" in request.path else None
    tracker = open_tracker(proxy.url, experiment_name=name, metric="score")
    for index, score in enumerate([1, 2, 3, 9, 4]):
        tracker.start_trial(trial(f"t{index}"))
        report(tracker, {"training_iteration": 1, "score": score}, f"t{index}")
    finish(tracker)
    assert not drain(tracker.journal, stall_timeout=1, best_first=True).delivered
    first_file = next(request for request in proxy.requests if request.method == "PUT")
    assert "/models/m-" in first_file.path
    assert scores(remote, name) == [9, 1, 2, 3, 4]
    assert weights(f"models:/{name}/Staging", proxy.url)["score"] == 9
    proxy.rule = lambda request: None
    send(JOURNALS)
    assert [run.info.status for run in runs(remote, name)] == ["FINISHED"] * 6
    assert all("not answering" in message for message in warnings(caplog))


def test_a_slow_server_is_waited_for_as_long_as_delivery_advances(proxy, remote, name):
    write_sweep(proxy.url, [1], experiment_name=name)
    proxy.rule = lambda request: time.sleep(0.05)
    send(JOURNALS, stall_timeout=0.1)
    assert scores(remote, name) == [1]


def test_one_ctrl_c_ends_the_wait_and_leaves_the_rest_for_sync(
    proxy, remote, name, caplog, monkeypatch
):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    def press_ctrl_c():
        wait_for(lambda: "Ctrl-C" in sys.stderr.getvalue())
        wait_for(lambda: proxy.requests)
        os.kill(os.getpid(), signal.SIGINT)

    proxy.rule = lambda request: Reply(503)
    monkeypatch.setattr(sys, "stderr", Terminal())
    monkeypatch.setenv("TERM", "xterm")
    tracker = open_tracker(proxy.url, experiment_name=name, metric="score", offline=False)
    report_scores(tracker, [1])
    tracker.end_trial("a", "FINISHED")
    noted = []  # Tune's handler only takes note.
    before = signal.signal(signal.SIGINT, tunes := lambda *_: noted.append(True))
    try:
        threading.Thread(target=press_ctrl_c, daemon=True).start()
        tracker.close("FINISHED")
    finally:
        assert signal.signal(signal.SIGINT, before) is tunes
    assert not noted
    assert warnings(caplog)[-1].endswith(f"rl-tracking sync {tracker.journal.folder}")
    assert not senders()
    proxy.rule = lambda request: None
    send(JOURNALS)
    assert scores(remote, name) == [1]


@pytest.mark.slow
def test_a_sender_that_always_dies_does_not_hold_the_end_up(store, caplog, monkeypatch):
    monkeypatch.setattr(sys, "executable", "false")
    tracker = open_tracker(store, metric="score", keep_top_k=0, offline=False)
    tracker.close("FINISHED")
    assert "rl-tracking sync" in warnings(caplog)[-1]
