"""Finding secrets in configs, URIs and messages, and masking them."""

import re
from collections.abc import Iterable
from numbers import Integral, Number
from typing import Any

MASK = "***"

_ALWAYS = r"passw(?:or)?d|passphrase|secret|credentials?|authorization"
_KEYS = r"(?:api|access|private|account|signing|license|wandb|ssh)_?key"
_SECRET_WORD = re.compile(rf"(?:{_ALWAYS}|{_KEYS})s?(?:_|$)")
# `max_tokens` and `auth=True` are settings, so these count only as a name's end, on text.
_SECRET_ENDING = re.compile(r"token$|(?:^|_)(?:auth|pwd|pass|cookie)$")
_SECRET_NUMBER = re.compile(rf"(?:{_ALWAYS}|{_KEYS})$")
# Groups 1 and 3 stay, and group 2 is the secret.
_IN_TEXT = (
    re.compile(r"(://[^\s/:]*:)([^\s/]+)(@)"),
    re.compile(r"(\b(?:postgres|mysql|mssql)[\w+]*://[^\s/:]*:)([^\s@]+)(@)"),  # With a "/"
    re.compile(r"(https?://)([^\s/:@]{16,})(@)"),  # A token in the user's place
    re.compile(r"(\bBearer )([\w.~+/=-]{6,})()"),
)
_ASSIGNMENT = re.compile(
    rf"""(?i)((?:{_ALWAYS}|{_KEYS}|token|pwd)['"]?(?:=|(?<=['"]): ))"""
    r"""('[^']*'|"[^"]*"|[^\s&,;)]+)()"""
)


def is_secret(name: str, value: Any) -> bool:
    if value is None or isinstance(value, bool | float):
        return False
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", "_", name).lower()
    if isinstance(value, Number):
        return isinstance(value, Integral) and bool(_SECRET_NUMBER.search(words))
    return bool(_SECRET_WORD.search(words) or _SECRET_ENDING.search(words))


def secrets_in(text: str) -> set[str]:
    """Passwords in URIs, and values that the text assigns to secret-looking names."""
    matches = (match for pattern in (*_IN_TEXT, _ASSIGNMENT) for match in pattern.finditer(text))
    return {match[2].strip("'\"") for match in matches} - {MASK, "", "None"}


def without(text: str, secrets: Iterable[str]) -> str:
    # Masking a very short secret everywhere would garble the text and give the secret away.
    for secret in sorted((secret for secret in secrets if len(secret) >= 4), key=len, reverse=True):
        text = text.replace(secret, MASK)
    return text


def masked(text: str, known: Iterable[str] = ()) -> str:
    """Text without the known secrets, and without those that it shows to be secrets."""
    text = without(text, known)
    for pattern in (*_IN_TEXT, _ASSIGNMENT):
        text = pattern.sub(rf"\1{MASK}\3", text)
    return text
