"""A refused promotion says why, and of which version."""

import pytest

from rl_tracking.evaluation._promotion import Promotion


@pytest.mark.parametrize(
    ("verdict", "reason"),
    [
        ("limit broken", "it breaks a limit"),
        ("limit undecided", "these episodes do not show that it meets a limit"),
        ("baseline not beaten", "it is not shown to beat a baseline"),
    ],
)
def test_a_verdict_is_a_sentence(verdict, reason):
    assert str(Promotion("toy", "production", 4, 2, verdict)) == (
        f"Version 4 of toy does not pass the gate: {reason}. It does not get production."
    )
