"""All that a restore must know of a sweep. Tune saves it as plain data, so it names no class.

A new field needs a default. Any other change needs a new version, and a step in `from_saved`.
"""

import uuid
from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import PlainSerializer, PlainValidator, TypeAdapter

from rl_tracking.delivery import Destination
from rl_tracking.errors import FormatError
from rl_tracking.health import Finding, History
from rl_tracking.scores import DEFAULT_MODE, Measurement, Objective, Tag, merit
from rl_tracking.tracking._options import TrackingOptions
from rl_tracking.tracking._trial import Counters

STATE_VERSION = 3


def _score_as_tags(score: Measurement) -> dict[str, str]:
    """Its task is left out: it can be long, and a ranking's scores are compared without it."""
    return {tag: text for tag, text in score.to_tags().items() if tag != Tag.TASK}


_SavedScore = Annotated[
    Measurement,
    PlainValidator(lambda tags: Measurement.from_tags(tags)),
    PlainSerializer(_score_as_tags),
]


@dataclass
class TrialState:
    """What a restore must know of a trial."""

    run: str
    name: str
    step: int = -1
    first_step: int = -1
    counts_env_steps: bool = False
    # After PBT copies another trial, its counters jump to the donor's. The offset hides the jump.
    offset: int = 0
    exploits: int = 0
    failures: int = 0
    best: _SavedScore | None = None
    params: dict[str, Any] = field(default_factory=dict)
    mutated: list[str] = field(default_factory=list)
    # The best score that has a checkpoint in Tune's storage, and that checkpoint's name
    best_saved: _SavedScore | None = None
    best_checkpoint: str | None = None
    # The untrained modules that its scored episodes have had, each with a mark of its weights
    opponents: dict[str, str] = field(default_factory=dict)
    scored_episodes: int = 0
    era: int = 0  # How often they have changed
    title: str = ""  # Its run's name
    configuration: str = ""
    last_score: tuple[int, float] | None = None  # With its step
    samples: int = 0  # Of its process's load
    health: History | None = None  # Until it has finished
    findings: list[Finding] = field(default_factory=list)
    failed_with: str = ""  # The root cause, if it has failed for good

    def own_step(self, counters: Counters) -> int:
        """The step by the weights' own counters."""
        if counters.env_steps is not None:
            self.counts_env_steps = True
            return counters.env_steps
        if self.counts_env_steps:
            return self.step - self.offset
        if counters.iteration is None:
            return max(self.step - self.offset, 0) + 1
        return counters.iteration


@dataclass
class KeptCheckpoint:
    """A checkpoint in a top k."""

    score: _SavedScore | None
    key: str = ""
    staged: str | None = None  # Its folder in the journal; None if an earlier import sent it
    label: str = ""


@dataclass
class RankingState:
    """The best score and the top k of one of a sweep's envs."""

    env: str | None
    best: _SavedScore | None = None
    kept: list[KeptCheckpoint] = field(default_factory=list)  # Oldest first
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
        version = saved.get("version", 1)
        if version > STATE_VERSION:
            raise FormatError(
                f"The sweep's saved state has version {version}, and this release reads versions "
                f"up to {STATE_VERSION}. Upgrade rl_tracking to continue its runs."
            )
        if version < 2:
            saved = _from_version_1(saved, options)
        if version < 3:
            saved = _from_version_2(saved)
        return _ADAPTER.validate_python(saved | {"version": STATE_VERSION})


_ADAPTER = TypeAdapter(SweepState)


def _from_version_1(saved: dict[str, Any], options: TrackingOptions) -> dict[str, Any]:
    """It took its objective from the options, and had one ranking."""
    has_begun, mode = bool(saved["curves"]), options.mode or DEFAULT_MODE
    # Its top k was a list of [merit or None, key, staged folder], best first.
    scored = [each for each in saved["shelf"] if each[0] is not None]
    unscored = [each for each in reversed(saved["shelf"]) if each[0] is None]
    kept = [
        {"score": None if value is None else merit(value, mode), "key": key, "staged": staged}
        for value, key, staged in (*scored, *unscored)
    ]
    return saved | {
        "is_settled": has_begun,
        "metric": options.metric,
        "mode": mode,
        "splits_by_env": not has_begun,
        "rankings": [{"env": None, "best": saved["best"], "kept": kept}] if has_begun else [],
        "trials": saved["curves"],
    }


def _from_version_2(saved: dict[str, Any]) -> dict[str, Any]:
    """Its scores were bare numbers, some with their era and their recency beside them."""
    objective = Objective(saved["metric"] or "", saved["mode"])

    def converted(record: dict[str, Any], name: str, era: int = 0, recency: int = 0) -> Any:
        if record.get(name) is None:
            return record
        score = Measurement(record[name], objective, era=era, recency=recency)
        return record | {name: _score_as_tags(score)}

    rankings = []
    for ranking in saved["rankings"]:
        kept = [
            converted(each, "score", each.get("era", 0), each.get("recency", 0))
            for each in ranking["kept"]
        ]
        rankings.append(converted(ranking, "best", ranking.get("era", 0)) | {"kept": kept})
    trials = {
        trial_id: converted(converted(trial, "best"), "best_saved")
        for trial_id, trial in saved["trials"].items()
    }
    return saved | {"rankings": rankings, "trials": trials}
