"""From `code_paths` and pickles to the code and the requirements that a model carries."""

import math
import os
import pickle
import re
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatch
from functools import cache, partial
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import StrictBool

from rl_tracking.errors import ArgumentError
from rl_tracking.packing._carrier import inherited_code
from rl_tracking.packing._code import CODE_FOLDER, LINK_SUFFIX, PACKED_FOLDER, Code, module_of
from rl_tracking.packing._envs import PackedEnv, comes_with_gymnasium, gymnasium_specs
from rl_tracking.packing._importing import folder_of
from rl_tracking.packing._references import (
    Pickles,
    References,
    holds_one,
    references_of,
    references_to_train,
)
from rl_tracking.packing._sources import (
    Reach,
    extras_for,
    files_of,
    imported_file,
    is_users,
    named_modules,
    places_in,
    places_of,
    requirements_for,
)
from rl_tracking.rllib import pickled_env
from rl_tracking.utils.files import Files
from rl_tracking.utils.notices import Notices
from rl_tracking.utils.secrets import is_secrets_file
from rl_tracking.utils.text import error_text, listed

MOST_BYTES, MOST_FILES = 10_000_000, 1000
_TESTS = ("test_*.py", "*_test.py", "conftest.py")

_FINDS_ITSELF = re.compile(rb"__file__|importlib.*resources|pkgutil")

CodePaths = Sequence[str | os.PathLike[str]] | None
SaveCode = Annotated[Literal["needed"] | StrictBool, "give 'needed', True or False"]
_MOST_LINKS = 2
_notices = Notices()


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
        size = f"{len(files)} file(s), {math.ceil(sum(map(len, files.values())) / 1000):,} kB"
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
        if not self._finds_needed:
            return
        for module in list(sys.modules.values()):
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
        left_out = sorted(filter(is_secrets_file, explicit))
        if left_out:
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
                self._add_needed(pack, _Needs(pickles, reach, inherited.envs))
            except Exception as error:  # It reads any pickle, and asks any import hook.
                pack.warnings.append(
                    f"The code that the model needs could not be found ({error_text(error)}), "
                    "so it may not load elsewhere. Name that code with code_paths."
                )
        return pack

    def _add_needed(self, pack: Pack, needs: "_Needs") -> None:
        reach, given = needs.reach, {_package_of(name) for name in pack.code.sources(CODE_FOLDER)}
        needed = {
            path: file for path, file in reach.sources.items() if _package_of(path) not in given
        }
        training = {
            path: file for path, file in needs.to_train.items() if _package_of(path) not in given
        }
        packages = sorted({_package_of(path) for path in needed | training})
        beside: dict[str, Path] = {}
        for name in packages:
            for path, file in files_of(name, reach.places(name)):
                beside.setdefault(path, file)  # As on import, a package's first folder wins.
        others = {path: file for path, file in beside.items() if _is_source(path, file)}
        fitting = self._within_limits(needed, others | training, pack)
        files = {path: _uploadable(path, data) for path, data in fitting.items()}
        pack.requirements, doubts = requirements_for(reach.installed)
        pack.warnings += [*needs.warnings(given), *doubts]
        data = _data_files(needs, needed, beside)
        if data:
            pack.warnings.append(
                f"The model's code or env_config names {listed(data)}, and only sources are "
                "packed. If it needs that elsewhere, keep it in a package, find it by `__file__`, "
                "and name that package in code_paths."
            )
        edited = [str(file) for file in needed.values() if self._was_edited(file)]
        if edited:
            pack.warnings.append(
                f"{listed(edited)} changed after training began. Models carry the code as it was "
                "then, while trials that started later may have imported the new."
            )
        if files or needs.envs:
            packed = {f"{PACKED_FOLDER}/{path}": data for path, data in files.items()}
            modules = sorted(module_of(path) for path in needed)
            pack.code = Code(pack.code.files | packed).with_index(
                needs.envs, modules, pack.requirements, sorted(map(module_of, training))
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
        left = sorted(every.keys() - files.keys(), key=lambda path: (path not in needed, path))
        if left:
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


class _Needs:
    """The modules and the registered envs that a checkpoint leads to."""

    def __init__(self, pickles: Pickles, reach: Reach, inherited: Mapping[str, PackedEnv]) -> None:
        self._inherited = inherited
        self.reach, self.texts = reach, set[str]()
        self._required = set[str]()
        references = references_of(pickles)
        self._names = references.envs
        self._follow(references)
        factories = {name: self._factory(name) for name in sorted(self._names)}
        specs = self._specs()
        for env in factories.values():
            specs |= env.specs
        self.envs = {
            name: PackedEnv(name, env.factory, specs)
            for name, env in factories.items()
            if env.factory or name in specs
        }
        # Followed apart, so that what callbacks import is no requirement of a policy.
        further, named = Reach(reach.places, reach.read), references_to_train(pickles.config)
        further.follow([*named.modules, *named.guesses])
        self.to_train = {p: file for p, file in further.sources.items() if p not in reach.sources}

    def _follow(self, named: References) -> None:
        self._required |= named.modules
        self.texts |= named.texts
        self.reach.follow([*named.modules, *named.guesses, *named_modules(named.texts)])

    def _factory(self, name: str) -> PackedEnv:
        env = PackedEnv(name, pickled_env(name) or b"", is_local=True)
        if env.factory and holds_one(PackedEnv, env.factory):  # A warm start has registered it.
            env = pickle.loads(env.factory)
        if not (env.is_local and env.factory):  # A later warm start may have taken the name.
            env = self._inherited.get(name, env)
        for pickled in filter(None, [env.factory, *env.specs.values()]):
            self._follow(references_of(Pickles(parts=[pickled])))
        return env

    def _specs(self) -> dict[str, bytes]:
        from ray import cloudpickle

        specs = {}
        for env_id, spec in gymnasium_specs(self.texts.union(*self.reach.texts.values())).items():
            if comes_with_gymnasium(env_id):
                self.reach.follow(extras_for(str(spec.entry_point)))
            else:
                specs[env_id] = cloudpickle.dumps(spec)
                self._follow(references_of(Pickles(parts=[specs[env_id]])))
        return specs

    def warnings(self, given: set[str]) -> Iterator[str]:
        reach = self.reach
        lost = (self._required - reach.found) | reach.compiled
        lost -= {name for name in lost if _package_of(name) in given or _is_namespace(name, reach)}
        if lost:
            yield (
                f"The model needs {listed(sorted(lost))}, of which no source is found here, so it "
                "will not load where that is missing. Add it with code_paths."
            )
        for name in sorted(self._names - self.envs.keys()):
            is_path = bool(set(named_modules([name])) & reach.found)
            if not (is_path or gymnasium_specs([name]) or comes_with_gymnasium(name)):
                yield (
                    f"The env {name!r} is not registered in this program, so models cannot carry "
                    "it. To evaluate them elsewhere, register it before saving, or pass env= there."
                )


def _package_of(path: str) -> str:
    return path.partition("/")[0].partition(".")[0]


def _is_namespace(module: str, reach: Reach) -> bool:
    package, *parts = module.split(".")
    return any(place.joinpath(*parts).is_dir() for place in reach.places(package))


def _data_files(needs: _Needs, needed: Mapping[str, Path], beside: Collection[str]) -> list[str]:
    """The files other than sources that the needed sources or the pickles seem to name.

    `beside` are the paths of all files in the needed packages.
    """
    texts = needs.texts.union(*(needs.reach.texts[path] for path in needed))
    found = {text for text in texts if _is_data_file(text, Path())}
    with_sources = {path.rpartition("/")[0] for path in beside if path.endswith(".py")}
    data = {path for path in beside if not path.endswith(".py")}
    data |= {path.rpartition("/")[0] for path in data} - with_sources
    for source, file in needed.items():
        if _FINDS_ITSELF.search(needs.reach.read(file)):
            own = needs.reach.texts[source]
            found |= {text for text in own if _is_data_file(text, file.parent)}
            words = {word for text in own for word in text.split("/")} | set(source.split("/"))
            found |= {path for path in data if words.issuperset(path.split("/"))}
    return sorted(found)


def _is_data_file(text: str, folder: Path) -> bool:
    """Whether a text names a file that is neither code nor part of an installed package."""
    with suppress(OSError, ValueError):
        if len(text) < 250 and Path(text).suffix not in ("", ".py", ".pyc"):
            return (folder / text).is_file() and is_users(str((folder / text).resolve()))
    return False


def checked_code_paths(given: Any) -> tuple[str, ...]:
    """`code_paths` as absolute paths, since the working folder may change before a read."""
    paths = [given] if isinstance(given, str | os.PathLike) else given or ()
    items: list[Any] = list(paths) if isinstance(paths, Iterable) else [paths]
    if not all(isinstance(path, str | os.PathLike) and os.fspath(path) for path in items):
        raise ArgumentError(
            f"code_paths must list files or folders, such as ['my_package']; got {given!r}."
        )
    located = {_located(Path(path).expanduser()): path for path in items}
    for path, as_given in located.items():
        if not path.exists():
            raise ArgumentError(f"code_paths names {as_given}, which does not exist.")
    return tuple(map(str, located))


def _located(path: Path) -> Path:
    """An absolute path. A link keeps its own name, by which it is imported."""
    return path.parent.resolve() / path.name if path.is_symlink() else path.resolve()


def read_code_paths(paths: Iterable[str], skipped: Sequence[str] = ()) -> Files:
    """The files under some paths, by the path that each has in a model's `code/`.

    A file that links give several names is there once, and the others refer to it.
    """
    paths = list(paths)
    checked_code_paths(paths)  # Under Ray Client, this is another machine.
    names = {
        file.relative_to(root.parent).as_posix(): file
        for root in map(Path, paths)
        for file in _files_below(root, ("__pycache__", ".git", *skipped), [root], set())
    }
    files, first_names = Files(), dict[Path, str]()
    for name in sorted(names, key=lambda name: names[name] != names[name].resolve()):
        first = first_names.setdefault(names[name].resolve(), name)
        if first == name:
            files[name] = names[name].read_bytes()
        else:
            files[name + LINK_SUFFIX] = os.fsencode(first)
    return files


def _files_below(
    path: Path, skipped: Sequence[str], above: list[Path], seen: set[Path], links: int = 0
) -> Iterator[Path]:
    """The files at or below a path. The folders `above` it were reached through some `links`."""
    if not path.is_dir():
        yield from filter(Path.is_file, [path])
        return
    real = path.resolve()
    seen.add(real)
    for entry in sorted(path.iterdir()):
        if entry.is_dir() and entry.name in skipped:
            continue
        is_link = entry.is_dir() and entry.is_symlink()
        target = entry.resolve() if is_link else None
        if target and any(folder.is_relative_to(target) for folder in (*above, real)):
            _notices.warn(
                f"The link {real / entry.name} in code_paths leads back to a folder that holds "
                "it, so it is not followed. Name in code_paths what the model needs from there."
            )
        # Folders that all link to each other would give each file countless names.
        elif not (links >= _MOST_LINKS and target in seen):
            yield from _files_below(entry, skipped, [*above, real], seen, links + is_link)
