"""The secrets that a model's files lack, and a copy of those files that has them again."""

import json
import shutil
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from rl_tracking.errors import CheckpointError
from rl_tracking.flavor._format import CHECKPOINT_FOLDER, checkpoint_in
from rl_tracking.utils.secrets import HARMLESS_MARK, Clues, fill_in, withhold
from rl_tracking.utils.text import listed

WITHHELD_FILE = "withheld_secrets.json"  # In the checkpoint, so that it travels with a bare one
WITHHELD_TAG = "withheld_secrets"
WITHHELD_KEYS = "withheld_keys"  # In a config: those that were secret for its warm start's parent


@dataclass(frozen=True)
class Withheld:
    """What was replaced in a model."""

    places: dict[str, str] = field(default_factory=dict)  # By environment variable
    keys: list[str] = field(default_factory=list)  # The config's keys that were known to be secret

    @classmethod
    def of(cls, checkpoint: Path) -> "Withheld":
        with suppress(OSError, ValueError, TypeError, KeyError):
            stored = json.loads((checkpoint / WITHHELD_FILE).read_bytes())
            return cls(dict(stored["places"]), list(stored["keys"]))
        return cls()

    def save(self, checkpoint: Path) -> None:
        (checkpoint / WITHHELD_FILE).unlink(missing_ok=True)  # It may be a hard link.
        (checkpoint / WITHHELD_FILE).write_text(json.dumps(vars(self), indent=1))

    @property
    def tags(self) -> dict[str, str]:
        return {WITHHELD_TAG: listed(list(self.places), 100)} if self.places else {}

    @property
    def notice(self) -> str:
        return (
            f"Secrets are left out of the model. If its env needs them, {_how_to_give(self.places)}"
        )

    def require(self, variables: set[str]) -> None:
        """Raise if any of these variables still lacks its secret."""
        missing = {name: self.places[name] for name in self.places.keys() & variables}
        if missing:
            raise CheckpointError(
                f"This model was stored without its secrets, so {_how_to_give(missing)} "
                "If nothing reads a secret, any text will do."
            )


def _how_to_give(places: Mapping[str, str]) -> str:
    variables = listed([f"{name} (for {places[name]})" for name in sorted(places)], 100)
    in_config = any(place.startswith("env_config/") for place in places.values())
    also = " Those of env_config can be passed in env_config instead." if in_config else ""
    return f"set the environment variable {variables}.{also}"


def withhold_secrets(model: Path, clues: Clues) -> Withheld:
    """Replace the secrets in a model folder, whose files may be hard links to the user's."""
    checkpoint = model / CHECKPOINT_FOLDER
    keys = sorted({*clues.keys, *Withheld.of(checkpoint).keys})
    withheld = Withheld(withhold(model, replace(clues, keys=keys)), keys)
    if withheld.places or any(key.startswith(HARMLESS_MARK) for key in keys):
        withheld.save(checkpoint)
    return withheld


def with_secrets(
    folder: Path, scratch: Path, env_config: Mapping[Any, Any] | None = None
) -> tuple[Path, set[str]]:
    """A model or a checkpoint with the secrets that are at hand, and those secrets.

    It is the folder itself if nothing was withheld, and else in `scratch`.
    """
    if not any((each / WITHHELD_FILE).exists() for each in (folder, folder / CHECKPOINT_FOLDER)):
        return folder, set()
    if not folder.is_relative_to(scratch):
        folder = shutil.copytree(folder, scratch / "with_secrets")
    secrets, missing = fill_in(folder, env_config or {})
    checkpoint = checkpoint_in(folder)
    replace(Withheld.of(checkpoint), places=missing).save(checkpoint)
    return folder, secrets
