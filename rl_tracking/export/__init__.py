"""Internal: a policy as one checked ONNX file."""

from rl_tracking.export._exporting import export_policy

__all__ = ["export_policy"]
