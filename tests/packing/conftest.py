from tests.support.projects import project, projects  # noqa: F401
