"""A pytest plugin that sorts tests into tiers by what they start.

A test that starts Ray, a server or a new Python process is slow. One whose fixtures show that gets
the marker here. Any other needs it written, and fails without it.
"""

import multiprocessing.process
import os
import re
import subprocess
from pathlib import Path

import pytest

SLOW_FIXTURES = {"forked_workers", "ray_session", "server"}
MAY_START_PROCESSES = {"slow", "services", "main_job"}
PYTHON_OR_RAY = re.compile(r"python[\d.]*|pip|mlflow|ray|rl-tracking|gcs_server|raylet")

_started = []


def pytest_configure(config):
    # An audit hook would see the same, but Python calls it for each `id()` and `open()` too.
    popen, start = subprocess.Popen.__init__, multiprocessing.process.BaseProcess.start

    def noting_popen(self, args, *more, **options):
        parts = [args] if isinstance(args, str | bytes | os.PathLike) else args
        program, *words = " ".join(map(os.fsdecode, parts)).split()
        if PYTHON_OR_RAY.fullmatch(Path(program).name):
            _started.append(" ".join([Path(program).name, *words[:2]]))
        popen(self, args, *more, **options)

    def noting_start(self):
        _started.append("multiprocessing")
        start(self)

    patch = pytest.MonkeyPatch()
    patch.setattr(subprocess.Popen, "__init__", noting_popen)
    patch.setattr(multiprocessing.process.BaseProcess, "start", noting_start)
    config.add_cleanup(patch.undo)


def _is_quick(item):
    return not any(marker.name in MAY_START_PROCESSES for marker in item.iter_markers())


def pytest_itemcollected(item):
    if _is_quick(item) and SLOW_FIXTURES & set(item.fixturenames):
        item.add_marker("slow")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """The verdict comes afterwards, since tracking would swallow an error raised at the start."""
    report = yield
    started = ", ".join(sorted(set(_started)))
    _started.clear()
    if started and report.passed and _is_quick(item):
        report.outcome = "failed"
        report.longrepr = (
            f"This test starts Ray or a new Python process ({started}), so it is not quick. "
            "Mark it with @pytest.mark.slow, or have it start none."
        )
    return report
