"""Tags that say which code made a run."""

import getpass
import platform
import subprocess
import sys
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from rl_tracking import __version__
from rl_tracking._text import storable


def provenance() -> dict[str, str]:
    tags = {"python_version": platform.python_version(), "rl_tracking_version": __version__}
    for package in ("ray", "mlflow", "torch", "gymnasium", "numpy"):
        with suppress(metadata.PackageNotFoundError):
            tags[f"{package}_version"] = metadata.version(package)
    with suppress(ImportError, KeyError, OSError):
        tags["mlflow.user"] = getpass.getuser()
    script = Path(getattr(sys.modules.get("__main__"), "__file__", None) or "")
    if script.name:
        tags |= {"mlflow.source.name": storable(script.name), "mlflow.source.type": "LOCAL"}
    # A launcher in site-packages says nothing about the user's code; the working folder does.
    folder = Path.cwd() if "site-packages" in script.parts else script.absolute().parent
    if commit := _git(folder if script.name else Path.cwd(), "rev-parse", "HEAD"):
        tags["git_commit"] = tags["mlflow.source.git.commit"] = commit
    return tags


def _git(folder: Path, *arguments: str) -> str | None:
    try:
        done = subprocess.run(
            ["git", *arguments], cwd=folder, capture_output=True, timeout=5, check=True
        )
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.decode().strip()
