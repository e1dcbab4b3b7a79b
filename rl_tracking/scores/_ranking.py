"""The one ranking. Two numbers are compared only if they measure the same thing.

1. Scores from training order the versions.
2. What was played overrules that among those that played: a contest for those that met in it,
   and else their strongest measurements.
3. A version that has not played passes neither its sweep's winner nor a confirmed holder.

At each step, those beyond a limit come after those within it, the closest first.
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from enum import Enum
from typing import TypeVar

from rl_tracking.results import Metric
from rl_tracking.scores._evidence import PLAYOFF, Evidence, contest_of, is_relative
from rl_tracking.scores._limits import BROKEN, MET
from rl_tracking.scores._measurement import Contest, Measurement, Objective, merit

T = TypeVar("T")

_EPISODES_THAT_SHOW_NO_LUCK = 30


def is_better(value: float, other: float | None, mode: str) -> bool:
    """Whether one value of a metric beats another. A tie does not, so the earlier one stays."""
    return other is None or bool(merit(value, mode) > merit(other, mode))


def top_k(items: Iterable[T], keep: int | None, merit_of: Callable[[T], float | None]) -> list[T]:
    """The best `keep` of `items`, best first. Give them oldest first; None keeps them all.

    Of equal scores the older leads. Items without a score follow, and of those the newer leads.
    """
    merits = [(merit_of(item), item) for item in items]
    scored = sorted(((m, item) for m, item in merits if m is not None), key=lambda pair: -pair[0])
    unscored = [item for m, item in reversed(merits) if m is None]
    return [*(item for _, item in scored), *unscored][:keep]


def best_scores(
    items: Iterable[T], keep: int | None, score_of: Callable[[T], Measurement | None]
) -> list[T]:
    """The ranking of what has only scores from training. Give the items oldest first.

    Within one sweep, a score against later opponents leads, and of constant scores the newer does.
    """
    items = list(items)
    scores = {index: score for index, score in enumerate(map(score_of, items)) if score}
    merits = {index: score.merit for index, score in scores.items()}
    order = top_k(range(len(items)), None, merits.get)
    for ranking in {score.ranking for score in scores.values() if score.era or score.recency}:
        own = {index: score for index, score in scores.items() if score.ranking == ranking}
        constants = {score.merit for score in own.values() if score.recency}
        keys = {
            index: (score.era, score.merit, score.recency, index if score.merit in constants else 0)
            for index, score in own.items()
        }
        order = _reordered(order, sorted(own, key=keys.__getitem__, reverse=True))
    within = sorted((index for index in order if index in scores), key=lambda i: scores[i].breach)
    return [items[index] for index in _reordered(order, within)][:keep]


def beats(score: Measurement, earlier: Measurement | None) -> bool:
    """Whether a score from training ranks above an earlier one with which it compares."""
    return earlier is None or best_scores([earlier, score], 1, lambda each: each)[0] is not earlier


def ranked(items: Iterable[T], evidence_of: Callable[[T], Evidence]) -> list[T]:
    """Items whose scores compare, best first. Give them oldest first."""
    items = list(items)
    evidence = [evidence_of(item) for item in items]
    by_training = best_scores(range(len(items)), None, lambda index: evidence[index].trained)
    by_training = _with_winners_first(by_training, evidence)
    by_play = _by_play([index for index in by_training if evidence[index].placed], evidence)

    # Those that played keep their order, and move up together where one of them trained better.
    position = {index: place for place, index in enumerate(by_play)}
    holder = next((index for index in by_play if evidence[index].holds_stage), None)
    order: list[int] = []
    taken = 0
    for index in by_training:
        last = index if index in position or evidence[index].holds_stage else holder
        if last in position and position[last] >= taken:
            order += by_play[taken : position[last] + 1]
            taken = position[last] + 1
        if index not in position:
            order.append(index)
    return [items[index] for index in order]


def _reordered(order: Sequence[int], some: Sequence[int]) -> list[int]:
    """The order, with `some` in the places that they have among them."""
    moving, refill = set(some), iter(some)
    return [next(refill) if index in moving else index for index in order]


def _with_winners_first(order: Sequence[int], evidence: Sequence[Evidence]) -> list[int]:
    """The best of a sweep's latest playoff stands for that sweep, so it takes its first place."""
    placings = [
        (playoff.time_ms, -(playoff.place or 0), index)
        for index in order
        if (playoff := evidence[index].own_playoff)
    ]
    winners = {evidence[index].ranking: index for *_, index in sorted(placings)}
    pairs = ((winners.get(evidence[index].ranking, index), index) for index in order)
    return list(dict.fromkeys(index for pair in pairs for index in pair))


def _by_play(order: Sequence[int], evidence: Sequence[Evidence]) -> list[int]:
    # What was measured otherwise than a holder has not shown itself to be better.
    order = sorted(order, key=lambda index: not evidence[index].holds_stage)
    levels = {index: level for index in order if (level := _level(evidence[index]))}
    for alike in _groups(levels, lambda a, b: _measure_the_same(levels[a], levels[b])):
        by_merit = top_k(alike, None, lambda index: levels[index].merit)
        order = _reordered(order, sorted(by_merit, key=lambda index: levels[index].breach))
    return [order[place] for place in _behind_their_betters([evidence[index] for index in order])]


def _behind_their_betters(evidence: Sequence[Evidence]) -> list[int]:
    """The same order, except that each waits for all that have beaten it.

    So a few lucky episodes of a loser pass neither its winner nor anyone better than that.
    """
    players: dict[str, list[int]] = defaultdict(list)
    for index, each in enumerate(evidence):
        for contest in each.placed:
            players[contest].append(index)
    beaten: dict[int, list[int]] = {}
    betters = dict.fromkeys(range(len(evidence)), 0)
    for index, each in enumerate(evidence):
        met = {other for contest in each.placed for other in players[contest]}
        beaten[index] = [other for other in met if _has_beaten(each, evidence[other])]
        for other in beaten[index]:
            betters[other] += 1
    free, order = [index for index, count in betters.items() if not count], []
    while betters:
        index = heapq.heappop(free) if free else min(betters)  # Verdicts may go round in a circle.
        del betters[index]
        order.append(index)
        for other in (other for other in beaten[index] if other in betters):
            betters[other] -= 1
            if not betters[other]:
                heapq.heappush(free, other)
    return order


def _level(evidence: Evidence, outside: str = "") -> Measurement | None:
    """The strongest of its measurements that say something to those that it has not met."""
    others = (each for contest, each in evidence.placed.items() if contest != outside)
    return next((each for each in others if not is_relative(each)), None)


def _measure_the_same(first: Measurement, second: Measurement) -> bool:
    return first.actions == second.actions and not first.objective.why_incomparable(
        second.objective
    )


def _is_clearly_better(first: Measurement, second: Measurement) -> bool:
    """Whether luck cannot explain its lead. Episodes that only repeat themselves have no luck."""
    if not _measure_the_same(first, second) or 1 in (first.episodes, second.episodes):
        return False
    facing = (first.low, second.high) if first.value > second.value else (first.high, second.low)
    margins = (end - each.value for end, each in zip(facing, (first, second), strict=True))
    return first.merit - second.merit > math.hypot(*(m for m in margins if not math.isnan(m)))


def _has_beaten(first: Evidence, second: Evidence) -> bool:
    """Whether it placed better in the strongest contest of both, and that result still stands."""
    met = [(ours, second.placed[key]) for key, ours in first.placed.items() if key in second.placed]
    if not met:
        return False
    won, lost = max(met, key=lambda pair: _weight(*pair))
    if (contest_of(won).place or 0) >= (contest_of(lost).place or 0):
        return False
    if lost.fitness and lost.fitness.verdict not in ("", MET):
        return True  # A higher score elsewhere does not show that it meets the limits.
    winners, losers = _level(first), _level(second)
    if not (winners and losers and _measure_the_same(winners, losers)):
        return True
    if losers.merit > winners.merit and _is_clearly_better(won, winners):
        return False  # More episodes have shown that the winner was lucky.
    elsewhere = _level(second, outside=contest_of(lost).id)
    if not (elsewhere and _measure_the_same(elsewhere, winners)):
        return True
    if _weight(elsewhere)[:2] > _weight(won, lost)[:2]:
        return elsewhere.merit <= winners.merit
    return not (
        _weight(elsewhere)[:2] >= _weight(won)[:2] and _is_clearly_better(elsewhere, winners)
    )


def _weight(*results: Measurement) -> tuple[bool, int, int, str]:
    """How much one contest's results count: as in `Evidence.strength`, and the later of equals."""
    contest, episodes = contest_of(results[0]), sum(each.episodes or 0 for each in results)
    return results[0].actions != "sampled", episodes, contest.time_ms, contest.id


def _groups(items: Iterable[T], belong_together: Callable[[T, T], bool]) -> list[list[T]]:
    """Each item joins the first group with whose first member it belongs together."""
    groups: list[list[T]] = []
    for item in items:
        group = next((each for each in groups if belong_together(each[0], item)), None)
        if group is None:
            groups.append([item])
        else:
            group.append(item)
    return groups


def comparable_groups(
    items: Iterable[T], objective_of: Callable[[T], Objective], ranking_of: Callable[[T], Hashable]
) -> list[list[T]]:
    """The items in groups whose scores all compare, in the order of their first items.

    Items of one ranking stay together. Two rankings compare if each objective of either has its
    match in the other.
    """
    rankings: dict[Hashable, list[T]] = {}
    for item in items:
        rankings.setdefault(ranking_of(item), []).append(item)
    groups: list[tuple[set[frozenset[Objective]], list[T]]] = []
    for members in rankings.values():
        objectives = frozenset(map(objective_of, members))
        fitting = (g for g in groups if all(_are_matched(objectives, other) for other in g[0]))
        group = next(fitting, None)
        if group is None:
            groups.append(({objectives}, members))
        else:
            group[0].add(objectives)
            group[1].extend(members)
    return [members for _, members in groups]


def _are_matched(first: frozenset[Objective], second: frozenset[Objective]) -> bool:
    return first == second or all(
        any(not objective.why_incomparable(other) for other in theirs)
        for ours, theirs in ((first, second), (second, first))
        for objective in ours
    )


def ranked_groups(items: Iterable[T], evidence_of: Callable[[T], Evidence]) -> list[list[T]]:
    """Those with a score, in groups that compare, each best first. Give them oldest first.

    A smoke test is often the newest, and must not lead for that. So groups that were evaluated
    come first, among those the ones that hold a stage, and only then the newer.
    """
    items = list(items)
    evidence = [evidence_of(item) for item in items]
    groups = comparable_groups(
        (index for index in reversed(range(len(items))) if evidence[index].headline),
        lambda index: evidence[index].objective,
        lambda index: evidence[index].ranking or index,
    )
    groups.sort(
        key=lambda group: (
            not any(_was_evaluated(evidence[index]) for index in group),
            not any(evidence[index].holds_stage for index in group),
        )
    )
    in_order = (ranked(sorted(group), evidence.__getitem__) for group in groups)
    return [[items[index] for index in group] for group in in_order]


def _was_evaluated(evidence: Evidence) -> bool:
    """In training, or by a published evaluation. A playoff says nothing: a smoke test has one."""
    if any(each.source != PLAYOFF for each in evidence.placed.values()):
        return True
    if evidence.trained is None:
        return bool(Metric.logged(evidence.objective.metric).phase)
    return evidence.trained.source != "training"


def sweep_top_k(
    items: Iterable[T], keep: int | None, evidence_of: Callable[[T], Evidence]
) -> list[T]:
    """The versions that a sweep keeps, ranked by what it has measured itself.

    So publishing deletes nothing. Once it trains on, its playoff speaks for the winner alone.
    """
    items = list(items)
    evidence = [evidence_of(item) for item in items]
    worst_place = 1 if any(each.is_provisional for each in evidence) else math.inf

    def own(index: int) -> Evidence:
        each = evidence[index]
        counting = (
            played
            for played in each.placed.values()
            if contest_of(played).playoff_of == each.ranking != ""
            and (contest_of(played).place or 0) <= worst_place
        )
        return replace(each, played=frozenset(counting), holds_stage=False)

    return [items[index] for index in ranked(range(len(items)), own)][:keep]


class Basis(Enum):
    """What decides between a stage's holder and a challenger whose scores compare."""

    CONTEST = "they met"
    MEASUREMENTS = "the holder is confirmed"
    TRAINING = "neither of those"


def challenge(challenger: Evidence, holder: Evidence) -> tuple[bool, Basis]:
    """Whether a challenger takes the stage. From a confirmed holder, it must be shown better."""
    if _has_beaten(challenger, holder) or _alone_met_the_limits(challenger, holder):
        return True, Basis.CONTEST
    if _has_beaten(holder, challenger):
        return False, Basis.CONTEST
    if holder.placed:
        ours, theirs = _level(challenger), _level(holder)
        return bool(ours and theirs and _unseats(ours, theirs)), Basis.MEASUREMENTS
    return bool(challenger.trained and beats(challenger.trained, holder.trained)), Basis.TRAINING


def _alone_met_the_limits(challenger: Evidence, holder: Evidence) -> bool:
    """Whether the holder broke a limit in the playoff, whatever task it was confirmed on."""
    playoff = challenger.own_playoff
    there = (each for each in holder.played if playoff and contest_of(each).id == playoff.id)
    is_broken = any(each.fitness and each.fitness.verdict == BROKEN for each in there)
    return is_broken and challenger.meets_its_limits


def unchecked_limits(challenger: Evidence, holder: Evidence) -> list[str]:
    """The limits that a holder is shown to meet, on metrics that the challenger was not held to."""
    theirs, ours = holder.under_limits, challenger.under_limits
    if not theirs or theirs.verdict != MET:
        return []
    if ours is None and challenger.trained and challenger.trained.excess is not None:
        return []  # Its sweep had limits, and no playoff.
    checked = {each.metric for each in ours.limits} if ours else set()
    return [str(each.limit) for each in theirs.tightest if each.metric not in checked]


def why_not_alike(challenger: Evidence, holder: Evidence) -> str | None:
    """Why the measurements that decide a challenge cannot be compared, if both have one."""
    ours, theirs = _level(challenger), _level(holder)
    if not (ours and theirs):
        return None
    if ours.actions != theirs.actions:
        return f"their actions differ ({theirs.actions} and {ours.actions})"
    if ours.objective.task != theirs.objective.task and ours.objective.env != theirs.objective.env:
        return f"they were measured on {theirs.objective.env} and on {ours.objective.env}"
    return theirs.objective.why_incomparable(ours.objective)


def _unseats(ours: Measurement, theirs: Measurement) -> bool:
    """A few equal episodes have no interval, although they may have missed a rare failure."""
    needed = min(_EPISODES_THAT_SHOW_NO_LUCK, theirs.episodes or 0)
    is_unproven = math.isnan(ours.low) and (ours.episodes or 0) < needed
    return _is_clearly_better(ours, theirs) and not is_unproven


def playoff_tags(
    results: Mapping[str, Measurement], contest: Contest, own: Objective
) -> dict[str, dict[str, str]]:
    """The tags for each of a playoff's `results`, which come best first. `own` is the sweep's."""
    tags = {}
    for place, (key, result) in enumerate(results.items(), 1):
        played = replace(result, source=PLAYOFF).placed(replace(contest, place=place), own.task)
        tags[key] = Evidence(own, played=frozenset([played])).played_tags()
    return tags
