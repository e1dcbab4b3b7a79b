"""Learning curves as a table."""

import pandas as pd

from rl_tracking.report.data._studies import read_studies
from rl_tracking.report.data._trials import (
    find_experiment,
    read_trials,
    require_metric,
    require_names,
)
from rl_tracking.results import CHECKPOINT_SCORE
from rl_tracking.store import connect


def learning_curves(
    experiment: str,
    metric: str | None = None,
    *,
    sweep: str | None = None,
    pool_seeds: bool = True,
    tracking_uri: str | None = None,
) -> pd.DataFrame:
    """An experiment's curves, with one row for each configuration and step.

    Trials that differ only in their seed are one configuration. The columns are `env`, `metric`,
    `configuration`, `step`, `mean`, `ci_low`, `ci_high` (Student's 95% interval over seeds, NaN
    for one seed), `seeds`, and `params.<name>` for each param that varies. If one env has several
    tasks, the column `task` tells them apart. Trials that ended well before the others of their
    configuration, such as a smoke test, have rows of their own, named like `lr=0.1 (to 400 env
    steps)`.

    Args:
        experiment: The MLflow experiment's name or id.
        metric: A logged metric. By default the score.
        sweep: The name or run id of one sweep. By default all of them.
        pool_seeds: If False, each trial is a configuration, with its values as they were logged.
        tracking_uri: The MLflow store. By default MLflow's own.
    """
    require_names(experiment, metric=metric, sweep=sweep)
    client = connect(tracking_uri)
    # Programs select rows by Tune's names, which do not depend on what else was searched.
    found = read_trials(client, find_experiment(client, experiment), sweep)
    trials = [trial.as_tune_named() for trial in found]
    if not metric and not any(trial.score_key in trial.latest for trial in trials):
        require_metric(trials, CHECKPOINT_SCORE)
    studies = read_studies(client, trials, metric, pool_seeds=pool_seeds)
    has_tasks = len({study.task for study in studies}) > len({study.env for study in studies})
    tables = [
        pd.DataFrame(
            {
                "env": study.env,
                **({"task": study.task} if has_tasks else {}),
                "metric": study.metric,
                "configuration": label,
                "step": configuration.curve.steps.astype("int64"),
                "mean": configuration.curve.mean,
                "ci_low": configuration.curve.low,
                "ci_high": configuration.curve.high,
                "seeds": configuration.curve.seeds.astype("int64"),
                **{f"params.{name}": value for name, value in configuration.settings.items()},
            }
        )
        for study in studies
        for label, configuration in zip(study.names(), study.configurations, strict=True)
    ]
    if not tables:
        columns = ["env", "metric", "configuration", "step", "mean", "ci_low", "ci_high", "seeds"]
        return pd.DataFrame(columns=columns)
    return pd.concat(tables, ignore_index=True)
