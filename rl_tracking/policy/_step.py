"""One step of an env."""

from typing import Any, NamedTuple


class Step(NamedTuple):
    """What `env.step` returns. A caller of `predict` need not say that an episode has ended."""

    observation: Any
    reward: Any = None
    terminated: Any = None
    truncated: Any = None
    info: Any = None

    @property
    def acting(self) -> dict[Any, Any]:
        """A multi-agent step's observations, without the last ones of agents that have finished."""
        ends = self.terminated or {}, self.truncated or {}
        seen = self.observation.items()
        return {
            agent: each for agent, each in seen if not (ends[0].get(agent) or ends[1].get(agent))
        }

    @property
    def ended(self) -> set[Any]:
        """The agents that have finished in a multi-agent step, and "__all__" if the episode has."""
        ends = self.terminated, self.truncated
        return {agent for flags in ends for agent, has_ended in flags.items() if has_ended}
