"""What a policy's action depends on, besides the latest observation, and acting only with that."""

from collections.abc import Collection, Sequence
from copy import copy
from typing import Any

import numpy as np

from rl_tracking.errors import ArgumentError
from rl_tracking.policy._compiler import KNOWN_CONNECTORS
from rl_tracking.policy._history import History
from rl_tracking.policy._inference import Inference
from rl_tracking.policy._samples import sampled
from rl_tracking.policy._seating import Lineup, own_randomness
from rl_tracking.policy._step import Step
from rl_tracking.policy._watching import INFO, ITSELF, PAST, REWARD, WatchedConnector
from rl_tracking.runtime import NO_REWARD, NO_STATE
from rl_tracking.utils.notices import logger

_FIRST_STEPS = 16
_NO_INFO = (
    "A connector of this policy reads the info. Pass the info that came with the observation, as "
    "`info`, at each step of an episode. If the env gave none, pass {}."
)


class StateNeeded(ArgumentError):
    """A row neither begins an episode nor has a state. Each server adds an example of its own."""


class Needs:
    """Acts for callers who may have left something out, and refuses if the policy uses that.

    A user's connectors are watched at every step. The first steps are on sampled observations, so
    that `has_memory` is known beforehand. Seats that are drawn for each episode count too.
    """

    def __init__(self, inference: Inference, lineup: Lineup | None) -> None:
        self._inference = inference
        self._uses = {REWARD} if inference.compiler.reads_rewards else set()
        self._unchanged: list[Any] = []  # Pipelines that no thread is using
        if inference.compiler.remembers or _draws_seats(inference, lineup):
            self._uses.add(PAST)
        connectors = (each for pipeline in inference.pipelines for each in pipeline.connectors)
        self.is_watched = any(type(each) not in KNOWN_CONNECTORS for each in connectors)
        if self.is_watched:
            try:
                self._try_out(lineup)
            except Exception:
                logger.debug("The policy fails on sampled observations", exc_info=True)
                self._uses |= {PAST, ITSELF}
        self.has_memory = PAST in self._uses

    def lacks(self, begins: bool, reward: Any, info: Any, has_past: bool = True) -> set[str]:
        """What a step comes without, for its history's `lacks`. A known need is refused."""
        given = {PAST: has_past, REWARD: begins or reward is not None, INFO: info is not None}
        lacks = {name for name in given if not given[name]}
        self._refuse(lacks)
        return lacks

    def act(self, histories: Sequence[History], explore: bool) -> list[Any]:
        if not self.is_watched:
            return self._inference.act(histories, explore)
        try:
            if ITSELF in self._uses or any(history.pipelines for history in histories):
                return [self._act([history], explore)[0] for history in histories]
            return self._act(histories, explore)
        finally:  # What it lacks is also the likely reason for a connector's error.
            self._refuse({name for history in histories for name in history.lacks})

    def _refuse(self, lacks: Collection[str]) -> None:
        if PAST in lacks and PAST in self._uses:
            raise StateNeeded(NO_STATE)
        for name, message in ((REWARD, NO_REWARD), (INFO, _NO_INFO)):
            if name in lacks and name in self._uses:
                raise ArgumentError(message)

    def _act(self, histories: Sequence[History], explore: bool) -> list[Any]:
        """Once an episode has changed a connector, it keeps that copy for itself."""
        inference = copy(self._inference)
        pipelines = inference.pipelines = histories[0].pipelines or self._unchanged_pipelines()
        try:
            actions = inference.act(histories, explore)
        finally:
            connectors = (each for pipeline in pipelines for each in pipeline.connectors)
            uses = {name for c in connectors if type(c) is WatchedConnector for name in c.uses}
            self._uses |= uses
        if ITSELF not in uses:
            self._unchanged.append(pipelines)
        elif len(histories) == 1:
            histories[0].pipelines = pipelines
        else:
            raise ArgumentError(
                "A connector has begun to keep a memory of its own, which the rows of this batch "
                "shared. Begin their episodes again: from now on, each gets its own connector."
            )
        return actions

    def _unchanged_pipelines(self) -> Any:
        try:
            return self._unchanged.pop()
        except IndexError:
            pipelines = tuple(map(copy, self._inference.pipelines))
        with self._inference.own_code():
            for pipeline in pipelines:
                pipeline.connectors = [
                    each if type(each) in KNOWN_CONNECTORS else WatchedConnector(each)
                    for each in pipeline.connectors
                ]
        return pipelines

    def _try_out(self, lineup: Lineup | None) -> None:
        space, chance = self._inference.observation_space, np.random.default_rng(0)
        with own_randomness():
            history = self._inference.begin(sampled(space, chance), None, lineup=lineup)
            for _ in range(_FIRST_STEPS):
                self._act([history], explore=False)
                history.observe(Step(sampled(space, chance), None, None, None, None))


def _draws_seats(inference: Inference, lineup: Lineup | None) -> bool:
    if not (lineup and lineup.mapping):
        return False
    seats = inference.seating.training_seats
    is_drawn = any(len(seats[agent]) > 1 for agent in seats if agent not in lineup.modules)
    return is_drawn or not inference.seating.is_known_early(lineup.mapping)
