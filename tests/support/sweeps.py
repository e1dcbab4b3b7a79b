"""Running small sweeps, and reading back what MLflow holds."""

import itertools
import json
import logging
import random
from pathlib import Path

from rl_tracking import load_checkpoint
from rl_tracking.registry._versions import read_versions
from rl_tracking.tracking import Live, SweepStart, open_sweep
from rl_tracking.tracking._options import checked_options
from rl_tracking.tracking._state import SweepState
from rl_tracking.tracking._trial import Counters, TrialInfo
from rl_tracking.tracking.checkpoints._scoring import TuneObjective
from rl_tracking.tracking.media import Inbox
from rl_tracking.utils.notices import Notices


def tuner(trainable, space, callback, tune_config=None, also=(), **run_options):
    from ray import tune

    run_options = {"name": "sweep", "storage_path": str(Path("tune").absolute())} | run_options
    run_config = tune.RunConfig(callbacks=[callback, *also], verbose=0, **run_options)
    return tune.Tuner(trainable, param_space=space, tune_config=tune_config, run_config=run_config)


def one_actor_for(configs):
    """A TuneConfig that runs these configs in turn on one actor, whose start is most of a sweep."""
    from ray import tune

    class InTurn(tune.search.Searcher):
        waiting = list(configs)  # noqa: RUF012

        def suggest(self, trial_id):
            return self.waiting.pop(0)

        def on_trial_complete(self, *arguments, **options):
            pass

    return tune.TuneConfig(
        search_alg=InTurn(), num_samples=len(configs), reuse_actors=True, max_concurrent_trials=1
    )


def trial(name="a", config=None, **fields):
    return TrialInfo(name, f"trial_{name}", "Toy", config or {}, **fields)


class Recorded:
    """A tracker with its journal, and the state that Tune would save."""

    def __init__(self, options, first, name, saved=None, is_live=False, **start):
        state = SweepState.from_saved(saved, options) if saved else SweepState()
        notices, live = Notices(), None
        if is_live:
            from rl_tracking.playoff import Finale

            live = Live(Inbox(notices), Finale)
        start = SweepStart(name, first, resumed=bool(saved), **start)
        self._tracker = open_sweep(options, state, notices, start, live)
        self.journal, self.state = self.recording.journal, state.to_saved

    def __getattr__(self, name):
        return getattr(self._tracker, name)


def open_tracker(store, first=None, state=None, tunes=(), is_live=False, **options):
    """A tracker with one started trial, offline unless told otherwise."""
    defaults = {"experiment_name": "toy", "journal_dir": "journals", "offline": True}
    options = checked_options(tracking_uri=store, **defaults | options)
    first = first or trial()
    tunes = TuneObjective(tunes[0], [tunes]) if tunes else TuneObjective()
    tracker = Recorded(options, first, "sweep", state, is_live, tags={}, tunes=tunes)
    tracker.start_trial(first)
    return tracker


def report(tracker, result, trial_id="a", always_save=False, previous=None, **fields):
    """Log a result, and save a checkpoint that names its iteration if one is wanted."""
    weights = {"score": result.get("score"), "iteration": result["training_iteration"]}
    if previous:
        tracker.note_copy(trial_id, previous["trial_id"], Counters.of(previous))
    if tracker.log_result(trial_id, result, **fields) or always_save:
        tracker.add_checkpoint(
            trial_id, lambda folder: (folder / "weights.json").write_text(json.dumps(weights))
        )


def report_scores(tracker, scores, trial_id="a", first_iteration=1):
    for iteration, score in enumerate(scores, first_iteration):
        report(tracker, {"training_iteration": iteration, "score": score}, trial_id)


def finish(tracker):
    for trial_id in tracker.open_trials():
        tracker.end_trial(trial_id, "FINISHED")
    tracker.close("FINISHED", quiet=True)


def write_sweep(store, scores, **options):
    """Leave one trial's scores in a journal."""
    tracker = open_tracker(store, **{"metric": "score"} | options)
    report_scores(tracker, scores)
    finish(tracker)
    return tracker.journal


def runs(client, experiment="toy", kind="trial"):
    found = client.get_experiment_by_name(experiment)
    query = f"tags.rl_tracking_kind = '{kind}'"
    listed = client.search_runs([found.experiment_id], query) if found else []
    return sorted(listed, key=lambda run: run.data.tags.get("trial_id", ""))


def history(client, run, key):
    points = client.get_metric_history(run.info.run_id, key)
    return sorted((point.step, point.value) for point in points)


def scores(client, name="toy"):
    """The versions' scores, oldest version first."""
    return [version.score for version in read_versions(client, name)]


def weights(uri, store):
    folder = load_checkpoint(uri, tracking_uri=store).path
    return json.loads((Path(folder) / "weights.json").read_text())


def warnings(caplog):
    ours = (record for record in caplog.records if record.name == "rl_tracking")
    return [record.getMessage() for record in ours if record.levelno >= logging.WARNING]


def files_under(client, run, path=None):
    for item in client.list_artifacts(run.info.run_id, path):
        yield from files_under(client, run, item.path) if item.is_dir else [item.path]


def snapshot(client, experiment):
    """All that MLflow holds of a sweep, without ids and times. Twins show as extra entries."""

    experiment_id = client.get_experiment_by_name(experiment).experiment_id
    return {
        "runs": sorted(
            (
                run.info.run_name,
                run.info.status,
                sorted(run.data.params.items()),
                sorted(run.data.tags),
                [
                    (key, history(client, run, key))
                    for key in sorted(run.data.metrics)
                    if not key.startswith("registered/")  # It depends on when each was uploaded.
                ],
                sorted(path for path in files_under(client, run) if not path.endswith(".png")),
            )
            for run in client.search_runs([experiment_id])
        ),
        "models": sorted(
            (
                model.name[:-7],
                sorted({(metric.key, metric.value) for metric in model.metrics or ()}),
                [each.path for each in client.files_at(model.artifact_location).list_artifacts()],
            )
            for model in client.search_logged_models([experiment_id])
        ),
        "versions": sorted(
            (version.score, version.tags["training_iteration"], version.aliases, version.stage)
            for version in read_versions(client, experiment)
        ),
    }


def sweep_of_three(uri, name, after_each=lambda: None, **options):
    chance = random.Random(0)
    trials = [trial(letter, {"lr": index}) for index, letter in enumerate("abc")]
    tracker = open_tracker(
        uri, trials[0], experiment_name=name, metric="score", keep_top_k=2, **options
    )
    for info in trials[1:]:
        tracker.start_trial(info)
    for iteration, info in itertools.product(range(1, 7), trials):
        result = {"training_iteration": iteration, "score": iteration + chance.random()}
        report(tracker, result, info.id)
        after_each()
    finish(tracker)
