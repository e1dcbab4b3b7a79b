"""The score at steps that seeds share. MLflow's Group by averages points of equal step only."""

import math

# A score this near a point, as a share of the spacing, stands for it. No round step is as near.
_SLACK = 0.237
_MOST_POINTS_A_SCORE = 50


def spacing_for(first_scored: int, first_logged: int) -> int:
    """The first score's step, cut to one digit. Runs that begin a few steps apart get the same."""
    step = max(1, min(first_scored, 10 * max(first_logged, 1))) * 1.05
    unit: int = 10 ** int(math.log10(step))
    return int(step // unit) * unit


def grid_points(
    earlier: tuple[int, float] | None, step: int, score: float, spacing: int
) -> list[tuple[int, float]]:
    """The points that a new score adds, on the line from the earlier one."""
    slack = _SLACK * spacing
    before, value = earlier or (step, score)
    after = before + slack if earlier else step - slack
    while step - after > _MOST_POINTS_A_SCORE * spacing:
        spacing *= 10
    points = []
    for index in range(int(after // spacing) + 1, int((step + slack) // spacing) + 1):
        share = min(1, (index * spacing - before) / (step - before)) if step > before else 1
        points.append((index * spacing, (1 - share) * value + share * score))
    return points
