"""Which checkpoints become versions, and with which score."""
