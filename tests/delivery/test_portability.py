"""What Linux can show of the ways in which Windows differs."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from rl_tracking.delivery.journal._journal import sync_command
from rl_tracking.utils.interrupts import own_process_group

# Windows deletes and renames nothing that is open, and its `select` takes only sockets.
AS_ON_WINDOWS = """
import os, select, stat, sys, warnings

def complain(text):
    with open(os.environ["COMPLAINTS"], "a", encoding="utf-8") as file:
        file.write(text + "\\n")

def open_files():
    for number in os.listdir("/proc/self/fd"):
        try:
            if os.path.isfile(path := os.readlink(f"/proc/self/fd/{number}")):
                yield path
        except OSError:
            pass

def audit(event, arguments):
    if event in ("os.remove", "os.rename", "os.rmdir", "shutil.rmtree"):
        target = os.path.abspath(os.fsdecode(arguments[0]))
        for path in list(open_files()):
            if (path + "/").startswith(target + "/"):
                complain(f"{event} of {target} while {path} is open")

def only_sockets(*arguments, original=select.select):
    for each in arguments[0]:
        if not stat.S_ISSOCK(os.fstat(each if isinstance(each, int) else each.fileno()).st_mode):
            complain("select on a pipe")
    return original(*arguments)

def show(message, category, filename, *_):
    if category is EncodingWarning and "/rl_tracking/" in filename:
        complain(f"{filename} uses the locale's encoding")

sys.addaudithook(audit)
select.select, warnings.showwarning = only_sockets, show
"""
SWEEP = """
from tests.support.sweeps import finish, open_tracker, report_scores, trial

first = trial(config={"note": "\\u65e5\\u672c"})
options = {"metric": "score", "keep_top_k": 1, "offline": False, "experiment_name": "caf\\xe9"}
tracker = open_tracker("sqlite:///new.db", first, model_name="toy", **options)
report_scores(tracker, [1, 2])
finish(tracker)
"""


@pytest.mark.slow
def test_a_sweep_into_a_new_store_needs_nothing_that_windows_lacks(tmp_path):
    from rl_tracking.store import connect
    from tests.support.sweeps import runs, scores

    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text(AS_ON_WINDOWS)
    variables = os.environ | {
        "COMPLAINTS": str(complaints := tmp_path / "complaints"),
        "PYTHONPATH": f"{tmp_path / 'site'}{os.pathsep}{os.environ['PYTHONPATH']}",
        "PYTHONWARNDEFAULTENCODING": "1",
        **{"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"},
    }
    complaints.touch()
    subprocess.run([sys.executable, "-c", SWEEP], env=variables, check=True)
    assert complaints.read_text() == ""
    client = connect(f"sqlite:///{tmp_path}/new.db", f"sqlite:///{tmp_path}/new.db")
    assert runs(client, "café")[0].data.params == {"note": "日本"}
    assert scores(client) == [2]
    assert not list(Path("journals").iterdir())


def test_windows_gets_its_own_quotes_and_process_group(monkeypatch):
    folder = Path(r"C:\My Runs\journal")
    assert sync_command(folder) == r"rl-tracking sync 'C:\My Runs\journal'"
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        patch.setattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 512, raising=False)
        on_windows = sync_command(folder), own_process_group()
    assert on_windows == (r'rl-tracking sync "C:\My Runs\journal"', {"creationflags": 512})
