from tests.support.acting_cases import recorded  # noqa: F401
from tests.support.acting_checkpoints import players  # noqa: F401
from tests.support.projects import project, projects  # noqa: F401
