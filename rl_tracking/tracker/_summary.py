"""What a sweep's parent run says about its best trial."""

from collections.abc import Mapping
from typing import Any

from rl_tracking._text import markdown_text
from rl_tracking.results import Reading, param_text
from rl_tracking.store import DESCRIPTION_TAG


def _brief(value: Any) -> str:
    return f"{value:.6g}" if isinstance(value, float) else param_text(value)[:60]


def best_tags(
    score: Reading, trial_id: str, trial_name: str, iteration: int, searched: Mapping[str, Any]
) -> dict[str, str]:
    sample = (
        f" over {score.episodes} episode{'s' * (score.episodes != 1)}" if score.episodes else ""
    )
    settings = ", ".join(f"{name} = {_brief(value)}" for name, value in searched.items())
    lines = [
        f"**Best trial: {markdown_text(trial_name)}**",
        "",
        f"- Score: {score.value:g}{sample}, at iteration {iteration}",
        *([f"- Settings: {markdown_text(settings[:1500])}"] if settings else []),
        f"- Metric: {markdown_text(score.metric)}",
    ]
    return {
        "best_score": repr(score.value),
        "best_trial_id": trial_id,
        "best_trial_name": trial_name,
        "score_metric": score.metric,
        DESCRIPTION_TAG: "\n".join(lines),
    }
