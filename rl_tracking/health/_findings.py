"""A finding, and the tags that keep a run's findings."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass

from pydantic import TypeAdapter, ValidationError

HEALTH_TAG = "health"
FINDINGS_TAG = "rl_tracking_findings"
REVISION_TAG = "rl_tracking_health_time"  # By it, tags that arrive late are told from newer ones.
_LONGEST_TAG = 5000


@dataclass(frozen=True)
class Finding:
    """What was seen by a step, its likely cause, and what to try."""

    kind: str
    step: int
    message: str
    subject: str = ""  # The module or the processes, where a run can have several of one kind
    is_first_hand: bool = False  # Whether a runner saw the cause, and we not only its effect

    @property
    def key(self) -> tuple[str, str]:
        return self.kind, self.subject


_STORED = TypeAdapter(list[Finding])


def health_tags(findings: Sequence[Finding], *, has_failed: bool) -> dict[str, str]:
    kinds = [*dict.fromkeys(each.kind for each in findings), *(["failed"] if has_failed else [])]
    # Where a league's findings do not all fit, each kind's first one does.
    firsts = {each.kind: each for each in reversed(findings)}
    kept = [asdict(each) for each in sorted(findings, key=lambda each: firsts[each.kind] != each)]
    while len(json.dumps(kept)) > _LONGEST_TAG:
        kept.pop()
    return {HEALTH_TAG: ", ".join(kinds) or "ok", FINDINGS_TAG: json.dumps(kept)}


def findings_from(tags: Mapping[str, str]) -> list[Finding] | None:
    """None if the run has not been examined, or someone has edited the tag."""
    try:
        return _STORED.validate_json(tags.get(FINDINGS_TAG, ""))
    except ValidationError:
        return None
