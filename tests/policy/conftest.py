from tests.support.acting_cases import recorded, trained  # noqa: F401
from tests.support.acting_checkpoints import players  # noqa: F401
