"""A name is suggested only if it is close."""

from dataclasses import fields

import pytest

from rl_tracking.evaluation import EvaluationOptions
from rl_tracking.tracking import TrackingOptions
from rl_tracking.utils.validation import did_you_mean

TRACKING = [each.name for each in fields(TrackingOptions)]
EVALUATION = [each.name for each in fields(EvaluationOptions)]


@pytest.mark.parametrize(
    ("given", "known", "meant"),
    [
        ("keep_topk", TRACKING, "keep_top_k"),
        ("top_k", TRACKING, "keep_top_k"),
        ("experiment", TRACKING, "experiment_name"),
        ("Metric", TRACKING, "metric"),
        ("scenario", EVALUATION, "scenarios"),
        ("max_steps", EVALUATION, "max_episode_steps"),
        ("uri", TRACKING, None),  # Two have that word.
        ("run_name", TRACKING, None),
        ("verbose", TRACKING, None),
        ("info_keys", ["opening_moves"], None),
        ("num_workers", EVALUATION, None),
        ("reward", ["return", "length"], None),
        ("crashes", ["cashflow", "clashes_won"], None),
    ],
)
def test_a_typo_or_a_part_gets_a_suggestion_and_another_word_gets_none(given, known, meant):
    assert did_you_mean(given, known) == (f"Did you mean {meant!r}?" if meant else "")
