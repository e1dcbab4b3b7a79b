"""Commands for the user to paste into a shell."""

import shlex
import subprocess
import sys
from pathlib import Path


def sync_command(folder: Path) -> str:
    join = subprocess.list2cmdline if sys.platform == "win32" else shlex.join
    return join(["rl-tracking", "sync", str(folder)])
