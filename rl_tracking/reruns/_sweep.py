"""Tune's parts of a rerun: a search that gives ready trials, and its callbacks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ray import tune
from ray.tune.search import BasicVariantGenerator

from rl_tracking.callback import MLflowRLCallback
from rl_tracking.rllib import Original, RepeatedConfig
from rl_tracking.utils.notices import say
from rl_tracking.warm import algorithm_named, wrapped


@dataclass(frozen=True)
class PlannedTrial:
    """One configuration on one seed."""

    trainable: str
    settings: dict[str, Any]
    searched: dict[str, Any]  # What its name shows
    stop: dict[str, int]
    original: Original


class PlannedSearch(BasicVariantGenerator):
    """Fills in each of Tune's empty trials. No search space can hold whole, different configs."""

    def __init__(self, trials: Sequence[PlannedTrial]) -> None:
        super().__init__()
        self._waiting = list(trials)

    def next_trial(self) -> Any:
        trial = super().next_trial()
        if trial is not None:
            planned = self._waiting.pop(0)
            trial.trainable_name = planned.trainable
            trial.evaluated_params, trial.stopping_criterion = planned.searched, planned.stop
            trial.set_config(RepeatedConfig(planned.settings, planned.original))
        return trial


class CallbackForEnvModels(MLflowRLCallback):
    """Names each env's model after that env, as in the experiment that nobody named."""

    def setup(self, *args: Any, **info: Any) -> None:
        super().setup(*args, **info)
        self._state.default_experiment = self._options.experiment_name


class Progress(tune.Callback):
    """One line for each trial. Tune's own output has all settings of each, and their secrets."""

    def __init__(self, total: int) -> None:
        self._total, self._ended = total, 0

    def on_trial_complete(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        self._say(trial, "has finished")

    def on_trial_error(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        self._say(trial, "has failed")

    def _say(self, trial: Any, outcome: str) -> None:
        self._ended += 1
        say(f"Trial {self._ended} of {self._total} {outcome}, on seed {trial.config['seed']}.")


def register(name: str, config: Any) -> None:
    """Have Tune know a config's algorithm under its original's name."""
    algorithm, config_class = config.algo_class, config.get_state()["class"]
    # Tune hands over a dict, which would lose the methods of a config class of the user's.
    if not isinstance(algorithm.get_default_config(), config_class):
        algorithm = _with_config_class(algorithm, config_class)
    if algorithm is not algorithm_named(name):
        tune.register_trainable(name, algorithm)


def _with_config_class(algorithm: Any, config_class: Any) -> Any:
    def construct(self, config=None, *arguments, **options):  # type: ignore[no-untyped-def]
        if isinstance(config, dict) and "class" not in config:
            config = config_class().update_from_dict(config)
        algorithm.__init__(self, config, *arguments, **options)

    return wrapped(algorithm, __init__=construct)
