"""Has Tune's `num_to_keep` rank a checkpoint by the score that its own weights earn.

A training return, or an evaluation beside training, comes an iteration after its weights.
"""

import math
from collections.abc import Mapping
from typing import Any

from ray.tune.experiment import Trial

from rl_tracking.callback._tune_internals import CheckpointList, metrics_being_saved
from rl_tracking.results import CHECKPOINT_SCORE, PAYLOAD
from rl_tracking.rllib import LATE_SCORE


def _ranks_by_our_score(listed: CheckpointList) -> bool:
    return bool(listed.config.checkpoint_score_attribute == CHECKPOINT_SCORE)


def withhold_score(trial: Trial) -> None:
    """Rank the checkpoint that Tune is about to list last, if its result's score is not its own."""
    listed = CheckpointList(trial)
    if _ranks_by_our_score(listed):
        metrics = metrics_being_saved()
        if LATE_SCORE in metrics.get(PAYLOAD, ()):
            # `get_best_checkpoint` would take a NaN for the best.
            is_max = listed.config.checkpoint_score_order == "max"
            metrics[CHECKPOINT_SCORE] = -math.inf if is_max else math.inf


def hand_score_back(trial: Trial, result: Mapping[str, Any]) -> None:
    """Give a result's late score to the checkpoint of the iteration before, if there is one."""
    listed = CheckpointList(trial)
    if not (_ranks_by_our_score(listed) and LATE_SCORE in result.get(PAYLOAD, ())):
        return
    saved = listed.latest.metrics if listed.latest else {}
    if saved.get("training_iteration") == result["training_iteration"] - 1:
        saved[CHECKPOINT_SCORE] = result[PAYLOAD][LATE_SCORE]
        listed.sort_by_score()
        trial.run_metadata.invalidate_cache()
