"""Which trials a rerun repeats, and for how long."""

from dataclasses import dataclass
from typing import Any

from rl_tracking.errors import ArgumentError, NotFoundError
from rl_tracking.registry import resolve
from rl_tracking.report import find_trials, read_studies
from rl_tracking.results import CHECKPOINT_SCORE, STEP_KEYS, our_key
from rl_tracking.rllib import RERUN_TAG
from rl_tracking.scores import Tag
from rl_tracking.store import KIND_TAG, PARENT_TAG, Client, metric_history
from rl_tracking.utils.notices import say
from rl_tracking.utils.text import counted
from rl_tracking.warm import is_population_member, run_named, trial_behind, trials_beside

_ITERATIONS, _STEPS = "training_iteration", STEP_KEYS[0]


@dataclass(frozen=True)
class Length:
    """How long a trial trains. Either count is 0 where it is not known."""

    steps: int
    iterations: int

    def stop(self, config: Any) -> dict[str, int]:
        """Tune's criterion. Iterations that last a given time have no fixed number of steps."""
        by_steps = self.steps and (config.min_time_s_per_iteration or not self.iterations)
        return {_STEPS: self.steps} if by_steps else {_ITERATIONS: self.iterations}


@dataclass(frozen=True)
class Choice:
    """A trial to train again, and those that differ from it only in their seeds."""

    run: Any
    repeats: list[Any]
    length: Length


def choose(client: Client, uri: str, top: int | None) -> tuple[str, list[Choice]]:
    """A name for what `uri` stands for, and the trials to repeat."""
    run = _version_run(client, uri) if uri.startswith("models:/") else run_named(client, uri)
    if run is None or run.data.tags.get(KIND_TAG) == "sweep":
        name = run.info.run_name if run else uri
        return name, _best(client, run.info.run_id if run else uri, top or 1, name)
    if top not in (None, 1):
        raise ArgumentError(
            f"{uri} has one configuration, so top={top} cannot be taken from it. Give its sweep or "
            "its experiment."
        )
    run = _first(client, run)
    configuration = run.data.tags.get("configuration")
    beside = trials_beside(client, run)
    _require_no_population(run, beside)
    repeats = [each for each in beside if each.data.tags.get("configuration") == configuration]
    # One that crashed or was killed was meant to train as long as its other seeds, or its sweep.
    finished = [each for each in repeats if each.info.status == "FINISHED"]
    models = [run] if run.info.status == "FINISHED" else finished or beside
    length = _length_of(client, _longest(client, models))
    return run.info.run_name, [_checked(Choice(run, repeats, length))]


def _version_run(client: Client, uri: str) -> Any:
    version = resolve(client, uri)
    run = trial_behind(client, version)
    if run is None:
        raise NotFoundError(
            f"{version.uri} is of no trial in this MLflow store, so its length and its score are "
            f"not known. Give load_config({version.uri!r}) to a Tuner of your own."
        )
    return run


def _first(client: Client, run: Any) -> Any:
    """The trial that a rerun's run repeats, and else the run itself."""
    original = run.data.tags.get(RERUN_TAG)
    return run_named(client, f"runs:/{original}") if original else run


def _best(client: Client, source: str, top: int, name: str) -> list[Choice]:
    """The best configurations of each env. Of an env's several tasks, the largest counts."""
    by_env: dict[str, Any] = {}
    for study in read_studies(client, find_trials(client, source)):
        if study.ranked:
            by_env.setdefault(study.env, study)
    if not by_env:
        raise NotFoundError(
            f"No trial of {name!r} has a score, so none is the best. Give one run, as runs:/ID."
        )
    choices = []
    for study in by_env.values():
        # Those that a scheduler stopped early come after all that went the whole way.
        best = [*study.first_round, *study.left_behind][:top]
        if len(best) < top:
            say(f"{name!r} has only {counted(len(best), 'configuration')} on {study.env}.")
        for configuration in best:
            runs = [_first(client, client.get_run(each.run_id)) for each in configuration.trials]
            run = _longest(client, runs)
            beside = trials_beside(client, run)
            _require_no_population(run, beside)
            length = _full_length(client, run, beside)
            if (
                study.step_unit == "env steps"
                and max(configuration.step, length.steps) < study.step
            ):
                length = Length(int(study.step), 0)  # Else it would be left behind again.
            choices.append(_checked(Choice(run, runs, length)))
    return choices


def _length_of(client: Client, run: Any) -> Length:
    latest = run.data.metrics
    steps, iterations = int(latest.get(_STEPS, 0)), int(latest.get(_ITERATIONS, 0))
    if not (steps or iterations):  # `include` has left both out, but each point has its step.
        scores = metric_history(client, run.info.run_id, our_key(CHECKPOINT_SCORE, latest))
        steps = max((point.step for point in scores), default=0)
    return Length(steps, iterations)


def _full_length(client: Client, run: Any, beside: list[Any]) -> Length:
    """A trial's length, or that of its sweep if it has both fewer steps and fewer iterations."""
    alike = [each for each in beside if each.data.tags.get(Tag.ENV) == run.data.tags.get(Tag.ENV)]
    own, longest = _length_of(client, run), _length_of(client, _longest(client, alike))
    if own.iterations >= longest.iterations or own.steps >= longest.steps > 0:
        return own
    is_same_pace = own.steps * longest.iterations == longest.steps * own.iterations
    return longest if is_same_pace else Length(longest.steps, 0)


def _longest(client: Client, runs: list[Any]) -> Any:
    def extent(run: Any) -> tuple[int, int]:
        length = _length_of(client, run)
        return length.steps, length.iterations

    return max(runs, key=extent)


def _require_no_population(run: Any, beside: list[Any]) -> None:
    if PARENT_TAG in run.data.tags and any(map(is_population_member, beside)):
        raise ArgumentError(
            f"The run {run.info.run_name!r} is of population based training, whose trials copy "
            "each other, so no one config trains it again. Run that sweep again, or give "
            "load_config(uri) to a Tuner of your own."
        )


def _checked(choice: Choice) -> Choice:
    if not (choice.length.steps or choice.length.iterations):
        raise NotFoundError(
            f"The run {choice.run.info.run_name!r} has no result, so how long to train is not "
            "known. Give load_config(uri) to a Tuner of your own."
        )
    return choice
