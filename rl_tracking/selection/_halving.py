"""Spend a budget of episodes on finding the best candidate. Nothing here plays an episode."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from rl_tracking.errors import ArgumentError
from rl_tracking.scores import top_k
from rl_tracking.selection._intervals import EpisodeScores

# Plays these candidates on these episode numbers; higher is better. Failures are left out.
Play = Callable[[Sequence[int], range], Mapping[int, EpisodeScores]]

_FEWEST_FINAL_EPISODES = 20
_MOST_FINAL_EPISODES = 200


@dataclass(frozen=True)
class Selection:
    """The candidates that did not fail, best first, and the winner's fresh scores."""

    order: list[int]
    final_scores: EpisodeScores | None


def split_budget(budget: int, candidates: int, final_episodes: int | None) -> tuple[int, int]:
    """The episodes for choosing a winner, and those for measuring it."""
    if candidates == 1:
        final_episodes = final_episodes or budget
    final = final_episodes or min(max(budget // 5, _FEWEST_FINAL_EPISODES), _MOST_FINAL_EPISODES)
    needed = sum(_field_sizes(candidates))
    if final_episodes is None:
        final = max(min(final, budget - needed), _FEWEST_FINAL_EPISODES)
    if budget < needed + final:
        raise ArgumentError(
            f"budget={budget} is too small for {candidates} checkpoint(s): choosing takes at "
            f"least {needed} episodes, and measuring the winner {final}. "
            f"Pass budget={needed + final} or more."
        )
    return budget - final, final


def select(play: Play, candidates: int, for_choosing: int, for_measuring: int) -> Selection:
    """Drop the worse half round by round, then measure the winner on episodes not yet played."""
    alive = list(range(candidates))
    dropped: list[int] = []
    scores: dict[int, EpisodeScores] = {}
    played = 0
    while len(alive) > 1:
        sizes = _field_sizes(len(alive))
        # An equal share for each round, but leave later rounds one episode a candidate.
        share = min(for_choosing // len(sizes), for_choosing - sum(sizes[1:]))
        episodes = range(played, played + max(1, share // len(alive)))
        results = play(alive, episodes)
        for_choosing -= len(alive) * len(episodes)
        played = episodes.stop
        for index, new in results.items():
            scores[index] = np.concatenate([scores.get(index, []), new])
        ranked = top_k(sorted(results), None, lambda index: scores[index].mean())
        keep = math.ceil(len(alive) / 2)
        alive, dropped = ranked[:keep], ranked[keep:] + dropped

    order = alive + dropped
    final_episodes = range(played, played + for_measuring)
    while order:  # If the winner fails now, the runner-up takes its place.
        if final := play(order[:1], final_episodes):
            return Selection(order, final[order[0]])
        order = order[1:]
    return Selection([], None)


def _field_sizes(candidates: int) -> list[int]:
    return [candidates, *_field_sizes(math.ceil(candidates / 2))] if candidates > 1 else []
