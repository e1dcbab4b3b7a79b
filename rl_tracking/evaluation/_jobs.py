"""The two evaluation jobs: score every checkpoint alike, or spend a budget on finding the best."""

from collections.abc import Mapping
from typing import Any

from rl_tracking.evaluation._doubts import warn_of_doubts
from rl_tracking.evaluation._evaluator import Evaluator
from rl_tracking.evaluation._options import (
    SEED_LIMIT,
    EvaluationOptions,
    whole,
)
from rl_tracking.evaluation._sources import Finder
from rl_tracking.evaluation.episodes._episode import EpisodeMetrics
from rl_tracking.evaluation.games._common_opponents import share_task_and_opponents
from rl_tracking.evaluation.tables._leaderboard import Leaderboard
from rl_tracking.evaluation.tables._tabulating import final_leaderboard
from rl_tracking.policy import ModuleChoice
from rl_tracking.scores import top_k
from rl_tracking.selection import budget_for_all, eliminate
from rl_tracking.utils.validation import checked


def evaluate_checkpoints(
    source: Any,
    env: Any = None,
    *,
    env_config: Mapping[str, Any] | None = None,
    episodes: int = 10,
    seed: int = 0,
    deterministic: bool = True,
    episode_metrics: EpisodeMetrics | None = None,
    max_concurrent: int | None = None,
    module: ModuleChoice = None,
    opponent: Any = None,
    **options: Any,
) -> Leaderboard:
    """Play every checkpoint on the same seeds, in parallel on Ray, and rank them.

    Args:
        source: A folder that is or holds checkpoints (local or `s3://`), a glob, a Checkpoint,
            Result or ResultGrid, `models:/NAME` for all versions, a model URI, or a list of those.
        env: A Gymnasium or Tune id, a class or a factory. Default: each checkpoint's
            evaluation env.
        env_config: Overrides keys of the checkpoint's env config. With another `env`, it is the
            whole config.
        episodes: How many episodes each checkpoint plays.
        seed: Episode `i` is reset with `seed + i`.
        deterministic: False samples actions as training did.
        episode_metrics: `{name: func(episode) -> number}`, called with each whole episode.
        max_concurrent: The number of workers. Default: as many as the cluster has room for.
        module: Who plays in a multi-agent env, as for `load_model`. Default: the mapping of
            `evaluation_config`, else of training.
        opponent: Whom every checkpoint meets, from each seat in turn: "random", a module id, a
            checkpoint or model URI, or `func(observation) -> action`.
        **options: Any of these keywords:
            metric: What ranks the checkpoints. Default: the return, without that of untrained
                modules.
            mode: "max" if a higher score is better, or "min".
            secrets: More keys of the env's config whose values must stay out of MLflow.
            opening_moves: How many steps of each multi-agent game are random.
            max_episode_steps: Longer episodes are cut. Default: 100,000.
            step_timeout: Seconds without a step after which an env counts as hung. Default: 300.
            batch_size: How many envs one worker holds. Default: as many as a runner of the
                checkpoint, or 10 of Gymnasium's and PettingZoo's own.
            work_dir: Where episodes are kept until the job ends, so that it can go on after a kill.
            resume: False plays those episodes again.
            progress: False hides the progress bar.
            tracking_uri, registry_uri: The MLflow store, for model URIs and for publishing.

    Returns:
        A row for each checkpoint, best first. One that could not play has its reason in `error`.
    """
    chosen = EvaluationOptions.of(
        env_config=env_config,
        deterministic=deterministic,
        episode_metrics=episode_metrics,
        max_concurrent=max_concurrent,
        module=module,
        opponent=opponent,
        **options,
    )
    checked("episodes", episodes, whole())
    checked("seed", seed, whole(0, SEED_LIMIT - episodes))
    candidates = Finder(chosen.tracking_uri, chosen.registry_uri).find(source)
    total = len(candidates) * episodes
    with Evaluator(candidates, env, chosen, seed=seed, expected_episodes=total) as evaluator:
        scores = evaluator.play(range(len(candidates)), range(episodes))
        warn_of_doubts(evaluator)
    order = top_k(scores, None, lambda index: scores[index].mean())
    return final_leaderboard(evaluator, order, {"episodes": episodes, "seed": seed})


def select_best(
    source: Any,
    env: Any = None,
    *,
    budget: int,
    final_episodes: int | None = None,
    seed: int = 0,
    register_as: str | None = None,
    **options: Any,
) -> Leaderboard:
    """Find the best checkpoint within a budget of episodes, and measure its true score.

    The worst third is dropped round by round on shared seeds. The winner then plays seeds that
    had no part in choosing it, and its row reports those. Checkpoints of different tasks, or with
    different opponents, all meet those of the last one.

    Args:
        source: As for `evaluate_checkpoints`.
        env: As for `evaluate_checkpoints`.
        budget: The most episodes to play in all, the final ones included.
        final_episodes: How many episodes measure the winner. Default: a fifth of the budget, but
            at least 20 and at most 200.
        seed: The first episode's seed.
        register_as: A model name; the winner becomes a new version of it.
        **options: The other keywords of `evaluate_checkpoints`.
    """
    chosen = EvaluationOptions.of(**options)
    checked("budget", budget, whole())
    checked("seed", seed, whole(0, SEED_LIMIT - budget))
    if final_episodes is not None:
        checked("final_episodes", final_episodes, whole(2))
    candidates = Finder(chosen.tracking_uri, chosen.registry_uri).find(source)
    shares = budget_for_all(budget, len(candidates), final_episodes)
    with Evaluator(candidates, env, chosen, seed=seed, expected_episodes=budget) as evaluator:
        share_task_and_opponents(evaluator)
        standings = eliminate(
            lambda indexes, numbers, _: evaluator.play(indexes, numbers), len(candidates), shares
        )
        warn_of_doubts(evaluator)
    settings = {"budget": budget, "final_episodes": len(standings.final_episodes), "seed": seed}
    board = final_leaderboard(evaluator, standings.order, settings, standings)
    if register_as is not None:
        board.register_best(register_as)
    return board
