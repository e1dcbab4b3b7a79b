"""The result of `rate_checkpoints`, to look at, export or publish."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from rl_tracking.evaluation.episodes._episode import PlayedTask
from rl_tracking.evaluation.games._arena import Arena
from rl_tracking.evaluation.tables._publishing import Measured, publish, remeasurement, store_for
from rl_tracking.evaluation.tables._rating_display import ratings_layout, win_matrix_picture
from rl_tracking.evaluation.tables._rating_rows import RatedRow, records_of
from rl_tracking.evaluation.tables._table import Layout, ResultTable
from rl_tracking.scores import RATING
from rl_tracking.store import RATINGS_FILE, RATINGS_KIND, connect
from rl_tracking.utils.spreadsheets import spreadsheet_text

if TYPE_CHECKING:
    import pandas as pd


def match_settings(arena: Arena, env: str) -> dict[str, Any]:
    """How matches were played."""
    options = arena.roster.options
    return {
        "env": env,
        "metric": RATING,
        "mode": "max",
        "deterministic": bool(options.deterministic),
        "opening_moves": int(arena.opening_moves),
        "max_episode_steps": int(options.max_episode_steps),
        "batch_size": int(options.batch_size or arena.slots),
        **({} if arena.is_paired else {"paired": False}),
        **({} if options.module is None else {"module": str(options.module)}),
    }


class Ratings(ResultTable[RatedRow]):
    """The result of `rate_checkpoints`: a row for each checkpoint, with its Elo rating.

    The strongest comes first, and those that failed come last.
    """

    _done = "rated"

    def __init__(
        self, rows: Sequence[RatedRow], arena: Arena, settings: Mapping[str, Any], task: PlayedTask
    ) -> None:
        super().__init__(rows, settings)
        self._task = task
        self._meetings, self._only_repeats = arena.counted_meetings(), arena.only_repeats
        self._candidates = arena.roster.candidates
        self._labels = [candidate.label for candidate in self._candidates]
        self._uris = arena.roster.options.tracking_uri, arena.roster.options.registry_uri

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
        rows = [
            (
                *(self._labels[each.first], self._labels[each.second], game.seed, game.seats),
                *(game.outcome, game.total_reward, game.length, game.capped),
            )
            for each in self._meetings
            for game in each.games
        ]
        return pd.DataFrame(rows, columns=columns)

    def win_matrix(self) -> "pd.DataFrame":
        """Each row's share of the points against each column. NaN where they did not meet."""
        order = [row.checkpoint for row in self._rows if not row.error]
        scores = self.matches_to_pandas().set_index(["checkpoint", "opponent"])["score"]
        return scores.unstack().reindex(index=order, columns=order)

    def publish(
        self,
        experiment_name: str | None = None,
        *,
        run_name: str | None = None,
        tracking_uri: str | None = None,
        registry_uri: str | None = None,
    ) -> str:
        """Store the tables and a picture of the win matrix in a new MLflow run, and return its id.

        Registered versions get their rating as `eval_*` tags. If they were scored by their return
        or by winning, and played their own task, it ranks them from now on.
        """
        self.best  # noqa: B018  (It raises if there is nothing to publish.)
        files = dict[str, str | bytes](ratings_files(self))
        files["win_matrix.png"] = win_matrix_picture(self.win_matrix())
        measured = [
            Measured(
                row.checkpoint,
                remeasurement((row.rating, row.ci_low, row.ci_high), row.games, self._settings),
                {"rating": row.rating, "ci_low": row.ci_low, "ci_high": row.ci_high},
                self._task,
            )
            for row in self._rows
            if not row.error
        ]
        client = connect(*store_for(self._uris, tracking_uri, registry_uri), create=True)
        names = experiment_name, run_name
        return publish(
            client, RATINGS_KIND, measured, self._candidates, self._settings, files, *names
        )

    def _layout(self) -> Layout:
        return ratings_layout(self._rows, self._settings, self._only_repeats)

    def _records(self) -> list[dict[str, Any]]:
        return [vars(row) for row in self._rows]


def ratings_files(ratings: Ratings) -> dict[str, str]:
    """The tables as the artifacts of a run, by name."""
    return {
        "ratings.csv": ratings.to_csv(),
        RATINGS_FILE: ratings.to_json(),
        "matches.csv": spreadsheet_text(ratings.matches_to_pandas()),
        "games.csv": spreadsheet_text(ratings.games_to_pandas()),
    }
