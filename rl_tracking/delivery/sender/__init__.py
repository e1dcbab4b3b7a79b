"""The MLflow calls that a journal's events become."""
