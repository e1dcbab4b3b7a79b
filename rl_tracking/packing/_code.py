"""The code that a model carries, as files by their path in the model folder.

code/           the `code_paths`, which go first on the import path
packed_code/    the user's packages, which stand in for what cannot be imported
packed.json     the modules to act and to train, the envs that were registered, and requirements
"""

import base64
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from rl_tracking.errors import FormatError
from rl_tracking.packing._envs import PackedEnv
from rl_tracking.utils.files import Files, content_hash

CODE_FOLDER = "code"
PACKED_FOLDER = "packed_code"
INDEX = "packed.json"
LINK_SUFFIX = ".rl_tracking_link"  # Such a file holds the path in `code/` of its real content.


def is_code_file(name: str) -> bool:
    return name == INDEX or name.startswith((f"{CODE_FOLDER}/", f"{PACKED_FOLDER}/"))


def module_of(path: str) -> str:
    """The module of a source file, from its path below an entry of the import path."""
    return path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")


@dataclass(frozen=True)
class Code:
    """A model's code. Without files it is false."""

    files: Files

    def __bool__(self) -> bool:
        return bool(self.files)

    @classmethod
    def among(cls, files: Files) -> "Code":
        return cls({name: data for name, data in files.items() if is_code_file(name)})

    @classmethod
    def in_folder(cls, model: Path) -> "Code":
        paths = [model / INDEX, *model.glob(f"{CODE_FOLDER}/**/*")]
        paths += model.glob(f"{PACKED_FOLDER}/**/*")
        files = (path for path in paths if path.is_file() and "__pycache__" not in path.parts)
        return cls({path.relative_to(model).as_posix(): path.read_bytes() for path in files})

    @cached_property
    def key(self) -> str:
        return content_hash(self.files)

    @cached_property
    def unlinked(self) -> "Code":
        """The code with a copy of each file under every name that it has."""
        files = Files()
        for name, data in self.files.items():
            if not name.endswith(LINK_SUFFIX):
                files[name] = data
                continue
            target = f"{CODE_FOLDER}/{os.fsdecode(data)}"
            if target in self.files:
                files.setdefault(name.removesuffix(LINK_SUFFIX), self.files[target])
        return Code(files)

    def inside(self, folder: str) -> Files:
        """One folder's files, by their paths within it."""
        prefix, files = f"{folder}/", self.files.items()
        return {name.removeprefix(prefix): data for name, data in files if name.startswith(prefix)}

    def sources(self, folder: str) -> Files:
        """One folder's sources, by module."""
        files = self.unlinked.inside(folder).items()
        return {module_of(name): data for name, data in files if name.endswith(".py")}

    @cached_property
    def _index(self) -> dict[str, Any]:
        try:
            return dict(json.loads(self.files.get(INDEX, b"{}")))
        except (ValueError, TypeError) as error:
            raise FormatError(f"The model's {INDEX} is damaged: {error!r}") from error

    @property
    def needed(self) -> list[str]:
        """The packed modules that acting and the env import. The rest came with their package."""
        return list(self._index.get("needed", ()))

    def modules(self, *, to_train: bool) -> list[str]:
        """The needed modules, and `to_train` also those of callbacks, learners and the like."""
        return [*self.needed, *(self._index.get("training", ()) if to_train else ())]

    @property
    def needed_key(self) -> str:
        """A hash of the needed modules alone."""
        sources = self.sources(PACKED_FOLDER)
        return content_hash({name: sources.get(name, b"") for name in self.needed})

    @property
    def requirements(self) -> list[str]:
        return list(self._index.get("requirements", ()))

    @cached_property
    def envs(self) -> dict[str, PackedEnv]:
        return {
            name: PackedEnv(
                name,
                base64.b64decode(env["factory"]),
                {env_id: base64.b64decode(spec) for env_id, spec in env["specs"].items()},
            )
            for name, env in self._index.get("envs", {}).items()
        }

    def with_index(
        self,
        envs: Mapping[str, PackedEnv],
        needed: list[str],
        requirements: list[str],
        training: Sequence[str] = (),
    ) -> "Code":
        stored = {
            name: {
                "factory": _text(env.factory),
                "specs": {env_id: _text(spec) for env_id, spec in env.specs.items()},
            }
            for name, env in envs.items()
        }
        index: dict[str, Any] = {"envs": stored, "needed": needed, "requirements": requirements}
        if training:
            index["training"] = list(training)
        return Code(self.files | {INDEX: json.dumps(index, indent=1, sort_keys=True).encode()})


def _text(pickled: bytes) -> str:
    return base64.b64encode(pickled).decode()
