"""From a checkpoint's pickles to the code and the requirements that it needs elsewhere."""

import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatch
from functools import cache, partial
from pathlib import Path

from rl_tracking.packing._carrier import inherited_code
from rl_tracking.packing._code import CODE_FOLDER, PACKED_FOLDER, Code, module_of
from rl_tracking.packing._importing import folder_of
from rl_tracking.packing._needs import Needs, data_files, package_of
from rl_tracking.packing._places import files_of, imported_file, is_users, places_in, places_of
from rl_tracking.packing._references import Pickles
from rl_tracking.packing._requirements import requirements_for
from rl_tracking.packing._sources import Reach
from rl_tracking.utils.files import Files
from rl_tracking.utils.secrets import is_secrets_file
from rl_tracking.utils.text import error_text, listed

MOST_BYTES, MOST_FILES = 10_000_000, 1000
_TESTS = ("test_*.py", "*_test.py", "conftest.py")


@dataclass
class Pack:
    """What goes into a model beside its checkpoint, and what would still not load elsewhere."""

    code: Code = field(default_factory=lambda: Code({}))
    requirements: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    inherited_paths: list[str] = field(default_factory=list)  # A warm start's parent's `code_paths`

    @property
    def announcement(self) -> str | None:
        """What is uploaded without having been asked for."""
        files = self.code.inside(PACKED_FOLDER)
        packages = sorted({name.partition("/")[0] for name in files})
        size = f"{len(files)} file(s), {-(-sum(map(len, files.values())) // 1000):,} kB"
        parts = [f"the sources of {listed(packages)} ({size})"] if files else []
        parts += [f"their parent's {listed(self.inherited_paths)}"] if self.inherited_paths else []
        parts += [f"how the env {name!r} is made" for name in self.code.envs]
        if not parts:
            return None
        return f"Models carry {' and '.join(parts)}. save_code=False turns that off."


class Packer:
    """Packs for any number of checkpoints. It reads each file once, so all get the same code.

    `explicit` are the files of `code_paths`.
    """

    def __init__(self, explicit: Files, *, finds_needed: bool) -> None:
        self.explicit = explicit
        self._finds_needed = finds_needed
        self._contents: dict[Path, bytes] = {}

    def remember_imported(self) -> None:
        """Read the user's imported modules now, before they are edited for the next experiment."""
        for module in list(sys.modules.values()) if self._finds_needed else ():
            file = imported_file(module)
            if file and file.endswith(".py") and is_users(file):
                with suppress(OSError):
                    self._read(Path(file).absolute())

    def _read(self, file: Path) -> bytes:
        if file not in self._contents:
            self._contents[file] = file.read_bytes()
        return self._contents[file]

    def pack(self, pickles: Pickles) -> Pack:
        inherited = inherited_code(pickles.config if self._finds_needed else b"")
        explicit = inherited.inside(CODE_FOLDER)
        pack = Pack(inherited_paths=sorted({name.partition("/")[0] for name in explicit}))
        explicit |= self.explicit
        if left_out := sorted(filter(is_secrets_file, explicit)):
            pack.warnings.append(
                f"The model lacks {listed(left_out)}, since such files hold secrets."
            )
        kept = (name for name in explicit if name not in left_out)
        pack.code = Code(
            {f"{CODE_FOLDER}/{name}": _uploadable(name, explicit[name]) for name in kept}
        )
        if self._finds_needed:
            try:
                reach = Reach(_places_function(inherited), self._read)
                self._add_needed(pack, Needs(pickles, reach, inherited.envs))
            except Exception as error:
                pack.warnings.append(
                    f"The code that the model needs could not be found ({error_text(error)}), "
                    "so it may not load elsewhere. Name that code with code_paths."
                )
        return pack

    def _add_needed(self, pack: Pack, needs: Needs) -> None:
        reach, given = needs.reach, {package_of(name) for name in pack.code.sources(CODE_FOLDER)}
        needed = {
            path: file for path, file in reach.sources.items() if package_of(path) not in given
        }
        packages = sorted({package_of(path) for path in needed})
        beside = dict(
            reversed([each for name in packages for each in files_of(name, reach.places(name))])
        )
        others = {path: file for path, file in beside.items() if _is_source(path, file)}
        fitting = self._within_limits(needed, others, pack)
        files = {path: _uploadable(path, data) for path, data in fitting.items()}
        pack.requirements, doubts = requirements_for(reach.installed)
        pack.warnings += [*needs.warnings(given), *doubts]
        if data := data_files(needs, needed, beside):
            pack.warnings.append(
                f"The model's code or env_config names {listed(data)}, and only sources are "
                "packed. If it needs that elsewhere, keep it in a package, find it by `__file__`, "
                "and name that package in code_paths."
            )
        if edited := [str(file) for file in needed.values() if self._was_edited(file)]:
            pack.warnings.append(
                f"{listed(edited)} changed after training began. Models carry the code as it was "
                "then, while trials that started later may have imported the new."
            )
        if files or needs.envs:
            packed = {f"{PACKED_FOLDER}/{path}": data for path, data in files.items()}
            modules = sorted(module_of(path) for path in needed)
            pack.code = Code(pack.code.files | packed).with_index(
                needs.envs, needed=modules, requirements=pack.requirements
            )

    def _was_edited(self, file: Path) -> bool:
        return not file.is_file() or file.read_bytes() != self._read(file)

    def _within_limits(self, needed: dict[str, Path], others: dict[str, Path], pack: Pack) -> Files:
        """The files that fit into a model: the needed first, and the small before the large."""
        every, files, room = others | needed, Files(), MOST_BYTES
        sizes = {path: file.stat().st_size for path, file in every.items()}
        for path in sorted(every, key=lambda path: (path not in needed, sizes[path], path)):
            if sizes[path] <= room and len(files) < MOST_FILES:
                files[path], room = self._read(every[path]), room - sizes[path]
        if left := sorted(every.keys() - files.keys(), key=lambda path: (path not in needed, path)):
            effect = "which it needs" if left[0] in needed else "which no import leads to"
            pack.warnings.append(
                f"A model carries {MOST_BYTES // 10**6} MB or {MOST_FILES:,} files of sources at "
                f"most, so it lacks {listed(left)}, {effect}. code_paths has no limit."
            )
        return files


def _places_function(inherited: Code) -> Callable[[str], list[Path]]:
    @cache
    def places(folder: Path | None, package: str) -> list[Path]:
        if folder is None:
            return places_of(package)
        own = places_of(package, without_models=True)
        first, last = (places_in(folder / each, package) for each in (CODE_FOLDER, PACKED_FOLDER))
        return first or own + last

    return partial(places, folder_of(inherited) if inherited else None)


def _uploadable(name: str, content: bytes) -> bytes:
    """A source's content, never empty: MLflow would send it chunked, and some proxies hang."""
    return content or (b"\n" if name.endswith(".py") else b"")


def _is_source(path: str, file: Path) -> bool:
    is_test = any(fnmatch(file.name, pattern) for pattern in _TESTS)
    is_module = path.endswith(".py") and file.stem.isidentifier() and file.is_file()
    return is_module and not is_test and is_users(str(file.resolve()))
