"""Internal: existing Tune folders, replayed through the tracker."""

from rl_tracking.importer._folders import find_experiments
from rl_tracking.importer._importing import import_experiment

__all__ = ["find_experiments", "import_experiment"]
