"""Leaderboards and ratings: their rows, their look, and their way into MLflow."""
