"""The plugins that the other tests lean on, in a test run of their own."""

import subprocess
import sys
from pathlib import Path

import pytest

CASES = """
import subprocess, sys
import pytest

@pytest.fixture
def ray_session(): ...

@pytest.fixture
def trained(ray_session): ...

def test_on_ray(trained):
    raise AssertionError("The quick tier ran it.")

def test_unmarked():
    subprocess.run([sys.executable, "-c", ""])

@pytest.mark.main_job
def test_exempt():
    subprocess.run([sys.executable, "-c", ""])

@pytest.mark.parametrize("turn", range(4))
def test_built(built_once, turn):
    def build(folder):
        with open(folder.parent / "builds", "a") as builds:
            builds.write("once")

    assert (built_once("thing", build).parent / "builds").read_text() == "once"
"""


@pytest.mark.slow
def test_a_quick_test_that_starts_a_process_fails_and_workers_share_what_is_built():
    Path("test_cases.py").write_text(CASES)
    command = [sys.executable, "-m", "pytest", "-n", "2", "-m", "not slow", "--basetemp", "base"]
    command += ["-p", "tests.support.once", "-p", "tests.support.tiers"]
    printed = subprocess.run(command, capture_output=True, text=True).stdout
    assert "FAILED test_cases.py::test_unmarked" in printed
    assert "Mark it with @pytest.mark.slow" in printed
    assert "1 failed, 5 passed" in printed
