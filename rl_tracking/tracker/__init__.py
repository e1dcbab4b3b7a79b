"""Internal: decides what to record. Runs, scores and the top k become events."""
