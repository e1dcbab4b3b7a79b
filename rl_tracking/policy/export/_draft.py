"""Which module of a policy is exported for which agents, and its model until that is checked."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from rl_tracking.errors import ArgumentError, CheckpointError, FormatError
from rl_tracking.policy._inference import Inference
from rl_tracking.policy._seating import ModuleChoice, Seating, check_module
from rl_tracking.policy.export._check import Check
from rl_tracking.policy.export._graph import build_graph
from rl_tracking.runtime import METADATA_KEY, ExportedPolicy, describe_export


class Seat(NamedTuple):
    """The module to export, and its agents. A single agent has None for both ids."""

    module: str | None = None
    agents: tuple[Any, ...] = (None,)
    known_as: Any = None  # The agent whose spaces and connectors they all have
    is_trained: bool = True

    @property
    def choice(self) -> ModuleChoice:
        return None if self.module is None else dict.fromkeys(self.agents, self.module)


def choose_seat(inference: Inference, choice: ModuleChoice) -> Seat:
    check_module(choice, inference.multi_agent)
    if not inference.multi_agent:
        return Seat()
    seating = inference.seating
    if isinstance(choice, Mapping):
        named = seating.named(choice)
    else:
        module = choice or _only_module(seating)
        if module not in seating.modules:
            raise ArgumentError(
                f"The checkpoint has no module {module!r}. Export one of {sorted(seating.modules)}."
            )
        agents = seating.homes(module) or [a for a in seating.spaces if seating.fits(module, a)]
        named = dict.fromkeys(agents, module)
    if len(set(named.values())) != 1:
        raise ArgumentError(
            f"A file holds one module for the agents that it plays, and module={choice!r} names "
            f"{len(set(named.values()))}. Export each to a file of its own."
        )
    (module,) = set(named.values())
    aliases = seating.lineup(named).aliases
    kinds = {inference.compiler.like(aliases.get(agent, agent)) for agent in named}
    if len(kinds) > 1:
        first = next(iter(named))
        raise ArgumentError(
            f"The module {module!r} plays {list(named)}, whose filter statistics or spaces differ, "
            f"so no one graph is right for all. Export a file for each: module={ {first: module} } "
            f"(--module {first}={module})."
        )
    return Seat(module, tuple(named), kinds.pop(), module in seating.trained)


def _only_module(seating: Seating) -> str:
    candidates = seating.trained or list(seating.modules)
    if len(candidates) > 1:
        raise ArgumentError(
            f"A file holds one module. Choose one of {sorted(candidates)} with module= (--module)."
        )
    return candidates[0]


class Draft:
    """A seat's ONNX `model`, which lacks only the result of its check.

    `origin` goes into its description. A `CheckpointError` names what a graph cannot express.
    """

    def __init__(self, inference: Inference, seat: Seat, origin: Mapping[str, Any]) -> None:
        self._agents = seat.agents
        self._compiled = inference.compiler.for_export(seat.module, seat.known_as)
        agents = None if seat.module is None else list(map(str, seat.agents))
        self._facts = {**origin, "module": seat.module, "agents": agents}
        self.model = build_graph(self._compiled)
        self._metadata = self.model.metadata_props.add(key=METADATA_KEY)
        self.describe()
        try:
            self._exported = ExportedPolicy(self.model.SerializeToString())
        except FormatError as error:
            name = type(self._compiled.runner.module).__name__
            raise CheckpointError(
                f"ONNX Runtime cannot run the module {name}: {error.__cause__}"
            ) from error

    def new_check(self) -> Check:
        return Check(self._compiled, self._exported, self._agents)

    def describe(self, **more: Any) -> dict[str, Any]:
        """Write the description into the model, and return it."""
        description = describe_export(self._compiled.runner.signature, **self._facts, **more)
        self._metadata.value = json.dumps(description)
        return description
