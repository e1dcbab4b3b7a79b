"""The three jobs: score every checkpoint alike, spend a budget on the best, or rate by matches."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import PurePosixPath
from typing import Any

from rl_tracking.errors import ArgumentError, CheckpointError
from rl_tracking.evaluation._baselines import Baselines
from rl_tracking.evaluation._doubts import warn_of_doubts, warn_of_own_evaluation
from rl_tracking.evaluation._evaluator import Evaluator
from rl_tracking.evaluation._options import (
    FITNESS,
    SEED_LIMIT,
    EvaluationOptions,
    whole,
)
from rl_tracking.evaluation._own_objective import trained_with, with_limited_metrics
from rl_tracking.evaluation._sources import Candidate, Finder, Registered
from rl_tracking.evaluation.episodes._episode import EpisodeMetrics, are_competitive
from rl_tracking.evaluation.games._comparison import USE_AN_OPPONENT, share_task_and_opponents
from rl_tracking.evaluation.games._tournament import Tournament
from rl_tracking.evaluation.tables._leaderboard import Leaderboard
from rl_tracking.evaluation.tables._ratings import Ratings
from rl_tracking.evaluation.tables._rows import best_first
from rl_tracking.policy import ModuleChoice, read_iteration
from rl_tracking.rllib import InfoKeys
from rl_tracking.scores import MET, Require
from rl_tracking.selection import DEFAULT_GAMES, Limits, budget_for_all, eliminate, schedule
from rl_tracking.utils.notices import warn
from rl_tracking.utils.validation import checked

_MOST_CONFIGS_READ = 3  # For the function of a limit's metric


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
    baselines: Mapping[str, Any] | None = None,
    scenarios: Mapping[str, Mapping[str, Any]] | None = None,
    aggregate: str = "mean",
    require: Require | None = None,
    info_keys: InfoKeys | None = None,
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
        episodes: How many episodes each checkpoint plays, in each scenario.
        seed: Episode `i` is reset with `seed + i`.
        deterministic: False samples actions as training did.
        episode_metrics: `{name: func(episode) -> number}`, called with each whole episode.
        max_concurrent: The number of workers. Default: as many as the cluster has room for.
        module: Who plays in a multi-agent env, as for `load_model`. Default: the mapping of
            `evaluation_config`, else of training.
        opponent: Whom every checkpoint meets, from each seat in turn: "random", a module id, a
            checkpoint or model URI, or `func(observation) -> action`.
        baselines: By name, who else plays the same episodes: `func(observation) -> action`, a
            class of such that is made anew for each episode, "random" or a model's URI.
        scenarios: By name, overrides of `env_config`. Each seed is played in all of them.
        aggregate: Whether the "mean" or the "worst" of the scenarios ranks.
        require: Limits on the means of metrics, in every scenario, as `{"violations": "<= 2"}`.
            Checkpoints that meet them rank first.
        info_keys: Metrics from the env's info, as for `instrument`: `{"violations": "sum"}`.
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
        baselines=baselines,
        scenarios=scenarios,
        aggregate=aggregate,
        require=require,
        info_keys=info_keys,
        **options,
    )
    checked("episodes", episodes, whole())
    checked("seed", seed, whole(0, SEED_LIMIT - episodes))
    candidates, others, chosen = _players(source, chosen)
    total = len(candidates) * episodes * len(chosen.env_configs)
    with Evaluator(candidates, env, chosen, seed=seed, expected_episodes=total) as evaluator:
        evaluator.play(range(len(candidates)), range(episodes))
        if others.names and evaluator.places:
            others.play(evaluator, next(iter(best_first(evaluator))), episodes)
        warn_of_doubts(evaluator)
    board = Leaderboard(evaluator, others, {"episodes": episodes, "seed": seed})
    _warn_of_the_board(evaluator, board)
    return board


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
    different opponents, all meet those of the last one. With `require`, the winner is the best
    that those new seeds show to meet the limits, or else the one that came closest.

    Args:
        source: As for `evaluate_checkpoints`.
        env: As for `evaluate_checkpoints`.
        budget: The most episodes to play in all, those of the winner and of baselines included.
        final_episodes: How many episodes measure the winner. Default: a fifth of the budget, but
            at least 20 and at most 200.
        seed: The first episode's seed.
        register_as: A model name; the winner becomes a new version of it, if it meets the limits.
        **options: The other keywords of `evaluate_checkpoints`.
    """
    chosen = EvaluationOptions.of(**options)
    checked("budget", budget, whole())
    checked("seed", seed, whole(0, SEED_LIMIT - budget))
    if final_episodes is not None:
        checked("final_episodes", final_episodes, whole(2))
    candidates, others, chosen = _players(source, chosen)
    sizes = len(chosen.env_configs), len(others.names)
    shares = budget_for_all(budget, len(candidates), final_episodes, *sizes)
    with Evaluator(candidates, env, chosen, seed=seed, expected_episodes=budget) as evaluator:
        share_task_and_opponents(evaluator)
        standings = eliminate(
            lambda indexes, numbers, _: evaluator.play(indexes, numbers),
            len(candidates),
            shares,
            limits=Limits(chosen.limits, evaluator.limited) if chosen.require else None,
        )
        if standings.order:
            others.play(evaluator, standings.order[0], standings.for_a_baseline)
        warn_of_doubts(evaluator)
    counts = {"budget": budget, "final_episodes": standings.final_episodes, "seed": seed}
    board = Leaderboard(evaluator, others, counts, standings)
    _warn_of_the_board(evaluator, board)
    if register_as is not None and board.best.limits in ("", MET):
        board.register_best(register_as)
    elif register_as is not None:
        warn(f"no version of {register_as!r} is registered, as none is shown to meet the limits")
    return board


def _players(
    source: Any, options: EvaluationOptions
) -> tuple[list[Candidate], Baselines, EvaluationOptions]:
    """The checkpoints and the baselines, and options that can measure every limit."""
    candidates = Finder(options.tracking_uri, options.registry_uri).find(source)
    trainings = [trained_with(each) for each in candidates[::-1][:_MOST_CONFIGS_READ]]
    return candidates, Baselines(options), with_limited_metrics(options, trainings)


def rate_checkpoints(
    source: Any,
    env: Any = None,
    *,
    games: int = DEFAULT_GAMES,
    env_config: Mapping[str, Any] | None = None,
    seed: int = 0,
    deterministic: bool = True,
    module: ModuleChoice = None,
    opening_moves: int | None = None,
    **options: Any,
) -> Ratings:
    """Have the checkpoints of a two-sided game play each other, and rate them on the Elo scale.

    Each seed is played twice, with the seats swapped. The higher return wins a game.

    Args:
        source: As for `evaluate_checkpoints`.
        env: As for `evaluate_checkpoints`. Default: the last checkpoint's evaluation env.
        games: About how many games each checkpoint plays, against 16 others at most.
        env_config: As for `evaluate_checkpoints`.
        seed: The first pair's seed. It also draws who meets whom.
        deterministic: False samples actions as training did.
        module: The module that plays for each checkpoint, or a dict of those by agent id.
            Default: the trained one.
        opening_moves: How many steps of each game are random. Default: a few if greedy players
            would else repeat one game.
        **options: `max_concurrent`, `max_episode_steps`, `step_timeout`, `batch_size`, `work_dir`,
            `resume`, `progress`, `tracking_uri` and `registry_uri`, as for `evaluate_checkpoints`.
    """
    for name in (
        "opponent",
        "metric",
        "mode",
        "episode_metrics",
        "info_keys",
        "episodes",
        *FITNESS,
    ):
        if options.pop(name, None) is not None:
            raise ArgumentError(
                f"{name}= belongs to evaluate_checkpoints. rate_checkpoints counts who wins, in "
                "as many games as games= says."
            )
    given = {"deterministic": deterministic, "module": module, "opening_moves": opening_moves}
    chosen = EvaluationOptions.of(env_config=env_config, **given, **options)
    checked("games", games, whole(2))
    candidates = Finder(chosen.tracking_uri, chosen.registry_uri).find(source)
    if len(candidates) < 2:
        raise ArgumentError(
            f"Rating takes at least two checkpoints, and there is only {candidates[0].label}. "
            "For one, pass opponent= to evaluate_checkpoints."
        )
    checked("seed", seed, whole(0, SEED_LIMIT - games * len(candidates)))
    total = games * len(candidates) // 2
    with Evaluator(candidates, env, chosen, seed=int(seed), expected_episodes=total) as evaluator:
        host, kind = evaluator.find_host(range(len(candidates))[::-1])
        if kind.why_no_matches:
            reason = f"These checkpoints cannot play each other: {kind.why_no_matches}"
            raise ArgumentError(f"{reason}. {USE_AN_OPPONENT}")
        tournament = Tournament(evaluator, host, kind)
        players = [index for index in range(len(candidates)) if index not in evaluator.errors]
        tournament.play(schedule(players, int(games), int(seed)))
        origins = {index: _origin(evaluator, index) for index in range(len(candidates))}
        warn_of_own_evaluation(evaluator, {host: kind.played})
    settings = {"games": int(games), "seed": int(seed)}
    if not kind.knows_both_seats:
        settings["borrowed_seat"] = True
    ratings = Ratings(tournament, settings, origins)
    _warn_of_the_ratings(tournament, ratings)
    return ratings


def _origin(evaluator: Evaluator, index: int) -> tuple[str, int | None]:
    """A checkpoint's trial and iteration, as far as they are known."""
    candidate = evaluator.candidates[index]
    if isinstance(candidate, Registered):
        trial = candidate.version.tags.get("trial_id", "")
    else:
        trial = PurePosixPath(candidate.label.replace("\\", "/")).parent.name
    with suppress(CheckpointError):
        return trial, evaluator.read(index, lambda _, checkpoint: read_iteration(checkpoint))
    return trial, None


def _warn_of_the_board(evaluator: Evaluator, board: Leaderboard) -> None:
    if evaluator.errors:
        failed = f"{len(evaluator.errors)} of {len(evaluator.candidates)}"
        warn(f"{failed} checkpoints failed; the leaderboard's error column says why")
    if len({place.task for place in evaluator.places.values()}) > 1:
        warn(
            "these checkpoints were trained on different envs or env configs, and each played its "
            "own. Pass env and env_config to compare them on one."
        )
    for row in board:
        if row.baseline and row.error:
            warn(f"the baseline {row.checkpoint!r} could not play: {row.error}")
    first = next(iter(board))
    if first.fitness and first.limits not in ("", MET):
        warn(
            f"no checkpoint is shown to meet the limits. The closest is {first.checkpoint}: "
            f"{first.fitness.unmet_text}"
        )
    if len({row.opponents for row in board if not (row.error or row.baseline)}) > 1:
        warn(
            "these checkpoints met different opponents, so their scores do not compare. Pass "
            "opponent= to give all the same, or use rate_checkpoints."
        )


def _warn_of_the_ratings(tournament: Tournament, ratings: Ratings) -> None:
    games = [game for meeting in tournament.meetings for game in meeting.games]
    failed = sum(bool(row.error) for row in ratings)
    if failed:
        warn(f"{failed} of {len(ratings)} checkpoints failed; the table's error column says why")
    if tournament.failures and games:
        error = next(iter(tournament.failures.values()))
        warn(f"{len(tournament.failures)} match(es) failed: {error}")
    if games and all(game.length <= tournament.opening_moves for game in games):
        warn(
            "every game ended within its random opening, so no checkpoint moved. Pass fewer "
            "opening_moves."
        )
    is_contest = tournament.kind.is_competitive or are_competitive(games)
    if any(game.outcome for game in games) and not is_contest:
        warn(
            "the two sides' returns do not cancel, so they may not be playing against each other. "
            "Each game went to the higher return; evaluate_checkpoints ranks by the return itself."
        )
