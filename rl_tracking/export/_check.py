"""Holds an exported policy's actions against those of RLlib's own connectors and module."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from rl_tracking.errors import CheckpointError
from rl_tracking.export._episodes import Turn
from rl_tracking.policy import CompiledPolicy
from rl_tracking.runtime import ExportedPolicy, Predictor, conform, follow

TOLERANCE = 1e-4  # Of half a scaled action's range; else of the action's size, or of 1
_ROUNDING = 2e-6  # Of a weight's size: some ten steps of float32
_JITTERS, _BATCH_ROWS = 32, 32


class MismatchError(CheckpointError):
    """The graph does not act as the policy does."""


class Check:
    """Compares episode after episode, and raises at the first action that differs."""

    def __init__(self, compiled: CompiledPolicy, exported: ExportedPolicy, agents: Sequence[Any]):
        self._compiled, self._exported, self._agents = compiled, exported, agents
        self._runner = compiled.runner
        self._name = type(self._runner.module).__name__
        self._predictor = Predictor(self._runner.signature, self._run)
        self._inputs: list[Any] = []
        self._rows: list[tuple[list[Any], list[Any]]] = []  # The first inputs, with their actions
        self.episodes = self.steps = self.ties = 0
        self.largest_difference = 0.0

    def _run(self, inputs: list[Any], explore: bool) -> Any:
        self._inputs = inputs
        try:
            return self._exported.run(inputs)
        except Exception as error:
            raise MismatchError(f"the graph of the module {self._name} fails: {error}") from error

    def begin_episode(self) -> None:
        """Each agent's state is the graph's own throughout an episode."""
        self.episodes += 1
        self._states: dict[Any, Any] = dict.fromkeys(self._agents)
        self._step_number = 0

    def step(self, turns: list[Turn]) -> None:
        self._step_number += 1
        states, routes = self._states, self._runner.signature.action.routes
        for agent, observation, reward, wanted in turns:
            if agent not in states:
                continue
            seen = conform(self._runner.signature.observation.space, observation)
            action, states[agent] = self._predictor.predict(
                seen, states[agent], None, False, reward, None
            )
            got, expected = ([follow(each, r) for r in routes] for each in (action, wanted))
            place = f"at step {self._step_number} of episode {self.episodes}"
            self.steps += 1
            if len(self._rows) < _BATCH_ROWS:
                self._rows.append((self._inputs, expected))
            if self._is_tie(self._inputs, got, expected, place):
                self.ties += 1
                if self._runner.reads_its_actions:  # From here on, the two have other pasts.
                    del states[agent]

    def batch(self) -> None:
        """The first steps again, all in one call. A graph may be right for one row only."""
        columns = zip(*(inputs for inputs, _ in self._rows), strict=True)
        outputs = self._run([np.concatenate(column) for column in columns], False)
        if any(len(each) != len(self._rows) for each in outputs):
            raise MismatchError(f"the module {self._name} fixes the size of the batch")
        for row, (inputs, expected) in enumerate(self._rows):
            got = [column[row] for column in outputs[: len(expected)]]
            self._is_tie(inputs, got, expected, f"in row {row + 1} of a batch")

    def _is_tie(self, inputs: list[Any], got: list[Any], expected: list[Any], place: str) -> bool:
        """False if the actions agree, and True if rounding explains why they do not."""
        slack = [self._slack(index, np.asarray(each)) for index, each in enumerate(expected)]
        if all(map(_within, got, expected, expected, slack)):
            gaps = (
                np.abs(np.subtract(a, b, dtype=float)) for a, b in zip(got, expected, strict=True)
            )
            self.largest_difference = max(self.largest_difference, *(g.max().item() for g in gaps))
            return False
        if not all(np.isfinite(each).all() for each in expected):
            raise MismatchError(f"the module {self._name} chose {_text(expected)} {place}")
        lows, highs = self._range(inputs, 0)
        if not all(map(np.array_equal, lows, highs)):
            raise MismatchError(
                f"the module {self._name} does not always give one action for one input, so it "
                "draws random numbers or keeps a state of its own"
            )
        lows, highs = self._range(inputs, _ROUNDING)
        if all(all(map(_within, each, lows, highs, slack)) for each in (got, expected)):
            return True
        raise MismatchError(
            f"the graph of the module {self._name} chose {_text(got)} {place}, where the policy "
            f"chose {_text(expected)}"
        )

    def _slack(self, index: int, expected: Any) -> Any:
        if expected.dtype.kind != "f":
            return 0
        scale = self._runner.scales[index]
        if scale is None or scale.half_range is None:
            return TOLERANCE * np.maximum(1, np.abs(expected))
        return TOLERANCE * scale.half_range[0].numpy() + 4 * np.spacing(np.abs(expected))

    def _range(self, inputs: list[Any], jitter: float) -> tuple[list[Any], list[Any]]:
        """The lowest and highest actions of the module, with its weights a little off."""
        weights = [each.data for each in self._compiled.parameters() if each.is_floating_point()]
        saved, chance, draws = [each.clone() for each in weights], torch.Generator(), []
        count = len(self._runner.signature.action.routes)
        try:
            for _ in range(_JITTERS):
                for weight, true in zip(weights, saved, strict=True):
                    weight.copy_(true * (1 + jitter * torch.randn(true.shape, generator=chance)))
                outputs = self._runner.run([each.copy() for each in inputs], explore=False)
                draws.append([each[0] for each in outputs[:count]])
        finally:
            for weight, true in zip(weights, saved, strict=True):
                weight.copy_(true)
        by_leaf = [np.array(each) for each in zip(*draws, strict=True)]
        return [each.min(0) for each in by_leaf], [each.max(0) for each in by_leaf]


def _within(value: Any, low: Any, high: Any, slack: Any) -> bool:
    is_alike = np.shape(value) == np.shape(low)
    return is_alike and bool(np.all((low - slack <= value) & (value <= high + slack)))


def _text(parts: Sequence[Any]) -> str:
    return ", ".join(np.array2string(np.asarray(each), threshold=8) for each in parts)
