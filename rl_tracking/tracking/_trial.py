"""What the tracker is told about a trial, and how it names the trial's weights."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rl_tracking.flavor import WITHHELD_KEYS
from rl_tracking.results import (
    PlainConfig,
    Result,
    as_number,
    env_name,
    env_steps,
    evaluation_env,
    evaluation_overrides,
    training_env,
)
from rl_tracking.rllib import WARM_START, Original, RepeatedConfig, warm_start_of, without_loans
from rl_tracking.scores import Measurement, Task, actions_word
from rl_tracking.utils.secrets import masked
from rl_tracking.utils.text import digest, storable

LONGEST_TAG = 5000


@dataclass(frozen=True)
class TrialInfo:
    """What the tracker is told about a trial as it starts."""

    id: str
    name: str
    algorithm: str
    config: Mapping[Any, Any]
    searched: Sequence[str] = ()
    defaults: Mapping[Any, Any] = field(default_factory=dict)  # The algorithm's default config
    is_rllib: bool = False
    is_named: bool = False  # Whether the user chose its name
    folder: str = ""  # Its folder in Tune's storage
    secret_keys: Collection[str] = ()  # Beyond those that look secret
    secrets: Collection[str] = ()  # Those that are known from elsewhere, such as the command line

    def plain(self, config: Mapping[Any, Any], *, in_full: bool = False) -> PlainConfig:
        """Its config, or a part of it, without secrets."""
        searched = () if in_full else self.searched
        keys, known = self.secret_keys, self.secrets
        return PlainConfig(config, searched, in_full=in_full, keys=keys, known=known)

    @property
    def settings(self) -> dict[Any, Any]:
        """Its config without what a stored version has added, so that equal recipes pool."""
        return {k: v for k, v in without_loans(self.config).items() if k != WITHHELD_KEYS}

    @property
    def original(self) -> Original | None:
        """The trial that it repeats, if it is a rerun."""
        return self.config.original if isinstance(self.config, RepeatedConfig) else None

    @property
    def env(self) -> str | None:
        return env_name(self.config.get("env"))

    @property
    def env_id(self) -> str | None:
        """The env as stored text. A dict under `env` holds settings, and names no env."""
        is_named = self.env and not isinstance(self.config["env"], Mapping)
        return storable(masked(self.env or "")) if is_named else None

    @property
    def lineage_tags(self) -> dict[str, str]:
        """Names the version that it trains on from, if any."""
        parent = warm_start_of(self.config)
        return {WARM_START: storable(masked(parent))} if parent else {}

    def config_at(self, result: Result) -> Mapping[Any, Any]:
        """The config behind a result. Self-play changes it as it trains."""
        echo = result.get("config")
        return echo if isinstance(echo, Mapping) and "policies" in echo else self.config

    def task(self, name: str | None, *, of_training: bool) -> Task:
        """The task of the training episodes, or else of those that evaluation plays."""
        env, env_config = (training_env if of_training else evaluation_env)(self.config)
        if isinstance(env, Mapping):
            env, env_config = None, {"env": env, **env_config}
        env = storable(masked(env_name(env) or ""))
        return Task.of(env, env_config, name, keys=self.secret_keys, known=self.secrets)

    def actions(self, *, of_training: bool) -> str:
        """How the training episodes choose actions, or else those of evaluation; "" if unknown."""
        layers = [self.defaults, self.config]
        if not of_training:
            layers += [evaluation_overrides(layer) for layer in layers]
        explores = [each["explore"] for each in layers if each.get("explore") is not None]
        return actions_word(sampled=bool(explores[-1])) if explores else ""

    @property
    def learns_offline(self) -> bool:
        """Whether RLlib learns from recorded data, and so plays no training episode."""
        source = self.config.get("input", self.config.get("input_"))
        return isinstance(source, str | list) and source != "sampler"

    @property
    def evaluates(self) -> bool:
        # A function or wrapper that runs RLlib often has RLlib's config as its own.
        has_rllib_config = self.is_rllib or "evaluation_parallel_to_training" in self.config
        return has_rllib_config and bool(self.config.get("evaluation_interval"))

    @property
    def parallel_interval(self) -> int:
        """How often an evaluation runs beside training; 0 if none does."""
        in_parallel = self.evaluates and self.config.get("evaluation_parallel_to_training")
        return int(self.config["evaluation_interval"]) if in_parallel else 0


@dataclass(frozen=True)
class CheckpointRef:
    """Names a trial's weights after one iteration."""

    run: str
    exploits: int  # After PBT copies another trial, iteration numbers come round again.
    iteration: int
    tags: dict[str, str]
    params: dict[str, str] = field(default_factory=dict)
    clues: dict[str, list[str]] = field(default_factory=dict)  # To the secrets in its files

    @property
    def lineage(self) -> str:
        """Shared by the weights that one stretch of training gave."""
        return f"{self.run} {self.exploits}"

    @property
    def label(self) -> str:
        copies = f" after {self.exploits} PBT copies" if self.exploits else ""
        return f"trial {self.tags.get('trial_id')} at iteration {self.iteration}{copies}"

    def key(self, score: Measurement | None) -> str:
        # A retry that repeats an iteration with the same score adds no version.
        value = score and score.value
        return digest(f"{self.run} {self.exploits} {self.iteration} {value!r}", 24)


def iteration_of(result: Result) -> int | None:
    iteration = as_number(result.get("training_iteration"))
    return int(iteration) if iteration is not None and 0 <= iteration < 2**63 else None


class Counters(NamedTuple):
    """How far a trial's weights have been trained."""

    iteration: int | None
    env_steps: int | None

    @classmethod
    def of(cls, result: Result) -> "Counters":
        return cls(iteration_of(result), env_steps(result))
