"""Internal: pure functions from results and configs to metrics, params and scores."""
