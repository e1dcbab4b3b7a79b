"""Internal: existing Tune folders, replayed through the tracker."""

from rl_tracking.importer._experiment import import_experiment
from rl_tracking.importer._search import LeftOut, find_experiments

__all__ = ["LeftOut", "find_experiments", "import_experiment"]
