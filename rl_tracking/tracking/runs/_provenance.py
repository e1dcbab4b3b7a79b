"""What it takes to repeat a run: the command, the state of git, the packages and the code.

Under Ray Client, the packages are the cluster's, and the rest is of the user's own program.
"""

import getpass
import json
import os
import platform
import re
import shlex
import subprocess
import sys
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from importlib import metadata
from pathlib import Path
from typing import Any

from rl_tracking import __version__
from rl_tracking.delivery import with_password
from rl_tracking.results import PlainConfig
from rl_tracking.rllib import is_worker
from rl_tracking.tracking._options import TrackingOptions
from rl_tracking.tracking._trial import LONGEST_TAG
from rl_tracking.utils.files import Files
from rl_tracking.utils.notices import Notices
from rl_tracking.utils.secrets import (
    MASK,
    Clues,
    Kind,
    is_distinctive,
    is_secret,
    is_secrets_file,
    masked,
    masked_uri,
    recognised,
    remember,
    secrets_in,
    without,
)
from rl_tracking.utils.text import storable

_LARGEST_DIFF = 10 * 2**20
_MLFLOW_VARIABLES = ("MLFLOW_TRACKING_URI", "MLFLOW_REGISTRY_URI", "MLFLOW_EXPERIMENT_NAME")
_LEFT_BEHIND = re.compile(r"(?:^|/)(?:mlruns|mlartifacts|site-packages)/")
_IN_REMOTE = re.compile(r"(?<=://)[^/]*@|\?.*")


@dataclass
class Provenance:
    """Tags and files for a sweep's runs, and the secrets that were seen on the way."""

    tags: dict[str, str] = field(default_factory=dict)
    files: Files = field(default_factory=dict)
    secrets: set[str] = field(default_factory=set)
    outer_run: str | None = None  # The user's own, under which the outermost of ours goes


@dataclass(frozen=True)
class Launch:
    """The part of the record that only the user's own program knows."""

    command: list[str] = field(default_factory=list)
    tags: dict[str, str] = field(default_factory=dict)
    sources: dict[str, str] = field(default_factory=dict)
    secrets: set[str] = field(default_factory=set)  # Those that it has masked
    fingerprints: list[str] = field(default_factory=list)  # Of the secrets in its environment
    variables: dict[str, str] = field(default_factory=dict)  # MLflow's, without any password

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        _FROM_CLIENT[:] = [self]
        if is_worker():
            for name, value in self.variables.items():
                os.environ.setdefault(name, value)


# Under Ray Client, Tune's driver is a worker on the cluster. The callback's pickle brings this.
_FROM_CLIENT: list[Launch] = []


def launch_for_the_cluster(options: TrackingOptions) -> Launch | None:
    """What a callback's pickle takes along. Tune's files are pickled there, and so lack it."""
    if _FROM_CLIENT and _script().match("ray/util/client/server/*.py"):
        return _FROM_CLIENT[0]  # The client's server unpickles each argument, and pickles it again.
    client = sys.modules.get("ray.util.client")
    if client is None or not client.ray.is_connected():
        return None
    given = {name: os.environ[name] for name in _MLFLOW_VARIABLES if os.environ.get(name)}
    return replace(
        _launch(options, Notices()),
        fingerprints=Clues.of(options.secrets).fingerprints,
        variables={name: with_password(masked_uri(text), "") or "" for name, text in given.items()},
    )


def provenance(config: PlainConfig, options: TrackingOptions, notices: Notices) -> Provenance:
    """The record of this program. Each part that cannot be read is left out."""
    launch = _FROM_CLIENT[0] if _FROM_CLIENT and is_worker() else _launch(options, notices)
    theirs = recognised(json.dumps(config.data), launch.fingerprints) if launch.fingerprints else {}
    remember(theirs)
    secrets = {*config.secrets, *launch.secrets, *theirs}
    tags = {"python_version": platform.python_version(), "rl_tracking_version": __version__}
    tags |= {
        tag: masked(text, filter(is_distinctive, secrets)) for tag, text in launch.tags.items()
    }
    if launch.command:
        command = shlex.join(masked(argument, secrets) for argument in launch.command)
        tags["command"] = storable(command)[:LONGEST_TAG]
    files = {name: text.encode(errors="surrogateescape") for name, text in launch.sources.items()}
    with notices.guard("recording the packages"):
        packages = dict(_packages())
        for name in ("ray", "mlflow", "torch", "gymnasium", "numpy"):
            if name in packages:
                tags[f"{name}_version"] = packages[name][0]
        lines = (f"{line}\n" for _, (_, line) in sorted(packages.items()))
        files["packages.txt"] = storable("".join(lines)).encode()
    return Provenance(tags, files, secrets)


def _launch(options: TrackingOptions, notices: Notices) -> Launch:
    launch, script, with_code = Launch(), _script(), options.save_code is True
    tags, sources, seen = launch.tags, launch.sources, set[str]()
    # MLflow's own login is masked here, and never written down, not even as a fingerprint.
    given = options.own_secrets.values()
    logins = {secret for text in given for secret in secrets_in(text) or [text]}
    logins |= {options.notify} if isinstance(options.notify, str) else set()
    with suppress(ImportError, KeyError, OSError):
        tags["mlflow.user"] = getpass.getuser()
    if not is_worker():
        if script.name:
            tags |= {"mlflow.source.name": storable(script.name), "mlflow.source.type": "LOCAL"}
        with notices.guard("recording the command"):
            launch.command.extend(without(each, logins) for each in _command(options.secrets, seen))
    # A launcher in site-packages says nothing about the user's code; the working folder does.
    is_users = bool(script.name) and "site-packages" not in script.parts
    with notices.guard("recording the code"):
        folder = script.absolute().parent if is_users else Path.cwd()
        tags |= _git_tags(folder, seen)
        if is_users and script.is_file():
            text = script.read_bytes().decode(errors="surrogateescape")
            seen |= secrets_in(text, "python", options.secrets)
            if with_code:
                sources[f"code/{script.name}"] = without(text, logins, "python", options.secrets)
        diff = _diff(folder, notices) if with_code and "git_commit" in tags else ""
        if diff:
            sources["code/uncommitted.diff"] = _masked_diff(diff, logins, options.secrets, seen)
    launch.secrets.update(filter(is_distinctive, seen - logins))
    return launch


def _script() -> Path:
    return Path(getattr(sys.modules.get("__main__"), "__file__", None) or "")


def _command(keys: Collection[str], seen: set[str]) -> list[str]:
    """The command line without its secrets, which are added to `seen`."""
    # `sys.orig_argv` has `-m`, and `sys.argv` what a launcher gave to the script.
    is_direct = sys.argv[1:] == sys.orig_argv[len(sys.orig_argv) - len(sys.argv) + 1 :]
    program, *arguments = sys.orig_argv if is_direct else ["python", *sys.argv]
    shown = [Path(program).name]
    for before, argument in zip(["", *arguments], arguments, strict=False):
        name, equals, value = argument.partition("=")
        is_a_value = re.fullmatch(r"--?[\w.-]+", before) and not argument.startswith("--")
        if is_a_value and is_secret(before, argument, keys):
            seen.add(argument)
            argument = MASK
        elif equals and re.fullmatch(r"[+\w./-]+", name) and is_secret(name, value, keys):
            seen.add(value)
            argument = f"{name}={MASK}"
        seen |= secrets_in(argument, keys=keys)
        shown.append(without(argument, (), keys=keys))
    return shown


def _packages() -> Iterator[tuple[str, tuple[str, str]]]:
    """Each package's name, version and line for pip. One that is imported first comes last."""
    for entry in reversed(sys.path):
        # The folders' names have all that we need, and parsing their metadata takes far longer.
        for folder in Path(entry).glob("*.dist-info"):
            name, _, version = folder.stem.partition("-")
            name = name.lower().replace("_", "-")
            yield name, (version, _requirement(name, version, folder))
        for folder in Path(entry).glob("*.egg-info") if "-packages" in entry else ():
            found = metadata.PathDistribution(folder)
            if found.name:
                yield found.name.lower(), (found.version, f"{found.name}=={found.version}")


def _requirement(name: str, version: str, folder: Path) -> str:
    with suppress(OSError, ValueError, KeyError):
        origin = json.loads((folder / "direct_url.json").read_bytes())
        if vcs := origin.get("vcs_info"):
            return f"{name} @ {vcs['vcs']}+{_IN_REMOTE.sub('', origin['url'])}@{vcs['commit_id']}"
        if origin["dir_info"]["editable"]:
            return f"{name}=={version}  # editable"
    return f"{name}=={version}"


def _git_tags(folder: Path, seen: set[str]) -> dict[str, str]:
    commit = _git(folder, "rev-parse", "--verify", "HEAD")
    if not commit:
        return {}
    tags = dict.fromkeys(("git_commit", "mlflow.source.git.commit"), commit.strip())
    branch = (_git(folder, "branch", "--show-current") or "").strip()
    if branch:
        tags["git_branch"] = tags["mlflow.source.git.branch"] = storable(branch)
    listed = _git(folder, "config", "--get-regexp", r"^remote\..*\.url$") or ""
    seen |= secrets_in(listed)
    remotes = dict(line.split(" ", 1) for line in listed.splitlines() if " " in line)
    url = remotes.get("remote.origin.url") or next(iter(remotes.values()), None)
    if url:
        url = storable(_IN_REMOTE.sub(lambda m: m[0] if m[0] == "git@" else "", url))
        tags["git_remote"] = tags["mlflow.source.git.repoURL"] = url
    # A new source file is a change too, but the files that training leaves behind are none.
    changed = _git(folder, "status", "--porcelain", "--untracked-files=no")
    new = _git(folder, "ls-files", "-z", "--others", "--exclude-standard", "--", ":/*.py") or ""
    is_new = any(name and not _LEFT_BEHIND.search(name) for name in new.split("\0"))
    tags["git_dirty"] = "unknown" if changed is None else str(bool(changed or is_new)).lower()
    return tags


def _diff(folder: Path, notices: Notices) -> str:
    """The changes to tracked files, as `git apply` takes them."""
    plain = "--no-color", "--no-ext-diff", "--no-textconv", "--src-prefix=a/", "--dst-prefix=b/"
    diff = _git(folder, "-c", "diff.relative=false", "diff", *plain, "HEAD")
    if diff is None or len(diff) > _LARGEST_DIFF:
        notices.warn(
            "The uncommitted changes are over 10 MB, or git took too long, so the run has no diff. "
            "Commit the large files."
        )
        return ""
    return diff


def _masked_diff(diff: str, logins: set[str], keys: Collection[str], seen: set[str]) -> str:
    kept = []
    for change in re.split(r"(?m)^(?=diff --git )", diff):
        name = change.partition("\n")[0].rstrip('"')
        kind: Kind = "python" if name.endswith(".py") else "file"
        seen |= secrets_in(change, kind, keys)
        if not is_secrets_file(name):
            kept.append(without(change, logins, kind, keys))
    return "".join(kept)


def _git(folder: Path, *arguments: str) -> str | None:
    command = ["git", "--no-optional-locks", *arguments]
    try:
        done = subprocess.run(command, cwd=folder, capture_output=True, timeout=5, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.decode(errors="surrogateescape")
