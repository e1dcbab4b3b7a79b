"""All that a restore must know of a sweep. Tune saves it as plain data, so it names no class.

A new field needs a default. Any other change needs a new version, and a step in `_upgraded`.
"""

import uuid
from dataclasses import dataclass, field
from typing import Any

from pydantic import TypeAdapter

from rl_tracking.delivery import Destination
from rl_tracking.errors import FormatError
from rl_tracking.scores import DEFAULT_MODE, Objective, Score, merit
from rl_tracking.tracking._options import TrackingOptions
from rl_tracking.tracking._trial import TrialState

STATE_VERSION = 2


@dataclass
class KeptCheckpoint:
    """A checkpoint in a top k."""

    score: float | None
    key: str
    staged: str | None  # Its folder in the journal; None if an earlier import sent it
    era: int = 0
    recency: int = 0

    @classmethod
    def of(cls, score: Score | None, key: str, staged: str | None) -> "KeptCheckpoint":
        if score is None:
            return cls(None, key, staged)
        return cls(score.value, key, staged, score.era, score.recency)

    def as_score(self, mode: str) -> Score | None:
        if self.score is None:
            return None
        return Score(self.score, Objective("", mode), era=self.era, recency=self.recency)


@dataclass
class RankingState:
    """The best score and the top k of one of a sweep's envs."""

    env: str | None
    best: float | None = None
    summary: str = ""  # The best trial, in Markdown
    kept: list[KeptCheckpoint] = field(default_factory=list)  # Oldest first
    era: int = 0  # Of the best score
    equal_scores: int = 0  # How many there have been; -1 once two have differed
    has_unmeasured: bool = False  # Whether last weights were offered the stage without a score


@dataclass
class SweepState:
    """A sweep's identity, objective and progress. Its tracker keeps it up to date."""

    key: str = field(default_factory=lambda: uuid.uuid4().hex[:24])
    version: int = STATE_VERSION
    # The objective, which the first result settles for good
    is_settled: bool = False
    metric: str | None = None  # None: the mean return
    mode: str = DEFAULT_MODE
    task: str | None = None
    evaluates: bool | None = None
    ranks_learners: bool = False  # Whether the default score leaves untrained modules out
    splits_by_env: bool = True
    lags_training: bool = True  # Whether a training return goes to the checkpoint before
    rankings: list[RankingState] = field(default_factory=list)  # The first env's leads.
    trials: dict[str, TrialState] = field(default_factory=dict)
    steps: int = 0
    # Of its configs' secrets, which a restore may not recognise without the same variables
    fingerprints: list[str] = field(default_factory=list)
    spacings: dict[str, int] = field(default_factory=dict)  # Of each configuration's grid
    taken_names: list[str] = field(default_factory=list)  # Our metrics' names that results have
    seconds: float = 0  # How long it has trained, over all restores
    destination: Destination | None = None
    default_experiment: str | None = None  # The experiment's name, unless the user chose one
    journal: str | None = None
    # By trial, the checkpoints in Tune's storage that only we asked for
    requested: dict[str, list[str]] = field(default_factory=dict)

    def to_saved(self) -> dict[str, Any]:
        saved: dict[str, Any] = _ADAPTER.dump_python(self)
        return saved

    @staticmethod
    def from_saved(saved: dict[str, Any], options: TrackingOptions) -> "SweepState":
        if (version := saved.get("version", 1)) > STATE_VERSION:
            raise FormatError(
                f"The sweep's saved state has version {version}, and this release reads versions "
                f"up to {STATE_VERSION}. Upgrade rl_tracking to continue its runs."
            )
        return _ADAPTER.validate_python(_upgraded(saved, options) if version == 1 else saved)


_ADAPTER = TypeAdapter(SweepState)


def _upgraded(saved: dict[str, Any], options: TrackingOptions) -> dict[str, Any]:
    """A state of version 1, which took its objective from the options and had one ranking."""
    has_begun, mode = bool(saved["curves"]), options.mode or DEFAULT_MODE
    # Its top k was a list of [merit or None, key, staged folder], best first.
    scored = [(merit(each[0], mode), *each[1:]) for each in saved["shelf"] if each[0] is not None]
    unscored = [each for each in reversed(saved["shelf"]) if each[0] is None]
    kept = [KeptCheckpoint(*each) for each in (*scored, *unscored)]
    return saved | {
        "is_settled": has_begun,
        "metric": options.metric,
        "mode": mode,
        "splits_by_env": not has_begun,
        "rankings": [RankingState(None, saved["best"], kept=kept)] if has_begun else [],
        "trials": saved["curves"],
    }
