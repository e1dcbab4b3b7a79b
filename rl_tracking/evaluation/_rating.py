"""`rate_checkpoints`: checkpoints play each other, and get ratings."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import PurePosixPath
from typing import Any

from rl_tracking.errors import ArgumentError, CheckpointError
from rl_tracking.evaluation._doubts import warn_of_own_evaluation
from rl_tracking.evaluation._options import SEED_LIMIT, EvaluationOptions, whole
from rl_tracking.evaluation._sources import Finder, Registered
from rl_tracking.evaluation.episodes._episode import are_competitive
from rl_tracking.evaluation.games._arena import Arena, find_host
from rl_tracking.evaluation.games._question import USE_AN_OPPONENT
from rl_tracking.evaluation.tables._rating_rows import rated_rows
from rl_tracking.evaluation.tables._ratings import Ratings, match_settings
from rl_tracking.evaluation.workers._roster import Roster
from rl_tracking.policy import ModuleChoice, read_iteration
from rl_tracking.selection import DEFAULT_GAMES, schedule
from rl_tracking.utils.notices import logger
from rl_tracking.utils.validation import checked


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
    for name in ("opponent", "metric", "mode", "episode_metrics", "episodes"):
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
    with Roster(candidates, env, chosen, seed=int(seed), expected_episodes=total) as roster:
        host, scouted = find_host(roster, range(len(candidates))[::-1])
        if why := scouted.kind.why_no_matches:
            raise ArgumentError(
                f"These checkpoints cannot play each other: {why}. {USE_AN_OPPONENT}"
            )
        arena = Arena(roster, host, scouted.kind)
        players = [index for index in range(len(candidates)) if index not in roster.errors]
        arena.play(schedule(players, int(games), int(seed)))
        origins = [_origin(roster, index) for index in range(len(candidates))]
        warn_of_own_evaluation(roster, {host: scouted.place})
    rows = rated_rows(arena, origins)
    _warn(arena, scouted.kind.is_competitive, sum(bool(row.error) for row in rows))
    settings = match_settings(arena, scouted.place.env) | {"games": int(games), "seed": int(seed)}
    if not scouted.kind.knows_both_seats:
        settings["borrowed_seat"] = True
    return Ratings(rows, arena, settings, scouted.place.played_task)


def _origin(roster: Roster, index: int) -> tuple[str, int | None]:
    """A checkpoint's trial and iteration, as far as they are known."""
    candidate = roster.candidates[index]
    if isinstance(candidate, Registered):
        trial = candidate.version.tags.get("trial_id", "")
    else:
        trial = PurePosixPath(candidate.label.replace("\\", "/")).parent.name
    with suppress(CheckpointError):
        return trial, roster.read(index, lambda _, checkpoint: read_iteration(checkpoint))
    return trial, None


def _warn(arena: Arena, is_competitive: bool, failed: int) -> None:
    games = [game for meeting in arena.meetings for game in meeting.games]
    if failed:
        logger.warning(
            "rl_tracking: %d of %d checkpoints failed; the table's error column says why",
            *(failed, len(arena.roster.candidates)),
        )
    if arena.failures and games:
        error = next(iter(arena.failures.values()))
        logger.warning("rl_tracking: %d match(es) failed: %s", len(arena.failures), error)
    if games and all(game.length <= arena.opening_moves for game in games):
        logger.warning(
            "rl_tracking: every game ended within its random opening, so no checkpoint moved. "
            "Pass fewer opening_moves."
        )
    if any(game.outcome for game in games) and not (is_competitive or are_competitive(games)):
        logger.warning(
            "rl_tracking: the two sides' returns do not cancel, so this may be no contest. Each "
            "game went to the higher return; evaluate_checkpoints ranks by the return itself."
        )
