"""One step of an env."""

from typing import Any, NamedTuple


class Step(NamedTuple):
    """What `env.step` returns. A caller of `predict` need not say that an episode has ended."""

    observation: Any
    reward: Any
    terminated: Any
    truncated: Any
    info: Any
