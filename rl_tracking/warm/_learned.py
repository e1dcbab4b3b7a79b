"""Numbers that a learner adapts beside its weights, such as SAC's temperature.

RLlib does not save them. A checkpoint has them only as the last values of their metrics.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class _Kind:
    metric: str
    variables: str  # The learner's attribute, with a tensor for each module
    stored_as: Callable[[float], float] = float


# By the setting that has the initial value
_KINDS = {
    "initial_alpha": _Kind("alpha_value", "curr_log_alpha", math.log),
    "kl_coeff": _Kind("curr_kl_coeff", "curr_kl_coeffs_per_module"),
    "moving_average_sqd_adv_norm_start": _Kind(
        "moving_avg_sqd_adv_norm", "moving_avg_sqd_adv_norms_per_module"
    ),
}


@dataclass(frozen=True)
class Learned:
    """One such number of one module: the setting that it started from, and where it has got to."""

    setting: str
    initial: float
    last: float

    def replaces(self, config: Any) -> set[float]:
        """The values of the setting that ask for no new start: RLlib's default and the parent's."""
        default = vars(type(config)()).get(self.setting)
        return set() if default is None else {default, self.initial}

    def goes_on_in(self, config: Any) -> bool:
        return any(getattr(config, self.setting) == each for each in self.replaces(config))


def read_learned(
    algorithm_state: Mapping[str, Any], settings: Mapping[str, Any], module_id: str
) -> list[Learned]:
    metrics = algorithm_state.get("metrics_logger", {}).get("stats", {})
    overrides = (settings.get("algorithm_config_overrides_per_module") or {}).get(module_id, {})
    learned = []
    for setting, kind in _KINDS.items():
        stats = metrics.get(f"learners--{module_id}--{kind.metric}", {})
        logged = [*(stats.get("latest_merged") or ()), *stats.get("values", ())]
        # From 0, none of them could ever grow again.
        usable = [float(value) for value in logged if 0 < value < math.inf]
        if usable and setting in settings:
            learned.append(Learned(setting, overrides.get(setting, settings[setting]), usable[-1]))
    return learned


def set_learned(learner: Any, module_id: str, learned: Learned) -> None:
    kind = _KINDS[learned.setting]
    variables = getattr(learner, kind.variables, None)
    if variables is None or not learned.goes_on_in(learner.config.get_config_for_module(module_id)):
        return
    tensor = variables[module_id]  # An optimiser may hold it, so it stays the same object.
    tensor.data = tensor.data.float().fill_(kind.stored_as(learned.last))
