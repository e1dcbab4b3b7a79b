"""Several of a version's tags as one, since the registry's list gives each tag a line.

All other code sees them apart, as earlier versions also have them.
"""

import json
from collections.abc import Mapping
from contextlib import suppress

from rl_tracking.scores import DETAIL_TAGS, TRAINED_TAG

_TAG = "rl_tracking_details"
_LONGEST_TAG = 5000


def folded(tags: Mapping[str, str], stored: Mapping[str, str]) -> dict[str, str]:
    """The tags as they are to be stored. One that is `stored` apart, or has no room, stays so."""
    apart, details = dict(tags), dict[str, str]()
    for tag in (*DETAIL_TAGS, TRAINED_TAG):
        has_room = len(json.dumps(details | {tag: apart.get(tag)})) <= _LONGEST_TAG
        if tag in apart and tag not in stored and has_room:
            details[tag] = apart.pop(tag)
    return apart | ({_TAG: json.dumps(details)} if details else {})


def unfolded(stored: Mapping[str, str]) -> dict[str, str]:
    tags = dict(stored)
    with suppress(ValueError, AttributeError):  # Anyone can edit a tag.
        return {tag: str(text) for tag, text in json.loads(tags.pop(_TAG, "{}")).items()} | tags
    return tags
