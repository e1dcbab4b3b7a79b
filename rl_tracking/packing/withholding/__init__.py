"""Replacing the secrets in files of any format, and putting them back.

A model's become placeholders that name an environment variable.
Those in a run's other files are masked for good. No pickle is ever run.
"""

from rl_tracking.packing.withholding._replacing import (
    Clues,
    fill_in,
    mask_files,
    mask_known,
    secrets_below,
    variables_below,
    variables_in,
    withhold,
)
from rl_tracking.utils.secrets import fingerprint, recognised  # TEMPORARY: use utils.secrets

__all__ = [
    "Clues",
    "fill_in",
    "fingerprint",
    "mask_files",
    "mask_known",
    "recognised",
    "secrets_below",
    "variables_below",
    "variables_in",
    "withhold",
]
