"""How a playoff ends, and what a sweep then says."""

import math
import uuid
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from rl_tracking.delivery import Holding
from rl_tracking.errors import RLTrackingError
from rl_tracking.evaluation import what_was_played
from rl_tracking.playoff._plan import NAME_THE_ENV, Plan
from rl_tracking.playoff._shortlist import Shortlist
from rl_tracking.scores import (
    BROKEN,
    MET,
    UNDECIDED,
    Evidence,
    Fitness,
    Measurement,
    Tag,
    limits_of,
)
from rl_tracking.tracking import SweepState, TopK, TrackingOptions
from rl_tracking.utils.text import counted, listed, number_text

_MOST_TIES_NAMED, _MOST_SCENARIOS_NAMED = 4, 8


class PlayoffError(RLTrackingError):
    """A playoff has no verdict. The text says why."""


class UnplayableError(PlayoffError):
    """The same playoff would have none later either. `fix` says what to change."""

    def __init__(self, reason: str, fix: str = "") -> None:
        super().__init__(reason)
        self.fix = fix


class DisagreementError(UnplayableError):
    """Our episodes do not give RLlib's score. `numbers` has both, in words."""

    def __init__(self, numbers: str) -> None:
        super().__init__(
            f"{numbers}, so the env that we play is not the one that RLlib did", NAME_THE_ENV
        )
        self.numbers = numbers


@dataclass(frozen=True)
class Verdict:
    """How a playoff ended. Entrants go by their position."""

    scores: dict[int, Measurement]  # Best first
    is_fresh: bool  # Whether the winner's score is from seeds that had no part in choosing it
    is_paired: bool  # Whether the env took our seeds
    tied: list[int]  # Those that could not be told from the winner
    errors: dict[int, str]
    episodes: int
    was_shortened: bool
    files: dict[str, str]
    better_sampled: Measurement | None = None  # The winner's, if sampling is clearly better

    @property
    def fitness(self) -> Fitness:
        """The winner's."""
        return next(iter(self.scores.values())).fitness or Fitness()

    @property
    def is_undecided(self) -> bool:
        """Whether more episodes may yet show that the winner meets the limits."""
        return self.fitness.verdict == UNDECIDED and self.fitness.excess <= 0


@dataclass
class Ending:
    """How one env's ranking ends. Without a verdict, its training scores have decided."""

    top: TopK
    model: str | None  # None while only MLflow knows the experiment's name
    run_names: Mapping[str, str] = field(default_factory=dict)  # By trial id
    verdict: Verdict | None = None
    labels: list[str] = field(default_factory=list)  # Of the entrants
    has_a_rival: bool = False  # Whether the first of them is the stage's holder
    contest: str = field(default_factory=lambda: uuid.uuid4().hex[:12])
    seconds: float = 0
    failure: str = "it was interrupted"
    fix: str | None = None  # Set if the same playoff would fail again
    command: str | None = None  # The one that plays it in full later

    @property
    def is_unfinished(self) -> bool:
        shortlist = self.top.shortlist
        if not isinstance(shortlist, Shortlist) or shortlist.is_empty or self.fix is not None:
            return False
        return self.verdict is None or self.verdict.was_shortened or self.verdict.is_undecided

    def by_run_name(self, label: str) -> str:
        """A checkpoint's label, "trial ID at ...", with the name that MLflow shows for its run."""
        trial, at, rest = label.partition(" at iteration ")
        return self.run_names.get(trial.removeprefix("trial "), trial) + at + rest


def run_names(state: SweepState) -> dict[str, str]:
    """By trial id, the names that tell a sweep's runs apart."""
    names = {trial_id: trial.title for trial_id, trial in state.trials.items() if trial.title}
    counts = Counter(names.values())
    return {trial_id: name for trial_id, name in names.items() if counts[name] == 1}


def why_no_playoff(ending: Ending, status: str, plan: Plan) -> str | None:
    """The line for a playoff that was planned. None if it has a verdict, or is no news."""
    if ending.verdict or not (ending.top.awaits_playoff or plan.is_asked_for):
        return None
    if not ending.top.has_a_best:
        return None  # A warning has said why nothing is registered.
    reason = {"KILLED": "training was interrupted", "FAILED": "training failed"}.get(status)
    line = (
        f"The playoff{f' of {ending.model!r}' if ending.model else ''} has no winner: "
        f"{reason or ending.failure}. {plan.without_a_verdict}"
    )
    if ending.fix:
        line += f" {ending.fix}"
    if reason and ending.command and plan.can_be_restored:
        line += " Tuner.restore goes on training, and then holds the playoff."
    return f"{line} To finish the playoff, run: {ending.command}" if ending.command else line


def closing_lines(ending: Ending, holding: Holding | None, plan: Plan) -> Iterator[str]:
    """Which version is staged, how good it is, and how to load it."""
    options = plan.options
    if options.require and not _has_an_allowed_best(ending):
        yield from _about_unmet_limits(ending, holding, plan)
        return
    if holding:
        yield _about_the_holder(holding, ending, options.stage)
    elif ending.verdict is None and not ending.top.has_a_best:
        return  # A warning has said why nothing is registered.
    elif ending.verdict is None and ending.top.best:
        best = ending.top.best
        sample = f", from {best.sample}" if best.source else ""  # Release 0.1 saved a bare value.
        yield f"The best training score is {best.value:g}{sample}. It is not in MLflow yet."
    if ending.verdict:
        yield from _about_the_playoff(ending.verdict, ending, holding)
    model = holding.model if holding else ending.model
    if model:
        when = "Load it" if holding else "Once it is in MLflow, load the best"
        yield f"{when}: {_loading_line(model, holding, plan.acts or bool(ending.verdict), options)}"
        usual, *own = ending.top.model_names or [model]
        if own and model == usual and not (holding or ending.top.other_env):
            yield f"If another env has that model by then, this one's is {own[0]!r}."


def _has_an_allowed_best(ending: Ending) -> bool:
    if ending.verdict:
        return ending.verdict.fitness.verdict == MET
    return bool(ending.top.best and not ending.top.best.breach and not ending.top.awaits_playoff)


def _about_unmet_limits(ending: Ending, holding: Holding | None, plan: Plan) -> Iterator[str]:
    verdict, best, stage = ending.verdict, ending.top.best, plan.options.stage
    line = plan.without_a_verdict
    if verdict:
        closest, score = next(iter(verdict.scores.items()))
        yield (
            f"{line} The closest was {ending.labels[closest]}, which scores {score.mean}: "
            f"{verdict.fitness.unmet_text}"
        )
        yield from replace(verdict.fitness, limits=[]).sentences()
        if ending.command:
            yield f"To play more episodes, run: {ending.command}"
    elif best and not ending.top.awaits_playoff:
        limits = ", ".join(map(str, limits_of(plan.options.require)))
        if math.isfinite(best.breach):
            yield (
                f"{line} The closest in training was {ending.by_run_name(ending.top.best_label)}, "
                f"{100 * best.breach:.3g}% beyond ({limits})."
            )
        else:
            yield f"{line} Training did not measure what {limits} needs."
    if holding and stage:
        yield f"{stage} of {holding.model!r} stays with version {holding.number}."


def _about_the_holder(holding: Holding, ending: Ending, stage: str | None) -> str:
    tags, evidence, ranking = holding.tags, Evidence.from_tags(holding.tags), ending.top.key
    origin = "not of this sweep"
    if tags.get(Tag.RANKING) == ranking:
        label = f"trial {tags.get('trial_id')} at iteration {tags.get('training_iteration')}"
        origin = ending.by_run_name(label)
    place = f"{stage} of {holding.model!r}" if stage else f"This sweep's best in {holding.model!r}"
    version = f"version {holding.number}"
    trained = evidence.trained
    in_training = trained and f"{trained.value:g}, from {trained.sample}"
    if stage and trained and evidence.is_provisional and evidence.ranking == ranking:
        return (
            f"{place} keeps {version} ({origin}), which has the best training score: {in_training}."
        )
    line = f"{place} is {version} ({origin})."
    if evidence.placed:
        line += f" It scores {evidence.headline}."
    if trained:
        line += f" Its training score was {in_training}."
    elif not evidence.placed:
        line += " It has no score, since no episode was played with its weights."
    return line


def _about_the_playoff(verdict: Verdict, ending: Ending, holding: Holding | None) -> Iterator[str]:
    winner, score = next(iter(verdict.scores.items()))
    held = Evidence.from_tags(holding.tags if holding else {}).placed.get(ending.contest)
    is_holder = held and held.contest and held.contest.place == 1
    who = "It" if is_holder else f"The checkpoint of {ending.labels[winner]}"
    cost = f"{verdict.episodes} episodes in {ending.seconds:.0f} s"
    field_size = counted(len(verdict.scores), "checkpoint")
    line = f"{who} won a playoff of {field_size} by {what_was_played(score)} ({cost})."
    line += "" if is_holder else f" It scores {score}."
    if verdict.was_shortened:
        played, listed_in_all = len(verdict.scores), len(ending.labels)
        line += " The playoff was shortened to fit the time"
        if played < listed_in_all:
            line += f", and {played} of {listed_in_all} checkpoints played"
        line += ". confirm={'timeout': SECONDS} allows more."
    if not verdict.is_paired:
        line += (
            " The env refuses our seeds or has luck of its own, so the checkpoints did not play "
            "the same episodes, and are harder to tell apart."
        )
    if not verdict.is_fresh:
        line += " No time was left to measure it on unused seeds, so its score may flatter it."
    yield line
    if verdict.fitness.scenarios:
        means = (
            f"{name} {number_text(its.mean)}" for name, its in verdict.fitness.scenarios.items()
        )
        yield f"Its scores by scenario: {listed(list(means), _MOST_SCENARIOS_NAMED)}."
    yield from verdict.fitness.sentences()
    rivals = verdict.scores[0].fitness if ending.has_a_rival and 0 in verdict.scores else None
    if rivals and rivals.verdict == BROKEN:
        yield f"The stage was with {ending.labels[0]}, which breaks a limit: {rivals.unmet_text}"
    if ending.command:
        yield f"To play it in full, run: {ending.command}"
    # Some left after a few episodes, so each says how many it played.
    others = {
        index: f"{ending.labels[index]} ({number_text(its.value)} over {its.episodes} episodes"
        + (", beyond a limit)" if its.breach else ")")
        for index, its in verdict.scores.items()
        if index != winner
    }
    if others and next(iter(others)) not in verdict.tied:
        yield f"The runner-up was {next(iter(others.values()))}."
    ties = [others[index] for index in verdict.tied]
    if ties:
        more = len(ties) - _MOST_TIES_NAMED
        named = "; ".join(ties[:_MOST_TIES_NAMED]) + (f"; and {more} more" if more > 0 else "")
        yield f"The playoff could not rule these out: {named}."
    if verdict.better_sampled:
        yield (
            f"It plays clearly better when it samples: {verdict.better_sampled}. For that, call "
            "policy.predict(..., deterministic=False)."
        )


def _loading_line(model: str, holding: Holding | None, acts: bool, options: TrackingOptions) -> str:
    store = "".join(f", {name}={uri!r}" for name, uri in options.plain_uris.items())
    if acts and holding and not options.stage:  # The model's best may be another sweep's.
        return f"policy = rl_tracking.load_model({f'models:/{model}/{holding.number}'!r}{store})"
    if acts:
        stage = f", stage={options.stage!r}" if options.stage else ""
        return f"policy = rl_tracking.load_best_model({model!r}{stage}{store})"
    which = options.stage or (holding.number if holding else "NUMBER")
    return f"checkpoint = rl_tracking.load_checkpoint({f'models:/{model}/{which}'!r}{store})"
