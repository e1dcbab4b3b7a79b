"""What a sweep's parent run says about its best trial."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

from rl_tracking._text import markdown_text
from rl_tracking.results import param_text
from rl_tracking.scores import BEST_SCORE, Score, Tag, sample_text
from rl_tracking.store import DESCRIPTION_TAG
from rl_tracking.tracker._state import RankingState

_MOST_CHARACTERS = 4500


def _brief(value: Any) -> str:
    return f"{value:.6g}" if isinstance(value, float) else param_text(value)[:60]


def best_trial_summary(
    score: Score, trial_name: str, iteration: int, searched: Mapping[str, Any]
) -> str:
    """The trial with the best score, in Markdown."""
    sample = f" over {sample_text(score.episodes, score.actions)}" if score.episodes else ""
    settings = ", ".join(f"{name} = {_brief(value)}" for name, value in searched.items())
    lines = [
        f"**Best trial: {markdown_text(trial_name)}**",
        "",
        f"- Score: {score.value:g}{sample}, at iteration {iteration}",
        *([f"- Settings: {markdown_text(settings[:1500])}"] if settings else []),
        f"- Metric: {markdown_text(score.objective.metric)}",
    ]
    return "\n".join(lines)


def sweep_description(rankings: Sequence[RankingState]) -> str:
    """The best trial of each env, as far as a tag has room."""
    if len(rankings) == 1:
        return rankings[0].summary
    parts = [f"### {markdown_text(r.env or '')}\n\n{r.summary}" for r in rankings if r.summary]
    sizes = accumulate(len(part) + 2 for part in parts)
    fitting = [part for part, size in zip(parts, sizes, strict=True) if size <= _MOST_CHARACTERS]
    more = len(parts) - len(fitting)
    return "\n\n".join([*fitting, *([f"{more} more envs have a score."] if more else [])])


def best_tags(score: Score, trial_id: str, trial_name: str, description: str) -> dict[str, str]:
    return {
        BEST_SCORE: repr(score.value),
        "best_trial_id": trial_id,
        "best_trial_name": trial_name,
        Tag.METRIC: score.objective.metric,
        DESCRIPTION_TAG: description,
    }
