"""The tags from which `load_config` and `rerun` learn what config.json does not tell."""

import json

from rl_tracking.results import PlainConfig
from rl_tracking.rllib import OPTIONS_TAG, TYPES_TAG, changed_types
from rl_tracking.tracking._options import TrackingOptions
from rl_tracking.tracking._trial import LONGEST_TAG, TrialInfo

# The options that decide what is scored, registered, staged and kept private
_REPEATED = (
    *("metric", "task", "model_name", "keep_top_k", "stage", "confirm", "require"),
    *("instrument", "include", "exclude", "save_code", "secrets"),
)
_LONGEST_CONFIRM = 2000


def recipe_tags(info: TrialInfo, options: TrackingOptions) -> dict[str, str]:
    """Each tag has only what differs from the defaults. One that is too long is left out."""
    given = {name: getattr(options, name) for name in _REPEATED}
    given = {
        name: value for name, value in given.items() if value != getattr(TrackingOptions, name)
    }
    if isinstance(options.confirm, dict):
        plain = PlainConfig(options.confirm, keys=options.secrets).data
        is_whole = repr(plain) == repr(options.confirm) and len(repr(plain)) < _LONGEST_CONFIRM
        given["confirm"] = plain if is_whole else None  # It may hold functions or secrets.
    records = {OPTIONS_TAG: given, TYPES_TAG: changed_types(info.settings, info.defaults)}
    texts = {tag: json.dumps(record) for tag, record in records.items() if record is not None}
    return {tag: text for tag, text in texts.items() if len(text) <= LONGEST_TAG}
