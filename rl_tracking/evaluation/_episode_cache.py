"""Finished batches on disk, so that an interrupted job goes on where it stopped."""

import json
from functools import cache
from pathlib import Path

from rl_tracking._notices import Notices
from rl_tracking.evaluation._episode import Cast, Episode, Played
from rl_tracking.evaluation._loaded_code import is_unchanged

_STORED = ("env", "task", "is_own_task", "cast", "episodes", "code")


class EpisodeCache:
    """Finished episodes: a file for each checkpoint, env and set of rules, a line for a batch."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._notices = Notices()
        self._is_unchanged = cache(is_unchanged)

    def read(self, key: str) -> dict[range, Played]:
        try:
            lines = (self.folder / f"{key}.jsonl").read_bytes().splitlines()
        except OSError:
            return {}
        batches = {}
        for line in lines:
            try:
                record = json.loads(line)
                episodes = [Episode(*fields) for fields in record["episodes"]]
                seeds = range(episodes[0].seed, episodes[-1].seed + 1)
                if all(self._is_unchanged(name, *was) for name, was in record["code"].items()):
                    place = record["env"], record["task"], record["is_own_task"]
                    batches[seeds] = Played(episodes, *place, Cast(*record["cast"]))
            except (ValueError, LookupError, TypeError):
                continue  # Torn by a kill; that batch is played again.
        return batches

    def add(self, key: str, played: Played) -> None:
        record = json.dumps({name: getattr(played, name) for name in _STORED})
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with (self.folder / f"{key}.jsonl").open("a", encoding="utf-8") as file:
                file.write(f"\n{record}")  # The break comes first, to end a torn line.
        except OSError as error:
            self._notices.warn(f"finished episodes cannot be kept for resuming: {error}", "write")
