"""Which settings of the algorithm a new run has otherwise than its parent."""

from collections.abc import Collection, Mapping
from inspect import signature
from numbers import Real
from typing import Any

from rl_tracking.results import PlainConfig, leaves, param_text
from rl_tracking.rllib import without_shaping
from rl_tracking.utils.secrets import fitting
from rl_tracking.utils.text import shortened
from rl_tracking.warm._parent import Parent

# They decide what is learned too, but `training(...)` does not set them.
_OTHERS = (
    *("env_config", "clip_rewards", "normalize_actions", "clip_actions", "explore"),
    *("batch_mode", "rollout_fragment_length", "count_steps_by", "policies_to_train"),
    "algorithm_config_overrides_per_module",
)
_ADDED_BY_RLLIB = "replay_buffer_config/metrics_num_episodes_for_smoothing"
_LONGEST_VALUE = 80


def changes(config: Any, parent: Mapping[str, Any], ignored: Collection[str]) -> list[str]:
    """A phrase for each setting that both have, with different values. Secrets are masked."""
    own = vars(config)
    names = [name for name in _names(config) if name in own and name in parent]
    ours, theirs = (_texts(each, [n for n in names if n not in ignored]) for each in (own, parent))
    phrases = []
    for name in ours | theirs:
        now, before = (each.get(name, "None") for each in (ours, theirs))
        # Where the parent lacks a secret, any text may stand.
        is_same = fitting(before, now) if name in ours else now == before
        if not is_same and name != _ADDED_BY_RLLIB:
            now, before = (shortened(each, _LONGEST_VALUE) for each in (now, before))
            # An env's settings may hold a secret that does not look like one.
            is_private = name.startswith("env_config")
            phrases.append(name if is_private else f"{name}={now} (was {before})")
    return phrases


def carried(config: Any, parent: Parent) -> list[str]:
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
            if old := " or ".join(f"{each:g}" for each in sorted(replaced)):
                phrases.append(f"{learned.setting}={learned.last:.3g}{where} (in place of {old})")
    return phrases


def _names(config: Any) -> list[str]:
    """The keywords of `training`, as they are or as RLlib may store them, and the others."""
    setters = [vars(cls)["training"] for cls in type(config).__mro__ if "training" in vars(cls)]
    keywords = [name for setter in reversed(setters) for name in signature(setter).parameters]
    # `model` is the old API stack's, and the connector is compared in its two parts.
    keywords = [name for name in keywords if name not in ("model", "learner_connector")]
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
