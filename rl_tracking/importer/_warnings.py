"""What an import warns of, with advice for a training that is over and in the command's terms."""

import re
import shlex
from collections.abc import Sequence

from rl_tracking.importer._folders import TrialFolder
from rl_tracking.results import nearest_keys
from rl_tracking.scores import DEFAULT_MODE
from rl_tracking.tracking import SweepState, TrackingOptions
from rl_tracking.utils.notices import Notices, warn
from rl_tracking.utils.text import listed

# `explain_scores` has seen all results, and so knows the cause better.
_EXPLAINED_LATER = ("no score", "not evaluated", "unexpected evaluation", "own evaluation")
_COUNTERS = ("training_iteration", "time_this_iter_s", "time_total_s")


def elsewhere(options: TrackingOptions) -> str:
    """How to import a folder under another score, so that the two do not mix."""
    if options.model_name:
        return "import it into another experiment and another model"
    return "import it into another experiment"


def import_notices(options: TrackingOptions) -> Notices:
    """Notices for the tracker's warnings.

    Of some they keep only the first sentence, which says what happened, and give their own advice.
    """
    rescore = f"To rank by another metric, {elsewhere(options)} with --metric KEY."
    advice = {  # By the beginning of the cause
        "constant": f"{rescore} `rl-tracking rate` ranks a game's checkpoints by matches.",
        "limit:": "That part is left out.",
        "no scored checkpoint": rescore,
        "opponents changed": "Checkpoints that met later opponents rank first.",
        "challenge": (
            "To move the stage, run `rl-tracking promote MODEL STAGE --version N`. To give "
            "this sweep a model of its own, import it again with another --model-name."
        ),
        "tasks ranked as one": (
            "To rank them apart, move each setting's trials into a folder of its own, and "
            "import each with an --experiment of its own."
        ),
    }

    def forward(message: str, cause: str) -> None:
        if cause in _EXPLAINED_LATER:
            return
        for beginning, own_advice in advice.items():
            if cause.startswith(beginning):
                first_sentence = re.split(r"(?<=[.]) (?=[A-Z])", message)[0]
                message = f"{first_sentence} {own_advice}"
        warn(message)

    return Notices(forward)


def is_evaluated(trial: TrialFolder) -> bool:
    """Whether its evaluation return is its score. The config that would say so may be lost."""
    info, returns = trial.info, trial.results.returns
    is_known_plain = info.config and not (info.is_rllib or info.evaluates)
    return "evaluation" in returns and not (is_known_plain and "training" in returns)


def explain_scores(
    trials: Sequence[TrialFolder], options: TrackingOptions, state: SweepState, notices: Notices
) -> None:
    """After the replay, say why the sweep is not ranked as the user may expect."""
    name = trials[0].path.parent.name
    if all(ranking.best is None for ranking in state.rankings):
        if state.metric or any(trial.checkpoints for trial in trials):
            notices.warn(_why_no_score(trials, state.metric))
    elif state.metric is None:
        _explain_default_score(name, trials, options, bool(state.evaluates), notices)
    elif options.metric is None and options.mode == DEFAULT_MODE:
        notices.warn(
            f"{name} is ranked by {state.metric}, which the training gave to instrument(), and "
            f"higher is taken as better. If lower is, {elsewhere(options)} with --mode min."
        )


def _why_no_score(trials: Sequence[TrialFolder], metric: str | None) -> str:
    wanted = repr(metric) if metric else "episode return"
    fact = f"No result has a finite {wanted}, so no checkpoint has a score and nothing is staged."
    keys = {key for trial in trials for key in trial.results.metrics} - {*_COUNTERS, metric}
    nearest = nearest_keys(metric or "episode_return_mean", keys, cutoff=0)
    if not nearest:
        return fact
    others = f" Other keys: {listed(nearest[1:])}." if nearest[1:] else ""
    return f"{fact} Import it again with a key such as --metric {shlex.quote(nearest[0])}.{others}"


def _explain_default_score(
    name: str,
    trials: Sequence[TrialFolder],
    options: TrackingOptions,
    by_evaluation: bool,
    notices: Notices,
) -> None:
    if not by_evaluation and any(map(is_evaluated, trials)):
        notices.warn(
            f"{name} stays ranked by training return, as when it was first imported. To rank it "
            f"by its evaluations, {elsewhere(options)}."
        )
        return
    by_cause: dict[str, list[TrialFolder]] = {}
    for trial in trials:
        is_expected = by_evaluation or trial.info.evaluates
        if is_expected and trial.results.marks and "evaluation" not in trial.results.returns:
            by_cause.setdefault(_why_not_evaluated(trial), []).append(trial)
    for cause, those in by_cause.items():
        fact = f"{listed([trial.path.name for trial in those], 3)} {cause}"
        if not by_evaluation:
            notices.warn(f"{name} is ranked by training return, because {fact}.")
            continue
        key = next(filter(None, (trial.results.returns.get("training") for trial in those)), None)
        advice = f" To rank by training return, {elsewhere(options)} with --metric {key}."
        notices.warn(
            f"{name} is ranked by evaluation return, and some trials have no score: {fact}."
            + (advice if key else "")
        )


def _why_not_evaluated(trial: TrialFolder) -> str:
    results, interval = trial.results, trial.info.config.get("evaluation_interval")
    reached = max(mark.iteration or 0 for mark in results.marks)
    if results.is_rllib and results.stamps_evaluations:
        return "had no evaluation that ended with a finite return"
    if isinstance(interval, int | float) and reached < interval:
        return f"ended before the first evaluation, which was due at iteration {interval:g}"
    if results.is_csv and interval and interval != 1:
        return "had only a progress.csv, which lacks the columns that the first result lacked"
    if trial.info.config and not interval:
        return "had no evaluation_interval"
    return "reported no evaluation return"
