"""Making a checkpoint's env as RLlib does, and playing episodes in it."""
