"""The files that some modules lead to: the user's sources, and the installed packages to pin.

Nothing is imported to find out.
"""

import ast
import json
import os
import sys
import sysconfig
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from importlib import metadata
from importlib.machinery import EXTENSION_SUFFIXES, ModuleSpec, PathFinder
from importlib.util import find_spec, resolve_name
from pathlib import Path
from typing import Any

from rl_tracking.utils.secrets import masked

MODEL_CODE_PREFIX = "rl_tracking_code_"  # Of the folders that models' code is imported from

_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_THIS_PACKAGE = f"{Path(__file__).parent.parent}{os.sep}"
_SUFFIXES = ("/__init__.py", ".py", *EXTENSION_SUFFIXES)

# Every model requires these already. A checkout of one is not the user's code.
_PROVIDED = {"__main__", "gymnasium", "mlflow", "numpy", "ray", "rl_tracking", "torch"}
_NEVER_ON_IMPORT = ("TYPE_CHECKING", "typing.TYPE_CHECKING", "__name__ == '__main__'")

# Gymnasium installs what these envs import only as extras.
_EXTRAS = {"gymnasium.envs.box2d": ("Box2D", "pygame"), "gymnasium.envs.mujoco": ("mujoco",)}


def is_users(file: str | None) -> bool:
    """Whether a module's file is the user's own: neither installed nor ours."""
    if not file or file.startswith((*_LIBRARIES, _THIS_PACKAGE)):
        return False
    return "site-packages" not in file and "dist-packages" not in file


def imported_file(module: object) -> str | None:
    """An imported module's file. `getattr` would make a lazy module import itself."""
    file = getattr(module, "__dict__", {}).get("__file__")
    return file if isinstance(file, str) else None


def places_of(package: str, *, without_models: bool = False) -> list[Path]:
    """The file or the folders of a top-level module."""
    with suppress(ImportError, ValueError):
        places = _places(find_spec(package))
        if not (without_models and any(MODEL_CODE_PREFIX in str(place) for place in places)):
            return places
        path = [entry for entry in sys.path if MODEL_CODE_PREFIX not in str(entry)]
        for finder in finders():
            spec = finder.find_spec(package, path if finder is PathFinder else None)
            places = [each for each in _places(spec) if MODEL_CODE_PREFIX not in str(each)]
            if places:
                return places
    return []


def finders() -> list[Any]:
    return [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]


def places_in(folder: Path, package: str) -> list[Path]:
    return [place for place in (folder / package, folder / f"{package}.py") if place.exists()]


def _places(spec: ModuleSpec | None) -> list[Path]:
    if spec and spec.submodule_search_locations is not None:
        return [Path(folder).absolute() for folder in spec.submodule_search_locations]
    return [Path(spec.origin).absolute()] if spec and spec.origin and spec.has_location else []


def file_of(module: str, places: Sequence[Path]) -> tuple[str, Path] | None:
    """A module's path below the import path, and its file, from the places of its package."""
    package, *parts = module.split(".")
    for place in places:
        if place.is_file():
            return None if parts else (package + place.suffix, place)
        for suffix in _SUFFIXES if parts else _SUFFIXES[:1]:
            inside = "".join(f"/{part}" for part in parts) + suffix
            file = Path(f"{place}{inside}")
            if file.is_file():
                return package + inside, file
    return None


def files_of(package: str, places: Sequence[Path]) -> Iterator[tuple[str, Path]]:
    """All files in a package's importable folders, each with its path below the import path."""
    for place in places:
        for parent, folders, names in os.walk(place):
            folders[:] = sorted(name for name in folders if _is_own_folder(Path(parent, name)))
            for file in (Path(parent, name) for name in sorted(names)):
                yield f"{package}/{file.relative_to(place).as_posix()}", file


def _is_own_folder(folder: Path) -> bool:
    is_environment = any((folder / mark).exists() for mark in ("pyvenv.cfg", "conda-meta"))
    return folder.name.isidentifier() and folder.name != "__pycache__" and not is_environment


@dataclass
class Reach:
    """Follows imports. `places` finds a top-level module, and `read` gives a file's content."""

    places: Callable[[str], list[Path]]
    read: Callable[[Path], bytes] = Path.read_bytes
    sources: dict[str, Path] = field(default_factory=dict)  # By their path below the import path
    compiled: set[str] = field(default_factory=set)  # The user's modules that have no source
    installed: dict[str, Path] = field(default_factory=dict)  # By module
    texts: dict[str, set[str]] = field(default_factory=dict)  # Each source's literals
    found: set[str] = field(default_factory=set)
    _asked: set[str] = field(default_factory=set)

    def follow(self, modules: Iterable[str]) -> None:
        waiting = list(modules)
        while waiting:
            module = waiting.pop()
            if module in self._asked or not all(map(str.isidentifier, module.split("."))):
                continue
            self._asked.add(module)
            package = module.partition(".")[0]
            if package in _PROVIDED or package in sys.stdlib_module_names:
                self.found.add(module)
            else:
                located = file_of(module, self.places(package))
                if located:
                    self.found.add(module)
                    waiting += self._visit(module, *located)
            waiting.append(module.rpartition(".")[0])

    def _visit(self, module: str, path: str, file: Path) -> Iterator[str]:
        if not is_users(str(file.resolve())) or _distribution_of(module, file):
            self.installed[module] = file
        elif file.suffix != ".py":
            self.compiled.add(module)
        else:
            self.sources[path] = file
            package = module if path.endswith("/__init__.py") else module.rpartition(".")[0]
            imports, self.texts[path] = _scan(self.read(file), package)
            yield from imports


@lru_cache(2000)  # Each trial of a sweep, and each model of an evaluation, has the same files.
def _scan(source: bytes, package: str) -> tuple[list[str], set[str]]:
    """The modules that a source may import, and its literals."""
    try:
        nodes = list(_running(ast.parse(source)))
    except (SyntaxError, ValueError, RecursionError):
        return [], set()
    constants = (node.value for node in nodes if isinstance(node, ast.Constant))
    texts = {text for text in constants if isinstance(text, str)}
    return [*_imports_in(nodes, package), *named_modules(texts)], texts


def _running(tree: ast.AST) -> Iterator[ast.AST]:
    """The nodes that can run once a module is imported."""
    waiting = [tree]
    while waiting:
        node = waiting.pop()
        yield node
        is_skipped = isinstance(node, ast.If) and ast.unparse(node.test) in _NEVER_ON_IMPORT
        waiting += getattr(node, "orelse", ()) if is_skipped else ast.iter_child_nodes(node)


def _imports_in(nodes: Iterable[ast.AST], package: str | None) -> Iterator[str]:
    """The modules that some nodes import. What `from` takes may be no module."""
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):
                base = resolve_name("." * node.level + (node.module or ""), package)
                yield from (base, *(f"{base}.{alias.name}" for alias in node.names))
        elif isinstance(node, ast.Call) and node.args and isinstance(node.args[0], ast.Constant):
            function = getattr(node.func, "attr", None) or getattr(node.func, "id", None)
            if function in ("import_module", "__import__"):
                yield str(node.args[0].value)


def named_modules(texts: Iterable[str]) -> Iterator[str]:
    """The modules that texts such as `module:name` and `module.Class` may name."""
    for text in texts:
        module, _, name = text.rpartition(":" if ":" in text else ".")
        is_name = name[:1].isupper() or (":" in text and name.isidentifier())
        if module and is_name and len(text) < 200 and " " not in text:
            yield module


def extras_for(entry_point: str) -> list[str]:
    """The modules that one of Gymnasium's own envs needs besides."""
    return [m for prefix, more in _EXTRAS.items() if entry_point.startswith(prefix) for m in more]


def _distribution_of(module: str, file: Path) -> metadata.Distribution | None:
    """The distribution that installed a module's file beside its own record."""
    depth = module.count(".")
    root = file.parents[depth + 1 if file.name == "__init__.py" else depth]
    entry, package = f"\n{file.relative_to(root).as_posix()},", module.partition(".")[0]
    records = _records_in(root, root.stat().st_mtime_ns)
    owners = [each for each, record in records if entry in record]
    if not owners and root.name.endswith("-packages"):  # Some installers keep no record.
        for each, _ in records:
            name = (each.metadata["Name"] or "").lower().replace("-", "_")
            if package in (each.read_text("top_level.txt") or name).split():
                return each
    return next(iter(owners), None)


@lru_cache(8)
def _records_in(folder: Path, _changed_at: int) -> list[tuple[metadata.Distribution, str]]:
    found = metadata.distributions(path=[str(folder)])
    return [(each, f"\n{each.read_text('RECORD') or ''}") for each in found]


def requirements_for(installed: Mapping[str, Path]) -> tuple[list[str], list[str]]:
    """The requirements for some modules, and a warning for each that no index may have."""
    lines, warnings = set[str](), set[str]()
    for module, file in installed.items():
        distribution = _distribution_of(module, file)
        if distribution is None:
            warnings.add(
                f"The model needs {module.partition('.')[0]}, which is installed without a name "
                "and a release, so it is not among the requirements. Add it with code_paths."
            )
            continue
        name, url = distribution.metadata["Name"], _source_url(distribution)
        if url and _can_be_shared(url):
            lines.add(f"{name} @ {url}")
            continue
        line = f"{name}=={distribution.version.partition('+')[0]}"
        lines.add(line)
        if url:
            warnings.add(
                f"The model requires {line}, which was installed from {masked(url)}, so an index "
                "may lack it or have a stranger's. Install it with `pip install -e` to have its "
                "sources packed, or add it with code_paths."
            )
    return sorted(lines), sorted(warnings)


def _can_be_shared(url: str) -> bool:
    return "file:" not in url and "?" not in url and masked(url) == url


def _source_url(distribution: metadata.Distribution) -> str | None:
    """Where it was installed from, unless that was an index. conda notes its build folder."""
    if "conda" in (distribution.read_text("INSTALLER") or ""):
        return None
    source = json.loads(distribution.read_text("direct_url.json") or "{}")
    url = source.get("url")
    control = source.get("vcs_info")
    if control:
        url = f"{control['vcs']}+{url}@{control['commit_id']}"
    folder = source.get("subdirectory")
    return f"{url}#subdirectory={folder}" if folder else url
