"""Finding secrets in text, and masking them.

The shapes of keys are our own list. detect-secrets 1.5 has none for Hugging Face, Google or
Databricks, and some of its patterns would match ordinary settings.
"""

import hashlib
import json
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any, Literal, NamedTuple
from urllib.parse import quote, quote_plus

from rl_tracking.utils.secrets._keys import (
    HINT,
    is_distinctive,
    is_much_like_a_key,
    is_secret,
    is_wordy,
    rank_of,
    words_of,
)

MASK = "***"
_SHORT = 1000
_ALLOWANCE = "pragma: allowlist secret"
VARIABLE_PREFIX = "RL_TRACKING_SECRET_"
PLACEHOLDER_START = "<withheld:"
PLACEHOLDER = re.compile(rf"{PLACEHOLDER_START}(\w+)(?:\|(url|int))?>")

# A file is held to a higher bar than a message, since a change can break it.
Kind = Literal["message", "file", "python"]

_SHAPES = re.compile(
    r"(?<![A-Za-z0-9])(?:(?:AKIA|ASIA)[0-9A-Z]{16}\b|AIza[\w-]{35}|dapi[0-9a-f]{32}(?:-\d)?"
    r"|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]{8,}|SG\.[\w-]{16,}\.[\w-]{16,}|SK[0-9a-f]{32}\b"
    r"|(?:gh[pousr]_|github_pat_|gl(?:pat|rt|dt)-|hf_|sk-|[sr]k_(?:live|test)_|xox[abeprs]-|xapp-"
    r"|ya29\.|GOCSPX-|npm_|pypi-|wandb_v1_|gsk_|xai-|nvapi-|r8_|dop_v1_|shpat_|whsec_|hvs\.)"
    r"(?P<rest>[\w-]{20,}))"
    r"|-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----"
    r"(?:(?s:.{16,9000}?)-----END [A-Z ]*-----|[\w+/=\s\\]{16,})"
)
# The group is the secret.
_IN_AN_ADDRESS = (
    ("password", re.compile(r"://[^\s/:'\"]*:([^\s/\"]+)@")),
    ("password", re.compile(r"(?:postgres|mysql|mssql)[\w+]*://[^\s/:]*:([^\s@]+)@")),  # With "/"
    ("token", re.compile(r"https?://([^\s/:@]{16,})@")),  # In the user's place
    ("token", re.compile(r"hooks\.slack\.com/(?:services|workflows|triggers)/([\w/]{20,})")),
    ("token", re.compile(r"discord(?:app)?\.com/api/webhooks/\d+/([\w-]{20,})")),
    ("token", re.compile(r"api\.telegram\.org/bot(\d+:[\w-]{20,})")),
    ("password", re.compile(r"curl .{0,200}?(?:-u|--user) ['\"]?[\w.@-]+:([^\s'\"]+)")),
    ("password", re.compile(r"""[aA]uth ?[=(] ?\(?["'][\w.@-]+["'], *["']([^"'\n]+)["']""")),
    ("token", re.compile(r"Bearer ((?![a-z]+\b)[\w.~+/=-]{6,})")),
    ("token", re.compile(r"(?:uthorization\W{1,4})(?:Basic|Token) ([\w.~+/=-]{6,})")),
)
_QUOTED = r"""(?:\(\s*)?[bru]?(?P<{0}>["'])(?:(?P={0}){{2}})?(?P<{1}>(?:\\.|[^\n\\])*?)(?P={0})"""
_AFTER_A_NAME = (
    rf"""["']?\]? *(?::[\w |\[\]]{{1,40}}=|=|:) *{_QUOTED.format("quote", "quoted")}"""
    rf"""|["'],\s*{_QUOTED.format("mark", "argument")}"""
    r"""|=(?P<bare>[^\s&,;)"'\\]+)"""
    r"""|[ \t]*[=:][ \t]*(?:[&!]\S+ +|(?:[>|][-+]?)?\r?\n +)?(?P<line>[^\s"']*[^\s"':(\[{])"""
    r"""(?=[ \t]*(?:\r?$|[ \t]\#))"""
    r"""|>(?P<element>[^\s<]+)</"""
    r"""| (?P<option>[^\s"'-][^\s"']{5,})"""
    r"""|\b"""
)
_FORMS = "quoted", "argument", "bare", "line", "element", "option"
_TAKES_A_DEFAULT = re.compile(r"""(?:get|getenv|setdefault|putenv)\(\s*["']$""")
_AN_EXAMPLE = re.compile(r"(?i)your.*|changeme|pass(?:word)?|(.)\1*|.*[\s:]|[$%{].*")


_remembered: dict[str, str] = {}


class Found(NamedTuple):
    """A secret within a text."""

    start: int
    end: int
    secret: str
    name: str = ""  # What the text calls it
    is_quoted: bool = False  # Whether it is spelled as in a URL


def remember(secrets: Mapping[str, str]) -> None:
    """Have this process treat secrets as if its environment had them, each under that name."""
    _remembered.update({secret: name for secret, name in secrets.items() if is_distinctive(secret)})


def environment_secrets(keys: Collection[str] = ()) -> dict[str, str]:
    """The values of the variables with a secret's name, or one of `keys`, each with that name."""
    return _remembered | _secrets_among(tuple(os.environ.items()), tuple(keys))


@lru_cache(maxsize=4)
def _secrets_among(variables: tuple[tuple[str, str], ...], keys: tuple[str, ...]) -> dict[str, str]:
    found = {}
    for name, value in sorted(variables, reverse=True):
        is_long = is_distinctive(value) or len(value) >= 8
        is_named = is_long and is_secret(name, value) and not os.path.exists(value)  # noqa: PTH110
        if value and (is_named or name in keys or name.startswith(VARIABLE_PREFIX)):
            found[value] = name
    return found


def find(text: str, kind: Kind = "message", keys: Collection[str] = ()) -> Iterator[Found]:
    """The secrets that a text itself gives away, by their shape or by what stands before them."""
    search = _candidates_again if len(text) <= _SHORT else _candidates
    for found in search(text, kind, tuple(keys)):
        if MASK in found.secret or PLACEHOLDER_START in found.secret:
            continue
        if kind == "python" and len(found.secret) < 6:
            continue
        if kind != "message":
            rest_of_line = text[found.end : found.end + 500].partition("\n")[0]
            if _ALLOWANCE in rest_of_line or _AN_EXAMPLE.fullmatch(found.secret):
                continue
        yield found


def _candidates(text: str, kind: Kind, keys: tuple[str, ...]) -> tuple[Found, ...]:
    return *_by_shape(text), *_by_name(text, kind, keys)


# A sweep's configs and checkpoints repeat the same thousand short texts.
_candidates_again = lru_cache(maxsize=4096)(_candidates)


def _by_shape(text: str) -> Iterator[Found]:
    for match in _SHAPES.finditer(text):
        if not (match["rest"] and is_wordy(match["rest"])):
            yield Found(*match.span(), match[0])
    for name, pattern in _IN_AN_ADDRESS:
        yield from (Found(*match.span(1), match[1], name) for match in pattern.finditer(text))


@lru_cache(maxsize=16)
def _assignments(keys: tuple[str, ...]) -> re.Pattern[str]:
    hints = "|".join([HINT, *(re.escape(words_of(key).rpartition("_")[2]) for key in keys)])
    return re.compile(rf"(?im)(?P<name>(?:{hints})[\w-]{{0,40}})(?=(?:{_AFTER_A_NAME}))")


def _by_name(text: str, kind: Kind, keys: tuple[str, ...]) -> Iterator[Found]:
    for match in _assignments(keys).finditer(text):
        line = text[max(0, match.start() - 200) : match.start()].rpartition("\n")[2]
        before = re.sub(r"[\w-]+$", "", line)
        name = line[len(before) :] + match["name"]
        form = next((each for each in _FORMS if match[each] is not None), "")
        is_assigned = _is_assigned(form, name, before, kind)
        leads_on = not is_assigned or (form in ("bare", "line") and {"(", "{"} & set(match[form]))
        if leads_on and (rank_of(name) in ("sure", "likely") or words_of(name) == "tokens"):
            yield from _keys_in_scope(text, match.end(), line, name, kind, keys)
        if not is_assigned:
            continue
        is_in_query = form == "bare" and before.endswith(("?", "&", "&amp;"))
        # In a URL, these names mean nothing else.
        more = (*keys, "appid", "app_id", "sig", "signature") if is_in_query else keys
        is_a_setting = is_in_query or (kind == "message" and form in ("bare", "quoted"))
        if is_secret(name, match[form], more, may_be_a_choice=not is_a_setting):
            yield Found(*match.span(form), match[form], name)


def _is_assigned(form: str, name: str, before: str, kind: Kind) -> bool:
    """Whether what follows a name in this form is its value. `before` begins the name's line."""
    if form == "argument":
        return name.startswith("--") or bool(_TAKES_A_DEFAULT.search(before))
    if form == "option":
        return name.startswith("--")
    if kind == "python" and form != "quoted":  # It is a variable, unless it is in a string.
        is_in_string = before.count('"') % 2 == 1 or before.count("'") % 2 == 1
        return form == "bare" and (is_in_string or "#" in before)
    return bool(form)


def _keys_in_scope(
    text: str, start: int, line: str, name: str, kind: Kind, keys: tuple[str, ...]
) -> Iterator[Found]:
    """What looks much like a key in the list, the mapping or the call that follows a name.

    That is the rest of the line, and the lines below that are indented more, or a section's lines.
    """
    if not re.match(r"""\\?["']?[\]),]| *[:=]|\\?["'] *:|\r?\n *value""", text[start : start + 40]):
        return  # It is prose.
    indent = len(line) - len(line.lstrip(" "))
    below = r"[^\[\r\n]" if line.startswith("[") else rf" {{{indent}}}[ \t-]"
    # Data may have all its mappings on one line.
    on_the_line = r".*" if kind == "python" else r"\]?[^\]}\n]*"
    scope = re.compile(rf"{on_the_line}(?:\n{below}.*)*").match(text, start, start + 1000)
    assert scope
    for word in re.compile(r"[\w+-]{12,200}=*").finditer(text, *scope.span()):
        around = text[word.start() - 1] + text[word.end() : word.end() + 1]
        is_a_value = kind != "python" or around in ('""', "''")
        if is_a_value and is_much_like_a_key(word[0]) and is_secret(name, word[0], keys):
            yield Found(*word.span(), word[0], name)


def occurrences(text: str, secrets: Iterable[str]) -> Iterator[Found]:
    """Where known secrets stand in a text, also as JSON, Python, CSV or a URL spells them."""
    for secret in secrets:
        for spelling, is_quoted in _spellings(secret).items():
            if spelling in text:
                pattern = re.escape(spelling)
                if not is_distinctive(secret):  # "test" is not in "latest".
                    pattern = rf"(?<![^\W_]){pattern}(?![^\W_])"
                for match in re.finditer(pattern, text):
                    yield Found(*match.span(), secret, is_quoted=is_quoted)


@lru_cache(maxsize=256)
def _spellings(secret: str) -> dict[str, bool]:
    # Masking a very short secret everywhere would garble the text and give the secret away.
    if len(secret) < 4:
        return {}
    data = secret.encode(errors="replace")
    in_urls = dict.fromkeys([quote(data, safe=""), quote(data), quote_plus(data)], True)
    return in_urls | dict.fromkeys(
        [
            secret,
            json.dumps(secret)[1:-1],
            json.dumps(secret, ensure_ascii=False)[1:-1],
            repr(secret)[1:-1],
            secret.replace('"', '""'),
            secret.replace("'", "''"),
        ],
        False,
    )


def fingerprint(secret: str, variable: str) -> str:
    """Enough to recognise a secret elsewhere: its first two bytes, its length and its hash."""
    data = secret.encode(errors="replace")
    return f"{variable} {data[:2].hex()} {len(data)} {_hash(data)}"


def recognised(content: Any, fingerprints: Iterable[str]) -> dict[str, str]:
    """The secrets in a text or in bytes that have these fingerprints, each with its variable."""
    data = content.encode(errors="replace") if isinstance(content, str) else content
    found = {}
    for each in fingerprints:
        variable, beginning, length, digest = each.rsplit(" ", 3)
        start = data.find(bytes.fromhex(beginning), 0)
        while start >= 0 and _hash(data[start : start + int(length)]) != digest:
            start = data.find(bytes.fromhex(beginning), start + 1)
        if start >= 0:
            found[str(data[start : start + int(length)], "utf-8")] = variable
    return found


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def replaced(text: str, found: Iterable[Found], stand_in: Callable[[Found], str]) -> str:
    """The text with a stand-in for each secret. Of two that overlap, nothing is left."""
    pieces, end = list[str](), 0
    for each in sorted(found, key=lambda each: (each.start, -each.end, not each.is_quoted)):
        if each.start >= end:
            pieces += text[end : each.start], stand_in(each)
        end = max(end, each.end)
    return "".join([*pieces, text[end:]]) if pieces else text


def fitting(withheld: str, text: str) -> re.Match[str] | None:
    """A match if `text` is `withheld` with its placeholders filled in. Each of them is a group."""
    around = PLACEHOLDER.split(withheld)[::3]
    return re.fullmatch("(.+)".join(map(re.escape, around)), text, re.DOTALL)


def secrets_in(text: str, kind: Kind = "message", keys: Collection[str] = ()) -> set[str]:
    return {found.secret for found in find(text, kind, keys)}


def masked(text: str, known: Iterable[str] = ()) -> str:
    """As `without`, and without the environment's secrets."""
    return without(text, {*known, *environment_secrets()})


def without(
    text: str, known: Iterable[str], kind: Kind = "message", keys: Collection[str] = ()
) -> str:
    """Text without the secrets that it gives away, and without the known ones."""
    found = list(find(text, kind, keys))
    repeated = (each.secret for each in found if is_distinctive(each.secret))
    return replaced(text, [*found, *occurrences(text, {*known, *repeated})], lambda _: MASK)


def masked_uri(uri: str) -> str:
    """A URI without its password. It is the same in every process, so it can name a store."""
    return replaced(uri, find(uri), lambda _: MASK)
