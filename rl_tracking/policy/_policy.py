"""The policy that users load, with Stable-Baselines3's `predict` protocol."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from rl_tracking.errors import ArgumentError, CheckpointError
from rl_tracking.policy._checkpoint import require_new_stack, written_by
from rl_tracking.policy._seating import Lineup, ModuleChoice, check_module
from rl_tracking.policy._step import Step
from rl_tracking.runtime import (
    EMPTY_BATCH,
    checked,
    per_row,
    require_numbers,
    rewards_per_row,
    split,
    stack,
    wrong_state,
)
from rl_tracking.utils.text import error_text

if TYPE_CHECKING:
    from rl_tracking.packing import Code
    from rl_tracking.policy._history import History
    from rl_tracking.policy._inference import Inference
    from rl_tracking.policy._memory import InputGuard


@dataclass(repr=False)
class _State:
    """What `predict` carries from one call to the next."""

    histories: list["History"]
    weights_id: int

    def __repr__(self) -> str:
        return f"<policy state of {len(self.histories)} episode(s)>"


class Policy:
    """A trained RLlib policy that acts on the CPU, with no Ray cluster and no env.

    Get one from `load_best_model` or `load_model`. `version` is its number in the registry, if it
    came from there. `uri` is `models:/NAME/3` then, and else the URI or path that it came from.
    """

    version: int | None = None
    uri: str | None = None

    def __init__(self, inference: "Inference", module: ModuleChoice = None) -> None:
        self._inference = inference
        check_module(module, inference.multi_agent)
        self._lineup: Lineup | None = None
        if inference.multi_agent:
            self._lineup = inference.seating.for_acting(module)

    @property
    def observation_space(self) -> Any:
        """The env's observation space; multi-agent: a Dict by agent id."""
        return self._inference.observation_space

    @property
    def action_space(self) -> Any:
        """The env's action space; multi-agent: a Dict by agent id."""
        return self._inference.action_space

    @property
    def is_multi_agent(self) -> bool:
        """Whether observations and actions are dicts by agent id."""
        return self._inference.multi_agent

    @property
    def module(self) -> Any:
        """The RLModule. Called directly, it skips filters, action scaling and recurrent state."""
        return self._inference.module

    @cached_property
    def _guard(self) -> "InputGuard":
        from rl_tracking.policy._memory import InputGuard

        return InputGuard(self._inference, self._lineup)

    def with_module(self, module: ModuleChoice) -> "Policy":
        """A policy with the same weights, in which `module` plays. See `load_model`."""
        other = Policy(self._inference, module)
        other.version, other.uri = self.version, self.uri
        return other

    def predict(
        self,
        obs: Any,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = True,
        *,
        reward: Any = None,
        info: Any = None,
    ) -> tuple[Any, Any]:
        """Choose the action for one observation, or the actions for a batch.

        Args:
            obs: As the env gives it, or a batch along a first axis. Multi-agent: a dict with
                the agents whose turn it is, or a list of such dicts.
            state: What the previous call returned, or None to start an episode. It is advanced
                in place; `copy.deepcopy` it to branch off.
            episode_start: True, or one flag per row, where `obs` begins a new episode.
            deterministic: False samples actions as training did.
            reward: The reward that came with `obs`, for policies that see past rewards.
            info: The info that came with `obs`, for connectors that read it.

        Returns:
            The action, ready for `env.step`, and the state for the next call. The state is None
            for a policy that remembers nothing.

        Raises:
            ArgumentError: For a value that its space cannot hold, such as NaN, and for a step
                without the state, reward or info that the policy uses.
        """
        inference = self._inference
        if inference.predictor:
            with inference.own_code():
                return inference.predictor.predict(
                    obs, state, episode_start, explore=not deterministic, reward=reward, info=info
                )
        observations, batched = self._split(obs)
        count = len(observations)
        if not count:
            raise ArgumentError(EMPTY_BATCH)
        starts = per_row("episode_start", episode_start, count)
        rewards = rewards_per_row(reward, count, self.is_multi_agent)
        infos = per_row("info", info, count)
        if state is None or not inference.remembers:
            state, starts = None, [each is None or each for each in starts]
        elif not isinstance(state, _State) or len(state.histories) != count:
            raise wrong_state(state, count)
        elif state.weights_id != inference.weights_id:
            state = None
        lacks = [  # First, so that a refusal changes no state
            self._guard.lacks(start, rewards[row], infos[row], has_past=bool(start or state))
            for row, start in enumerate(starts)
        ]

        histories = []
        for row, observation in enumerate(observations):
            if starts[row] or state is None:
                history = inference.begin(observation, infos[row], lineup=self._lineup)
            else:
                history = state.histories[row]
                history.observe(Step(observation, rewards[row], info=infos[row]))
            history.lacks |= lacks[row]
            histories.append(history)
        actions = self._guard.act(histories, explore=not deterministic)
        require_no_nan(actions)
        state = _State(histories, inference.weights_id) if inference.remembers else None
        return (self._stack(actions, obs) if batched else actions[0]), state

    def __repr__(self) -> str:
        return f"Policy({self.observation_space} -> {self.action_space})"

    def _split(self, obs: Any) -> tuple[list[Any], bool]:
        if not self.is_multi_agent:
            return split(self.observation_space, obs)
        if isinstance(obs, list):
            return [
                checked(spaces_of(self.observation_space, each), each, "observation", row)
                for row, each in enumerate(obs)
            ], True
        columns = {
            agent: split(space, obs[agent], f"observation[{agent!r}]")
            for agent, space in spaces_of(self.observation_space, obs).items()
        }
        shapes = {(len(column), batched) for column, batched in columns.values()} or {(1, False)}
        if len(shapes) > 1:
            raise ArgumentError("The agents' observations have different batch sizes.")
        count, batched = shapes.pop()
        return [
            {agent: column[row] for agent, (column, _) in columns.items()} for row in range(count)
        ], batched

    def _stack(self, actions: list[Any], obs: Any) -> Any:
        if not self.is_multi_agent:
            return stack(self.action_space, actions)
        if isinstance(obs, list):
            return actions
        return {
            agent: stack(self.action_space[agent], [row[agent] for row in actions]) for agent in obs
        }


def spaces_of(by_agent: Any, obs: Any) -> dict[Any, Any]:
    """The spaces of the agents that have an observation."""
    known = by_agent.spaces
    if not isinstance(obs, Mapping) or not obs.keys() <= known.keys():
        got = list(obs) if isinstance(obs, Mapping) else type(obs).__name__
        raise ArgumentError(
            f"This policy takes a dict by agent id, out of {list(known)}; got {got}."
        )
    return {agent: known[agent] for agent in obs}


def require_no_nan(actions: list[Any]) -> None:
    import tree

    for part in tree.flatten(actions):
        require_numbers(np.asarray(part))


def load_inference(
    checkpoint_dir: Path,
    only: Collection[str] | None = None,
    like: "Inference | None" = None,
    code: "Code | None" = None,
) -> "Inference":
    """Load the part of a local checkpoint that acts.

    `code` is what the checkpoint's model carries. The caller has made it importable.
    """
    checkpoint = Path(checkpoint_dir).absolute()
    require_new_stack(checkpoint)

    import ray

    from rl_tracking.policy._inference import Inference

    try:
        return Inference(checkpoint, only, like, code)
    except CheckpointError:
        raise
    except Exception as error:  # The user's module and connectors may raise anything.
        raise CheckpointError(
            f"The policy in {checkpoint} cannot be rebuilt (saved by Ray {written_by(checkpoint)}, "
            f"loaded by Ray {ray.__version__}). {error_text(error)}"
        ) from error


def load_policy(
    checkpoint_dir: Path, module: ModuleChoice = None, code: "Code | None" = None
) -> Policy:
    """Read all of a local RLlib checkpoint that acting needs; the folder may then be deleted."""
    return Policy(load_inference(checkpoint_dir, code=code), module)
