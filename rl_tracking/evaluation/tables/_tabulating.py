"""From the episodes that an evaluator has played to a leaderboard."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from rl_tracking.evaluation._evaluator import Evaluator
from rl_tracking.evaluation.episodes._episode import are_competitive, are_repeats
from rl_tracking.evaluation.episodes._metrics import RETURN
from rl_tracking.evaluation.tables._leaderboard import Leaderboard
from rl_tracking.evaluation.tables._standings import NAN, Row, episode_record, measured_row
from rl_tracking.results import PlainConfig
from rl_tracking.scores import merit
from rl_tracking.selection import Standings
from rl_tracking.utils.notices import logger


def final_leaderboard(
    evaluator: Evaluator,
    order: Sequence[int],
    settings: dict[str, int],
    standings: Standings | None = None,
) -> Leaderboard:
    """The leaderboard that a user gets, with a warning if its scores do not compare."""
    if evaluator.errors:
        logger.warning(
            "rl_tracking: %d of %d checkpoints failed; the leaderboard's error column says why",
            *(len(evaluator.errors), len(evaluator.candidates)),
        )
    if len({place.played_task.task for place in evaluator.places.values()}) > 1:
        logger.warning(
            "rl_tracking: these checkpoints were trained on different envs or env configs, and "
            "each played its own. Pass env and env_config to compare them on one."
        )
    rows, records = rows_of(evaluator, order, standings)
    if len({row.opponents for row in rows if not row.error}) > 1:
        logger.warning(
            "rl_tracking: these checkpoints met different opponents, so their scores do not "
            "compare. Pass opponent= to give all the same, or use rate_checkpoints."
        )
    return leaderboard_of(evaluator, rows, records, settings)


def rows_of(
    evaluator: Evaluator, order: Sequence[int], standings: Standings | None
) -> tuple[list[Row], list[dict[str, Any]]]:
    """A row for each candidate, and a record for each episode.

    With `standings`, the winner's last episodes measure it, and the others chose it.
    """
    final = len(standings.final_episodes) if standings else 0
    labels = [each.label for each in evaluator.candidates]
    rows, records, best = list[Row](), [], None
    for index in order:
        episodes = evaluator.episodes[index]
        split = len(episodes) - (final if best is None else 0)
        compared, fresh = episodes[:split], episodes[split:]
        best = evaluator.values(index)[:split] if best is None else best
        metric, met = evaluator.metric_of(index), evaluator.opponents_of(index)
        row = measured_row(labels[index], metric, fresh or compared, compared, best, bool(final))
        if standings and standings.score and not rows:
            ends = merit(np.array(standings.score[1:]), evaluator.options.mode).tolist()
            row = replace(row, ci_low=min(ends), ci_high=max(ends))
        if are_repeats(episodes):  # They count as one, and one episode has no interval.
            row = replace(row, ci_low=NAN, ci_high=NAN)
            if are_repeats(evaluator.episodes[order[0]]):
                row = replace(row, diff_low=NAN, diff_high=NAN)
        task, best_task = (evaluator.places[each].played_task.task for each in (index, order[0]))
        if rows and (met != rows[0].opponents or task != best_task):  # The same seed is no help.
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
    tasks = {candidates[i].label: place.played_task for i, place in evaluator.places.items()}
    uris = options.tracking_uri, options.registry_uri
    return Leaderboard(rows, records, described, candidates, uris, tasks, options.secrets)


def settings_of(evaluator: Evaluator) -> dict[str, Any]:
    """How the episodes were played, as plain data with secrets masked."""
    options = evaluator.options
    # Configs that differ only in a seed or a port are one task, which the first describes.
    places = [evaluator.places[index] for index in sorted(evaluator.places, reverse=True)]
    envs = list({place.played_task.task: place.env for place in places}.values())
    return {
        "env": envs[0] if len(envs) == 1 else f"{len(envs)} different envs",
        "env_config": PlainConfig(
            options.env_config or {}, keys=options.secrets, known=evaluator.secrets
        ).data,
        "metric": evaluator.metric,
        "mode": options.mode,
        "deterministic": bool(options.deterministic),
        "max_episode_steps": int(options.max_episode_steps),
        "batch_size": int(options.batch_size or evaluator.slots),
        **({} if evaluator.is_paired else {"paired": False}),
        **{name: value for name, value in _game_settings(evaluator).items() if value},
    }


def _game_settings(evaluator: Evaluator) -> dict[str, Any]:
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
