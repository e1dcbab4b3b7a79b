"""Trials, curves and versions, read from MLflow."""
