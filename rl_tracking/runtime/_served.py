"""An exported policy for a server, and reading the states that any server's clients send back."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rl_tracking.errors import ArgumentError
from rl_tracking.runtime._exported import ExportedPolicy
from rl_tracking.runtime._spaces import (
    Array,
    checked,
    follow,
    plain,
    split,
)


class ServedExport:
    """As `ServedPolicy`: each row's state comes and goes as JSON data, and none is kept here."""

    def __init__(self, policy: ExportedPolicy) -> None:
        self.policy = policy
        self._signature, self._predictor = policy._signature, policy._predictor  # noqa: SLF001
        self.observations = self._signature.observation.space
        self.has_memory = bool(self._signature.state)
        facts = policy.description
        self.spaces = {
            "observation": facts["observation_space"],
            "action": facts["action_space"],
            "agents": facts["agents"],
        }

    def rows(self, obs: Any) -> tuple[list[Any], bool]:
        return split(self.observations, obs)

    def act(
        self, observations: list[Any], *, state: list[Any] | None, episode_start: Any, **step: Any
    ) -> tuple[list[Any], list[Any] | None]:
        """Takes what `rows` gave. A row that begins an episode has the state None."""
        memory = None
        if state and self.has_memory:
            memory = self._predictor.state_of([self._arrays(*each) for each in enumerate(state)])
        layout = self._signature.observation
        batch = layout.nest(layout.stack(observations))
        actions, memory = self.policy.predict(batch, memory, episode_start, **step)
        action = self._signature.action
        rows = action.rows([follow(actions, route) for route in action.routes])
        if memory is None:
            return rows, None
        return rows, [{"arrays": plain(arrays)} for arrays in zip(*memory.arrays, strict=True)]

    def _arrays(self, row: int, state: Any) -> list[Any] | None:
        if state is None:
            return None
        with reading_state(row):
            return arrays_from_plain(self._signature.state, state["arrays"])


@contextmanager
def reading_state(row: int) -> Iterator[None]:
    """For reading a state, which a client may have changed in any way."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        reason = str(error) if isinstance(error, ArgumentError) else repr(error)
        raise ArgumentError(
            f"The state of row {row} is not one that this policy gave. Send it back as it "
            f"came, or begin again with episode_start=true. {reason}"
        ) from None


def arrays_from_plain(kinds: list[Array], given: Any) -> list[Any]:
    """One row of each of a signature's state arrays."""
    if not isinstance(given, list) or len(given) != len(kinds):
        raise ArgumentError(f"The policy remembers the arrays {kinds}.")
    return list(checked(tuple(kinds), given, "arrays"))
