"""What the errors of MLflow and its hosts mean."""

import re

_NO_ROUTE = ("ENDPOINT_NOT_FOUND", "FEATURE_DISABLED", "NOT_IMPLEMENTED")
_NO_ROUTE_TEXT = re.compile(
    r"'error': '404 Not Found'"  # GitLab's answer has no code.
    r"|< 404 (?i:Not Found)"  # Nor has a plain page, once Databricks' client has read it.
    r"|Method '\w+' is unsupported for models"  # MLflow's clients for Databricks
)
_MISSING = ("INVALID_PARAMETER_VALUE", "NOT_FOUND", "RESOURCE_DOES_NOT_EXIST")
CREDENTIALS = (
    "Check the credentials (MLFLOW_TRACKING_TOKEN, or MLFLOW_TRACKING_USERNAME and "
    "MLFLOW_TRACKING_PASSWORD, or those of your cloud) and what they allow."
)
UNKNOWN_HOST = "Invalid Host header"  # With a 403, from `mlflow server`
ALLOW_THE_HOST = (
    "The server does not know the name by which you reach it. Start `mlflow server` with "
    "`--allowed-hosts HOST:PORT`, as they stand in your tracking URI."
)
_REFUSAL = re.compile(r"^(UNAUTHENTICATED|PERMISSION_DENIED)\b|error code 40[13] != 200")
_CONFLICT = re.compile(r"Resource Conflict|\b409 Client Error")
_QUOTA_CODES = ("QUOTA_EXCEEDED", "RESOURCE_EXHAUSTED", "RESOURCE_LIMIT_EXCEEDED")
_OF_A_RUN = re.compile(r"(?i)(?<= )(?:metric|param(?:eter)?|tag|step|run)s?\b(?!/)")
_OF_A_LIMIT = re.compile(r"(?i) (?:quota|limit|maximum|exceed)")
_OF_A_RATE = re.compile(r"(?i)\brate\b|requests|per (?:second|minute)")


def error_code(error: BaseException) -> str | None:
    return getattr(error, "error_code", None)


def is_missing(error: BaseException) -> bool:
    """Whether the store says that it has nothing of this name or number."""
    return error_code(error) in _MISSING


def lacks_the_route(error: BaseException) -> bool:
    """Whether the store does not know the request at all."""
    return (
        isinstance(error, NotImplementedError)
        or error_code(error) in _NO_ROUTE
        or bool(_NO_ROUTE_TEXT.search(str(error)))
    )


def is_unsupported(error: BaseException) -> bool:
    """Whether the registry says that it has no such thing, or no such feature."""
    return is_missing(error) or lacks_the_route(error) or error_code(error) == "BAD_REQUEST"


def refuses_credentials(error: BaseException) -> bool:
    """Whether the server's answer was 401 or 403."""
    return bool(_REFUSAL.search(str(error)))


def is_forbidden(error: BaseException) -> bool:
    """Whether the answer was 403. Without a default permission, a missing model gets that too."""
    return error_code(error) == "PERMISSION_DENIED"


def is_conflict(error: BaseException) -> bool:
    """Whether a file is there already, and cannot be replaced. Azure ML raises a bare Exception."""
    return bool(_CONFLICT.search(str(error)))


def quota_error(error: BaseException | None) -> BaseException | None:
    """The error, or its cause, that says a run or an experiment is full.

    That may come as 429, which Databricks' client retries until it times out. No waiting cures it.
    """
    for _ in range(5):
        if error is None:
            break
        text, is_limit = str(error), error_code(error) in _QUOTA_CODES
        is_full = _OF_A_RUN.search(text) and _OF_A_LIMIT.search(text)
        if is_limit and is_full and not _OF_A_RATE.search(text):
            return error
        error = error.__cause__
    return None
