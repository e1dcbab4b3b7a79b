"""A model's versions, best first, and which of them is the best."""

from collections.abc import Iterable

from rl_tracking.errors import ArgumentError, NotFoundError
from rl_tracking.registry._versions import Version
from rl_tracking.scores import ranked_groups
from rl_tracking.utils.notices import warn
from rl_tracking.utils.text import printable_line

_MOST_GROUPS_LISTED = 10


def groups_of(versions: Iterable[Version]) -> list[list[Version]]:
    """The versions with a score, in groups that compare, each with its best first."""
    oldest_first = sorted(versions, key=lambda version: version.number)
    return ranked_groups(oldest_first, lambda version: version.evidence)


def best_first(versions: Iterable[Version]) -> list[Version]:
    """Every version: group by group, then those without a score."""
    versions = sorted(versions, key=lambda version: -version.number)
    unscored = [version for version in versions if version.evidence.headline is None]
    return [version for group in groups_of(versions) for version in group] + unscored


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
        warn(
            f"The versions of {name!r} have scores that cannot be compared. Version "
            f"{groups[0][0].number}, the best of the first group, is loaded. To choose another, "
            f"pass a stage, or use load_model('models:/{name}/NUMBER').{_listed(groups)}"
        )
    return groups[0][0]


def _required_groups(versions: list[Version], name: str) -> list[list[Version]]:
    if groups := groups_of(versions):
        return groups
    # A run of one iteration stages weights that no episode has measured.
    if staged := [each for each in versions if each.aliases and each.evidence.ranking]:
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
        holders = f"; {held}" if held else ""
        lines.append(
            f"version {best.number} has {best.evidence.headline_text}, the best of "
            f"{len(rest) + 1} by {best.evidence.objective}{holders}"
        )
    if more := len(groups) - len(lines):
        lines.append(f"{more} more groups are in `rl-tracking list`")
    return "".join(f"\n- {printable_line(line)}" for line in lines)
