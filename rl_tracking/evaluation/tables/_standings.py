"""TEMPORARY: use tables._leaderboard."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rl_tracking.evaluation.tables._leaderboard import Row as Row
else:
    Row = object
