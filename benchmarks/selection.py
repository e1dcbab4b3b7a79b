"""How far the staged policy falls short of a sweep's truly best checkpoint.

Usage: python benchmarks/selection.py TABLE.csv [--budget EPISODES]

The table has a row for each checkpoint: `trial`, `iteration`, and then its return on each env
seed. A row's mean is its truth. Each resampling scores every checkpoint on 5 seeds, as training
would, and passes those scores through the product's own shortlist and playoff.

Without --budget it reports the largest default budget, and then the smallest. A line of JSON
follows each report.
"""

import argparse
import csv
import json
import math
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np
import pandas as pd

from rl_tracking.playoff._entries import SHORTLIST_SIZE, Entries
from rl_tracking.playoff._plan import DEFAULT_BUDGET, LARGEST_DEFAULT_BUDGET
from rl_tracking.scores import Measurement, Objective
from rl_tracking.selection import Budget, Estimate, eliminate
from rl_tracking.tracking import TrackingOptions

RESAMPLINGS = 2000
TRAINING_EPISODES = 5
RULES = (
    "Highest score (released)",
    "Last checkpoint",
    "16 highest, then halving",
    "Shortlist and playoff",
)


def read(path: str) -> tuple[list[str], np.ndarray]:
    """Each checkpoint's trial and returns, in the order in which parallel trials report them."""
    try:
        table = pd.read_csv(path, sep=None, engine="python", dtype=str, encoding="utf-8-sig")
        table = table.dropna(how="all").dropna(how="all", axis="columns")
        table.columns = table.columns.str.strip().str.lower()
        table = table.sort_values("iteration", kind="stable", key=pd.to_numeric)
        returns = table.drop(columns=["trial", "iteration"]).to_numpy(float)
        if not returns.size or not np.isfinite(returns).all() or table["trial"].isna().any():
            raise ValueError("a cell is empty, or there are no returns")
    except (OSError, KeyError, ValueError, csv.Error) as error:
        sys.exit(
            f"Cannot read {path} ({type(error).__name__}: {error}). Give a UTF-8 table whose "
            "first line names trial, iteration and each seed, with plain numbers such as -12.5."
        )
    return list(table["trial"]), returns


def confirmed(
    trials: list[str], scores: list[float], seen: Callable, budget: int
) -> tuple[int, Estimate]:
    """The winner's row and its score. `seen` gives a row's returns in some episodes."""
    candidates = Entries(SHORTLIST_SIZE, TrackingOptions().keep_top_k)
    for row, (trial, score) in enumerate(zip(trials, scores, strict=True)):
        candidates.note_score(trial, score)
        entry = candidates.new(str(row), trial, Measurement(score, Objective("return")))
        candidates.trim(SHORTLIST_SIZE, entry)
    field = candidates.by_promise()
    rows = [int(candidate.key) for candidate in field]

    def play(indexes, episodes, is_final):
        return {index: seen(rows[index], episodes) for index in indexes}

    by_need = list(map(field.index, candidates.by_need()))
    terms = {"by_need": by_need, "worst": candidates.worst}
    standings = eliminate(play, len(field), Budget(budget, has_spare=True), **terms)
    winner = rows[standings.order[0]]
    return winner, standings.winners_score


def halved(scores: np.ndarray, seen: Callable, budget: int) -> tuple[int, float]:
    """The peer: successive halving of the highest scores, with the same budget."""
    rows = list(np.argsort(-scores, kind="stable")[:SHORTLIST_SIZE])
    final, played = min(budget // 5, 200), 0
    a_round = (budget - final) // max(1, math.ceil(math.log2(len(rows))))
    while len(rows) > 1:
        played += max(1, a_round // len(rows))
        rows.sort(key=lambda row: -seen(row, range(played)).mean())
        del rows[math.ceil(len(rows) / 2) :]
    return rows[0], seen(rows[0], range(played, played + final)).mean()


def resample(trials: list[str], returns: np.ndarray, budget: int, seed: int) -> list[float]:
    """For each rule its shortfall and the error of the score that it shows; then the coverage."""
    random, truth = np.random.default_rng(seed), returns.mean(axis=1)
    drawn = random.integers(returns.shape[1], size=(len(returns), TRAINING_EPISODES))
    scores = np.take_along_axis(returns, drawn, axis=1).mean(axis=1)
    shared = random.integers(returns.shape[1], size=2 * budget)

    highest = int(scores.argmax())
    last = max({trial: row for row, trial in enumerate(trials)}.values(), key=scores.__getitem__)

    def seen(row, numbers):
        return returns[row, shared[numbers]]

    winner, shown = confirmed(trials, scores.tolist(), seen, budget)
    picks = [(row, scores[row]) for row in (highest, last)]
    picks += [halved(scores, seen, budget), (winner, shown.mean)]
    slack = 1e-9 * abs(truth[winner])  # A constant row's mean is rounded.
    return [
        *(
            value
            for row, score in picks
            for value in (truth.max() - truth[row], score - truth[row])
        ),
        shown.low - slack <= truth[winner] <= shown.high + slack,
    ]


def report(trials: list[str], returns: np.ndarray, budget: int, resamplings: int) -> None:
    with ProcessPoolExecutor() as pool:
        one = partial(resample, trials, returns, budget)
        results = np.array(list(pool.map(one, range(resamplings), chunksize=100)))
    means, errors = results.mean(axis=0), results.std(axis=0, ddof=1) / resamplings**0.5
    cells = [f"{mean:.2f} +- {error:.2f}" for mean, error in zip(means, errors, strict=True)]
    print(f"A budget of {budget} episodes; {resamplings} resamplings, with standard errors")
    print(f"{'':26}{'Shortfall':>18}{'Score too high by':>20}")
    for place, rule in enumerate(RULES):
        print(f"{rule:26}{cells[2 * place]:>18}{cells[2 * place + 1]:>20}")
    print(f"The winner's 95% interval held its mean in {means[-1]:.1%} +- {errors[-1]:.1%}")
    released, last, halving, ours = means[:-1:2]
    figures = {
        "budget": budget,
        "shortfall": ours,
        "shortfall_se": errors[-3],
        "coverage": means[-1],
    }
    print(json.dumps(figures | {"released": released, "last": last, "halving": halving}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("table")
    parser.add_argument("--budget", type=int)
    parser.add_argument("--resamplings", type=int, default=RESAMPLINGS)
    arguments = parser.parse_args()
    if arguments.budget is not None and arguments.budget < 100:
        parser.error("--budget must be at least 100, for the halving to have its rounds")
    table = read(arguments.table)
    for budget in (
        [arguments.budget] if arguments.budget else [LARGEST_DEFAULT_BUDGET, DEFAULT_BUDGET]
    ):
        report(*table, budget, arguments.resamplings)
