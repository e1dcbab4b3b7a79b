"""A multi-agent episode as some of its agents see it, for a lineup that RLlib never had."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from rl_tracking.policy._history import History
from rl_tracking.policy._seating import Lineup
from rl_tracking.policy._step import Step

Begin = Callable[[Any, Any, int, Lineup], History]  # Observation, info, the part's number, lineup


@dataclass
class Part:
    """Some agents' own episode. It begins with their first turn, and skips the others' turns."""

    names: Mapping[Any, Any]  # Under which the connectors know each agent
    lineup: Lineup
    history: History | None = None
    is_due: bool = False
    rewards: dict[Any, float] = field(default_factory=dict)  # Since their last turn

    def own(self, by_agent: Mapping[Any, Any] | None) -> dict[Any, Any]:
        return {self.names[a]: value for a, value in (by_agent or {}).items() if a in self.names}


class SplitHistory(History):
    """A history in parts: one for the agents under their own names, and one for each alias."""

    def __init__(self, lineup: Lineup, agents: Any, begin: Begin, observation: Any, info: Any):
        self._begin, self._lineup = begin, lineup
        ours = agents if lineup.mapping else lineup.modules
        self.parts = [Part({a: a for a in ours if a not in lineup.aliases}, lineup)]
        for agent, alias in lineup.aliases.items():
            self.parts.append(Part({agent: alias}, Lineup({alias: lineup.modules[agent]})))
        self.observe(Step(observation, None, None, None, info))

    def observe(self, step: Step) -> None:
        for number, part in enumerate(self.parts):
            for name, reward in part.own(step.reward).items():
                part.rewards[name] = part.rewards.get(name, 0.0) + reward
            observation = part.own(step.acting)
            part.is_due = bool(observation)
            if not part.is_due:
                continue
            rewards, part.rewards, info = part.rewards, {}, part.own(step.info)
            if part.history is None:
                part.history = self._begin(observation, info, number, part.lineup)
            else:
                part.history.observe(Step(observation, rewards, None, None, info))

    def module_for(self, agent: Any) -> str:
        first = self.parts[0].history
        is_drawn = first is not None and agent not in self._lineup.modules
        return first.module_for(agent) if first and is_drawn else self._lineup(agent, None)


def act_in_parts(
    histories: list[SplitHistory], act: Callable[[list[History]], list[Any]]
) -> list[dict[Any, Any]]:
    """Each episode's actions by agent, from one call of `act` for all parts whose turn it is."""
    due = [(row, part) for row, each in enumerate(histories) for part in each.parts if part.is_due]
    chosen = act([part.history for _, part in due if part.history]) if due else []
    actions: list[dict[Any, Any]] = [{} for _ in histories]
    for (row, part), by_name in zip(due, chosen, strict=True):
        actions[row] |= {a: by_name[name] for a, name in part.names.items() if name in by_name}
    return actions
