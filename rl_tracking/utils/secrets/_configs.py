"""Finding secrets in a config that is made of JSON values, and masking them."""

import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from rl_tracking.utils.secrets._keys import is_among, is_secret, name_before, rank_of
from rl_tracking.utils.secrets._texts import (
    MASK,
    Found,
    environment_secrets,
    find,
    occurrences,
    replaced,
)


class MaskedConfig:
    """A config's `data`, in which its `secrets` are masked.

    `keys` are more names that hold a secret, and the `known` secrets are masked wherever they
    stand. A value below one of the names in `choices` is less readily taken for a secret.
    """

    def __init__(
        self,
        config: dict[str, Any],
        keys: Collection[str],
        known: Iterable[str],
        choices: Collection[str],
    ) -> None:
        self._keys, self._choices = keys, choices
        self.secrets: set[str] = set()
        self.secret_keys: set[str] = set()  # Those that are masked as a whole
        data = self._without_named_secrets(config, "", is_a_choice=False)
        self._known = {*self.secrets, *known, *environment_secrets(keys)}
        self.data: dict[str, Any] = self._without_repeats(data) if self._known else data

    def _without_named_secrets(self, value: Any, name: str, is_a_choice: bool) -> Any:
        is_a_choice |= name in self._choices or name.endswith("model_config")
        if self._is_secret_as_a_whole(value, name, is_a_choice):
            texts = (str(v) for v in _values_in(value) if isinstance(v, str) or v is value)
            self.secrets.update(re.sub(r"^b'(.*)'$", r"\1", text) for text in texts)
            self.secret_keys.add(name)
            return MASK
        if isinstance(value, dict):  # A variable may stand as {"name": "API_KEY", "value": ...}.
            names = {"value": name_before(value.get("name"), value.get("value"), is_pair=True)}
            return {
                self._text(key): self._without_named_secrets(
                    item, names.get(key) or key, is_a_choice
                )
                for key, item in value.items()
            }
        if isinstance(value, list):
            items = []
            for before, item in zip([None, *value], value, strict=False):
                own_name = name_before(before, item, is_pair=len(value) == 2)
                items.append(self._without_named_secrets(item, own_name, is_a_choice))
            return items
        return self._text(value) if isinstance(value, str) else value

    def _is_secret_as_a_whole(self, value: Any, name: str, is_a_choice: bool) -> bool:
        if not (rank_of(name) or is_among(name, self._keys)):
            return False
        tested = [value]
        if isinstance(value, dict | list):  # The numbers in it say nothing.
            tested = [each for each in _values_in(value) if isinstance(each, str)]
        return any(is_secret(name, v, self._keys, may_be_a_choice=is_a_choice) for v in tested)

    def _text(self, text: str) -> str:
        return self._masked(text, find(text, keys=self._keys)) if len(text) > 8 else text

    def _without_repeats(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._without_repeats(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._without_repeats(item) for item in value]
        if isinstance(value, str):
            return self._masked(value, occurrences(value, self._known))
        return value

    def _masked(self, text: str, found: Iterable[Found]) -> str:
        found = list(found)
        self.secrets.update(each.secret for each in found)
        return replaced(text, found, lambda _: MASK)


def _values_in(data: Any) -> Iterator[Any]:
    if isinstance(data, dict | list):
        for item in data.values() if isinstance(data, dict) else data:
            yield from _values_in(item)
    else:
        yield data
