"""The package as users get it, away from the checkout."""

import os
import re
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PIP = [sys.executable, "-m", "pip", "-q"]


def wheel():
    subprocess.run([*PIP, "wheel", "--no-deps", "--no-build-isolation", ROOT], check=True)
    return next(Path().glob("*.whl"))


@pytest.mark.slow
@pytest.mark.parametrize("source", [wheel, lambda: f"git+{ROOT.as_uri()}"], ids=["wheel", "git"])
def test_an_installed_package_runs_the_quickstart(source, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH")
    venv.create("env", symlinks=True)
    python, site = tmp_path / "env/bin/python", next(tmp_path.glob("env/lib/*/site-packages"))
    # The dependencies are borrowed. A folder added this way does not bring its editable installs.
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    options = ["--no-deps", "--no-build-isolation", "--ignore-installed"]
    subprocess.run([python, *PIP[1:], "install", *options, source()], check=True)

    def output(*command):
        return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout

    assert os.fspath(site) in output(python, "-c", "import rl_tracking as r; print(r.__file__)")
    assert (site / "rl_tracking/py.typed").exists()
    printed = output(python, ROOT / "examples/quickstart.py", "--quick")
    assert re.search(r"Staging[\s\S]+The staged policy scored \d+", printed)
    output("env/bin/rl-tracking", "report", "CartPole-v1")
    assert "Learning curves" in Path("report.html").read_text()
