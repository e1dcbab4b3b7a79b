"""The step at which a study's trials are compared. Pure functions."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, TypeVar

from rl_tracking.report.data._pooling import has_begun, reaches
from rl_tracking.report.data._trials import History, Trial

T = TypeVar("T")

# A sweep with a smaller budget lowers the step only if it is more than a smoke test.
_LEAST_SHARE = 0.2
_LEAST_SCORES = 5


class Entry(NamedTuple):
    """A trial with its scores, and with keys for its configuration and its seed."""

    trial: Trial
    scores: History
    configuration: Hashable
    seed: Hashable

    @property
    def end(self) -> float:
        return float(self.scores.steps[-1])


def common_step(entries: Sequence[Entry]) -> float:
    """The last step of the shortest full run.

    Smoke tests, and trials that crashed, were stopped early or still run, are no full runs.
    """
    longest = max(entry.end for entry in entries)
    # Of a seed's repeats the longest speaks for it.
    in_order = sorted(entries, key=lambda entry: entry.end)
    seeds = {(entry.configuration, entry.seed): entry for entry in in_order}.values()
    latest_start = max(entries, key=lambda entry: entry.scores.steps[0]).scores
    usable = [entry for entry in seeds if has_begun(latest_start, entry.end)]
    long = [entry for entry in usable if reaches(entry.scores, longest / 2)]
    full = [entry for entry in long if entry.trial.status == "FINISHED"]
    covered = {entry.configuration for entry in full}
    budgets: dict[str, float] = {}
    for trial in (entry.trial for entry in entries):
        budgets[trial.sweep] = max(budgets.get(trial.sweep, 0), trial.iterations)
    full += [
        entry
        for entry in usable
        if entry.trial.status == "FINISHED"
        and entry.configuration not in covered
        and 0 < entry.trial.iterations == budgets[entry.trial.sweep]
        and len(entry.scores.steps) >= _LEAST_SCORES
        and reaches(entry.scores, _LEAST_SHARE * longest)
    ]
    running = [entry for entry in long if entry.trial.status == "RUNNING"]
    return min((entry.end for entry in full or running or long), default=longest)


def by_length(items: Sequence[T], scores_of: Callable[[T], History]) -> list[list[T]]:
    """The items in groups that are equally long, the longest first."""
    groups: list[list[T]] = []
    for item in sorted(items, key=lambda item: -scores_of(item).steps[-1]):
        if groups and reaches(scores_of(item), scores_of(groups[-1][0]).steps[-1]):
            groups[-1].append(item)
        else:
            groups.append([item])
    return groups
