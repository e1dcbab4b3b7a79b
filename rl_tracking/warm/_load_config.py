"""`load_config`: the config of a version or of a trial's run, with its code.

Most trials have no version. So a run's config is that of its config.json, with the objects of a
version of its sweep. RLlib then gets it as a dict, just as it did from Tune.
"""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ray import cloudpickle

from rl_tracking import flavor
from rl_tracking.errors import ArgumentError, CheckpointError, NotFoundError
from rl_tracking.packing import Code, can_make_env, install, sources_in_use
from rl_tracking.registry import Version, resolve
from rl_tracking.results import evaluation_env, training_env
from rl_tracking.rllib import (
    CARRIER_KEY,
    INIT_HOOKS,
    OPTIONS_TAG,
    TYPES_TAG,
    WARM_START,
    as_list,
    has_additions,
    keep_additions,
    on_new_stack,
    seed_replay,
    types_in,
    without_loans,
)
from rl_tracking.store import CONFIG_FILE, KIND_TAG, Client, connect
from rl_tracking.utils.notices import warn
from rl_tracking.utils.secrets import variables_in
from rl_tracking.utils.text import cut_in_the_middle, listed
from rl_tracking.warm._hook import WITH_OPTIMIZER, WarmStart
from rl_tracking.warm._inheriting import lend_code
from rl_tracking.warm._parent import read_parent
from rl_tracking.warm._restoring import Restorer
from rl_tracking.warm._runs import (
    is_population_member,
    recorded,
    run_id_in,
    run_named,
    stored_config,
    trial_behind,
    trials_beside,
    versions_of_runs,
)
from rl_tracking.warm._source import Source
from rl_tracking.warm._templates import OLD_STACK, Template, algorithm_named, wrapped

if TYPE_CHECKING:
    from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
    from ray.tune import Checkpoint

_WARM_HOOK = re.compile(r"warm_start\(|.*\bwarm_start_done\b")
_ACTOR_CLASSES = ("algo_class", "env_runner_cls", "_learner_class")
_MOST_VERSIONS_TRIED = 10


class IncompleteConfigError(CheckpointError):
    """A run's config names what no stored file has."""


@dataclass(frozen=True)
class Stores:
    """Where versions are read, and the secrets that the user has for them."""

    tracking_uri: str | None
    registry_uri: str | None
    env_config: Mapping[Any, Any] | None = field(repr=False)

    def source(self, location: Any) -> Source:
        return Source(location, self.tracking_uri, self.registry_uri)

    def template(self, location: Any) -> Template:
        source = self.source(location)
        with source.opened(self.env_config) as (checkpoint, code):
            return Template.of_checkpoint(checkpoint, code, source.name)


def load_config(
    uri: "str | os.PathLike[str] | Checkpoint",
    *,
    env_config: Mapping[str, Any] | None = None,
    tracking_uri: str | None = None,
    registry_uri: str | None = None,
) -> "AlgorithmConfig":
    """The config that a version or a trial was trained with, ready to change, build and train.

    It brings the user's code that its sweep's versions carry. It has the original's seed, and
    starts as the original did: untrained, or from the parent of its warm start.

    Args:
        uri: A version such as `models:/NAME/Staging`, a trial's or a loop's run as `runs:/ID` or
            its bare id, or a checkpoint. Under PBT, a run gives the settings that it began with,
            and a version those that it had.
        env_config: Secrets that MLflow lacks come from here, or else from environment variables.
        tracking_uri: The MLflow store. By default MLflow's own.
        registry_uri: The model registry, if it is another store.
    """
    stores = Stores(tracking_uri, registry_uri, env_config)
    if run_id_in(uri):
        client = connect(tracking_uri, registry_uri)
        return config_of_run(client, run_named(client, uri), stores)
    if isinstance(uri, str) and uri.startswith("models:/"):
        client = connect(tracking_uri, registry_uri)
        version = resolve(client, uri)
        run = trial_behind(client, version)
        if run and not is_population_member(run):
            try:  # Training may have changed the checkpoint's, as a league's does.
                return config_of_run(client, run, stores, version)
            except IncompleteConfigError as error:
                warn(f"{error} So this is the config as {version.uri} was saved.")
            except ArgumentError:  # A function ran RLlib, and its trial's config is its own.
                pass
        uri = version.uri
    template = stores.template(uri)
    settings = dict(template.settings)
    return _built(settings, template, _take_warm_start(settings), stores, stores.source(uri).name)


def config_of_run(client: Client, run: Any, stores: Stores, version: Version | None = None) -> Any:
    """The config that a trial began with. `version` is one of its own, to be tried first."""
    name = f"The run {run.info.run_name!r}"
    stored = _rllib_config(client, run, name)
    is_of_tune = "warm_start(" in str(stored.get(INIT_HOOKS))
    parent = _take_warm_start(stored)
    if parent and parent.with_optimizer is None and is_of_tune and OPTIONS_TAG in run.data.tags:
        parent = _Parent(parent.uri, True)  # Else its text would say optimizer=False.
    failure: Exception | None = None
    for location, is_own in _places_of_objects(client, run, version):
        try:
            template = stores.template(location) if location else _defaults(run, stores, name)
            _require_algorithm(run, template, name)
            parent = _with_option(parent, _take_warm_start(template.settings))
            settings = _restored(run, stored, template, bool(location), is_own, name)
            _require_envs(settings, template.code, name)
        except (CheckpointError, NotFoundError) as error:
            failure = failure or error  # That of the closest version says the most.
            continue
        template.withheld.keys.extend((recorded(run, OPTIONS_TAG) or {}).get("secrets", ()))
        return _built(settings, template, parent, stores, name)
    assert failure
    raise failure


def _rllib_config(client: Client, run: Any, name: str) -> dict[str, Any]:
    """A trial's config.json, with its settings alone."""
    if run.data.tags.get(KIND_TAG) != "trial":
        raise ArgumentError(
            f"{name} is no trial that rl_tracking logged. Give the run of one trial or loop, or a "
            "version such as models:/NAME/Staging."
        )
    stored = stored_config(client, run)
    if stored is None:
        raise IncompleteConfigError(f"{name} has no {CONFIG_FILE}, so its settings are not known.")
    if not (on_new_stack(stored) and stored.get("enable_rl_module_and_learner", True)):
        raise CheckpointError(OLD_STACK.format(name))
    ours = (flavor.WITHHELD_KEYS, "class", "__trial_info__", "__stdout_file__", "__stderr_file__")
    return {key: value for key, value in without_loans(stored).items() if key not in ours}


def _places_of_objects(
    client: Client, run: Any, first: Version | None
) -> Iterator[tuple[str | None, bool]]:
    """Versions to try, each with whether it is the run's own; at last None, for the defaults."""
    if first:
        yield first.uri, True
        return
    algorithm, trials = run.data.tags.get("algorithm"), trials_beside(client, run)
    runs = {t.info.run_id: t for t in trials if t.data.tags.get("algorithm") == algorithm}

    def distance(version: Version) -> tuple[bool, bool, int]:
        other = runs[version.run_id].data.params
        differing = other.items() ^ run.data.params.items()
        is_other_env = other.get("env") != run.data.params.get("env")
        return version.run_id != run.info.run_id, is_other_env, len(differing)

    one_of_each = {each.run_id: each for each in versions_of_runs(client, list(runs))}
    for version in sorted(one_of_each.values(), key=distance)[:_MOST_VERSIONS_TRIED]:
        yield version.uri, version.run_id == run.info.run_id and not is_population_member(run)
    yield None, False


def _defaults(run: Any, stores: Stores, name: str) -> Template:
    trainable = run.data.tags.get("algorithm", "")
    algorithm = algorithm_named(trainable)
    if algorithm is None:
        raise CheckpointError(
            f"{name} trained {trainable!r}, which is no RLlib algorithm that Tune knows here, and "
            f"its sweep has no version. Only RLlib's have a config to load or rerun. "
            f"If it is one, call tune.register_trainable({trainable!r}, "
            "the_class) first."
        )
    return Template.of_defaults(algorithm, stores.env_config)


def _require_algorithm(run: Any, template: Template, name: str) -> None:
    """Raise if the trial was a function or a class that only used the checkpoint's algorithm."""
    trainable = run.data.tags.get("algorithm", "")
    is_same = trainable in (template.algorithm.__name__, "unknown") or algorithm_named(trainable)
    if not (is_same or OPTIONS_TAG in run.data.tags):
        raise ArgumentError(
            f"{name} trained your own {trainable!r}, which MLflow does not hold. load_config of "
            "one of its versions gives the config of the algorithm within."
        )


def _restored(
    run: Any,
    stored: dict[str, Any],
    template: Template,
    is_stored: bool,
    is_own: bool,
    name: str,
) -> dict[str, Any]:
    types = recorded(run, TYPES_TAG)
    if types is not None:
        types = (types_in(template.algorithm.get_default_config().to_dict()) or {}) | types
    searched = (recorded(run, "searched_params") or []) if is_stored and not is_own else []
    restorer = Restorer(template.settings, is_stored=is_stored, searched=searched, types=types)
    settings = restorer.restore(stored)
    if not restorer.lacking:
        return settings
    lacking = [
        f"{p.lstrip('_')} = {cut_in_the_middle(text, 80)}" for p, text in restorer.lacking.items()
    ]
    where = "no version of its sweep has" if is_stored else "its sweep has no version that has"
    raise IncompleteConfigError(
        f"{name} has {listed(lacking)}, which {CONFIG_FILE} only describes, and {where} it. Make a "
        "class or function of that name importable, or define it in this script; pass a secret in "
        "env_config. To have every trial's objects stored, train with keep_top_k=None."
    )


def _require_envs(settings: Mapping[str, Any], code: Code, name: str) -> None:
    for env, _ in (training_env(settings), evaluation_env(settings)):
        if isinstance(env, str) and not can_make_env(env, code.envs):
            raise CheckpointError(
                f"{name} has env = {env}, which is not registered here, and no version of its "
                f"sweep carries it. Register it first, as with tune.register_env({env!r}, ...)."
            )


@dataclass(frozen=True)
class _Parent:
    """What a config was warm-started from. Earlier releases did not record the option."""

    uri: str
    with_optimizer: bool | None


def _take_warm_start(settings: dict[str, Any]) -> _Parent | None:
    """Remove a warm start from a config or from its JSON, where it has already taken place."""

    def is_ours(hook: Any) -> bool:
        return bool(_WARM_HOOK.match(hook)) if isinstance(hook, str) else hasattr(hook, WARM_START)

    uri, hooks = settings.pop(WARM_START, None), as_list(settings.get(INIT_HOOKS))
    ours = next(filter(is_ours, hooks), None)
    if ours is None:
        return None
    settings[INIT_HOOKS] = [hook for hook in hooks if not is_ours(hook)]
    with_optimizer = getattr(ours, WITH_OPTIMIZER, None)
    if isinstance(ours, str) and ours.endswith("optimizer=False)"):
        with_optimizer = False
    return _Parent(uri, with_optimizer) if uri else None


def _with_option(parent: _Parent | None, versions: _Parent | None) -> _Parent | None:
    """A run's parent, with the option that only a version of its sweep tells."""
    if parent and versions and parent.with_optimizer is None:
        return _Parent(parent.uri, versions.with_optimizer)
    return parent


def _start_from(config: Any, parent: _Parent, stores: Stores, name: str) -> None:
    if parent.with_optimizer is None:
        warn(
            f"{name} does not say whether it took the optimiser of {parent.uri}, so this config "
            "does. If it did not, call warm_start(config, ..., optimizer=False)."
        )
    with_optimizer = parent.with_optimizer is not False
    try:
        source = stores.source(parent.uri).settled()
        with source.opened(stores.env_config) as (checkpoint, code):
            state = cloudpickle.dumps(read_parent(checkpoint, code, with_optimizer=with_optimizer))
    except NotFoundError as error:
        raise NotFoundError(
            f"{name} trained on from {parent.uri}, which is gone. {error}"
        ) from None
    hook = WarmStart(source, with_optimizer, state)
    config.callbacks(on_algorithm_init=[hook, *as_list(config.callbacks_on_algorithm_init)])
    setattr(config, WARM_START, source.name)


def _built(
    settings: dict[str, Any], template: Template, parent: _Parent | None, stores: Stores, name: str
) -> Any:
    code, withheld = template.code, template.withheld
    if withheld.places:
        parts = {"config": cloudpickle.dumps([settings, code.envs])}
        withheld.require(variables_in(parts | sources_in_use(code, to_train=True)))
    config = template.config_class().update_from_dict(settings)
    config.algo_class = template.algorithm
    if getattr(config, "replay_buffer_config", None):  # As tracking did for the original
        config.callbacks(on_algorithm_init=[*as_list(vars(config)[INIT_HOOKS]), seed_replay])
    if parent:
        _start_from(config, parent, stores, name)
        install(code)  # The parent's code may have taken its names.
    lend_code(config, code, to_train=True)
    _lend_to_actors(config)
    if withheld.keys:
        setattr(config, flavor.WITHHELD_KEYS, sorted(set(withheld.keys)))
    if has_additions(config):
        keep_additions(config)
    return config


def _lend_to_actors(config: Any) -> None:
    """Give the code to the classes that a new process unpickles before it has the config.

    A class's bases are unpickled in order, so the first installs what the second needs.
    """
    carrier = config.extra_python_environs_for_worker.get(CARRIER_KEY)
    for name in _ACTOR_CLASSES if carrier else ():
        cls = vars(config).get(name)
        if isinstance(cls, type) and not cls.__module__.startswith("ray."):
            lender = type("Lender", (), {CARRIER_KEY: carrier})
            setattr(config, name, wrapped(cls, (lender,)))
