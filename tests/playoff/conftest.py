from tests.support.acting_checkpoints import players  # noqa: F401
