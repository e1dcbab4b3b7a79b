"""Whether a named value is a secret. The less its name says, the more it must look like a key."""

import re
from collections.abc import Collection
from fnmatch import fnmatch
from functools import lru_cache
from typing import Literal

# Every name that may be a secret's has one of these in it.
HINT = r"key|token|secret|pass|pwd|auth|credential|cookie|sig|app[_-]?id"

_ABOUT_A_SECRET = re.compile(
    r"_(?:path|file|dir|env|var|variable|name|type|len|length|prompt|field)$"
)
_SURE = re.compile(
    r"(?:passw(?:or)?d|passphrase|credential|authorization|secret_(?:phrase|value|string|pin)"
    r"|(?:api|access|private|account|signing|licen[sc]e|wandb|ssh|secret|subscription|app|client"
    r"|consumer|encryption|auth)_?key)s?(?:_|$)"
    r"|(?:^|_)(?:api|app|client|access|auth|bearer|refresh|session|login|user|admin|root|db|hf"
    r"|git[a-z]*|wandb|mlflow|slack|aws|smtp|proxy|secret)_(?:\w+_)?"
    r"(?:token|pass|pwd|auth|cookie|secret)$|(?:^|_)(?:pwd|cookie)$"
)
_LIKELY = re.compile(r"(?:token|secrets?|passcode)$|(?:^|_)(?:auth|pass)$")
_OF_A_NUMBER = re.compile(r"(?:passw(?:or)?d|(?:api|access|licen[sc]e)_?key|secret_pin)$")
_POSSIBLE = re.compile(r"(?:^|_)(?:keys?|tokens|sig|signature|app_?id)(?:_?\d+|_id)?$")
# These belong to an algorithm, a vocabulary or a table.
_HARMLESS = re.compile(
    r"(?:^|_)(?:(?:first|second|third|last|final|extra|single|multi|one|two|forward|backward|low"
    r"|high|band|by|per|allow|can|on)_pass|(?:eos|bos|sos|eot|pad|padding|unk|sep|cls|mask|start"
    r"|end|stop|special|blank|per|player)_tokens?|(?:sort|obs|observation|info|action|reward|state"
    r"|metric|cache|hash|foreign|partition|group|index|join|lookup|s3|object|input|output|goal|image"
    r"|mask|row|column|feature|label|target|policy|module|rng|prng|public|tracking)_keys?)$"
)
# Nothing, a mask, a template, a variable's name or a type
_NO_VALUE = re.compile(
    r"\s*|\*+|None|null|<.*>|\[[A-Z]+\]|\$?\{.*|[>|][-+]?|\*[a-z_]+|\$[A-Z_]+|%(?:\(\w+\))?[sdr]|\.\.\."
    r"|(?:[A-Z]+_)+(?:KEY|TOKEN|SECRET|PASSWORD)|(?:str|bytes|int|Optional\[\w+\])(?: \| None)?"
)
_WORD = re.compile(r"(?:[A-Z]{0,5}(?:[A-Z]?[a-z]{2,15})(?:[A-Z][a-z]{1,15})*|[A-Z]{1,12}|[a-z])?")
_PLAIN = re.compile(r"[A-Z]?[a-z]*(?:[_ ][a-z]+)*(?:_\d{1,3})?|[A-Z]+")
# Under a name such as `auth` or `token`: a way to log in, a ticker or a coin's public address
_A_SETTING = re.compile(
    r"(?i:none|off|basic|bearer|digest|oauth2?|default|disabled)|0x[\da-fA-F]{40}"
    r"|[A-Z]{4,5}|\d?[A-Z]{2,5}[-/_][A-Z]{2,5}"
)
HARMLESS_MARK = "!"  # Before a name among the secret keys, it says that this one holds none.
_FILES = (".env", ".env.*", "*.env", ".netrc", ".pgpass", "id_rsa", "id_ed25519", "*.p12", "*.pfx")

Rank = Literal["sure", "likely", "adjective", "possible"]


@lru_cache(maxsize=4096)
def words_of(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", "_", name).lower().strip("_")


@lru_cache(maxsize=4096)
def rank_of(name: str) -> Rank | None:
    """How strongly a name suggests a secret."""
    words = words_of(name)
    if _ABOUT_A_SECRET.search(words):
        return None
    if _SURE.search(words):  # A header's name is no secret, and its value looks like one.
        return "possible" if words.endswith("_header") else "sure"
    if _HARMLESS.search(words):
        return None
    if _LIKELY.search(words):
        return "likely"
    if "secret_" in words:  # A game has its `secret_word`.
        return "adjective"
    return "possible" if _POSSIBLE.search(words) else None


def is_among(name: str, keys: Collection[str]) -> bool:
    """Whether a name is one of `keys`, which may be paths such as `env_config/account`."""
    secret = (key for key in keys if not key.startswith(HARMLESS_MARK))
    ends = (words_of(end) for key in secret for end in (key, re.split(r"[/.]", key)[-1]))
    return bool(keys) and words_of(name) in ends


def is_secret(
    name: str, value: object, keys: Collection[str] = (), *, may_be_a_choice: bool = False
) -> bool:
    """Whether a text or a number is a secret. `keys` are more names that hold one, or none.

    Where a value `may_be_a_choice`, as in a search or in code, a plain word under a name such as
    `aux_pass` is none.
    """
    if isinstance(value, bool) or not isinstance(value, str | int):
        return False
    text, rank = str(value), rank_of(name)
    if is_among(name, keys):
        rank = "sure"
    harmless = [key[1:] for key in keys if key.startswith(HARMLESS_MARK)]
    if rank is None or _NO_VALUE.fullmatch(text) or is_among(name, harmless):
        return False
    if isinstance(value, int):  # `password_attempts` and `pad_token` are numbers too.
        is_long = words_of(name).endswith(("secret", "passcode")) and len(text) >= 6
        return is_among(name, keys) or is_long or bool(_OF_A_NUMBER.search(words_of(name)))
    if rank == "sure":
        is_prose = text.count(" ") > 1 and "phrase" not in name.lower()
        return not (may_be_a_choice and (is_prose or words_of(text) == words_of(name)))
    if may_be_a_choice and len(text) >= 20 and len(set(text)) == len(text):  # An alphabet
        return False
    if rank == "possible":
        return looks_like_a_key(text) and (len(text) >= 16 or words_of(name) not in ("key", "keys"))
    if _A_SETTING.fullmatch(text):
        return False
    if rank == "adjective" or may_be_a_choice:
        is_plain = (_PLAIN.fullmatch(text) and len(text) < 20) or ("_" in text and is_wordy(text))
        return is_distinctive(text) and " " not in text and not is_plain
    return len(text) >= 4


def name_before(before: object, value: object, *, is_pair: bool) -> str:
    """The name that an item gives the next: as a command's option, or as the first of a pair."""
    if not (isinstance(before, str) and isinstance(value, str)):
        return ""
    is_named = (
        is_pair and rank_of(before) == "sure" and is_distinctive(value) and not rank_of(value)
    )
    return before if is_named or before.startswith("--") else ""


def is_wordy(text: str) -> bool:
    """Whether a text is made of words and short numbers, as the names that people choose are."""
    chunks = (chunk for chunk in re.split(r"[\W_]+", text) if len(chunk) > 3)
    words = (re.sub(r"^\d{1,4}|\d{1,4}$", "", chunk) for chunk in chunks)
    return all(len(word) <= 24 and _WORD.fullmatch(word) for word in words)


def looks_like_a_key(text: str) -> bool:
    if not re.fullmatch(r"[\w+=!#$%&*@^~:-][\w+/=!#$%&*@^~:.-]{7,}", text):
        return False
    return not is_wordy(text) or bool(re.fullmatch(r"(?=.*\d{3})[a-zA-Z\d-]{16,}", text))


def is_much_like_a_key(text: str) -> bool:
    """Enough so to be taken for one where a secret's name is only near it."""
    is_mixed = re.fullmatch(r"(?=.*[a-zA-Z])(?=(?:.*\d){3})[\w+=-]{12,200}", text)
    return bool(is_mixed) and looks_like_a_key(text)


def is_distinctive(secret: str) -> bool:
    """Whether a text is the secret wherever it stands, and not by chance."""
    if secret.isdecimal():
        return len(secret) >= 8
    return len(secret) >= (16 if _PLAIN.fullmatch(secret) else 6)


def is_secrets_file(path: str) -> bool:
    """Whether a file is there to hold secrets, so that nothing of it is worth uploading."""
    name = path.rpartition("/")[2]
    is_named_so = name.endswith((".txt", ".key")) and rank_of(name[:-4]) == "sure"
    return is_named_so or any(fnmatch(name, pattern) for pattern in _FILES)
