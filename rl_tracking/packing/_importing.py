"""Making a model's code importable beside the user's, so that no model runs another's by accident.

Of the models whose code has a top-level name in common, one is active. The modules of the others
wait outside `sys.modules`, and are swapped in while their model acts. So a plain `import` gives the
code that was loaded last.

Packed code has a finder of its own, since even the end of the path would beat an editable install.
It has a folder of its own too, since MLflow and older releases put `code/` first on the path.
"""

import shutil
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import cache, partial
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from filelock import FileLock

from rl_tracking.packing._code import CODE_FOLDER, PACKED_FOLDER, Code
from rl_tracking.packing._envs import PackedEnv, sparing_registrations
from rl_tracking.packing._sources import (
    MODEL_CODE_PREFIX,
    Reach,
    file_of,
    finders,
    imported_file,
    is_users,
    places_in,
    places_of,
)
from rl_tracking.utils.files import Files, write_files
from rl_tracking.utils.notices import Notices
from rl_tracking.utils.secrets import PLACEHOLDER_START
from rl_tracking.utils.text import listed

_LOCK_FILE = "in-use.lock"
_LONGEST_STEP_S = 5

_notices = Notices()


class _Unpacked:
    """A model's code in a folder that lasts as long as this process, unless it is uninstalled."""

    def __init__(self, code: Code) -> None:
        _remove_leftovers()
        self.folder = Path(tempfile.mkdtemp(prefix=MODEL_CODE_PREFIX))
        self._delete = weakref.finalize(self, shutil.rmtree, self.folder, ignore_errors=True)
        self._lock = FileLock(self.folder / _LOCK_FILE, thread_local=False)
        self._lock.acquire()
        write_files(code.unlinked.files, self.folder)
        self.explicit = _with_parents(code.sources(CODE_FOLDER))
        self.packed = _with_parents(code.sources(PACKED_FOLDER))
        self.modules = self.explicit | self.packed
        self.envs = list(code.envs.values())
        self.rivals: list[_Unpacked] = []
        self.threads: list[int] = []  # Those that use it without a lock, as it had no rival
        self._entry = str(self.folder / CODE_FOLDER) if code.inside(CODE_FOLDER) else None
        self._waiting: dict[str, ModuleType] = {}

    def owns(self, module: Any) -> bool:
        return _location(module).startswith(str(self.folder))

    def activate(self) -> None:
        if self in _active:
            return
        for rival in self.rivals:
            rival.deactivate()
        _active.append(self)
        if self._entry:
            sys.path.insert(0, self._entry)
        if _Fallback not in sys.meta_path:
            sys.meta_path.insert(0, _Fallback)
        _put_back({name: m for name, m in self._waiting.items() if name not in sys.modules})

    def deactivate(self) -> None:
        if self in _active:
            _active.remove(self)
            if self._entry in sys.path:
                sys.path.remove(self._entry)
            self._waiting = _take_out(self.modules, self.owns)

    def remove(self) -> None:
        was_active = self in _active
        self.deactivate()
        for rival in self.rivals:
            rival.rivals.remove(self)
        if was_active and self.rivals:
            self.rivals[-1].activate()
        for path in list(sys.path_importer_cache):
            if path.startswith(str(self.folder)):
                sys.path_importer_cache.pop(path, None)
        self._lock.release()
        self._delete()


_unpacked: dict[str, _Unpacked] = {}
_active: list[_Unpacked] = []
_swapping = threading.RLock()


class _Loader(SourceFileLoader):
    def __init__(self, name: str, path: str, envs: list[PackedEnv]) -> None:
        super().__init__(name, path)
        self._envs = envs

    def exec_module(self, module: ModuleType) -> None:
        with sparing_registrations(self._envs):
            super().exec_module(module)


class _Fallback:
    """Finds a packed module if no other finder has it. It is asked first, to overrule a folder
    that merely has the name of a package."""

    @classmethod
    def find_spec(
        cls, name: str, path: Sequence[str] | None = None, target: Any = None
    ) -> ModuleSpec | None:
        code = next((each for each in _active if name in each.packed), None)
        if code is None:
            return None
        others = (finder.find_spec(name, path) for finder in finders() if finder is not cls)
        own: ModuleSpec | None = next(filter(None, others), None)
        if own and own.origin and not own.origin.startswith(str(code.folder)):
            return own
        folder = code.folder / PACKED_FOLDER
        located = file_of(name, places_in(folder, name.partition(".")[0]))
        if located:
            loader = _Loader(name, str(located[1]), code.envs)
            return spec_from_file_location(name, located[1], loader=loader)
        namespace = ModuleSpec(name, None, is_package=True)
        namespace.submodule_search_locations = [str(folder.joinpath(*name.split(".")))]
        return own or namespace


def _with_parents(modules: Iterable[str]) -> set[str]:
    return {name.rsplit(".", cut)[0] for name in modules for cut in range(name.count(".") + 1)}


def _location(module: Any) -> str:
    known = getattr(module, "__dict__", {})  # `getattr` would make a lazy module import itself.
    with suppress(KeyError):  # A namespace's path asks its parent, which may be out.
        return str(known.get("__file__") or next(iter(known.get("__path__", ())), ""))
    return ""


def _take_out(names: Iterable[str], is_meant: Callable[[Any], bool]) -> dict[str, ModuleType]:
    taken = {name: sys.modules[name] for name in names if is_meant(sys.modules.get(name))}
    for name, module in taken.items():
        del sys.modules[name]
        parent, _, last = name.rpartition(".")
        if parent not in taken and getattr(sys.modules.get(parent), last, None) is module:
            delattr(sys.modules[parent], last)
    return taken


def _put_back(modules: dict[str, ModuleType]) -> None:
    sys.modules.update(modules)
    for name, module in modules.items():
        parent, _, last = name.rpartition(".")
        if parent not in modules and parent in sys.modules:
            vars(sys.modules[parent]).setdefault(last, module)


def _remove_leftovers() -> None:
    """Delete the folders of ended processes. Ray kills its workers before they can."""
    for lock in Path(tempfile.gettempdir()).glob(f"{MODEL_CODE_PREFIX}*/{_LOCK_FILE}"):
        with suppress(OSError):
            if time.time() - lock.stat().st_mtime > 10:  # Else its owner may be about to lock it.
                with FileLock(lock, timeout=0):
                    shutil.rmtree(lock.parent, ignore_errors=True)


def _unpack(code: Code) -> _Unpacked:
    known = _unpacked.get(code.key)
    if known:
        return known
    with _swapping:
        if code.key not in _unpacked:
            new = _Unpacked(code)
            new.rivals = [other for other in _unpacked.values() if other.modules & new.modules]
            for rival in new.rivals:
                rival.rivals.append(new)
            _unpacked[code.key] = new
        new = _unpacked[code.key]
    # A step that began on another thread may still import, so its code must stay until it ends.
    deadline, own = time.monotonic() + _LONGEST_STEP_S, {threading.get_ident()}
    while any(set(each.threads) - own for each in new.rivals) and time.monotonic() < deadline:
        time.sleep(0.001)
    return new


def folder_of(code: Code) -> Path:
    return _unpack(code).folder


def install(code: Code) -> None:
    """Make code importable, until other code that has one of its names is installed."""
    if code:
        unpacked = _unpack(code)
        with _swapping:
            unpacked.activate()


def uninstall(key: str) -> None:
    """Delete the files of the code that has this key, and forget its modules."""
    with _swapping:
        if key in _unpacked:
            _unpacked.pop(key).remove()


def using(code: Code | None, *, alone: bool = False) -> AbstractContextManager[None]:
    """Make code importable for a block. `alone`, its `code_paths` beat what is imported already."""
    return _in_use(_unpack(code), alone) if code else nullcontext()


@contextmanager
def _in_use(code: _Unpacked, alone: bool) -> Iterator[None]:
    thread = threading.get_ident()
    code.threads.append(thread)  # Before the look at its rivals, so that a new one waits.
    try:
        if code in _active and not code.rivals:
            yield
            return
    finally:
        code.threads.remove(thread)
    with _swapped_in(code, alone):
        yield


@contextmanager
def _swapped_in(code: _Unpacked, alone: bool) -> Iterator[None]:
    with _swapping, ExitStack() as undo:
        if code not in _active:
            for rival in [each for each in code.rivals if each in _active]:
                undo.callback(rival.activate)
                rival.deactivate()
            if alone and code.explicit:
                names = [name for name in sys.modules if name.partition(".")[0] in code.explicit]
                undo.callback(_put_back, _take_out(names, lambda m: is_users(_location(m))))
            undo.callback(code.deactivate)
            code.activate()
        yield


def borrowed_modules(code: Code, needed: Callable[[], Iterable[str]]) -> list[str]:
    """Of the modules that a model needs, those that another model has brought."""
    others = [each for each in _active if each is not _unpacked.get(code.key)]
    names = sorted(needed()) if others else []
    return [name for name in names if any(each.owns(sys.modules.get(name)) for each in others)]


def _local_file(module: str) -> Path | None:
    located = file_of(module, places_of(module.partition(".")[0], without_models=True))
    return located[1] if located else None


def is_local(code: Code, *, to_train: bool = False) -> bool:
    """Whether this program has modules of its own for all that the code is needed for."""
    return not code.inside(CODE_FOLDER) and all(map(_local_file, code.modules(to_train=to_train)))


def sources_in_use(code: Code, *, to_train: bool = False) -> Files:
    """The files that this program would take from the model, having no module in their place."""
    packed = code.sources(PACKED_FOLDER)
    needed = {name: packed[name] for name in code.modules(to_train=to_train) if name in packed}
    return code.inside(CODE_FOLDER) | {
        name: needed[name] for name in needed if not _local_file(name)
    }


def with_local_edits(code: Code, *, to_train: bool = False) -> Code:
    """The code as this program would import it, for workers that cannot see its files."""
    reach = Reach(cache(partial(places_of, without_models=True)))
    reach.follow(code.modules(to_train=to_train))
    edits = {f"{PACKED_FOLDER}/{path}": file.read_bytes() for path, file in reach.sources.items()}
    return Code(code.files | edits)


def warn_of_differences(
    code: Code, imported: Mapping[str, object] | None = None, *, to_train: bool = False
) -> None:
    """Warn once if a module that wins over the model's differs from it.

    Over `code_paths`, only the modules win that are among the `imported`.
    """
    packed = code.sources(PACKED_FOLDER)
    modules = code.modules(to_train=to_train)
    pairs = [(_local_file(name), packed[name]) for name in modules if name in packed]
    for name, content in code.sources(CODE_FOLDER).items():
        file = imported_file((imported or {}).get(name))
        if file and MODEL_CODE_PREFIX not in file:
            pairs.append((Path(file), content))
    changed = [str(file) for file, content in pairs if file and _differs(file, content)]
    if changed:
        _notices.warn(
            f"The model was trained with other code than {listed(changed)}. Yours is used, since "
            "it can be imported. To use the model's, run where yours cannot.",
            f"{code.key} {changed}",
        )


def _differs(file: Path, content: bytes) -> bool:
    """Whether a file has other content, apart from secrets and the line ends that git changes."""
    if not file.is_file():
        return False
    ours, theirs = file.read_bytes().rstrip().splitlines(), content.rstrip().splitlines()
    pairs, mark = zip(ours, theirs, strict=False), PLACEHOLDER_START.encode()
    return len(ours) != len(theirs) or any(a != b and mark not in b for a, b in pairs)
