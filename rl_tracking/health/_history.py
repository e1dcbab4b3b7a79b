"""What the rules remember of a trial: a bounded summary of its metrics, as plain data.

Metrics come flat, under the names that MLflow has, so a live trial and an old run read alike.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from statistics import median
from typing import Any

from rl_tracking.health._curve import Curve
from rl_tracking.health._findings import Finding
from rl_tracking.results import STEP_KEYS, SYSTEM_METRICS, Metric

RUN = ""  # What is measured of the whole run, and of no module
TRAINING, EVALUATION, SCORE = "training return", "evaluation return", "score"
LARGEST = 1e300  # A SQL store keeps infinity as the largest float.
_RECENT = 7

# A module's measures, and the last parts of their keys on RLlib's new and old stack
_OF_A_LEARNER = {
    "kl": "mean_kl_loss|kl",
    "lr": "default_optimizer_learning_rate|cur_lr",
    "actor_lr": "policy_learning_rate",
    "critic_lr": "qf_learning_rate",
    "entropy_coeff": "(?:curr_)?entropy_coeff",
    "q_max": "qf_max|max_q",
    "q_min": "qf_min|min_q",
    "trained": "num_module_steps_trained",
    r"\g<name>": r"\w*loss|vf_loss_unclipped|vf_explained_var|entropy|alpha_value|target_entropy",
}
_LEARNER = r"(?:learners/(?!__all_modules__)|info/learner/)(?P<of>.+?)(?:/learner_stats)?"
_EPISODES = r"(?P<of>evaluation/)?(?:env_runners/)?"
# A key's pattern, and the templates of its group, its subject and its name
_KEYS = [
    *(
        (rf"{_LEARNER}/(?P<name>{ends})", ("learner", r"\g<of>", name))
        for name, ends in _OF_A_LEARNER.items()
    ),
    (r"env_runners/scale/(?:(.+)/)?(observation)", ("run", r"\1", r"\2")),
    (r"env_runners/scale/(reward_m..)", ("run", RUN, r"\1")),
    (r"(?:env_runners/)?episode_len_mean", ("run", RUN, "length")),
    (r"replay_buffer/num_env_steps_stored", ("run", RUN, "stored")),
    (r"learners/.+/shaping/(?:.+/)?shaped_reward_mean", ("run", RUN, "shaped")),
    (r"env_runners/modules/.+/win_rate", ("run", RUN, "win_rate")),
    (r"(evaluation/)?env_runners/not_finite/(.+)/runners", ("not_finite", r"\1", r"\2")),
    (r"(evaluation/)?env_runners/seconds/(env|inference)", ("seconds", r"\1", r"\2")),
    (
        r"(?:fault_tolerance/|(evaluation/))?num_(healthy_workers|remote_worker_restarts)",
        ("runners", r"\1", r"\2"),
    ),
    (rf"{_EPISODES}episodes/(?:return_)?(count|mean|std|min|max)", ("ours", r"\g<of>", r"\2")),
    (rf"{_EPISODES}episode_(?:return|reward)_(mean|min|max)", ("rllibs", r"\g<of>", r"\2")),
    (rf"{_EPISODES}(?:num_episodes|episodes_this_iter)", ("rllibs", r"\g<of>", "count")),
    (
        r"env_runners/modules/(.+)/(?:return_)?(count|mean|std|min|max)",
        ("ours", r"module \1", r"\2"),
    ),
    (
        r"(?:env_runners/)?(?:module_episode_returns|policy_reward)_mean/(.+)",
        ("rllibs", r"module \1", "mean"),
    ),
]
_OTHERS = ("training_iteration", "time_this_iter_s", *STEP_KEYS)

Sample = tuple[float, float, float]  # Seconds, megabytes, and the env steps by then
Groups = dict[str, dict[str, dict[str, float]]]  # Values by group, subject and name


@lru_cache(maxsize=2**15)
def _meaning(key: str) -> tuple[str, ...] | None:
    for pattern, templates in _KEYS:
        if match := re.fullmatch(pattern, key):
            return tuple(map(match.expand, templates))
    return None


def is_read(key: str) -> bool:
    """Whether the rules look at a metric, apart from the score."""
    is_memory = key.startswith(SYSTEM_METRICS) and "memory" in key and "gpu" not in key
    return is_memory or key in _OTHERS or _meaning(key) is not None


def grouped(metrics: Mapping[str, float]) -> Groups:
    groups: Groups = {}
    for key, value in metrics.items():
        if meaning := _meaning(key):
            group, subject, name = meaning
            groups.setdefault(group, {}).setdefault(subject, {})[name] = value
    return groups


def is_finite(value: float) -> bool:
    return abs(value) < LARGEST


def has_trained(learner: Mapping[str, float]) -> bool:
    """RLlib fills the statistics of a module that got no update with NaN."""
    return learner.get("trained", 1) > 0


@dataclass(frozen=True)
class Settings:
    """What the rules know of a trial beside its metrics."""

    params: Mapping[str, Any]  # As a run has them: those at their default may be absent.
    metric: str | None = None  # The sweep's score
    mode: str = "max"
    has_changing_opponents: bool = False

    def number(self, name: str, default: float) -> float:
        try:
            return float(self.params[name])
        except (KeyError, TypeError, ValueError):  # It may be a schedule.
            return default

    @property
    def score_key(self) -> str | None:
        """The score, if it is the user's own measure of episodes. Returns are read anyway."""
        metric = Metric.logged(self.metric or "")
        return self.metric if metric.is_of_episodes and metric.name != "return" else None


@dataclass
class Series:
    """One measure over a run. RLlib's are of one minibatch, so the last few are kept."""

    first: float
    lowest: float
    highest: float
    recent: list[float]

    def add(self, value: float) -> None:
        if value < self.lowest:
            self.lowest = value
        elif value > self.highest:
            self.highest = value
        self.recent.append(value)
        del self.recent[:-_RECENT]

    @property
    def now(self) -> float:
        return median(self.recent)


@dataclass
class Memory:
    """The memory of some processes, and what their nodes have left."""

    samples: list[Sample] = field(default_factory=list)
    free: float | None = None


@dataclass
class History:
    """A trial so far. Tune saves it with the sweep's state, so a new field needs a default."""

    results: int = 0
    step: int = 0
    env_steps: float = 0
    began_trained: bool = False  # Whether its weights had learned before its first result
    samples_episodes: bool = False
    episodes: float = 0
    curves: dict[str, Curve] = field(default_factory=dict)
    series: dict[str, dict[str, Series]] = field(default_factory=dict)  # By module, or RUN
    runners: dict[str, float] = field(default_factory=dict)  # The most that were healthy, by phase
    memory: dict[str, Memory] = field(default_factory=dict)  # By the processes' role
    seconds: dict[str, float] = field(default_factory=dict)
    facts: list[Finding] = field(default_factory=list)
    symptoms: list[Finding] = field(default_factory=list)
    judged_at: int = 0  # The number of results when symptoms were last looked for

    def of(self, subject: str) -> dict[str, Series]:
        return self.series.get(subject, {})

    def add(self, metrics: Mapping[str, float], groups: Groups, settings: Settings) -> None:
        self.results += 1
        steps = (metrics[key] for key in STEP_KEYS if is_finite(metrics.get(key, math.nan)))
        self.env_steps = next(steps, self.env_steps)
        learners = {m: own for m, own in groups.get("learner", {}).items() if has_trained(own)}
        for subject, values in (*learners.items(), *groups.get("run", {}).items()):
            known = self.series.setdefault(subject, {})
            for name, value in values.items():
                if name in known and is_finite(value):
                    known[name].add(value)
                elif is_finite(value):
                    known[name] = Series(value, value, value, [value])
        # RLlib's own means are smoothed over results, so ours go first.
        for subject, values in (groups.get("ours") or groups.get("rllibs", {})).items():
            self._add_episodes(
                {"": TRAINING, "evaluation/": EVALUATION}.get(subject, subject), values
            )
        score = metrics.get(settings.score_key or "")
        if score is not None:
            self._add_episodes(SCORE, {"mean": -score if settings.mode == "min" else score})
        if "seconds" in groups:
            spent = {"all": metrics.get("time_this_iter_s", 0), **groups["seconds"].get("", {})}
            spent["evaluation"] = sum(groups["seconds"].get("evaluation/", {}).values())
            for name, seconds in spent.items():
                self.seconds[name] = self.seconds.get(name, 0) + seconds

    def _add_episodes(self, name: str, values: Mapping[str, float]) -> None:
        values = {key: value for key, value in values.items() if abs(value) < 1e150}
        count = values.get("count", 1 if "mean" in values else 0)
        if name == TRAINING:
            self.samples_episodes = True
            self.episodes += count
        if "mean" in values and count > 0:
            extremes = [values[key] for key in ("min", "max") if key in values]
            spread = values.get("std", (extremes[-1] - extremes[0]) / 4 if extremes else 0)
            curve = self.curves.setdefault(name, Curve())
            curve.add(self.step, values["mean"], count, spread, extremes)

    def forget_weights(self) -> None:
        """Begin again with weights that have learned elsewhere, as PBT gives them."""
        self.curves, self.series, self.symptoms = {}, {}, []
        self.began_trained = True
