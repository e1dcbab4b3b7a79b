"""Commands for the user to paste into a shell."""

import shlex
import subprocess
import sys
from pathlib import Path


def shell_command(*arguments: str) -> str:
    join = subprocess.list2cmdline if sys.platform == "win32" else shlex.join
    return join(["rl-tracking", *arguments])


def sync_command(folder: Path, *flags: str) -> str:
    return shell_command("sync", str(folder), *flags)
