"""Tags that change during a run, where one that arrives late must not replace a newer one."""

import re
from collections.abc import Mapping

from rl_tracking.health import FINDINGS_TAG, HEALTH_TAG, REVISION_TAG
from rl_tracking.scores import BEST_SCORE, Measurement, Tag, beats
from rl_tracking.store import DESCRIPTION_TAG, PART_PREFIX

# Tags that change during a run. Each group has one tag that only grows, or for a score improves.
_CHANGING = {
    BEST_SCORE: (
        "best_trial_id",
        "best_trial_name",
        Tag.METRIC,
        Tag.ERA,
        DESCRIPTION_TAG,
        f"{PART_PREFIX}summary",
    ),
    "failures": ("error", f"{PART_PREFIX}error"),
    "pbt_exploits": ("pbt_donor",),
    REVISION_TAG: (
        HEALTH_TAG,
        FINDINGS_TAG,
        "sick_trials",
        "failed_trials",
        f"{PART_PREFIX}health",
        f"{PART_PREFIX}time",
    ),
}
_CHANGES_AT_A_RESTORE = re.compile(
    r"(?:rl_tracking|score|best|pbt|git)_|mlflow\.source\.|\w+_version$|(?:command|error|failures)$"
    r"|(?:health|sick_trials|failed_trials)$"
)


def can_change(tag: str) -> bool:
    return any(tag == leader or tag in followers for leader, followers in _CHANGING.items())


def final_tags(tags: Mapping[str, str], status: str) -> dict[str, str]:
    """The tags that are sure to stay. A run that has not finished may be restored and do better."""
    open_still = () if status == "FINISHED" else (BEST_SCORE, *_CHANGING[BEST_SCORE])
    return {name: value for name, value in tags.items() if name not in open_still}


def can_be_outdated(tags: Mapping[str, str]) -> bool:
    return not _CHANGING.keys().isdisjoint(tags)


def without_outdated(
    tags: Mapping[str, str], stored: Mapping[str, str], *, is_restored: bool
) -> dict[str, str]:
    """The tags, less those that arrive late and would replace newer ones in `stored`.

    A restore repeats a run's first tags, which the user may have edited since.
    """
    outdated = {tag for tag in stored if is_restored and not _CHANGES_AT_A_RESTORE.match(tag)}
    for leader, followers in _CHANGING.items():
        if _is_behind(leader, tags, stored):
            outdated |= {leader, *followers}
    return {name: value for name, value in tags.items() if name not in outdated}


def _is_behind(leader: str, tags: Mapping[str, str], stored: Mapping[str, str]) -> bool:
    if leader == BEST_SCORE:
        return is_outdated_best(tags, stored)
    kept, late = stored.get(leader, ""), tags.get(leader, "")
    return kept.isdecimal() and late.isdecimal() and int(late) < int(kept)


def is_outdated_best(tags: Mapping[str, str], stored: Mapping[str, str]) -> bool:
    """Whether the best score that a run has `stored` ranks above the one in `tags`."""
    mode = {Tag.MODE: stored.get(Tag.MODE, "")}
    kept, late = (Measurement.from_tags(mode | dict(each), BEST_SCORE) for each in (stored, tags))
    return bool(kept and late and beats(kept, late))


def with_its_leader(name: str, tags: Mapping[str, str]) -> dict[str, str]:
    """One of the tags, with the one that tells later whether it is outdated."""
    leaders = [leader for leader, followers in _CHANGING.items() if name in followers]
    era = [Tag.ERA] if BEST_SCORE in (name, *leaders) else []
    return {each: tags[each] for each in (name, *leaders, *era) if each in tags}
