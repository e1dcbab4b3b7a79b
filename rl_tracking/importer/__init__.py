"""Internal: existing Tune folders, replayed through the tracker."""
