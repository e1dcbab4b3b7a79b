"""The package's exceptions."""


class RLTrackingError(Exception):
    """The root of every error that this package raises on purpose."""


class ArgumentError(RLTrackingError, ValueError):
    """An argument is wrong. The message names the fix."""


class NotFoundError(RLTrackingError, LookupError):
    """A model, stage, version, experiment or path does not exist."""


class CheckpointError(RLTrackingError):
    """A checkpoint is damaged, needs code that is missing, or cannot act."""


class FormatError(RLTrackingError):
    """A stored file is unreadable, or was written by a newer release."""
