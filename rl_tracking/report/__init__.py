"""Internal: MLflow data as curves, pictures and one HTML page."""

from typing import Any


def illustrate(client: Any, run_id: str, subject: str) -> None:
    """Draw a run's pictures from what it holds, and log them on it."""
    # Every sender imports this module, and matplotlib takes half a second.
    from rl_tracking.report import _pictures

    {"actions": _pictures.log_actions, "sweep": _pictures.log_sweep}[subject](client, run_id)
