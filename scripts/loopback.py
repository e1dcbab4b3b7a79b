"""Run a command with Ray and MLflow kept on 127.0.0.1 and their telemetry off.

Usage: python scripts/loopback.py COMMAND [ARGUMENT ...]
"""

import os
import sys
from pathlib import Path


def confine() -> None:
    """Set the environment of this process and of those that it starts."""
    # Even with usage stats off, a starting Ray asks the cloud metadata addresses where it runs,
    # unless it finds a cluster config in the home folder. So it gets a home that has one.
    home = Path(sys.prefix) / "loopback-home"
    home.mkdir(exist_ok=True)
    cluster_config = home / "ray_bootstrap_config.yaml"
    if not cluster_config.exists():
        cluster_config.write_text("max_workers: 0\n")
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Else each of Ray's workers compiles torch.
    os.environ.update(
        HOME=str(home),
        AWS_EC2_METADATA_DISABLED="true",
        MLFLOW_DISABLE_TELEMETRY="true",
        MLFLOW_MODEL_CATALOG_URI="",
        ORT_DISABLE_TELEMETRY="1",
        RAY_ADDRESS="local",  # Never join a cluster that another test, or the user, has running.
        RAY_USAGE_STATS_ENABLED="0",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # Despite its name, it binds 127.0.0.1 everywhere.
        SDL_AUDIODRIVER="dummy",
        SDL_VIDEODRIVER="dummy",
        PATH=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    )


if __name__ == "__main__":
    confine()
    os.execvp(sys.argv[1], sys.argv[1:])
