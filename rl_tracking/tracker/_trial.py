"""What the tracker is told about a trial, and the trial's curve: its steps and its params."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rl_tracking.results import Result, as_number, env_steps, object_text


@dataclass(frozen=True)
class TrialInfo:
    id: str
    name: str
    algorithm: str
    config: Mapping[Any, Any]
    searched: Sequence[str] = ()
    defaults: Mapping[Any, Any] = field(default_factory=dict)  # The algorithm's default config
    is_rllib: bool = False

    @property
    def env(self) -> str | None:
        env = self.config.get("env")
        if env is None or isinstance(env, str):
            return env or None
        return str(env.__name__) if hasattr(env, "__name__") else object_text(env)[:100]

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


def iteration_of(result: Result) -> int | None:
    iteration = as_number(result.get("training_iteration"))
    return int(iteration) if iteration is not None and 0 <= iteration < 2**63 else None


@dataclass
class TrialState:
    """What a restore must know of a trial. Tune saves it, so a new field needs a default."""

    run: str
    name: str
    step: int = -1
    first_step: int = -1
    counts_env_steps: bool = False
    # After PBT copies another trial, its counters jump to the donor's. The offset hides the jump.
    offset: int = 0
    exploits: int = 0
    failures: int = 0
    best: float | None = None
    params: dict[str, Any] = field(default_factory=dict)
    mutated: list[str] = field(default_factory=list)
    # The best score that has a checkpoint in Tune's storage, and that checkpoint's name
    best_saved: float | None = None
    best_checkpoint: str | None = None

    def own_step(self, result: Result) -> int:
        """The step by the result's own counters."""
        if (steps := env_steps(result)) is not None:
            self.counts_env_steps = True
            return steps
        if self.counts_env_steps:
            return self.step - self.offset
        iteration = iteration_of(result)
        return max(self.step - self.offset, 0) + 1 if iteration is None else iteration
