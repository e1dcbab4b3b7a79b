"""`warm_start`: make a config train on from a registered version."""

import os
from typing import TYPE_CHECKING, Annotated, TypeVar

from pydantic import StrictBool
from ray import cloudpickle
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig

from rl_tracking import flavor
from rl_tracking.packing.withholding import variables_in
from rl_tracking.policy import read_settings
from rl_tracking.rllib import WARM_START, as_list, keep_additions, require_editable
from rl_tracking.utils.notices import say
from rl_tracking.utils.validation import checked
from rl_tracking.warm._changes import carried, changes
from rl_tracking.warm._hook import WarmStart
from rl_tracking.warm._inheriting import env_parts, inherit
from rl_tracking.warm._lending import lend_code
from rl_tracking.warm._parent import read_parent
from rl_tracking.warm._source import Source

if TYPE_CHECKING:
    from ray.tune import Checkpoint

Config = TypeVar("Config", bound=AlgorithmConfig)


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

    Like RLlib's own setters, it changes `config` and returns it.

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
    others = [
        each
        for each in as_list(config.callbacks_on_algorithm_init)
        if not hasattr(each, WARM_START)
    ]
    config.callbacks(
        on_algorithm_init=[WarmStart(source, optimizer, cloudpickle.dumps(parent)), *others]
    )
    setattr(config, WARM_START, source.name)
    if withheld.keys:
        setattr(config, flavor.WITHHELD_KEYS, withheld.keys)
    keep_additions(config)
    learned = [each for network in parent.networks.values() for each in network.learned]
    changed = changes(config, settings, [e.setting for e in learned if e.goes_on_in(config)])
    unset = f" It gives what the config left unset: {', '.join(taken)}." if taken else ""
    differs = f" This config differs from it: {', '.join(changed)}." if changed else ""
    numbers = ", ".join(carried(config, parent))
    goes_on = f" It goes on from what it has learned: {numbers}." if numbers else ""
    say(f"New trials start from {source.name}.{unset}{goes_on}{differs}")
    return config
