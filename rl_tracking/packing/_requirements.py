"""Pinned requirements for the installed modules that a model's code imports."""

import json
from collections.abc import Iterator, Mapping
from functools import lru_cache
from importlib import metadata
from pathlib import Path

from rl_tracking.utils.secrets import masked

# Gymnasium installs what these envs import only as extras.
_EXTRAS = {"gymnasium.envs.box2d": ("Box2D", "pygame"), "gymnasium.envs.mujoco": ("mujoco",)}


def extras_for(entry_point: str) -> list[str]:
    """The modules that one of Gymnasium's own envs needs besides."""
    return [m for prefix, more in _EXTRAS.items() if entry_point.startswith(prefix) for m in more]


def distribution_of(module: str, file: Path) -> metadata.Distribution | None:
    """The distribution that installed a module's file beside its own record."""
    root = file.parents[module.count(".") + (file.name == "__init__.py")]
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
        if distribution := distribution_of(module, file):
            lines.add(_requirement(distribution))
            warnings.update(_index_warnings(distribution))
        else:
            warnings.add(
                f"The model needs {module.partition('.')[0]}, which is installed without a name "
                "and a release, so it is not among the requirements. Add it with code_paths."
            )
    return sorted(lines), sorted(warnings)


def _requirement(distribution: metadata.Distribution) -> str:
    name, url = distribution.metadata["Name"], _source_url(distribution)
    if url and _can_be_shared(url):
        return f"{name} @ {url}"
    return f"{name}=={distribution.version.partition('+')[0]}"


def _index_warnings(distribution: metadata.Distribution) -> Iterator[str]:
    if (url := _source_url(distribution)) and not _can_be_shared(url):
        yield (
            f"The model requires {_requirement(distribution)}, which was installed from "
            f"{masked(url)}, so an index may lack it or have a stranger's. Install it with "
            "`pip install -e` to have its sources packed, or add it with code_paths."
        )


def _can_be_shared(url: str) -> bool:
    return "file:" not in url and "?" not in url and masked(url) == url


def _source_url(distribution: metadata.Distribution) -> str | None:
    """Where it was installed from, unless that was an index. conda notes its build folder."""
    if "conda" in (distribution.read_text("INSTALLER") or ""):
        return None
    source = json.loads(distribution.read_text("direct_url.json") or "{}")
    url = source.get("url")
    if control := source.get("vcs_info"):
        url = f"{control['vcs']}+{url}@{control['commit_id']}"
    folder = source.get("subdirectory")
    return f"{url}#subdirectory={folder}" if folder else url
