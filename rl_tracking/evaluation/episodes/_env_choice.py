"""Which env a checkpoint plays, on what runners. Only the driver has the envs' registrations."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec

from rl_tracking.errors import ArgumentError
from rl_tracking.flavor import Withheld
from rl_tracking.packing import Code, is_local, is_registered_here, sources_in_use
from rl_tracking.policy import absent_name, read_settings, read_spaces_only
from rl_tracking.results import (
    PlainConfig,
    evaluation_env,
    evaluation_overrides,
    merged,
    training_env,
)
from rl_tracking.rllib import registered_env
from rl_tracking.scores import Task
from rl_tracking.utils.notices import Notices
from rl_tracking.utils.secrets import variables_in

Resources = tuple[tuple[str, float], ...]  # Ray's names, such as "CPU", each with its amount
_notices = Notices()
_HOW_TO_GIVE_AN_ENV = (
    "Register it before evaluating, or pass env= (--env) with a Gymnasium id, a class, "
    "a factory or 'module:name'."
)


@dataclass(frozen=True)
class Runners:
    """The runners of a config: their indices, the envs in each, and what each asks of Ray."""

    indices: range
    envs: int
    resources: Resources

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> "Runners":
        """From what `runner_settings` gives."""
        remote = int(settings.get("num_env_runners") or 0)
        amounts = {
            "CPU": settings.get("num_cpus_per_env_runner", 1),
            "GPU": settings.get("num_gpus_per_env_runner", 0),
            **(settings.get("custom_resources_per_env_runner") or {}),
        }
        return cls(
            indices=range(1, remote + 1) if remote else range(1),
            envs=int(settings.get("num_envs_per_env_runner") or 1),
            resources=tuple(sorted((name, float(n)) for name, n in amounts.items() if n)),
        )


def runner_settings(settings: Mapping[str, Any], *, of_training: bool = False) -> dict[str, Any]:
    """The config that an evaluation runner gets, or else a training runner."""
    own = dict(settings)
    if of_training:
        own["env"], own["env_config"] = training_env(settings)
        return own
    own |= evaluation_overrides(settings)
    own["callbacks_class"] = own.pop("callbacks", None) or own.get("callbacks_class")
    own["env"], own["env_config"] = evaluation_env(settings)
    own |= {"in_evaluation": True, "evaluation_config": None}
    # Without evaluation runners, the env has only ever had the indices of training's.
    remote = settings.get("evaluation_num_env_runners")
    if remote or settings.get("evaluation_interval"):
        own["num_env_runners"] = remote or 0
    return own


@dataclass(frozen=True)
class EnvSecrets:
    """The secrets of a checkpoint's env, which a worker's process may not recognise."""

    known: Collection[str] = ()
    withheld: Withheld = field(default_factory=Withheld)  # What it lacks, and its secret keys
    in_code: Collection[str] = ()  # The variables that the model's sources lack

    def plain(self, config: Mapping[Any, Any], *, in_full: bool = False) -> PlainConfig:
        return PlainConfig(config, in_full=in_full, keys=self.withheld.keys, known=self.known)

    def task(self, env: str, config: Mapping[Any, Any]) -> Task:
        return Task.of(env, config, keys=self.withheld.keys, known=self.known)


@dataclass(frozen=True)
class EnvChoice:
    """The env that a checkpoint is to play.

    `maker` is an EnvSpec or a callable; None leaves it to the config in the checkpoint.
    """

    name: str
    maker: Any
    is_own: bool  # Whether it is the env in that config, and so is made by it
    runners: Runners
    of_training: bool = False  # Whether training's settings count, and not evaluation's
    scenario: str = ""
    task: Task | None = field(default=None, compare=False)  # As far as the driver can tell
    secrets: EnvSecrets = field(default_factory=EnvSecrets, compare=False)

    def maker_for(self, stored: Any) -> tuple[Any, str]:
        """The maker and its name, given the env in the config. A model's code is importable."""
        maker = self.maker
        if maker is None and isinstance(stored, str):
            maker = _from_gymnasium(stored) or _from_import_path(stored)
        if maker is not None:
            return maker, self.name
        if not callable(stored) or absent_name(stored):
            raise ArgumentError(
                f"The checkpoint's env, {absent_name(stored) or stored!r}, is not known in "
                f"this program. {_HOW_TO_GIVE_AN_ENV}"
            )
        return stored, name_of(stored)


class EnvChooser:
    """Finds each checkpoint's env, unless `env` names one for all.

    The `secret_keys` of a config hold secrets.
    """

    def __init__(
        self, env: Any, secret_keys: Collection[str] = (), *, of_training: bool = False
    ) -> None:
        self._secret_keys = secret_keys
        self.secrets: set[str] = set()  # Of all envs so far
        self._of_training = of_training
        self._looked_up: dict[str, Any] = {}
        self._name = None if env is None else name_of(env)
        if isinstance(env, gymnasium.Env) or not (
            env is None or callable(env) or isinstance(env, str | EnvSpec)
        ):
            raise ArgumentError(
                "env must be an id, a class or a factory, since each worker makes an env of its "
                f"own; got {env!r}."
            )
        self._given = self._look_up(env) if isinstance(env, str) else env
        if env is not None and self._given is None:
            raise ArgumentError(
                f"No env is known as {env!r}. {_HOW_TO_GIVE_AN_ENV} Without env=, a model plays "
                "the one that it carries."
            )
        self._packed: dict[str, str] = {}  # By env, the first code that was to make it
        self._notices = Notices()

    def choose(self, checkpoint: Path, code: Code, env_config: Mapping[Any, Any]) -> EnvChoice:
        """The env that a checkpoint is to play, with `env_config` over its own.

        `code` is what its model carries.
        """
        settings = runner_settings(
            read_settings(checkpoint, read_spaces_only), of_training=self._of_training
        )
        choice, withheld = self._choose(settings, code), Withheld.of(checkpoint)
        in_code = variables_in(sources_in_use(code)) if withheld.places and choice.is_own else set()
        withheld = replace(withheld, keys=[*withheld.keys, *self._secret_keys])
        configs = {"stored": settings["env_config"], "given": env_config}
        self.secrets |= EnvSecrets(set(self.secrets), withheld).plain(configs, in_full=True).secrets
        config = merged(settings["env_config"] if choice.is_own else {}, env_config)
        secrets = EnvSecrets(set(self.secrets), withheld, in_code)
        task = secrets.task(choice.name, config)
        return replace(choice, task=task, secrets=secrets)

    def _choose(self, settings: Mapping[str, Any], code: Code) -> EnvChoice:
        stored, runners = settings["env"], Runners.of(settings)
        name = stored if isinstance(stored, str) else absent_name(stored, classes_only=True)
        if self._name is not None:
            is_own = self._name == name or _is_the_scripts_class(self._given, stored)
            return EnvChoice(self._name, self._given, is_own, runners, self._of_training)
        if name is None:  # It was pickled by value.
            return EnvChoice("", None, True, runners, self._of_training)
        packed = code.envs.get(name)  # It may have replaced one of Gymnasium's ids.
        is_packed = packed and not is_registered_here(name)
        maker = packed if is_packed else self._look_up(name)
        if code and (maker is None or is_packed):
            self._warn_if_envs_differ(name, code)
        return EnvChoice(name, maker, True, runners, self._of_training)

    def _warn_if_envs_differ(self, name: str, code: Code) -> None:
        mark = "" if is_local(code) else code.needed_key
        if self._packed.setdefault(name, mark) != mark:
            self._notices.warn(
                f"These models carry different code, and each plays {name!r} as its own code makes "
                "it. To compare them on one env, pass env= (--env), or put its code on PYTHONPATH."
            )

    def _look_up(self, name: str) -> Any:
        if name not in self._looked_up:
            maker = _from_tune(name) or _from_gymnasium(name) or _from_import_path(name)
            self._looked_up[name] = maker
        return self._looked_up[name]


def _is_the_scripts_class(given: Any, stored: Any) -> bool:
    """Whether `stored` stands in for a class of that name which was pickled by value."""
    is_by_value = isinstance(stored, type) and not absent_name(stored, classes_only=True)
    return is_by_value and isinstance(given, type) and given.__name__ == stored.__name__


def name_of(env: Any) -> str:
    if isinstance(env, str | EnvSpec):
        return env if isinstance(env, str) else str(env.id)
    named = env if hasattr(env, "__qualname__") else type(env)
    return f"{named.__module__}.{named.__qualname__}"


def _from_tune(name: str) -> Any:
    factory, is_shown = registered_env(name)
    if not is_shown:
        _notices.warn("this release of Ray hides tune.register_env's envs; pass env= a factory")
    return factory


def _from_gymnasium(name: str) -> Any:
    module, _, env_id = name.rpartition(":")
    with suppress(ImportError, ValueError, gymnasium.error.Error):
        if module:
            resolve_name(f"{module}:")
        return gymnasium.spec(env_id)
    return None


def _from_import_path(name: str) -> Any:
    with suppress(ImportError, AttributeError, ValueError):
        found = resolve_name(name)
        return found if callable(found) else None
    return None
