"""A model's versions in order. Versions are ranked only against those whose scores compare."""

from collections.abc import Iterable

from rl_tracking.errors import ArgumentError, NotFoundError
from rl_tracking.registry._versions import Version
from rl_tracking.scores import Score, Tag, best_scores, by_evidence, comparable_groups
from rl_tracking.utils.notices import logger
from rl_tracking.utils.text import printable_line

_MOST_GROUPS_LISTED = 10


def best_first(versions: Iterable[Version]) -> list[Version]:
    """Every version: group by group, as `ranked_groups` has them, then those without a score."""
    versions = sorted(versions, key=lambda version: -version.number)
    unscored = [version for version in versions if version.evidence.score is None]
    return [version for group in ranked_groups(versions) for version in group] + unscored


def sole_best(versions: list[Version], name: str) -> Version:
    """The version with the best score. It is an error if some scores cannot be compared."""
    groups = _required_groups(versions, name)
    if len(groups) > 1:
        raise ArgumentError(
            f"The versions of {name!r} have scores that cannot be compared, so none is the best. "
            f"Name one with version= (--version), by its number or its stage.{_listed(groups)}"
        )
    return groups[0][0]


def leading_best(versions: list[Version], name: str) -> Version:
    """The best version of the first group, with a warning if there are other groups."""
    groups = _required_groups(versions, name)
    if len(groups) > 1:
        logger.warning(
            "rl_tracking: the versions of %r have scores that cannot be compared. Version %d, the "
            "best of the first group, is loaded. To choose another, pass a stage, or use "
            "load_model('models:/%s/NUMBER').%s",
            *(name, groups[0][0].number, name, _listed(groups)),
        )
    return groups[0][0]


def _score(version: Version) -> Score:
    assert version.evidence.score
    return version.evidence.score


def _was_evaluated(version: Version) -> bool:
    """In training, or by a published evaluation. A playoff says nothing: a smoke test has one."""
    score, again = _score(version), version.evidence.measurements
    if any(not (each.placing and each.placing.playoff_of) for each in again):
        return True
    if version.evidence.trained is None:
        return score.objective.metric.startswith("evaluation/")
    return score.source != "training"


def ranked_groups(versions: Iterable[Version]) -> list[list[Version]]:
    """The versions with a score, in groups that compare, each with its best first.

    A smoke test is often the newest, and must not lead for that. So groups that were evaluated
    come first, among those the ones that hold a stage, and only then the newer.
    """
    scored = sorted((v for v in versions if v.evidence.score), key=lambda v: -v.number)
    groups = comparable_groups(
        scored, lambda v: _score(v).objective, lambda v: _score(v).ranking or v.number
    )
    groups.sort(
        key=lambda group: (
            not any(map(_was_evaluated, group)),
            not any(
                version.aliases or version.stage not in (None, "Archived") for version in group
            ),
        )
    )
    oldest_first = (sorted(group, key=lambda version: version.number) for group in groups)
    by_score = (best_scores(group, None, _score) for group in oldest_first)
    return [by_evidence(group, lambda version: version.evidence) for group in by_score]


def _required_groups(versions: list[Version], name: str) -> list[list[Version]]:
    if groups := ranked_groups(versions):
        return groups
    # A run of one iteration stages weights that no episode has measured.
    if staged := [each for each in versions if each.aliases and Tag.RANKING in each.tags]:
        return [staged[:1]]
    known = ", ".join(str(version.number) for version in versions) or "none"
    raise NotFoundError(
        f"No version of {name!r} has a score, so none is the best. Name a version ({known}), "
        "or train with metric=... so that checkpoints get one."
    )


def _listed(groups: list[list[Version]]) -> str:
    lines = []
    for best, *rest in groups[:_MOST_GROUPS_LISTED]:
        held = ", ".join(f"{a} is version {v.number}" for v in (best, *rest) for a in v.aliases)
        again = best.evidence.measurements
        value = again[0].mean if again else _score(best).value
        lines.append(
            f"version {best.number} has {value:g}, the best of {len(rest) + 1} by "
            f"{_score(best).objective}{f'; {held}' if held else ''}"
        )
    if more := len(groups) - len(lines):
        lines.append(f"{more} more groups are in `rl-tracking list`")
    return "".join(f"\n- {printable_line(line)}" for line in lines)
