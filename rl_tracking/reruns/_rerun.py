"""`rerun`: one sweep that trains stored configurations again."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import ray
from pydantic import Field, StrictStr
from ray import tune

from rl_tracking.callback import MLflowRLCallback
from rl_tracking.errors import RLTrackingError
from rl_tracking.report import rerun_lines
from rl_tracking.reruns._options import how_tracked, joint_options, model_naming
from rl_tracking.reruns._originals import Choice, choose
from rl_tracking.reruns._seeds import (
    checked_seeds,
    new_seeds,
    varied_seeds,
    why_it_may_differ,
    with_seeds,
)
from rl_tracking.reruns._sweep import (
    CallbackForEnvModels,
    PlannedSearch,
    PlannedTrial,
    Progress,
    register,
)
from rl_tracking.results import is_seed
from rl_tracking.rllib import Original
from rl_tracking.store import KIND_TAG, Client, connect, runs_tagged
from rl_tracking.tracking import checked_options
from rl_tracking.utils.notices import say, warn
from rl_tracking.utils.text import counted, listed, shortened
from rl_tracking.utils.validation import Whole, checked
from rl_tracking.warm import Stores, config_of_run, recorded

_URI = Annotated[
    StrictStr,
    Field(min_length=1),
    "give a version such as 'models:/NAME/Staging', 'runs:/ID', or a sweep or experiment by name",
]
_TOP = Annotated[Whole | None, Field(ge=1), "give how many of the best configurations to train"]
_LONGEST_NAME = 100


def rerun(
    uri: str,
    seeds: int | Sequence[int] = 5,
    *,
    top: int | None = None,
    env_config: Mapping[str, Any] | None = None,
    storage_path: str | os.PathLike[str] | None = None,
    verbose: int = 0,
    tracking_uri: str | None = None,
    registry_uri: str | None = None,
    **options: Any,
) -> tune.ResultGrid:
    """Train a configuration again on new seeds, for as long as before, and print the verdict.

    The trials are one sweep in the original's experiment, with its metric, task, limits, model and
    stage. Their runs pool with the original's, and name it in the tag `rerun_of`.

    Args:
        uri: A version such as `models:/NAME/Staging`; a trial's or a loop's run, as `runs:/ID`; or
            a sweep or an experiment, by its name or id.
        seeds: How many seeds that the experiment has not used, or a list. The original's own
            seed repeats it.
        top: Of a sweep or an experiment, how many of the best configurations of each env; 1 by
            default.
        env_config: Secrets that MLflow lacks come from here, or else from environment variables.
        storage_path: Tune's storage, as in `RunConfig`.
        verbose: How much Tune prints, as in `RunConfig`.
        tracking_uri: The MLflow store. By default MLflow's own.
        registry_uri: The model registry, if it is another store.
        **options: Those of `MLflowRLCallback`, in place of the original's.
    """
    uri, top, wanted = checked("uri", uri, _URI), checked("top", top, _TOP), checked_seeds(seeds)
    checked("verbose", verbose, Annotated[Whole, Field(ge=0, le=3), "give 0, 1 or 2"])
    checked_options(**options)
    client = connect(tracking_uri, registry_uri)
    name, choices = choose(client, uri, top)
    stores = Stores(tracking_uri, registry_uri, env_config)
    configs = [config_of_run(client, each.run, stores) for each in choices]
    experiment = client.get_experiment(choices[0].run.info.experiment_id)

    tracked = [
        how_tracked(client, c.run, config) for c, config in zip(choices, configs, strict=True)
    ]
    own = {"experiment_name": experiment.name} | joint_options(tracked, options)
    first, names_models_by_env = 0, False
    if "model_name" not in options:
        first, own["model_name"], names_models_by_env = model_naming(tracked, experiment.name)
    kind = CallbackForEnvModels if names_models_by_env else MLflowRLCallback
    callback = kind(tracking_uri, registry_uri=registry_uri, **own)

    if isinstance(wanted, int):
        earlier = runs_tagged(client, experiment.experiment_id, KIND_TAG, "trial")
        wanted = new_seeds(wanted, [each.data.params for each in earlier])
    pairs = list(zip(choices, configs, strict=True))
    pairs.insert(0, pairs.pop(first))
    _register_algorithms(pairs)
    # Seed by seed, so that a sweep that is stopped has about as many of each configuration.
    trials = [_planned(choice, config, seed) for seed in wanted for choice, config in pairs]
    say(
        f"Training {listed([each.run.info.run_name for each, _ in pairs])} again, on "
        f"{counted(len(wanted), 'seed')}: {listed([str(each) for each in wanted], 10)}."
    )
    for config in configs:
        reason = why_it_may_differ(config) if config.seed in wanted else None
        if reason:
            warn(f"Seed {config.seed} is the original's, but will not repeat it exactly: {reason}.")
    sweep = _sweep_name(client, experiment.experiment_id, name)
    if not ray.is_initialized():
        ray.init(include_dashboard=False, logging_level="WARNING")
    results = tune.Tuner(
        trials[0].trainable,
        tune_config=tune.TuneConfig(search_alg=PlannedSearch(trials), num_samples=len(trials)),
        run_config=tune.RunConfig(
            name=sweep,
            storage_path=_absolute(storage_path),
            callbacks=[callback, Progress(len(trials))],
            verbose=verbose,
        ),
    ).fit()
    if own["experiment_name"] == experiment.name and not own.get("offline"):
        _say_the_verdict(client, experiment.experiment_id, sweep)
    return results


def _trainable_name(choice: Choice, config: Any) -> str:
    name = choice.run.data.tags.get("algorithm", "unknown")
    return str(config.algo_class.__name__ if name == "unknown" else name)


def _register_algorithms(pairs: Sequence[tuple[Choice, Any]]) -> None:
    by_name = {_trainable_name(choice, config): config for choice, config in pairs}
    for name, config in by_name.items():
        register(name, config)


def _planned(choice: Choice, config: Any, seed: int) -> PlannedTrial:
    run, params = choice.run, choice.run.data.params
    others = varied_seeds([each.data.params for each in choice.repeats])
    seeds = dict.fromkeys(["seed", *others], seed)
    if seed == config.seed:  # It is to be the very same run.
        seeds = {"seed": seed}
    searched = [name for name in recorded(run, "searched_params") or () if not is_seed(name)]
    return PlannedTrial(
        trainable=_trainable_name(choice, config),
        settings=with_seeds(config.to_dict(), seeds),
        searched={name: params[name] for name in searched if name in params} | seeds,
        stop=choice.length.stop(config),
        original=Original(run.info.run_id, run.data.tags.get("configuration", ""), params),
    )


def _sweep_name(client: Client, experiment_id: str, original: str) -> str:
    """A name that no sweep of the experiment has. Tune also makes a folder of it."""
    taken = {each.info.run_name for each in runs_tagged(client, experiment_id, KIND_TAG, "sweep")}
    plain = re.sub(r"[^\w .,=#()+-]", "_", original)
    name = first = f"rerun of {shortened(plain, _LONGEST_NAME)}"
    number = 1
    while name in taken:
        number += 1
        name = f"{first} ({number})"
    return name


def _absolute(path: str | os.PathLike[str] | None) -> str | None:
    """Tune refuses a relative path."""
    if path is None:
        return None
    return str(path) if "://" in str(path) else str(Path(path).expanduser().absolute())


def _say_the_verdict(client: Client, experiment_id: str, sweep: str) -> None:
    try:
        for sentence in rerun_lines(client, experiment_id, sweep):
            say(sentence)
    except RLTrackingError as error:  # The training is done, and its results must get out.
        warn(f"The verdict cannot be read yet, and `rl-tracking report` will give it. {error}")
