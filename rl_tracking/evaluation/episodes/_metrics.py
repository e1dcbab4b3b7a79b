"""What a played episode measures, by its own names and by those that training logs."""

import re

from rl_tracking.results import OUR_SCORES, RETURN_KEYS
from rl_tracking.scores import DEFAULT_MODE, MATCH_SCORE, RATES, Objective

RETURN, LENGTH = "return", "length"
PLAYED_PREFIX = "evaluate/"  # Of the metric of a version that an evaluation registered

_OF_A_PART = "|".join([RETURN, LENGTH, *RATES])
# Its groups: "agents" or "modules", the id, and what is measured
PART_METRIC = re.compile(rf"(agents|modules)/(.+)/({_OF_A_PART})")
# What a result's key, less its phase, is called where episodes are played
_PLAYED_AS = {
    **dict.fromkeys(map(re.escape, RETURN_KEYS), RETURN),
    r"(?:env_runners/)?(?:episodes/)?return_mean": RETURN,
    r"(?:env_runners/)?(?:episode_len|(?:episodes/)?length)_mean": LENGTH,
    rf"(?:env_runners/)?((?:agents|modules)/.+/(?:{_OF_A_PART}))(?:_mean)?": r"\1",
    r"(?:env_runners/)?(agent|module)_episode_returns_mean/(.+)": r"\1s/\2/return",
    r"(?:env_runners/)?policy_reward_mean/(.+)": r"modules/\1/return",
    rf"(?:{PLAYED_PREFIX}|(?:env_runners/)?custom_metrics/)(.+)_mean": r"\1",
}
_ABOUT_WINNING = re.compile(r"(?<![a-z])(wins?|winrate|won|victor\w+|elo|rating)(?![a-z])")


def is_built_in(metric: str) -> bool:
    """Whether episodes measure it without `episode_metrics`."""
    return metric in (RETURN, LENGTH, *RATES) or bool(PART_METRIC.fullmatch(metric))


def is_custom(metric: str | None) -> bool:
    """Whether only a function of the user's measures it, under any of its names."""
    return metric is not None and not is_built_in(played_as(metric) or metric)


def modules_in(name: str) -> list[str]:
    """What a metric's module may stand for: itself, or the parts of a sum such as "a+b"."""
    return list(dict.fromkeys([name, *name.split("+")]))


def played_as(key: str) -> str | None:
    """The name of a key that training logs, where episodes are played."""
    for pattern, name in _PLAYED_AS.items():
        if match := re.fullmatch(pattern, key.removeprefix("evaluation/")):
            return match.expand(name)
    return None


def is_about_strength(objective: Objective) -> bool:
    """Whether, in a game, it asks for the strongest player, and not for some other trait."""
    key = objective.metric
    name = RETURN if key in ("", *OUR_SCORES) else played_as(key) or key
    last = name.rpartition("/")[2].lower()
    if (objective.mode or DEFAULT_MODE) != DEFAULT_MODE:
        return last == "loss_rate"
    return last in (RETURN, MATCH_SCORE) or bool(_ABOUT_WINNING.search(last))
