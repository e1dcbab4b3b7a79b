"""An RLlib checkpoint's module and connector pipelines, turned into actions.

Importing this package is cheap: Ray and torch are imported when a checkpoint is loaded.
"""

from rl_tracking.policy._policy import Policy, load_policy

__all__ = ["Policy", "load_policy"]
