"""The two evaluation jobs: score every checkpoint alike, or spend a budget on finding the best."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from rl_tracking._notices import logger
from rl_tracking._validation import checked
from rl_tracking.evaluation._episode import PlayedTask, are_competitive, are_repeats
from rl_tracking.evaluation._evaluator import Evaluator
from rl_tracking.evaluation._leaderboard import Leaderboard
from rl_tracking.evaluation._metrics import RETURN
from rl_tracking.evaluation._options import (
    SEED_LIMIT,
    EpisodeMetrics,
    EvaluationOptions,
    whole,
)
from rl_tracking.evaluation._sources import Finder
from rl_tracking.evaluation._standings import NAN, Row, episode_record, measured_row
from rl_tracking.policy import ModuleChoice
from rl_tracking.results import PlainConfig
from rl_tracking.scores import top_k
from rl_tracking.selection import EpisodeScores, select, split_budget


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
        env_config: Overrides keys of the checkpoint's env config; all the config of another env.
        episodes: How many each checkpoint plays.
        seed: Episode `i` is reset with `seed + i`.
        deterministic: False samples actions as training did.
        episode_metrics: `{name: func(episode) -> number}`, called with each whole episode.
        max_concurrent: The number of one-CPU workers. Default: every CPU of the cluster.
        module: Who plays in a multi-agent env, as for `load_model`. Default: the mapping of
            `evaluation_config`, else of training.
        opponent: Whom every checkpoint meets, from each seat in turn: "random", a module id, a
            checkpoint or model URI, or `func(observation) -> action`.
        **options: `metric` (what ranks them; default: the return, without that of untrained
            modules) and `mode`; `opening_moves`;
            `max_episode_steps`; `step_timeout`; `batch_size`; `work_dir` and `resume`;
            `progress`; `tracking_uri` and `registry_uri`.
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
    with Evaluator(candidates, env, chosen, len(candidates) * episodes) as evaluator:
        scores = evaluator.play(range(len(candidates)), range(seed, seed + episodes))
    order = top_k(scores, None, lambda index: scores[index].mean())
    return _leaderboard(evaluator, order, {"episodes": episodes, "seed": seed})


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
    """Find the best checkpoint within a budget of episodes, and score it without the luck.

    The worse half is dropped round by round on shared seeds. The winner then plays seeds that
    had no part in choosing it, and its row reports those.

    Args:
        source: As for `evaluate_checkpoints`.
        env: As for `evaluate_checkpoints`.
        budget: The most episodes to play in all, the final ones included.
        final_episodes: How many measure the winner. Default: a fifth of the budget, 20 to 200.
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
    shares = split_budget(budget, len(candidates), final_episodes)
    with Evaluator(candidates, env, chosen, budget) as evaluator:

        def play(indexes: Sequence[int], numbers: range) -> dict[int, EpisodeScores]:
            return evaluator.play(indexes, range(seed + numbers.start, seed + numbers.stop))

        selection = select(play, len(candidates), *shares)
    settings = {"budget": budget, "final_episodes": shares[1], "seed": seed}
    board = _leaderboard(evaluator, selection.order, settings, final=shares[1])
    if register_as is not None:
        board.register_best(register_as)
    return board


def settings_of(evaluator: Evaluator) -> dict[str, Any]:
    options = evaluator.options
    # Configs that differ only in a seed or a port are one task, which the first describes.
    envs = list(
        {evaluator.tasks[i]: evaluator.envs[i] for i in sorted(evaluator.envs)[::-1]}.values()
    )
    return {
        "env": envs[0] if len(envs) == 1 else f"{len(envs)} different envs",
        "env_config": PlainConfig(options.env_config or {}).data,
        "metric": evaluator.metric,
        "mode": options.mode,
        "deterministic": bool(options.deterministic),
        "max_episode_steps": int(options.max_episode_steps),
        "batch_size": int(options.batch_size),
        **{name: value for name, value in _of_the_game(evaluator).items() if value},
    }


def _of_the_game(evaluator: Evaluator) -> dict[str, Any]:
    episodes, module = [e for own in evaluator.episodes for e in own], evaluator.options.module
    opponent = evaluator.opponent if episodes else None
    is_sum = evaluator.metric == RETURN and (opponent is None or opponent.hosts is not None)
    sums = {episode.total_reward for episode in episodes}
    return {
        "module": module and str(module),
        "opponent": opponent and opponent.name,
        "opening_moves": max((cast.opening_moves for cast in evaluator.casts.values()), default=0),
        "returns_cancel": is_sum and len(sums) == 1 and are_competitive(episodes),
    }


def _leaderboard(
    evaluator: Evaluator, order: Sequence[int], settings: dict[str, int], final: int = 0
) -> Leaderboard:
    if evaluator.errors:
        logger.warning(
            "rl_tracking: %d of %d checkpoints failed; the leaderboard's error column says why",
            *(len(evaluator.errors), len(evaluator.candidates)),
        )
    if len(set(evaluator.tasks.values())) > 1:
        logger.warning(
            "rl_tracking: these checkpoints were trained on different envs or env configs, and "
            "each played its own. Pass env and env_config to compare them on one."
        )
    rows, records = rows_of(evaluator, order, final)
    if len({row.opponents for row in rows if not row.error}) > 1:
        logger.warning(
            "rl_tracking: these checkpoints met different opponents, so their scores do not "
            "compare. Pass opponent= to give all the same, or use rate_checkpoints."
        )
    played = [evaluator.episodes[index] for index in order]
    is_game = evaluator.opponent if played else None
    if played and (is_game or any(map(are_competitive, played))) and all(map(are_repeats, played)):
        unknown = dict.fromkeys(("ci_low", "ci_high", "diff_low", "diff_high"), NAN)
        rows = [replace(row, **unknown) for row in rows]  # type: ignore[arg-type]
    return leaderboard_of(evaluator, rows, records, settings)


def rows_of(
    evaluator: Evaluator, order: Sequence[int], final: int
) -> tuple[list[Row], list[dict[str, Any]]]:
    """A row for each candidate, and a record for each episode.

    The winner's last `final` episodes measure it, and the others chose it.
    """
    labels = [each.label for each in evaluator.candidates]
    rows, records, best = list[Row](), [], None
    for index in order:
        episodes = evaluator.episodes[index]
        split = len(episodes) - (final if best is None else 0)
        compared, fresh = episodes[:split], episodes[split:]
        best = evaluator.values(index)[:split] if best is None else best
        metric, met = evaluator.metric_of(index), evaluator.opponents_of(index)
        row = measured_row(labels[index], metric, fresh or compared, compared, best, bool(final))
        if rows and met != rows[0].opponents:  # Then the same seed is not the same game.
            row = replace(row, diff=NAN, diff_low=NAN, diff_high=NAN)
        rows.append(replace(row, opponents=met))
        for position, episode in enumerate(episodes):
            phase = {"phase": "selection" if position < split else "final"} if final else {}
            records.append({"checkpoint": labels[index], **phase, **episode_record(episode)})
    rows += [Row(labels[index], error=error) for index, error in sorted(evaluator.errors.items())]
    return rows, records


def leaderboard_of(
    evaluator: Evaluator, rows: list[Row], records: list[dict[str, Any]], settings: dict[str, int]
) -> Leaderboard:
    options, candidates = evaluator.options, evaluator.candidates
    described = {**settings_of(evaluator), **{key: int(value) for key, value in settings.items()}}
    tasks = {
        candidates[index].label: PlayedTask(task, index in evaluator.on_own_task)
        for index, task in evaluator.tasks.items()
    }
    uris = options.tracking_uri, options.registry_uri
    return Leaderboard(rows, records, described, candidates, uris, tasks)
