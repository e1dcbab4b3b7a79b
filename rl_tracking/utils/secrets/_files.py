"""Replacing each secret of some files wherever it stands in any of them, and putting it back.

A model's secrets become placeholders that name an environment variable. Those in a run's other
files are masked for good. No pickle is ever run.
"""

import json
import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache, partial
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from rl_tracking.utils.files import Files
from rl_tracking.utils.secrets._documents import LARGE, Folder, Part, Reader
from rl_tracking.utils.secrets._keys import (
    is_among,
    is_distinctive,
    is_secret,
    is_secrets_file,
    rank_of,
    words_of,
)
from rl_tracking.utils.secrets._texts import (
    MASK,
    PLACEHOLDER,
    PLACEHOLDER_START,
    VARIABLE_PREFIX,
    Found,
    Kind,
    environment_secrets,
    find,
    fingerprint,
    fitting,
    occurrences,
    recognised,
    remember,
    replaced,
)

_ENV_CONFIG = "env_config"
_StandIn = Callable[[Part, Found], str]


@lru_cache(maxsize=16)  # The same function, so that a pickle which was read with it is recognised
def _interest_in(keys: frozenset[str]) -> Callable[[str], bool]:
    return lambda key: key == _ENV_CONFIG or rank_of(key) is not None or is_among(key, keys)


class _Replacer:
    """`keys` are more names that hold a secret."""

    def __init__(self, keys: Collection[str] = (), fingerprints: Iterable[str] = ()) -> None:
        self._keys, self._fingerprints = keys, list(fingerprints)
        self.is_of_interest = _interest_in(frozenset(keys))
        self.variables = dict(environment_secrets(keys))  # By secret
        self.secrets = set(self.variables)
        self._named: list[tuple[Part, str]] = []  # The values that are secret as a whole
        self._given_away: dict[Part, list[Found]] = {}

    def detect(self, parts: list[Part]) -> None:
        searched: dict[tuple[str, Kind], list[Found]] = {}  # A pickle repeats its texts.
        texts = set()
        for part in parts:
            name, text = self._secret_key(part), part.original
            if name:
                self._named.append((part, name))
                self.secrets.add(str(part.original))
            elif isinstance(text, str) and len(text) >= 6:
                key = text, _kind_of(part)
                if key not in searched:
                    searched[key] = list(find(*key, self._keys))
                    texts.add(text)
                self._given_away[part] = searched[key]
        # A file may have a secret with escapes, which is no second secret.
        named = {str(part.original) for part, _ in self._named}
        for found in (each for each in searched.values() if each):
            found[:] = [each for each in found if not _spells_one_of(each.secret, named)]
            self.secrets.update(each.secret for each in found)
        if self._fingerprints:
            self._recognise("\n".join([*self.secrets, *texts]).encode(errors="replace"))

    def replace(self, parts: list[Part], stand_in: _StandIn, *, is_model: bool = False) -> None:
        # These go first, so that a secret is named after its own key.
        for part, name in self._named:
            secret = str(part.original)
            part.replacement = stand_in(part, Found(0, len(secret), secret, name))
        for part in parts:
            if self._fingerprints and not isinstance(part.original, str | int):
                self._recognise(part.original)
        distinctive = set(filter(is_distinctive, self.secrets))
        if not self.secrets:
            return
        for part in parts:
            if not isinstance(part.original, str | int):
                _overwrite(part, distinctive)
            elif isinstance(part.original, str) and part.replacement is None:
                # Elsewhere, a password such as "relu" may be a setting that acting needs.
                is_only_read = _kind_of(part) == "message" or (part.file and not is_model)
                secrets = self.secrets if is_only_read else distinctive
                found = [*self._given_away.get(part, ()), *occurrences(part.original, secrets)]
                if found:
                    part.replacement = replaced(part.original, found, partial(stand_in, part))

    def _secret_key(self, part: Part) -> str:
        """The path from the key that makes all of a value a secret; "" if there is none."""
        is_choice = not _config_path(part)
        for path in part.paths:
            first = len(path) - 1 if isinstance(part.original, int) else 0
            for place in range(first, len(path)):
                if is_secret(path[place], part.original, self._keys, may_be_a_choice=is_choice):
                    return "_".join(path[place:])
        return ""

    def _recognise(self, data: Any) -> None:
        for each in list(self._fingerprints):
            for secret, variable in recognised(data, [each]).items():
                self._fingerprints.remove(each)
                self.secrets.add(secret)
                if variable:
                    self.variables[secret] = variable


def _spells_one_of(text: str, secrets: set[str]) -> bool:
    others = (secret for secret in secrets if secret != text and is_distinctive(secret))
    return any(each.end - each.start == len(text) for each in occurrences(text, others))


def _config_path(part: Part) -> tuple[str, ...]:
    """Where in an `env_config` a value stands, if it does."""
    for path in part.paths:
        if path[0] == _ENV_CONFIG:
            return path[1:]
    return ()


def _kind_of(part: Part) -> Kind:
    if _config_path(part) or (part.file or "").endswith((".txt", ".log", "stdout", "stderr")):
        return "message"
    return "python" if (part.file or "").endswith(".py") else "file"


def _overwrite(part: Part, secrets: set[str]) -> None:
    """Mask the secrets in data of an unknown format, where nothing may move."""
    data: Any = part.original
    encodings = ("utf-8", "utf-16-le", "utf-32-le") if len(data) <= LARGE else ("utf-8",)
    for secret in sorted(secrets, key=len, reverse=True):
        for encoding in encodings:
            spelled, star = secret.encode(encoding, "replace"), "*".encode(encoding)
            if data.find(spelled, 0) >= 0:
                data = bytes(data).replace(spelled, star * (len(spelled) // len(star)))
                part.replacement = data


def secrets_below(folder: Path, keys: Collection[str]) -> set[str]:
    replacer = _Replacer(keys)
    replacer.detect(Folder(folder, replacer.is_of_interest).parts)
    return set(filter(is_distinctive, replacer.secrets))


def mask_files(folder: Path) -> None:
    """Mask the secrets that a folder's files give away, and those of the environment."""
    replacer = _Replacer()
    files = Folder(folder, replacer.is_of_interest)
    replacer.detect(files.parts)
    replacer.replace(files.parts, lambda part, found: MASK)
    for path, document in files.documents.items():
        for part in document.parts if is_secrets_file(path.name) else ():
            part.replacement = MASK if isinstance(part.original, str) else MASK.encode()
    files.save()


def mask_known(folder: Path, known: Iterable[str]) -> None:
    """Mask these secrets and those of the environment. It is quick, as it looks for no others."""
    replacer = _Replacer()
    replacer.secrets.update(known)
    if replacer.secrets:
        files = Folder(folder, replacer.is_of_interest)
        replacer.replace(files.parts, lambda part, found: MASK)
        files.save()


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
    replacer = _Replacer(clues.keys, clues.fingerprints)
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
        variable = chosen[found.secret]
        taken.add(variable)
        form = "|url" if found.is_quoted else "|int" if isinstance(part.original, int) else ""
        return f"{PLACEHOLDER_START}{variable}{form}>"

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
                if _config_path(part) and not places[match[1]].startswith(_ENV_CONFIG):
                    places[match[1]] = "/".join([_ENV_CONFIG, *_config_path(part)])
    return dict(sorted(places.items()))


def _with_placeholders(parts: list[Part]) -> list[Part]:
    return [p for p in parts if isinstance(p.value, str) and PLACEHOLDER_START in p.value]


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
    files = Folder(folder, lambda key: key == _ENV_CONFIG)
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
    for key in _config_path(part) or (part.paths[0] if part.paths else ()):
        by_name = {str(k): v for k, v in given.items()} if isinstance(given, Mapping) else {}
        given = by_name.get(key)
    withheld = str(part.original)
    match = fitting(withheld, str(given)) if isinstance(given, str | int) else None
    found = zip(PLACEHOLDER.findall(withheld), match.groups() if match else (), strict=False)
    return {name: unquote(text) if form == "url" else text for (name, form), text in found}
