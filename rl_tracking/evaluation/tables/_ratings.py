"""The result of `rate_checkpoints`: from played matches to rows, and their win matrix."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from rl_tracking.evaluation.games._tournament import Tournament, records_of
from rl_tracking.evaluation.tables._publishing import Measured, measurement
from rl_tracking.evaluation.tables._table import (
    ROWS_SHOWN,
    UNPAIRED,
    Layout,
    ResultTable,
    layout_of,
    shared_folder,
)
from rl_tracking.scores import Mean, actions_word
from rl_tracking.selection import fit_ratings
from rl_tracking.store import RATINGS_FILE, RATINGS_KIND
from rl_tracking.utils.drawing import GREY, rendered
from rl_tracking.utils.spreadsheets import spreadsheet_text
from rl_tracking.utils.text import printable_line

if TYPE_CHECKING:
    import pandas as pd

_MOST_LABELS, _MOST_NUMBERED = 40, 12


@dataclass(frozen=True)
class RatedRow:
    """One checkpoint's line of the ratings. `row.rating` and `row["rating"]` are the same."""

    checkpoint: str
    rating: float = math.nan
    ci_low: float = math.nan
    ci_high: float = math.nan
    games: int = 0
    wins: int = 0
    draws: int = 0
    losses: int = 0
    distinct_games: int = 0
    worst_opponent: str | None = None
    worst_score: float = math.nan
    trial: str = ""
    iteration: int | None = None
    error: str | None = None

    def __getitem__(self, column: str) -> Any:
        return vars(self)[column]


class Ratings(ResultTable[RatedRow]):
    """The result of `rate_checkpoints`: a row for each checkpoint, with its Elo rating.

    The strongest comes first, and those that failed come last.
    """

    _done, _kind = "rated", RATINGS_KIND

    def __init__(
        self,
        tournament: Tournament,
        more_settings: Mapping[str, Any],
        origins: Mapping[int, tuple[str, int | None]],
    ) -> None:
        """The candidates in `origins` get a row, with the trial and the iteration given there."""
        rows, settings = _rows_of(tournament, origins), tournament.settings() | dict(more_settings)
        super().__init__(tournament.evaluator, rows, settings)
        self._env = tournament.kind.played
        self._meetings, self._only_repeats = tournament.counted_meetings(), tournament.only_repeats
        self._labels = [candidate.label for candidate in self._candidates]

    def to_pandas(self) -> "pd.DataFrame":
        """One row for each checkpoint."""
        return super().to_pandas().astype({"iteration": "Int64"})

    def matches_to_pandas(self) -> "pd.DataFrame":
        """One row for each checkpoint and each opponent that it met."""
        import pandas as pd

        columns = ["checkpoint", "opponent", "wins", "draws", "losses", "distinct_games", "score"]
        rows = [
            (self._labels[player], self._labels[other], *vars(record).values(), record.score)
            for player, records in sorted(records_of(self._meetings).items())
            for other, record in sorted(records.items())
        ]
        return pd.DataFrame(rows, columns=columns)

    def games_to_pandas(self) -> "pd.DataFrame":
        """One row for each game. Its `outcome` is 1, 0 or -1 for the `checkpoint`."""
        import pandas as pd

        columns = [
            "checkpoint",
            "opponent",
            "seed",
            "seats",
            "outcome",
            "return",
            "length",
            "capped",
        ]
        rows = []
        for meeting in self._meetings:
            players = self._labels[meeting.first], self._labels[meeting.second]
            for game in meeting.games:
                result = game.outcome, game.total_reward, game.length, game.capped
                rows.append((*players, game.seed, game.seats, *result))
        return pd.DataFrame(rows, columns=columns)

    def win_matrix(self) -> "pd.DataFrame":
        """Each row's share of the points against each column. NaN where they did not meet."""
        order = [row.checkpoint for row in self._rows if not row.error]
        scores = self.matches_to_pandas().set_index(["checkpoint", "opponent"])["score"]
        return scores.unstack().reindex(index=order, columns=order)

    def files(self) -> dict[str, str]:
        """The tables as the text of files, by name."""
        return {
            "ratings.csv": self.to_csv(),
            RATINGS_FILE: self.to_json(),
            "matches.csv": spreadsheet_text(self.matches_to_pandas()),
            "games.csv": spreadsheet_text(self.games_to_pandas()),
        }

    def _pictures(self) -> dict[str, bytes]:
        self._require_a_result()
        return {"win_matrix.png": _picture(self.win_matrix())}

    def _measured(self, row: RatedRow) -> Measured:
        rating = row.rating, row.ci_low, row.ci_high
        return Measured(
            row.checkpoint,
            measurement(rating, row.games, self._settings, self._env.task),
            {"rating": row.rating, "ci_low": row.ci_low, "ci_high": row.ci_high},
            self._env,
        )

    def _layout(self) -> Layout:
        return _layout(self._rows, self._settings, self._only_repeats)

    def _records(self) -> list[dict[str, Any]]:
        return [vars(row) for row in self._rows]


def _rows_of(
    tournament: Tournament, origins: Mapping[int, tuple[str, int | None]]
) -> list[RatedRow]:
    """The best first, and then those that failed."""
    evaluator, meetings = tournament.evaluator, tournament.counted_meetings()
    labels, records, rows = [each.label for each in evaluator.candidates], records_of(meetings), []
    # A game that is played again tells nothing new.
    pairs = [each.pairs[0] for each in meetings] if tournament.only_repeats else tournament.pairs()
    fit = fit_ratings(pairs) if pairs else None
    for index, (trial, iteration) in origins.items():
        if fit is None or index not in records:
            failed = (why for players, why in tournament.failures.items() if index in players)
            error = evaluator.errors.get(index) or next(failed, "None of its opponents could play.")
            rows.append(RatedRow(labels[index], trial=trial, iteration=iteration, error=error))
            continue
        own = records[index]
        worst = min(own, key=lambda other: (own[other].score, fit.rating(other).mean))
        names = "games", "wins", "draws", "losses", "distinct_games"
        totals: dict[str, Any] = {n: sum(getattr(r, n) for r in own.values()) for n in names}
        rows.append(
            RatedRow(
                labels[index],
                *fit.rating(index),
                **totals,
                worst_opponent=labels[worst],
                worst_score=own[worst].score,
                trial=trial,
                iteration=iteration,
            )
        )
    return sorted(rows, key=lambda row: math.inf if row.error else -round(row.rating, 3))


def _layout(rows: Sequence[RatedRow], settings: Mapping[str, Any], only_repeats: bool) -> Layout:
    played = [row for row in rows if not row.error]
    folder = shared_folder([row.checkpoint for row in rows])
    header = ["rating", "95% interval", "wins", "draws", "losses", "distinct", "worst matchup"]
    cells = [
        [
            f"{row.rating:.0f}",
            Mean(row.rating, round(row.ci_low), round(row.ci_high)).shown(row.games).interval_text,
            *map(str, (row.wins, row.draws, row.losses, row.distinct_games)),
            f"{row.worst_score:.0%} vs {(row.worst_opponent or '').removeprefix(folder)}",
        ]
        for row in played[:ROWS_SHOWN]
    ]
    notes = _about_the_games(played, settings, only_repeats) if played else []
    return layout_of(rows, header, cells, notes)


def _about_the_games(
    rows: Sequence[RatedRow], settings: Mapping[str, Any], only_repeats: bool
) -> list[str]:
    games, distinct = (sum(row[name] for row in rows) // 2 for name in ("games", "distinct_games"))
    actions = actions_word(sampled=not settings["deterministic"])
    notes = [
        f"Rated on {games} games of {settings['env']}, {distinct} of them distinct, with {actions} "
        "actions. The mean rating is 1500."
    ]
    moves = settings["opening_moves"]
    if moves:
        notes.append(f"Each pair of games began with the same {moves} random move(s).")
    if not settings.get("paired", True):
        notes.append(UNPAIRED)
    if only_repeats:
        notes.append(
            "Each match repeated one pair of games, which counts once. deterministic=False "
            "(--sample) or opening_moves (--opening-moves) varies them."
        )
    ties = sum(row.ci_high >= rows[0].ci_low for row in rows[1:])
    if ties:
        notes.append(f"The first one's interval overlaps {ties} other(s); more games may decide.")
    return notes


def _picture(matrix: "pd.DataFrame") -> bytes:
    """A PNG of each row's score against each column."""
    from matplotlib import colormaps
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter

    count, folder = len(matrix), shared_folder(list(matrix.index))
    picture = Figure(figsize=(9, 6.5), layout="constrained")
    axes = picture.add_subplot()
    colours = colormaps["RdBu"].with_extremes(bad=GREY)
    image = axes.imshow(matrix.to_numpy(float), cmap=colours, vmin=0, vmax=1)
    picture.colorbar(image, format=PercentFormatter(1), label="The row's share of the points")
    ticks = range(0, count, math.ceil(count / _MOST_LABELS))
    names = [printable_line(matrix.index[tick].removeprefix(folder))[-40:] for tick in ticks]
    labels = [f"#{tick + 1}: {name}" for name, tick in zip(names, ticks, strict=True)]
    axes.set_yticks(ticks, labels, fontsize=8, parse_math=False)
    axes.set_xticks(
        ticks, [f"#{tick + 1}" for tick in ticks], fontsize=8, rotation=90 if count > 20 else 0
    )
    axes.set_xlabel("Its opponent, by rank", fontsize=9)
    axes.set_title("Strongest first; grey did not meet", loc="left", fontsize=10)
    for row, scores in enumerate(matrix.to_numpy(float) if count <= _MOST_NUMBERED else ()):
        for column, score in enumerate(scores):
            if not math.isnan(score):
                shade = "white" if abs(score - 0.5) > 0.3 else "black"
                axes.text(column, row, f"{score:.0%}", ha="center", va="center", color=shade)
    return rendered(picture, "png")
