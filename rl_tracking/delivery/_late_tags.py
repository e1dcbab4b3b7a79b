"""Tags that change during a run, where one that arrives late must not replace a newer one."""

from collections.abc import Mapping
from contextlib import suppress

from rl_tracking.store import DESCRIPTION_TAG

# Tags that change during a run. Each group has one tag that only grows, or for a score improves.
_CHANGING = {
    "best_score": ("best_trial_id", "best_trial_name", "score_metric", DESCRIPTION_TAG),
    "failures": ("error",),
    "pbt_exploits": ("pbt_donor",),
}


def can_be_outdated(tags: Mapping[str, str]) -> bool:
    return not _CHANGING.keys().isdisjoint(tags)


def without_outdated(tags: Mapping[str, str], stored: Mapping[str, str]) -> dict[str, str]:
    """The tags, less those that arrive late and would replace newer ones in `stored`."""
    outdated: set[str] = set()
    for leader, followers in _CHANGING.items():
        with suppress(KeyError, ValueError):
            gain = float(tags[leader]) - float(stored[leader])
            is_minimised = leader == "best_score" and stored.get("score_mode") == "min"
            if gain > 0 if is_minimised else gain < 0:
                outdated |= {leader, *followers}
    return {name: value for name, value in tags.items() if name not in outdated}


def with_its_leader(name: str, tags: Mapping[str, str]) -> dict[str, str]:
    """One of the tags, with the one that tells later whether it is outdated."""
    leaders = (leader for leader, followers in _CHANGING.items() if name in followers)
    return {each: tags[each] for each in (name, *leaders) if each in tags}
