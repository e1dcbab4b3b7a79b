"""What a store can do. Hosts differ, so callers ask for a feature and never for a host."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from rl_tracking.store._errors import error_code, is_unsupported

if TYPE_CHECKING:
    from mlflow import MlflowClient

# Other codes also mean "no such name". A proxy gives these too, while it restarts.
_NO_SUCH_FEATURE = ("ENDPOINT_NOT_FOUND", "FEATURE_DISABLED", "NOT_IMPLEMENTED")
_REMEMBER_S = 600


class Feature(Enum):
    """Something that some MLflow stores have, and others lack."""

    ALIASES = "aliases"
    STAGES = "legacy stages"
    LOGGED_MODELS = "logged models"
    RUN_OUTPUTS = "a run's list of its logged models"
    TAG_FILTERS = "searching versions by tag"
    LIKE_FILTERS = "searching versions by a part of their source"
    DELETION = "deleting artifacts"
    ARTIFACT_LINKS = "pictures and links in a description"


_FILTERS = (Feature.TAG_FILTERS, Feature.LIKE_FILTERS)
_lacking: "WeakKeyDictionary[MlflowClient, dict[Feature, float]]" = WeakKeyDictionary()


def supports(client: "MlflowClient", feature: Feature) -> bool:
    """Whether the store has a feature, which it is taken to have until it refuses it."""
    if feature is Feature.ARTIFACT_LINKS:
        return not client.tracking_uri.startswith(("databricks", "azureml"))
    return time.monotonic() >= _lacking.get(client, {}).get(feature, 0)


def note_refusal(client: "MlflowClient", feature: Feature, error: Exception) -> bool:
    """Whether the error says that the store lacks the feature. If so, `supports` knows it too."""
    is_lacking = (
        isinstance(error, NotImplementedError)
        or error_code(error) in _NO_SUCH_FEATURE
        or (feature in _FILTERS and error_code(error) == "INVALID_PARAMETER_VALUE")
        or (feature is Feature.STAGES and "Unity Catalog" in str(error))
    )
    if is_lacking:
        _lacking.setdefault(client, {})[feature] = time.monotonic() + _REMEMBER_S
    return is_lacking


@contextmanager
def attempting(client: "MlflowClient", feature: Feature) -> Iterator[None]:
    """End the block quietly if the store lacks the feature, or the thing that was asked for."""
    try:
        yield
    except Exception as error:
        # A database's troubles come as BAD_REQUEST, and a wider search would not cure them.
        is_trouble = feature in _FILTERS and error_code(error) == "BAD_REQUEST"
        if not note_refusal(client, feature, error) and (is_trouble or not is_unsupported(error)):
            raise
