"""Finding the secrets in some files, and replacing each wherever it stands in any of them."""

import hashlib
from collections.abc import Callable, Collection, Iterable
from functools import partial
from pathlib import Path
from typing import Any

from rl_tracking.packing.withholding._documents import LARGE, Folder, Part
from rl_tracking.utils.secrets import (
    MASK,
    Found,
    Kind,
    environment_secrets,
    find,
    is_among,
    is_distinctive,
    is_secret,
    is_secrets_file,
    occurrences,
    rank_of,
    replaced,
)

ENV_CONFIG = "env_config"
StandIn = Callable[[Part, Found], str]


def fingerprint(secret: str, variable: str) -> str:
    """Enough to recognise a secret in a file: its first two bytes, its length and its hash."""
    data = secret.encode(errors="replace")
    return f"{variable} {data[:2].hex()} {len(data)} {_hash(data)}"


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def _with_fingerprint(data: Any, fingerprint: str) -> str | None:
    _, beginning, length, digest = fingerprint.rsplit(" ", 3)
    start = data.find(bytes.fromhex(beginning), 0)
    while start >= 0 and _hash(data[start : start + int(length)]) != digest:
        start = data.find(bytes.fromhex(beginning), start + 1)
    return None if start < 0 else str(data[start : start + int(length)], "utf-8")


def recognised(text: str, fingerprints: Iterable[str]) -> dict[str, str]:
    """The secrets in a text that have one of these fingerprints, each with its variable or ""."""
    data = text.encode(errors="replace")
    found = ((_with_fingerprint(data, each), each.rsplit(" ", 3)[0]) for each in fingerprints)
    return {secret: variable for secret, variable in found if secret}


class Replacer:
    """`keys` are more names that hold a secret."""

    def __init__(self, keys: Collection[str] = (), fingerprints: Iterable[str] = ()) -> None:
        self._keys, self._fingerprints = keys, list(fingerprints)
        self.variables = dict(environment_secrets(keys))  # By secret
        self.secrets = set(self.variables)
        self._named: list[tuple[Part, str]] = []  # The values that are secret as a whole
        self._given_away: dict[Part, list[Found]] = {}

    def is_of_interest(self, key: str) -> bool:
        return key == ENV_CONFIG or rank_of(key) is not None or is_among(key, self._keys)

    def detect(self, parts: list[Part]) -> None:
        searched: dict[tuple[str, Kind], list[Found]] = {}  # A pickle repeats its texts.
        texts = set()
        for part in parts:
            if name := self._secret_key(part):
                self._named.append((part, name))
                self.secrets.add(str(part.original))
            elif isinstance(text := part.original, str) and len(text) >= 6:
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

    def replace(self, parts: list[Part], stand_in: StandIn, *, is_model: bool = False) -> None:
        # These go first, so that a secret is named after its own key.
        for part, name in self._named:
            secret = str(part.original)
            part.replacement = stand_in(part, Found(0, len(secret), secret, name))
        for part in parts:
            if self._fingerprints and not isinstance(part.original, str | int):
                self._recognise(part.original)
        distinctive = set(filter(is_distinctive, self.secrets))
        for part in parts if self.secrets else ():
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
        is_choice = not config_path(part)
        for path in part.paths:
            first = len(path) - 1 if isinstance(part.original, int) else 0
            for place in range(first, len(path)):
                if is_secret(path[place], part.original, self._keys, may_be_a_choice=is_choice):
                    return "_".join(path[place:])
        return ""

    def _recognise(self, data: Any) -> None:
        for each in list(self._fingerprints):
            if secret := _with_fingerprint(data, each):
                self.secrets.add(secret)
                if variable := each.rsplit(" ", 3)[0]:
                    self.variables[secret] = variable
                self._fingerprints.remove(each)


def _spells_one_of(text: str, secrets: set[str]) -> bool:
    others = (secret for secret in secrets if secret != text and is_distinctive(secret))
    return any(each.end - each.start == len(text) for each in occurrences(text, others))


def config_path(part: Part) -> tuple[str, ...]:
    """Where in an `env_config` a value stands, if it does."""
    return next((path[1:] for path in part.paths if path[0] == ENV_CONFIG), ())


def _kind_of(part: Part) -> Kind:
    if config_path(part) or (part.file or "").endswith((".txt", ".log", "stdout", "stderr")):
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
    replacer = Replacer(keys)
    replacer.detect(Folder(folder, replacer.is_of_interest).parts)
    return set(filter(is_distinctive, replacer.secrets))


def mask_files(folder: Path) -> None:
    """Mask the secrets that a folder's files give away, and those of the environment."""
    replacer = Replacer()
    files = Folder(folder, replacer.is_of_interest)
    replacer.detect(files.parts)
    replacer.replace(files.parts, lambda part, found: MASK)
    for path, document in files.documents.items():
        for part in document.parts if is_secrets_file(path.name) else ():
            part.replacement = MASK if isinstance(part.original, str) else MASK.encode()
    files.save()


def mask_known(folder: Path, known: Iterable[str]) -> None:
    """Mask these secrets and those of the environment. It is quick, as it looks for no others."""
    replacer = Replacer()
    replacer.secrets.update(known)
    if replacer.secrets:
        files = Folder(folder, replacer.is_of_interest)
        replacer.replace(files.parts, lambda part, found: MASK)
        files.save()
