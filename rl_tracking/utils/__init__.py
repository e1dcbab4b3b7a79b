"""Internal: small utilities that know nothing of RL or MLflow."""
