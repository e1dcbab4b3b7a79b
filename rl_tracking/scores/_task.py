"""A task: the problem that a score was earned on.

An object in the env's config counts by its class and contents, and a function by its name and
closure, but not by its code.
"""

import json
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from rl_tracking.results import PlainConfig, leaves
from rl_tracking.utils.secrets import words_of
from rl_tracking.utils.text import digest, listed, shortened

_SEED = (  # Any other seed, such as `map_seed`, may draw the problem itself.
    r"(?:(?:env|environment|game|sim|simulator|random|rng|np|numpy|torch|base|global|master|start"
    r"|initial|reset|episode|run|trial|worker|train|training|eval|evaluation|test)_)*seed"
)
_PLACE = r"_?(?:dir|directory|folder|path|file)"
_ADDRESS = (
    r"\w+://.+|(?:localhost|\d+(?:\.\d+){3}|[\w.-]+\.[a-z]{2,}|\[?[\da-f]*:[\da-f]*:[\da-f:]*\]?"
    r"|[\w-]*(?:node|gpu|server|worker|ip-)[\w-]*)(?::\d+)?|[\w-]+:\d{4,5}"
)
# The settings that tell runs apart and leave the problem as it is: a key in snake case, and what
# its value must look like. The key alone says too little, as a `host` may be a bat.
_NAMES_A_RUN = {
    rf"{_SEED}(?:_offset)?|random_state": r"-?\d+|\[[\d, ]*\]|(?:RandomState|Generator)\(.*",
    rf"{_SEED}s": r"\[[\d, ]*\]",  # One number counts them.
    r"(?:\w+_)?ports?": r"\[?(?:'?(?:\d{4,5}|-1|0|80|443)'?,? ?)*\]?",
    r"(?:\w+_)?(?:host|hostname|ip)": _ADDRESS,
    r"server_(?:address|url)": r".+",
    r"device": r"(?:device\(type='|/device:|/)?(?:auto|cuda|mps|xla|[cgntx]pu)\b.*|-1|[0-7]",
    rf"(?:\w+_)?(?:logs?|logging|out|output|results?|monitor|tensorboard|tmp|temp){_PLACE}": (
        r"(?![-\d.]+$).+|\.+"
    ),
    # A file with such a key may be the env's input, as a saved game or a recording is.
    rf"(?:\w+_)?(?:save|videos?|record|recording|cache|work|run|trial|experiment){_PLACE}"
    r"|checkpoint_dir": r"(?![-\d]+$|.*\w\.[a-z]\w{0,5}$).+",
    r"(?:\w+_)?(?:run|worker)_(?:id|name|index)": r".+",
    # An env may have trials and jobs of its own. A run's id is long, and its name has a number.
    r"(?:\w+_)?(?:trial|job|exp|experiment)_(?:id|index)": r"(?:.*[\W_])?(?=.*\d)[\da-f]{5}.*",
    r"(?:\w+_)?(?:trial|job|exp|experiment)_name": r".*(?:\d|run|test|debug|default|baseline).*",
    r"render|render_mode|headless|no_graphics|log_level|verbose": r"\w+",
}
_OF_THE_PROBLEM = re.compile(r"(?:n|num|min|max|input|load|demo|expert|source|target|goal)_")
_LONGEST_TASK_TAG = 4000


@dataclass(frozen=True)
class Task:
    """The problem that a score was earned on. Tasks with the same name are the same task.

    The name is the user's, or else is made of the env and its settings.
    """

    name: str
    env: str = field(default="", compare=False)
    # Each value as text, by its path. None if they were too many to store.
    settings: Mapping[str, str] | None = field(default=None, compare=False)

    @classmethod
    def of(
        cls,
        env: str | None,
        env_config: Mapping[Any, Any],
        name: str | None = None,
        *,
        keys: Collection[str] = (),
        known: Collection[str] = (),
    ) -> "Task":
        """Secrets do not count. `keys` and `known` are as for `PlainConfig`."""
        plain = _normalized(PlainConfig(env_config, in_full=True, keys=keys, known=known).data)
        settings = {
            path: shortened(json.dumps(value, sort_keys=True, ensure_ascii=False), 60)
            for path, value in sorted(leaves(plain), key=lambda leaf: leaf[0])
            if value != {}
        }
        env = shortened(env or "", 100)
        mark = f"-{digest(json.dumps(settings), 8)}" if settings else ""
        return cls(name or (env or "default") + mark, env, settings)

    def to_tag(self) -> str:
        text = json.dumps(vars(self))
        is_short = len(text) <= _LONGEST_TASK_TAG
        return text if is_short else json.dumps(vars(self) | {"settings": None})

    @staticmethod
    @lru_cache(maxsize=256)  # A model's many versions share a few.
    def from_tag(text: str) -> "Task":
        with suppress(ValueError, TypeError, KeyError, AttributeError):
            stored = json.loads(text)
            settings = stored["settings"] and {k: str(v) for k, v in stored["settings"].items()}
            return Task(str(stored["name"]), str(stored["env"]), settings)
        return Task(text)  # Someone has typed a name into the tag.

    def is_played_as(self, played: "Task") -> bool | None:
        """Whether episodes had this task's env and settings, under any name. None if unknown."""
        # Evaluation names an env's class with its module, and training without.
        if played.env != self.env and not played.env.endswith(f".{self.env}"):
            return False if self.env else None
        if self.settings is None or played.settings is None:
            return None
        return self.settings == played.settings

    def difference(self, other: "Task") -> str:
        """In words, what sets another task apart from this one."""
        if self.env and other.env and self.env != other.env:
            return f"env differs ({self.env!r} and {other.env!r})"
        ours, theirs = self.settings, other.settings
        if ours is None or theirs is None or ours == theirs:
            return f"task differs ({self.name!r} and {other.name!r})"
        keys = [
            f"{key} ({ours.get(key, 'not set')} and {theirs.get(key, 'not set')})"
            for key in sorted({*ours, *theirs})
            if ours.get(key) != theirs.get(key)
        ]
        return f"env_config differs in {listed(keys)}"

    def __str__(self) -> str:
        settings = [f"{key}={value}" for key, value in (self.settings or {}).items()]
        return f"{self.name} ({listed(settings)})" if settings else self.name


def _normalized(value: Any) -> Any:
    """Plain data without what only names a run, and with 1.0 as 1."""
    if isinstance(value, dict):
        return {key: _normalized(item) for key, item in value.items() if not names_a_run(key, item)}
    if isinstance(value, list):
        return [_normalized(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def names_a_run(key: str, value: Any) -> bool:
    """Whether a setting only tells runs apart, as a seed, a port or a log folder does."""
    words = words_of(key)
    if isinstance(value, dict) or _OF_THE_PROBLEM.match(words):
        return False
    text = str(_normalized(value))
    return any(
        text in ("None", "") or re.fullmatch(values, text, re.IGNORECASE)
        for keys, values in _NAMES_A_RUN.items()
        if re.fullmatch(keys, words)
    )
