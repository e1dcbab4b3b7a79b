"""Episodes with several agents: who takes which seat, and matches between checkpoints."""
