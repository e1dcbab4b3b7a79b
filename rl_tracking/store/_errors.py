"""What the codes of MLflow's errors mean."""

import re

_UNSUPPORTED = (
    "BAD_REQUEST",
    "ENDPOINT_NOT_FOUND",
    "FEATURE_DISABLED",
    "INVALID_PARAMETER_VALUE",
    "NOT_FOUND",
    "NOT_IMPLEMENTED",
    "RESOURCE_DOES_NOT_EXIST",
)
CREDENTIALS = (
    "Check the credentials (MLFLOW_TRACKING_TOKEN, or MLFLOW_TRACKING_USERNAME and "
    "MLFLOW_TRACKING_PASSWORD) and what they allow."
)
_REFUSAL = re.compile(r"^(UNAUTHENTICATED|PERMISSION_DENIED)\b|error code 40[13] != 200")


def error_code(error: BaseException) -> str | None:
    return getattr(error, "error_code", None)


def is_unsupported(error: BaseException) -> bool:
    """Whether the registry says that it has no such thing, or no such feature."""
    return error_code(error) in _UNSUPPORTED


def refuses_credentials(error: BaseException) -> bool:
    """Whether the server's answer was 401 or 403."""
    return bool(_REFUSAL.search(str(error)))
