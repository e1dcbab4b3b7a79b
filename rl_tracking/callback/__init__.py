"""The adapter from Tune to the tracker."""

from rl_tracking.callback._callback import MLflowRLCallback

__all__ = ["MLflowRLCallback"]
