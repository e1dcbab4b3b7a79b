"""What a rerun says at its end."""

from collections.abc import Iterator

import numpy as np

from rl_tracking.report._verdict import suite_verdict, verdict
from rl_tracking.report.data._studies import Study, read_studies, seed_of
from rl_tracking.report.data._suites import suite_of
from rl_tracking.report.data._trials import read_trials
from rl_tracking.store import Client
from rl_tracking.utils.text import counted, number_text


def rerun_lines(client: Client, experiment_id: str, sweep: str) -> Iterator[str]:
    """What the trials of the rerun named `sweep` scored, and the verdict with them."""
    experiment = client.get_experiment(experiment_id)
    ours = {trial.run_id for trial in read_trials(client, experiment, sweep)}
    every = read_studies(client, read_trials(client, experiment))
    studies = [study for study in every if any(trial.run_id in ours for trial in study.scored)]
    for study in studies:
        where = f"{study.task}: " if len(studies) > 1 else ""
        for line in (*_about_repeats(study, ours), *_about_new_seeds(study, ours)):
            yield where + line
    suite = suite_of(studies)
    if suite and suite.is_rerun:
        yield suite_verdict(suite)


def _about_repeats(study: Study, ours: set[str]) -> Iterator[str]:
    """For each trial on its original's seed, whether it has the same scores."""
    scores, by_id = study.configurations[0].scores, {t.run_id: t for t in study.scored}
    for trial in study.scored:
        original = by_id.get(trial.rerun_of or "")
        if trial.run_id in ours and original and seed_of(trial) == seed_of(original):
            first, again = (scores[each.run_id].values for each in (original, trial))
            is_same = np.array_equal(first, again[: len(first)])
            yield f"The scores of {original.name} {'' if is_same else 'do not '}repeat exactly."


def _about_new_seeds(study: Study, ours: set[str]) -> Iterator[str]:
    lines = []
    for each in study.ranked:
        new, first = each.new_seeds, each.first_seeds
        if new and first and any(trial.run_id in ours for trial in new.trials):
            lines.append(
                f"{each.label} scores {number_text(new.score, ',')} on "
                f"{counted(len(new.finals), 'new seed')}, and had "
                f"{number_text(first.score, ',')} on its first {len(first.finals)}."
            )
    if lines:
        yield from (*lines, verdict(study))
