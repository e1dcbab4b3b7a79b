"""`shape_rewards`: change the rewards that the learner sees, and nothing else.

Checkpoints hold the config, and with it this module's name and `_ShapedPipeline`. Keep both.
"""

from collections import defaultdict
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.core import ALL_MODULES
from ray.rllib.core.columns import Columns
from ray.rllib.utils.postprocessing.episodes import (
    remove_last_ts_from_episodes_and_restore_truncateds,
)

from rl_tracking.errors import ArgumentError
from rl_tracking.rllib._config import as_list
from rl_tracking.rllib._keeping import Config, keep_additions, require_editable
from rl_tracking.rllib._ray_internals import PHANTOM_STEP_FLAG, learner_connector_of
from rl_tracking.rllib._replay import REPLAYED_STEPS, replay_in_full, steps_in
from rl_tracking.utils.notices import Notices, warn
from rl_tracking.utils.tensors import without_torch

Shaper = Callable[[Any], ArrayLike]


def shape_rewards(config: Config, func: Shaper) -> Config:
    """Learn from `func(episode)` in place of the env's rewards.

    `func` gets a copy of one agent's `SingleAgentEpisode`, or of the part of it that is in the
    train batch, and returns one reward for each step. Stored episodes, replay buffers and reported
    returns keep the env's rewards.

    It changes `config` and returns it. A learner connector of your own runs first, whenever it is
    set. A second call replaces the first.
    """
    require_editable(config, "shape_rewards")
    if not callable(func):
        raise ArgumentError(
            "func must be a function from an episode to one reward per step, as in "
            f"lambda episode: episode.get_rewards() - 0.01; got {func!r}."
        )
    if not config.add_default_connectors_to_learner_pipeline:
        raise ArgumentError(
            "shape_rewards needs RLlib's default learner connectors. Remove "
            "add_default_connectors_to_learner_pipeline=False."
        )
    before, is_shown = learner_connector_of(config)
    if not is_shown:
        warn("shape_rewards replaces any learner connector on this release of Ray.")
    config.learners(learner_connector=_ShapedPipeline(func, without_shaping(before)))
    hooks = as_list(config.callbacks_on_algorithm_init)
    if hasattr(config, "n_step") and replay_in_full not in hooks:
        config.callbacks(on_algorithm_init=[*hooks, replay_in_full])
    keep_additions(config)
    return config


def without_shaping(connector: Any) -> Any:
    """A config's learner connector, without what `shape_rewards` has added."""
    return connector.users_connectors if isinstance(connector, _ShapedPipeline) else connector


def with_connectors(connector: Any, others: Any) -> Any:
    """`others` in place of a config's learner connector. Its reward shaping stays."""
    return connector.after(others) if isinstance(connector, _ShapedPipeline) else others


@dataclass
class _ShapedPipeline:
    """Builds the user's learner connectors, and then ours."""

    func: Shaper
    users_connectors: Callable[..., Any] | None

    def __call__(self, *spaces: Any, **kwargs: Any) -> list[Any]:
        first = self.users_connectors(*spaces, **kwargs) if self.users_connectors else None
        return [*as_list(first), ShapeRewards(self.func)]

    def after(self, users_connectors: Callable[..., Any] | None) -> "_ShapedPipeline":
        return replace(self, users_connectors=users_connectors)

    def __repr__(self) -> str:
        return f"shape_rewards({getattr(self.func, '__name__', type(self.func).__name__)})"

    def __deepcopy__(self, memo: Any) -> "_ShapedPipeline":
        return self  # RLlib copies configs often, and `func` may hold a model.


@dataclass
class _Totals:
    """One module's rewards in one batch."""

    raw: float = 0.0
    shaped: float = 0.0
    steps: int = 0
    episodes_begun: int = 0


class ShapeRewards(ConnectorV2):
    """Fills the batch's rewards column, which RLlib's own connector then leaves alone."""

    def __init__(self, func: Shaper) -> None:
        super().__init__()
        self._func = func
        self._notices = Notices()

    def __call__(
        self,
        *,
        batch: dict[str, Any],
        episodes: list[Any],
        shared_data: dict[str, Any] | None = None,
        metrics: Any = None,
        **kwargs: Any,
    ) -> dict[str, Any]:
        has_phantom = bool((shared_data or {}).get(PHANTOM_STEP_FLAG))
        earlier = _rewards_by_episode(batch.pop(Columns.REWARDS, {}))
        totals: dict[Any, _Totals] = defaultdict(_Totals)
        parts = self.single_agent_episode_iterator(episodes, agents_that_stepped_only=False)
        for index, episode in enumerate(parts):
            rewards = np.zeros(len(episode), np.float32)
            steps = len(episode) - 1 if has_phantom else len(episode)
            if steps > 0:
                key = _batch_key(episode)
                given = earlier.get(key)
                if given is not None:  # Several parts may have one key.
                    given, earlier[key] = given[:steps], given[len(episode) :]
                total = totals[episode.module_id if episode.agent_id is not None else None]
                if REPLAYED_STEPS in episode.custom_data:
                    rewards[0] = self._shaped_sum(episode, given, total)
                else:
                    view = _private_copy(episode, has_phantom)
                    rewards[:steps] = self._shaped(view, given, total)
                    self._note_its_beginning(episode, total)
            # Columns are grouped by id. RLlib makes replayed ids distinct as it adds observations,
            # after us; with the old ids, rewards would land on other steps' rows.
            if Columns.OBS not in batch and "_" not in episode.id_:
                episode.id_ += f"_{index}"
            items = rewards if episode.is_numpy else list(rewards)
            self.add_n_batch_items(batch, Columns.REWARDS, items, len(episode), episode)
        if metrics is not None:
            _log(totals, metrics)
        return batch

    def _shaped(self, view: Any, given: Any, total: _Totals) -> NDArray[np.float64]:
        """`func`'s rewards for a private copy. It sees those `given` by the user's connector."""
        steps = len(view)
        total.raw += float(np.sum(view.get_rewards()))
        if given is not None:
            view.set_rewards(new_data=given.copy())
        shaped = _checked(self._func(view), steps)
        total.shaped += float(shaped.sum())
        total.steps += steps
        return shaped

    def _shaped_sum(self, transition: Any, given: Any, total: _Totals) -> float:
        """The reward of a transition that stands for n steps, each of which is shaped."""
        steps, gamma = transition.custom_data[REPLAYED_STEPS]
        view = _private_copy(steps, has_phantom=False)
        discounts, raw = gamma ** np.arange(len(view)), view.get_rewards()
        current = transition.get_rewards(0) if given is None else given[0]
        if abs(current - discounts @ raw) > 1e-3 * np.abs(raw).sum():
            raise ArgumentError(
                "Your learner connector changes the sum of n_step rewards, so shape_rewards cannot "
                "tell each step's. Make that change in the shape_rewards function, or set "
                "config.training(n_step=1)."
            )
        return float(discounts @ self._shaped(view, None, total))

    def _note_its_beginning(self, episode: Any, total: _Totals) -> None:
        if episode.t_started == 0 and not steps_in(episode):  # A replayed step begins nothing.
            total.episodes_begun += 1
        if steps_in(episode) > 1:  # Offline algorithms sample where `replay_in_full` cannot reach.
            self._notices.warn(
                "Here shape_rewards sees n steps as one, with their discounted sum as its reward. "
                "To shape each step, set config.training(n_step=1)."
            )


def _private_copy(episode: Any, has_phantom: bool) -> Any:
    spaces = (episode.observation_space, episode.action_space, episode.rewards.space)
    view = deepcopy(episode, {id(space): space for space in spaces})
    if has_phantom:
        remove_last_ts_from_episodes_and_restore_truncateds([view], [view.is_truncated])
    view.to_numpy()
    view.rewards.data = np.asarray(view.rewards.data, dtype=np.float64)  # Envs may pay integers.
    return view


def _batch_key(episode: Any) -> tuple[Any, ...]:
    if episode.agent_id is None:
        return (episode.id_,)
    return (episode.multi_agent_episode_id, episode.agent_id, episode.module_id)


def _rewards_by_episode(column: Any) -> dict[Any, NDArray[np.float64]]:
    """The rewards that the user's own connector put in the batch."""
    if not isinstance(column, dict):
        raise ArgumentError(
            "Your learner connector adds rewards without saying whose they are. Pass "
            "single_agent_episode to add_n_batch_items, so that shape_rewards can build on them."
        )
    return {key: np.hstack(items).astype(np.float64) for key, items in column.items() if items}


def _checked(returned: Any, steps: int) -> NDArray[np.float64]:
    try:
        rewards = np.asarray(without_torch(returned), dtype=np.float64)
        found = "None" if returned is None else f"shape {rewards.shape}"
    except (TypeError, ValueError, RuntimeError):
        rewards, found = np.empty(0), f"a {type(returned).__name__} that is not a row of numbers"
    if rewards.shape != (steps,):
        raise ArgumentError(
            f"The shape_rewards function must return one reward per step, {steps} here, but "
            f"returned {found}. An episode has one more observation and info than it has steps."
        )
    # The learner works in float32, where anything larger is infinite.
    bad = np.flatnonzero(~(np.abs(rewards) <= np.finfo(np.float32).max))
    if bad.size:
        raise ArgumentError(
            f"The shape_rewards function returned {rewards[bad[0]]} for step {bad[0]} of {steps}. "
            "Rewards must be finite; look for a division by zero or a log of zero."
        )
    return rewards


def _log(totals: dict[Any, _Totals], metrics: Any) -> None:
    for module, total in totals.items():
        # Not under the module's own key: algorithms read those as the list of trained modules.
        prefix = (ALL_MODULES, "shaping", *([] if module is None else [str(module)]))
        for unit, count in (("reward", total.steps), ("return", total.episodes_begun)):
            if not count:
                continue
            for kind, value in (("raw", total.raw), ("shaped", total.shaped)):
                metrics.log_value((*prefix, f"{kind}_{unit}_mean"), value / count, reduce="mean")
