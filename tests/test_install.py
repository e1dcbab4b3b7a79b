"""The package as users get it, away from the checkout."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.support.acting_checkpoints import players  # noqa: F401

ROOT = Path(__file__).parent.parent
PYTHON = "env/bin/python"
ALONE = "--no-deps", "--no-build-isolation"
SAVE = "import sys, rl_tracking; rl_tracking.save_model(sys.argv[1], 'model')"

pytestmark = pytest.mark.slow


def output(*command):
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Installs a source into a new environment, `env`, and gives the package's folder there."""
    monkeypatch.delenv("PYTHONPATH")
    venv.create("env", symlinks=True)
    site = next(tmp_path.glob("env/lib/*/site-packages"))
    # The dependencies are borrowed. A folder added this way does not bring its editable installs.
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    shutil.copy(ROOT / "tests/support/startup/sitecustomize.py", site)

    def install_from(source):
        output(PYTHON, "-m", "pip", "install", *ALONE, "--ignore-installed", "--no-compile", source)
        assert os.fspath(site) in output(PYTHON, "-c", "import rl_tracking as r; print(r.__file__)")
        return site / "rl_tracking"

    return install_from


def test_a_package_installed_from_a_wheel_runs_the_quickstart(install):
    # From a copy, since setuptools leaves a build folder, and packs its stale files the next time.
    shutil.copytree(ROOT / "rl_tracking", "source/rl_tracking")
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, "source")
    output(sys.executable, "-m", "pip", "wheel", *ALONE, "./source")
    assert (install(next(Path().glob("*.whl"))) / "py.typed").exists()
    printed = output(PYTHON, ROOT / "examples/quickstart.py", "--quick")
    assert re.search(r"Staging[\s\S]+The staged policy scored \d+", printed)
    output("env/bin/rl-tracking", "report", "CartPole-v1")
    assert "Learning curves" in Path("report.html").read_text()


def test_a_package_installed_from_git_has_every_file_and_passes_itself_on_in_a_model(
    install,
    players,  # noqa: F811
):
    package = install(f"git+{ROOT.as_uri()}")
    committed = output("git", "-C", ROOT, "ls-tree", "-r", "--name-only", "HEAD:rl_tracking")
    assert [name for name in committed.splitlines() if not (package / name).exists()] == []
    assert "report" in output("env/bin/rl-tracking", "--help")
    output(PYTHON, "-c", SAVE, players.team())
    assert list(Path("model/wheels").glob("rl_tracking-*.whl"))
    assert "git+" not in Path("model/requirements.txt").read_text()
