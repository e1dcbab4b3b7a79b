"""Internal: events, their journal, and the sender that turns them into MLflow calls."""
