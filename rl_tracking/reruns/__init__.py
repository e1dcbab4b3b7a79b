"""Training a configuration again on new seeds, into the experiment of its original."""

from rl_tracking.reruns._rerun import rerun

__all__ = ["rerun"]
