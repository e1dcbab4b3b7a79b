"""Sending journals in the test's own process, which spares a sender's imports."""

from rl_tracking.delivery._drain import drain
from rl_tracking.delivery._journal import find_journals


def send(folder, **options):
    journals = find_journals(folder)
    assert journals, f"no journal in {folder}"
    outcomes = [drain(journal, **options) for journal in journals]
    assert all(outcome.delivered for outcome in outcomes)
    return outcomes
