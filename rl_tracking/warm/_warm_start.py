"""`warm_start`: make a config train on from a registered version, and say what that changes."""

import os
from collections.abc import Mapping
from numbers import Real
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import StrictBool
from ray import cloudpickle

from rl_tracking import flavor
from rl_tracking.policy import read_settings
from rl_tracking.results import SET_BY_RLLIB, PlainConfig, leaves, param_text, training_keywords
from rl_tracking.rllib import (
    WARM_START,
    Config,
    as_list,
    keep_additions,
    require_editable,
    without_shaping,
)
from rl_tracking.utils.notices import say
from rl_tracking.utils.secrets import fitting, variables_in
from rl_tracking.utils.text import shortened
from rl_tracking.utils.validation import checked
from rl_tracking.warm._hook import WarmStart
from rl_tracking.warm._inheriting import env_parts, inherit, lend_code
from rl_tracking.warm._parent import Parent, read_parent
from rl_tracking.warm._source import Source

if TYPE_CHECKING:
    from ray.tune import Checkpoint

# These settings decide what is learned too, but `training(...)` does not set them.
_OTHERS = (
    *("env_config", "clip_rewards", "normalize_actions", "clip_actions", "explore"),
    *("batch_mode", "rollout_fragment_length", "count_steps_by", "policies_to_train"),
    "algorithm_config_overrides_per_module",
)
_LONGEST_VALUE = 80


def warm_start(
    config: Config,
    uri: "str | os.PathLike[str] | Checkpoint",
    *,
    optimizer: bool = True,
    tracking_uri: str | None = None,
    registry_uri: str | None = None,
) -> Config:
    """Have every algorithm that is built of `config` start from a stored version's state.

    It takes the weights, the filter statistics, the optimiser's state and learned coefficients
    such as SAC's temperature. Hyperparameters and resources are `config`'s, and one line names the
    hyperparameters that differ. Counters start at zero. The env, the network, the connectors and
    the scaling of actions are the version's wherever `config` leaves them unset. Secrets that the
    version lacks come from `config`'s `env_config`, or else from environment variables.

    Like RLlib's own setters, it changes `config` and returns it. A function trainable's run gets
    the tag `warm_start_from` only with its first registered checkpoint.

    Args:
        config: An RLlib config on the new API stack, for `build_algo()` or for a Tuner.
        uri: Such as `models:/NAME/Staging`, or anything else that `load_model` takes. A stage is
            looked up now, and its version is never pruned.
        optimizer: False starts with a new optimiser.
        tracking_uri: The MLflow store. By default MLflow's own.
        registry_uri: The model registry, if it is another store.
    """
    require_editable(config, "warm_start")
    checked("optimizer", optimizer, Annotated[StrictBool, "give True or False"])
    flavor.require_permission()
    source = Source(uri, tracking_uri, registry_uri).settled()
    with source.opened(config.env_config) as (checkpoint, code):
        parent = read_parent(checkpoint, code, with_optimizer=optimizer)
        settings = read_settings(checkpoint)
        withheld = flavor.Withheld.of(checkpoint)
        if withheld.places:
            withheld.require(variables_in(env_parts(config, settings, code)))
        taken = inherit(config, settings, looks_back=parent.looks_back)
    lend_code(config, code)
    hook = WarmStart(source, optimizer, cloudpickle.dumps(parent))
    hooks = as_list(config.callbacks_on_algorithm_init)
    config.callbacks(on_algorithm_init=[hook, *(h for h in hooks if not hasattr(h, WARM_START))])
    setattr(config, WARM_START, source.name)
    if withheld.keys:
        setattr(config, flavor.WITHHELD_KEYS, withheld.keys)
    keep_additions(config)
    phrases = {
        "It gives what the config left unset": taken,
        "It goes on from what it has learned": _carried(config, parent),
        "This config differs from it": _changes(config, settings, parent),
    }
    sentences = [f"{opening}: {', '.join(each)}." for opening, each in phrases.items() if each]
    say(" ".join([f"New trials start from {source.name}.", *sentences]))
    return config


def _changes(config: Any, settings: Mapping[str, Any], parent: Parent) -> list[str]:
    """A phrase for each setting that both have, with different values. Secrets are masked."""
    learned = [each for network in parent.networks.values() for each in network.learned]
    carried = {each.setting for each in learned if each.goes_on_in(config)}
    comparable = (vars(config).keys() & settings.keys()) - carried
    names = [name for name in _names(config) if name in comparable]
    ours, theirs = _texts(vars(config), names), _texts(settings, names)
    phrases = []
    for name in ours | theirs:
        now, before = (each.get(name, "None") for each in (ours, theirs))
        # Where the parent lacks a secret, any text may stand.
        is_same = fitting(before, now) if name in ours else now == before
        if not is_same and name not in SET_BY_RLLIB:
            now, before = (shortened(each, _LONGEST_VALUE) for each in (now, before))
            # An env's settings may hold a secret that does not look like one.
            is_private = name.startswith("env_config")
            phrases.append(name if is_private else f"{name}={now} (was {before})")
    return phrases


def _carried(config: Any, parent: Parent) -> list[str]:
    """A phrase for each learned number that takes the place of the config's own value."""
    phrases = []
    for module in (name for name in parent.networks if name in config.policies):
        # `get_config_for_module` would cache a copy, which later setters do not reach.
        own = vars(config) | config.algorithm_config_overrides_per_module.get(module, {})
        where = f" for {module!r}" if config.is_multi_agent else ""
        for learned in parent.networks[module].learned:
            replaced, value = learned.replaces(config), own.get(learned.setting)
            if isinstance(value, Real):  # Else it is searched, and a trial may get any.
                replaced &= {value}
            if replaced:
                old = " or ".join(f"{each:g}" for each in sorted(replaced))
                phrases.append(f"{learned.setting}={learned.last:.3g}{where} (in place of {old})")
    return phrases


def _names(config: Any) -> list[str]:
    """The keywords of `training`, as they are or as RLlib may store them, and the others."""
    # `model` is the old API stack's, and the connector is compared in its two parts.
    keywords = [
        name for name in training_keywords(config) if name not in ("model", "learner_connector")
    ]
    return [*(prefix + name for name in keywords for prefix in ("", "_")), *_OTHERS]


def _texts(settings: Mapping[str, Any], names: list[str]) -> dict[str, str]:
    chosen = {name.lstrip("_"): settings[name] for name in names}
    connector = settings.get("_learner_connector")
    chosen["learner_connector"] = without_shaping(connector)
    chosen["shaping"] = None if connector is chosen["learner_connector"] else repr(connector)
    for name, value in chosen.items():
        if isinstance(value, dict) and "grid_search" in value:
            chosen[name] = f"grid_search({param_text(PlainConfig(value).data['grid_search'])})"
    values = leaves(PlainConfig(chosen).data)
    return {name: param_text(value) for name, value in values if value != {}}
