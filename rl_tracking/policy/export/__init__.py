"""A policy as one ONNX graph, and the check of its actions. Importing it needs the onnx extra."""

from rl_tracking.policy.export._check import Check, NotPlayedError, sampled_env
from rl_tracking.policy.export._draft import Draft, choose_seat
from rl_tracking.policy.export._guard import for_mlflow

__all__ = ["Check", "Draft", "NotPlayedError", "choose_seat", "for_mlflow", "sampled_env"]
