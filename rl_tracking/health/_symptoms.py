"""Signs in one module's statistics. Healthy runs show them too, so they only explain a bad score.

Each rule gives what was seen, its likely cause and what to try, or None. benchmarks/health.py
scores them, and shows that their advice works.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from rl_tracking.health._history import RUN, TRAINING, History, Series, Settings
from rl_tracking.health._wording import amount

_USUAL_LR = 0.0003
_HIGH_LR, _LOW_LR = 0.01, 5e-6  # Adam moves each weight by about lr, whatever the gradient.
_RATES = ("lr", "actor_lr", "critic_lr")
_HIGH_KL, _LOW_KL = 0.1, 1e-6
_LARGE_OBSERVATION, _SMALL_OBSERVATION = 50, 0.005
_LARGE_REWARD = 100


@dataclass(frozen=True)
class Module:
    """What the rules see of one module that learns."""

    own: dict[str, Series]
    history: History
    settings: Settings

    def now(self, name: str) -> float:
        """NaN if it is not measured, so that no comparison holds."""
        return self.own[name].now if name in self.own else math.nan

    @property
    def rates(self) -> dict[str, float]:
        """The highest that each learning rate has been, by its setting."""
        logged = {name: self.own[name].highest for name in _RATES if name in self.own}
        return logged or {"lr": self.settings.number("lr", math.nan)}

    @property
    def rewards(self) -> tuple[float, float]:
        """The lowest and the highest of any step. Unmeasured, a whole return may be one reward."""
        run = self.history.of(RUN)
        if "shaped" in run:  # The learner gets others.
            return math.nan, math.nan
        if "reward_min" in run and "reward_max" in run:
            return run["reward_min"].lowest, run["reward_max"].highest
        return self.returns

    @property
    def returns(self) -> tuple[float, float]:
        curve = self.history.curves.get(TRAINING)
        if curve is None or curve.lowest is None or curve.highest is None:
            return math.nan, math.nan
        return curve.lowest, curve.highest


def _usual(rates: list[str]) -> str:
    return " and ".join(f"{name}={_USUAL_LR}" for name in rates)


def observation_scale(module: Module) -> str | None:
    series = module.own.get("observation") or module.history.of(RUN).get("observation")
    if series is None:
        return None
    # Those of a policy that has run away are an effect, so the first ones count too.
    if min(series.first, series.now) > _LARGE_OBSERVATION:
        seen = f"reach {amount(series.now)}, which saturates the network"
    elif 0 < series.highest < _SMALL_OBSERVATION:
        seen = f"stay below {amount(series.highest)}, so the network cannot tell them apart"
    else:
        return None
    by_agent = "multi_agent=True" if "observation" in module.own else ""
    return (
        f"Observations {seen}. Scale them to about 1 in the env, or try adding "
        f"ray.rllib.connectors.env_to_module.MeanStdFilter({by_agent}) as the last of the "
        "connectors in config.env_runners(env_to_module_connector=...)."
    )


def large_updates(module: Module) -> str | None:
    lr, kl = max(module.rates.values()), module.now("kl")
    moved = f"An update moves the policy by a KL of {amount(kl)}, where about 0.01 is usual"
    if high := [name for name, rate in module.rates.items() if rate >= _HIGH_LR]:
        seen = f"{moved}, at an lr of {lr:g}" if kl > _HIGH_KL else f"The {high[0]} reaches {lr:g}"
        return f"{seen}. Such steps overshoot. Try {_usual(high)}."
    if kl > _HIGH_KL:
        advice = _usual(["lr"]) if lr > 2 * _USUAL_LR else "a third of the lr, or of num_epochs"
        return f"{moved}. Such steps overshoot. Try {advice}."
    largest = max(map(abs, module.rewards))
    is_measured = "reward_max" in module.history.of(RUN)
    is_measured = is_measured and str(module.settings.params.get("clip_rewards")) in (
        "None",
        "False",
    )
    if is_measured and largest > _LARGE_REWARD and "vf_loss_unclipped" not in module.own:
        return (
            f"Rewards reach {amount(largest)}, so the values to learn are far beyond the network's "
            f"outputs. Try dividing them by {float(f'{largest:.1g}'):g} with shape_rewards."
        )
    return None


def small_updates(module: Module) -> str | None:
    lr, kl = min(module.rates.values()), module.own.get("kl")
    # RLlib reports a KL of 0 when it computes none.
    is_still = kl is not None and 0 < max(kl.highest, -kl.lowest) < _LOW_KL
    moved = f"An update moves the policy by a KL below {_LOW_KL:g}, where about 0.01 is usual"
    if low := [name for name, rate in module.rates.items() if rate <= _LOW_LR]:
        seen = f"{moved}, at an lr of {lr:g}" if is_still else f"The {low[0]} is only {lr:g}"
        return f"{seen}. The weights hardly change. Try {_usual(low)}."
    clip = module.settings.number("grad_clip", math.inf)
    if clip < 1e-6:
        return f"grad_clip={clip:g} leaves almost nothing of a gradient. Try grad_clip=None."
    if is_still:
        return (
            f"{moved}. The weights hardly change. Check that the module's parameters get "
            "gradients, and try ten times the lr."
        )
    return None


def entropy(module: Module) -> str | None:
    alpha, series = module.own.get("alpha_value"), module.own.get("entropy")
    if alpha and alpha.now > 10 * max(alpha.first, 1):
        return (
            f"SAC's weight of entropy rose from {amount(alpha.first)} to {amount(alpha.now)}, and "
            f"drowns the reward. A target_entropy of {amount(module.now('target_entropy'))} is "
            "probably out of reach. Try target_entropy='auto'."
        )
    if series is None:
        return None
    bonus = module.now("entropy_coeff")
    bonus = bonus if bonus == bonus else module.settings.number("entropy_coeff", 0)
    went = f"The policy's entropy went from {amount(series.first)} to {amount(series.now)}"
    has_exploded = series.now > series.first + max(1, abs(series.first) / 2)
    if bonus > 0 and (has_exploded or (bonus >= 0.1 and series.now > 0.9 * series.first)):
        return (
            f"{went}, so it stays random: entropy_coeff={bonus:g} pays more than the task. Try "
            "entropy_coeff=0.001."
        )
    # A Gaussian's entropy goes below 0. At that limit, a seventh of its deviation is left.
    limit = -0.4 * series.first if series.lowest < 0 else min(0.05, series.first / 10)
    if series.now < limit:
        return f"{went}, so it no longer explores. Try entropy_coeff={max(0.05, 5 * bonus):g}."
    return None


def q_divergence(module: Module) -> str | None:
    gamma, (lowest, highest) = module.settings.number("gamma", 0.99), module.rewards
    if math.isnan(highest):
        return None
    # SAC's values include the entropy that is still to come.
    bonus = module.own["alpha_value"].highest if "alpha_value" in module.own else 0
    bonus *= 1 + abs(module.now("target_entropy")) if bonus else 0
    if gamma < 1:
        horizon = 1 / (1 - gamma)
        highest, lowest = highest * horizon, lowest * horizon
    else:  # No formula bounds a return, so the episodes do.
        length = module.history.of(RUN).get("length")
        horizon, (lowest, highest) = length.highest if length else 0, module.returns
    ceiling, floor = max(highest + bonus * horizon, 0), min(lowest - bonus * horizon, 0)
    slack = max(ceiling - floor, 2) / 2
    if module.now("q_max") > ceiling + slack:
        seen = f"reach {amount(module.now('q_max'))}, and no return is above {amount(ceiling)}"
    elif module.now("q_min") < floor - slack:
        seen = f"reach {amount(module.now('q_min'))}, and no return is below {amount(floor)}"
    else:
        return None
    if "alpha_value" in module.own:
        advice = "tau=0.005 and twin_q=True"
    else:
        advice = "target_network_update_freq=500 and double_q=True"
    discount = ", with gamma=0.99" if gamma > 0.99 else ""
    return f"Q-values {seen}. The estimates feed on themselves. Try {advice}{discount}."


def value_clipping(module: Module) -> str | None:
    limit, loss = module.settings.number("vf_clip_param", 10), module.now("vf_loss")
    unclipped = module.now("vf_loss_unclipped")
    if not (0.6 * limit <= loss <= 1.001 * limit and module.now("vf_explained_var") < 0.5):
        return None
    before = f" ({amount(unclipped)} before clipping)" if unclipped == unclipped else ""
    # Without the clip, a critic still takes too long to reach large values.
    digits = int(math.log10(unclipped) / 2) if unclipped > 1 else 0
    scaling = f", and rewards multiplied by {10.0**-digits:g} with shape_rewards" if digits else ""
    return (
        f"The critic's loss is pinned at {amount(loss)}{before} by vf_clip_param={limit:g}, so "
        f"an error above {amount(math.sqrt(limit))} gives it no gradient. Try "
        f"vf_clip_param=float('inf'){scaling}."
    )


_Rule = Callable[[Module], str | None]
# Causes come first. Each has the signs that follow from it, and would only mislead beside it.
_RULES: dict[_Rule, tuple[_Rule, ...]] = {
    observation_scale: (small_updates, entropy, q_divergence, value_clipping),
    large_updates: (entropy, value_clipping),
    small_updates: (entropy, value_clipping),
    q_divergence: (),
    entropy: (),
    value_clipping: (),
}


def symptoms(module: Module) -> Iterator[tuple[str, str]]:
    """Each kind that a module shows, with its text."""
    explained: set[_Rule] = set()
    for rule, effects in _RULES.items():
        if rule not in explained and (text := rule(module)):
            explained.update(effects)
            yield rule.__name__, text
