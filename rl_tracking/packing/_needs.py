"""What a checkpoint needs besides its files: modules, registered envs and data."""

import pickle
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from rl_tracking.packing._envs import PackedEnv, comes_with_gymnasium, gymnasium_specs
from rl_tracking.packing._references import Pickles, references_of
from rl_tracking.packing._requirements import extras_for
from rl_tracking.packing._sources import Reach, named_modules
from rl_tracking.rllib import pickled_env
from rl_tracking.utils.text import listed

_FINDS_ITSELF = re.compile(rb"__file__|importlib.*resources|pkgutil")


class Needs:
    """The modules and the registered envs that a checkpoint leads to."""

    def __init__(self, pickles: Pickles, reach: Reach, inherited: Mapping[str, PackedEnv]) -> None:
        self._inherited = inherited
        self.reach, self.texts = reach, set[str]()
        self._required = set[str]()
        references = references_of(pickles)
        self._names = references.envs
        self._follow(references.modules, references.guesses, references.texts)
        factories = {name: self._factory(name) for name in sorted(self._names)}
        specs = self._specs()
        for env in factories.values():
            specs |= env.specs
        self.envs = {
            name: PackedEnv(name, env.factory, specs)
            for name, env in factories.items()
            if env.factory or name in specs
        }

    def _follow(self, modules: set[str], guesses: Iterable[str], texts: set[str]) -> None:
        self._required |= modules
        self.texts |= texts
        self.reach.follow([*modules, *guesses, *named_modules(texts)])

    def _follow_pickle(self, pickled: bytes) -> None:
        references = references_of(Pickles(parts=[pickled]))
        self._follow(references.modules, references.guesses, references.texts)

    def _factory(self, name: str) -> PackedEnv:
        env = PackedEnv(name, pickled_env(name) or b"", is_local=True)
        if PackedEnv.__module__.encode() in env.factory[:100]:  # A warm start has registered it.
            env = pickle.loads(env.factory)
        if not (env.is_local and env.factory):  # A later warm start may have taken the name.
            env = self._inherited.get(name, env)
        for pickled in filter(None, [env.factory, *env.specs.values()]):
            self._follow_pickle(pickled)
        return env

    def _specs(self) -> dict[str, bytes]:
        from ray import cloudpickle

        specs = {}
        for env_id, spec in gymnasium_specs(self.texts.union(*self.reach.texts.values())).items():
            if comes_with_gymnasium(env_id):
                self.reach.follow(extras_for(str(spec.entry_point)))
            else:
                specs[env_id] = cloudpickle.dumps(spec)
                self._follow_pickle(specs[env_id])
        return specs

    def warnings(self, given: set[str]) -> Iterator[str]:
        reach = self.reach
        lost = (self._required - reach.found) | reach.compiled
        lost -= {name for name in lost if package_of(name) in given or _is_namespace(name, reach)}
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


def package_of(path: str) -> str:
    return path.partition("/")[0].partition(".")[0]


def _is_namespace(module: str, reach: Reach) -> bool:
    package, *parts = module.split(".")
    return any(place.joinpath(*parts).is_dir() for place in reach.places(package))


def data_files(needs: Needs, needed: Mapping[str, Path], beside: Collection[str]) -> list[str]:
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
    with suppress(OSError, ValueError):
        return (
            len(text) < 250 and Path(text).suffix not in ("", ".py") and (folder / text).is_file()
        )
    return False
