"""From a model's secrets to placeholders, and back."""

import json
import os
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from rl_tracking.packing.withholding._documents import Folder, Part, Reader
from rl_tracking.packing.withholding._replacing import (
    ENV_CONFIG,
    Replacer,
    config_path,
    fingerprint,
)
from rl_tracking.utils.files import Files
from rl_tracking.utils.secrets import (
    MASK,
    PLACEHOLDER,
    VARIABLE_PREFIX,
    Found,
    environment_secrets,
    fitting,
    is_distinctive,
    remember,
    words_of,
)


@dataclass(frozen=True)
class Clues:
    """What one process knows of secrets, in a form that another may read from a journal."""

    keys: list[str] = field(default_factory=list)  # Names whose values are secret
    fingerprints: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, keys: Collection[str], secrets: Iterable[str] = ()) -> "Clues":
        """Of the environment's secrets too, since the journal may be sent from another."""
        variables = environment_secrets(keys)
        # The hash of a short password would give it away.
        long = (s for s, name in variables.items() if len(s) >= 12 and "MLFLOW" not in name)
        distinctive = filter(is_distinctive, {*secrets, *long})
        return cls(sorted(keys), sorted(fingerprint(s, variables.get(s, "")) for s in distinctive))


def withhold(folder: Path, clues: Clues) -> dict[str, str]:
    """Replace the secrets in a folder. Returns their variables, each with where it stands."""
    replacer = Replacer(clues.keys, clues.fingerprints)
    files = Folder(folder, replacer.is_of_interest)
    taken = set(_places(files))  # If the model is saved again

    chosen: dict[str, str] = {}  # By secret

    def placeholder(part: Part, found: Found) -> str:
        if part.paths == [("__doc__",)]:  # No env needs it back. A dataclass's has its fields.
            return MASK
        if found.secret not in chosen:
            stem = re.sub(
                r"\W", "_", replacer.variables.get(found.secret) or _variable_for(part, found)
            )
            names = [stem, *(f"{stem}_{number}" for number in range(2, len(taken) + 3))]
            chosen[found.secret] = next(name for name in names if name not in taken)
        taken.add(variable := chosen[found.secret])
        form = "|url" if found.is_quoted else "|int" if isinstance(part.original, int) else ""
        return f"<withheld:{variable}{form}>"

    replacer.detect(files.parts)
    replacer.replace(files.parts, placeholder, is_model=True)
    files.save()
    return _places(files)


def _variable_for(part: Part, found: Found) -> str:
    own_key = part.paths[0][-1] if part.paths and not (part.file and "." in part.file) else ""
    if found.end - found.start == len(str(part.original)):
        words = found.name or own_key
    else:
        words = f"{own_key} {found.name or 'key'}"
    return VARIABLE_PREFIX + (re.sub(r"[^A-Z\d_]", "", words_of(words).upper()) or "KEY")


def _places(files: Folder) -> dict[str, str]:
    """Each variable with a place: its key in an env's config, or else its file and line."""
    places: dict[str, str] = {}
    for path in files.documents:
        parts = files.parts_of(path)
        name = PLACEHOLDER.sub(MASK, str(parts[-1].value))
        for part in _with_placeholders(parts):
            for match in PLACEHOLDER.finditer(str(part.value)):
                line = match.string.count("\n", 0, match.start()) + 1
                places.setdefault(match[1], f"{name}:{line}" if part.file == path.name else name)
                if config_path(part) and not places[match[1]].startswith(ENV_CONFIG):
                    places[match[1]] = "/".join([ENV_CONFIG, *config_path(part)])
    return dict(sorted(places.items()))


def _with_placeholders(parts: list[Part]) -> list[Part]:
    return [part for part in parts if isinstance(part.value, str) and "<withheld:" in part.value]


def variables_below(folder: Path) -> set[str]:
    """The variables that the placeholders in a folder name."""
    return set(_places(Folder(folder, lambda key: False)))


def variables_in(files: Files) -> set[str]:
    """The same, for files in memory."""
    reader = Reader(lambda key: False)
    parts = [part for name, data in files.items() for part in reader.read(data, name).parts]
    texts = (str(part.value) for part in _with_placeholders(parts))
    return {match[1] for text in texts for match in PLACEHOLDER.finditer(text)}


def fill_in(folder: Path, env_config: Mapping[Any, Any]) -> tuple[set[str], dict[str, str]]:
    """Put secrets back, from `env_config` or else from the environment.

    Returns those secrets, and the variables that are still missing, as `withhold` does.
    """
    files = Folder(folder, lambda key: key == ENV_CONFIG)
    parts = _with_placeholders(files.parts)
    secrets = {name: os.environ[name] for name in _places(files) if os.environ.get(name)}
    for part in parts:
        secrets |= _given_for(part, env_config)
    for part in parts:
        text = PLACEHOLDER.sub(partial(_spelled, secrets, part), str(part.original))
        is_number = str(part.original).endswith("|int>") and re.fullmatch(r"-?\d+", text)
        if text != part.original:
            part.replacement = int(text) if is_number else text
    files.save()
    remember({secret: name for name, secret in secrets.items()})  # It may be trained on and saved.
    return set(secrets.values()), _places(files)


def _spelled(secrets: Mapping[str, str], part: Part, placeholder: re.Match[str]) -> str:
    variable, form = placeholder.groups()
    if variable not in secrets:
        return placeholder[0]
    if form == "url":
        return quote(secrets[variable], safe="")
    if (part.file or "").endswith((".py", ".json")):  # It stands between quotes.
        return json.dumps(secrets[variable], ensure_ascii=False)[1:-1].replace("'", r"\u0027")
    return secrets[variable]


def _given_for(part: Part, env_config: Mapping[Any, Any]) -> dict[str, str]:
    """The secrets, by variable, in the value that `env_config` has in a part's place."""
    given: Any = env_config
    for key in config_path(part) or (part.paths[0] if part.paths else ()):
        by_name = {str(k): v for k, v in given.items()} if isinstance(given, Mapping) else {}
        given = by_name.get(key)
    withheld = str(part.original)
    match = fitting(withheld, str(given)) if isinstance(given, str | int) else None
    found = zip(PLACEHOLDER.findall(withheld), match.groups() if match else (), strict=False)
    return {name: unquote(text) if form == "url" else text for (name, form), text in found}
