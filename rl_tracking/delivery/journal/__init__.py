"""The events that wait on disk for MLflow."""
