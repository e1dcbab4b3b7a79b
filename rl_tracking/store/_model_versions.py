"""Creating model versions, and finding them with the narrowest filter that the registry knows.

Every reply to a search is checked, and holds whole records of versions that are ready.
"""

from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any

from rl_tracking.store._client import Client, every_page
from rl_tracking.store._errors import (
    INVALID,
    ExistsError,
    ForbiddenError,
    MissingError,
    RejectedError,
    StoreError,
)
from rl_tracking.store._experiments import KEY_TAG
from rl_tracking.store._hosts import CannotRegisterError, Feature
from rl_tracking.store._logged_models import logged_model_id
from rl_tracking.utils.text import shortened

_ENV_TAG = "rl_tracking_env"
_UNFINISHED = ("PENDING_REGISTRATION", "FAILED_REGISTRATION")
_RUNS_PER_QUERY = 50
_AT_ONCE = 6


def ensure_model(client: Client, name: str, tags: Mapping[str, str] | None = None) -> bool:
    """Create a registered model, unless it exists. Says whether it is new.

    Creating comes before looking, because a look reads every version, and a server without a
    default permission forbids a look at a missing model.
    """
    if problem := client.why_no_model(name):
        raise problem
    try:
        client.create_registered_model(name, tags)
    except ExistsError:
        return False
    except StoreError:
        with suppress(StoreError):  # One may be allowed to add to a model, but not to make one.
            client.get_registered_model(name)
            return False
        raise
    return True


def claim_model(client: Client, name: str, env: str) -> bool:
    """Make a model for an env, and say whether no other env has made it first.

    Of processes that start together, only one can create it, so all get the same answer.
    """
    claim = shortened(env.strip(), 200)
    if ensure_model(client, name, {_ENV_TAG: claim}):
        return True
    with suppress(MissingError, ForbiddenError):  # Registering says what to do about those.
        return bool(client.get_registered_model(name).tags.get(_ENV_TAG, claim) == claim)
    return True


def create_model_version(
    client: Client, name: str, source: str, run_id: str | None, tags: Mapping[str, str]
) -> Any:
    """Make a version of files that MLflow already has, and return MLflow's record of it."""
    try:
        created = _create(client, name, source, run_id, tags)
    except ForbiddenError as error:
        if _is_anothers(client, name):
            raise CannotRegisterError(
                f"The model {name!r} belongs to someone else, and you may not see it. Ask for "
                "permission, or pass another model_name (--model-name).",
                *("--model-name", "NAME"),
            ) from error
        raise
    if KEY_TAG in tags and not client.supports(Feature.FILES_IN_PLACE):
        with suppress(StoreError):  # An earlier try's half is in nobody's way.
            for earlier in _unfinished_versions(client, name):
                if earlier.tags.get(KEY_TAG) == tags[KEY_TAG]:
                    client.delete_model_version(name, str(earlier.version))
    return created


def _is_anothers(client: Client, name: str) -> bool:
    try:
        client.get_registered_model(name)
    except StoreError as error:
        return isinstance(error, ForbiddenError)
    return False


def _create(
    client: Client, name: str, source: str, run_id: str | None, tags: Mapping[str, str]
) -> Any:
    """The logged model is named only to a server that insists, to check the source against it.

    Given the id, MLflow 3.1's file store copies the model's metrics into the version and cannot
    save it.
    """
    create = partial(client.create_model_version, name, source, run_id, tags)
    model_id = logged_model_id(source)
    if model_id and not client.wants_model_ids:
        try:
            return create()
        except RejectedError as error:
            if "Invalid model version source" not in str(error):
                raise
            client.wants_model_ids = True
    return create(model_id=model_id)


def _search(client: Client, query: str, limit: int | None = None) -> list[Any]:
    found = every_page(client.search_model_versions, query, max_results=limit or 1000)
    return list(islice(found, limit))


def _narrowly(
    client: Client, needs: Feature, query: str, limit: int | None = None
) -> list[Any] | None:
    """The versions for a query, or None if the registry lacks the filter that it needs."""
    if client.supports(needs):
        with client.attempting(needs):
            return _search(client, query, limit)
    return None


def _query(name: str, condition: str = "") -> str:
    # Filters cannot escape a quote, so an awkward name is matched in the reply instead.
    by_name = "" if set(name) & set("'\"\\") else f"name='{name}'"
    return " AND ".join(filter(None, (by_name, condition)))


def _of_model(
    client: Client, name: str, by_tag: str | None = None, limit: int | None = None
) -> list[Any]:
    """A model's versions as a search gives them. `by_tag` and `limit` apply where they can."""
    if problem := client.why_no_model(name):
        raise problem
    found = _narrowly(client, Feature.TAG_FILTERS, _query(name, by_tag), limit) if by_tag else None
    try:
        found = _search(client, _query(name)) if found is None else found
    except RejectedError as error:
        if client.note_refusal(Feature.REGISTRY, error):
            raise client.why_no_model(name) or error from error
        is_missing = isinstance(error, MissingError) or error.error_code == INVALID
        if not is_missing or client.host.is_plain:
            raise
        found = []  # Some hosts take a model that is yet to be made for an error.
    spelt = str.lower if client.host.registry.ignores_case else str
    return [each for each in found if spelt(each.name) == spelt(name)]


def _identity(version: Any) -> tuple[Any, ...]:
    return version.name, version.version, version.creation_timestamp


def _whole(client: Client, versions: Sequence[Any]) -> list[Any]:
    """The versions with their tags, which Unity Catalog's searches leave out."""

    def read(version: Any) -> Any:
        try:
            whole = client.get_model_version(version.name, str(version.version))
        except MissingError:
            return None
        client.tags_read[_identity(version)] = whole.tags
        return whole

    if not any(callable(each.tags) for each in versions):
        return list(versions)
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        return list(filter(None, pool.map(read, versions)))


def _ready(versions: Iterable[Any]) -> list[Any]:
    return [each for each in versions if each.status not in _UNFINISHED]


def versions_named(client: Client, name: str) -> list[Any]:
    return _whole(client, _ready(_of_model(client, name)))


def versions_tagged(
    client: Client, name: str, tag: str, value: str, *, is_fixed: bool
) -> list[Any]:
    """A model's versions with a tag of ours, whose value is hexadecimal.

    If the tag `is_fixed` from a version's creation on, no other version is read twice.
    """
    found = _ready(_of_model(client, name, f"tags.{tag} = '{value}'"))
    seen = client.tags_read if is_fixed else {}
    found = [each for each in found if seen.get(_identity(each), {tag: value}).get(tag) == value]
    return [each for each in _whole(client, found) if each.tags.get(tag) == value]


def newest_versions_with(client: Client, name: str, tag: str, count: int) -> list[Any]:
    """Of the versions that have a tag, the few that changed last."""
    found = _ready(_of_model(client, name, f"tags.{tag} != ''", count))
    found = [each for each in found if callable(each.tags) or tag in each.tags]
    found.sort(key=lambda each: each.last_updated_timestamp or 0, reverse=True)
    return [each for each in _whole(client, found[:count]) if tag in each.tags]


def _unfinished_versions(client: Client, name: str) -> list[Any]:
    """The versions whose files the host is still copying, or has failed to."""
    return _whole(client, [each for each in _of_model(client, name) if each.status in _UNFINISHED])


def versions_near(
    client: Client, name: str, number: int, source: str, run_id: str | None
) -> Iterable[Any]:
    """The versions, of any model, that may have the same files as this one. They may lack tags."""
    inside_run, by_run = "/".join(source.split("/")[-2:]), f"run_id = '{run_id}'"
    queries = {  # Each, with the narrower one for a registry that knows LIKE
        f"source_path = '{source}'": f"source_path LIKE '%{inside_run}%'",
        by_run: f"{by_run} AND source_path LIKE 'models:/%'",
        f"source_path = 'models:/{name}/{number}'": None,
    }
    for query, narrower in queries.items():
        found = _narrowly(client, Feature.LIKE_FILTERS, narrower) if narrower else None
        found = _narrowly(client, Feature.SOURCE_FILTERS, query) if found is None else found
        if found is None:
            yield from _of_model(client, name)
            return
        yield from found


def models_of_runs(client: Client, run_ids: Sequence[str]) -> set[str]:
    """The names of the models that have a version from one of these runs."""
    found: list[Any] = []
    for start in range(0, len(run_ids), _RUNS_PER_QUERY):
        listed = ", ".join(f"'{run_id}'" for run_id in run_ids[start : start + _RUNS_PER_QUERY])
        some = _narrowly(client, Feature.SOURCE_FILTERS, f"run_id IN ({listed})")
        if some is None:
            found = _of_every_model(client)
            break
        found += some
    wanted = set(run_ids)
    return {each.name for each in found if each.run_id in wanted}


def _of_every_model(client: Client) -> list[Any]:
    if client.supports(Feature.REGISTRY):
        with client.attempting(Feature.REGISTRY), ThreadPoolExecutor(_AT_ONCE) as pool:
            queries = {_query(each.name) for each in every_page(client.search_registered_models)}
            pages = pool.map(lambda query: _search(client, query), queries)
            return [version for page in pages for version in page]
    return []
