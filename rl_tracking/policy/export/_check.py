"""Holds an exported policy's actions against those of RLlib's own connectors and module."""

from collections import defaultdict
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from typing import Any

import numpy as np
import torch
from ray.rllib.env.multi_agent_env import MultiAgentEnv

from rl_tracking.errors import CheckpointError
from rl_tracking.policy._compiled import CompiledPolicy
from rl_tracking.policy._inference import Inference
from rl_tracking.policy._memory import sampled
from rl_tracking.policy._seating import own_randomness
from rl_tracking.policy._step import Step
from rl_tracking.rllib import copied
from rl_tracking.runtime import ExportedPolicy, Predictor, conform, follow
from rl_tracking.utils.text import error_text

_TOLERANCE = 1e-4  # Of half a scaled action's range; else of the action's size, or of 1
_ROUNDING = 2e-6  # Of a weight's size: some ten steps of float32
_JITTERS, _BATCH_ROWS = 32, 32
_FEWEST_EPISODES, _MOST_EPISODES, _FEWEST_STEPS = 3, 100, 300
_SAMPLED_STEPS = 50

# Has the policy play the episodes of some seeds, in envs that tell the check of each step
Play = Callable[[range, "Check"], Generator[Any, None, None]]


class MismatchError(CheckpointError):
    """The graph does not act as the policy does."""


class NotPlayedError(Exception):
    """The episodes could not be played, which says nothing about the graph."""


class Check:
    """Listens to an env that the policy plays, and raises where the graph would act otherwise.

    `agents` are those that the graph plays. A single agent's id is None.
    """

    def __init__(self, compiled: CompiledPolicy, exported: ExportedPolicy, agents: Sequence[Any]):
        self._compiled, self._exported, self._agents = compiled, exported, agents
        self._runner = compiled.runner
        self._name = type(self._runner.module).__name__
        self._predictor = Predictor(self._runner.signature, self._run_graph)
        self._inputs: list[Any] = []
        self._rows: list[tuple[list[Any], list[Any]]] = []  # The first inputs, with their actions
        self._episodes = self._steps = self._ties = 0
        self._largest_difference = 0.0

    def run(self, play: Play, most_steps: int) -> dict[str, Any]:
        """The result, for the export's description. No episode begins after `most_steps`."""
        cut = 0
        try:
            with own_randomness(), closing(play(range(_MOST_EPISODES), self)) as episodes:
                for episode in episodes:
                    cut += episode.capped
                    is_enough = self._episodes >= _FEWEST_EPISODES and self._steps >= _FEWEST_STEPS
                    if is_enough or self._steps >= most_steps:
                        break
        except MismatchError:
            raise
        except Exception as error:  # The env's code may raise anything.
            raise NotPlayedError(error_text(error)) from error
        if not self._steps:
            raise NotPlayedError("The exported agent never had a turn.")
        self._compare_a_batch()
        return {
            "passed": True,
            "episodes": self._episodes,
            "cut_episodes": cut,
            "steps": self._steps,
            "largest_difference": self._largest_difference,
            "tolerance": _TOLERANCE,
            "ties": self._ties,
        }

    def began(self, slot: int, seed: int, observation: Any) -> None:
        """Each agent's state is the graph's own throughout an episode."""
        self._episodes += 1
        self._step_number = 0
        self._states: dict[Any, Any] = dict.fromkeys(self._agents)
        self._seen = self._by_agent(copied(observation))
        self._earned: dict[Any, float] = defaultdict(float)  # Since each agent's last turn

    def stepped(self, action: Any, step: Step) -> None:
        self._step_number += 1
        for agent, wanted in self._by_agent(action).items():
            if agent in self._states:
                self._compare_a_turn(agent, wanted)
        self._seen = self._by_agent(copied(step.observation))
        for agent, reward in self._by_agent(step.reward).items():
            self._earned[agent] += float(reward)

    def _by_agent(self, value: Any) -> Mapping[Any, Any]:
        by_agent: Mapping[Any, Any] = {None: value} if None in self._agents else value
        return by_agent

    def _run_graph(self, inputs: list[Any], explore: bool = False) -> Any:
        self._inputs = inputs
        try:
            return self._exported.run(inputs)
        except Exception as error:  # ONNX Runtime's errors have no base class of their own.
            raise MismatchError(f"the graph of the module {self._name} fails: {error}") from error

    def _compare_a_turn(self, agent: Any, wanted: Any) -> None:
        signature = self._runner.signature
        action, self._states[agent] = self._predictor.predict(
            conform(signature.observation.space, self._seen[agent]),
            self._states[agent],
            reward=self._earned.pop(agent, 0.0),
        )
        got = [follow(action, route) for route in signature.action.routes]
        expected = [follow(wanted, route) for route in signature.action.routes]
        self._steps += 1
        if len(self._rows) < _BATCH_ROWS:
            self._rows.append((self._inputs, expected))
        place = f"at step {self._step_number} of episode {self._episodes}"
        if self._is_tie(self._inputs, got, expected, place):
            self._ties += 1
            if self._runner.reads_its_actions:  # From here on, the two have other pasts.
                del self._states[agent]

    def _compare_a_batch(self) -> None:
        """The first steps again, all in one call. A graph may be right for one row only."""
        columns = zip(*(inputs for inputs, _ in self._rows), strict=True)
        outputs = self._run_graph([np.concatenate(column) for column in columns])
        if any(len(each) != len(self._rows) for each in outputs):
            raise MismatchError(f"the module {self._name} fixes the size of the batch")
        for row, (inputs, expected) in enumerate(self._rows):
            got = [column[row] for column in outputs[: len(expected)]]
            self._is_tie(inputs, got, expected, f"in row {row + 1} of a batch")

    def _is_tie(self, inputs: list[Any], got: list[Any], expected: list[Any], place: str) -> bool:
        """False if the actions agree, and True if rounding explains why they do not."""
        slack = [self._slack(index, np.asarray(each)) for index, each in enumerate(expected)]
        if all(map(_within, got, expected, expected, slack)):
            for ours, theirs in zip(got, expected, strict=True):
                gap = np.abs(np.subtract(ours, theirs, dtype=float)).max().item()
                self._largest_difference = max(self._largest_difference, gap)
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
            return _TOLERANCE * np.maximum(1, np.abs(expected))
        return _TOLERANCE * scale.half_range[0].numpy() + 4 * np.spacing(np.abs(expected))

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


def sampled_env(inference: Inference) -> Any:
    return (_SampledGame if inference.multi_agent else _SampledEnv)(inference)


class _SampledEnv:
    """Stands in for an env, with random observations and rewards."""

    def __init__(self, inference: Inference) -> None:
        self._space, self.action_space = inference.observation_space, inference.action_space
        self._agents = list(self._space) if inference.multi_agent else None

    def reset(self, seed: int) -> tuple[Any, Mapping[Any, Any]]:
        self._chance, self._steps = np.random.default_rng(seed), 0
        return self._observe(), {}

    def step(self, action: Any) -> tuple[Any, ...]:
        self._steps += 1
        is_over = self._steps == _SAMPLED_STEPS
        if self._agents is None:
            return self._observe(), self._chance.normal(), is_over, False, {}
        rewards = {agent: self._chance.normal() for agent in self._agents}
        return self._observe(), rewards, {"__all__": is_over}, {"__all__": False}, {}

    def _observe(self) -> Any:
        return sampled(self._space, self._chance)


class _SampledGame(_SampledEnv, MultiAgentEnv):
    """The same for several agents."""
