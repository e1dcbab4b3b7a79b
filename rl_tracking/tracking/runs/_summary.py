"""What the descriptions of a sweep and of its trials say, in Markdown."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, islice
from typing import Any

from rl_tracking.results import param_text
from rl_tracking.scores import BEST_SCORE, Score, Tag, sample_text
from rl_tracking.store import PART_PREFIX
from rl_tracking.tracking._state import RankingState
from rl_tracking.utils.text import exception_line, listed, markdown_text

SUMMARY, SETTINGS, ERROR = (PART_PREFIX + part for part in ("summary", "settings", "error"))
_MOST_CHARACTERS = 4000
_MOST_SETTINGS = 8


def _brief(value: Any) -> str:
    return f"{value:.6g}" if isinstance(value, float) else param_text(value)[:60]


def _pairs(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{name} = {_brief(value)}" for name, value in values.items())


def _what(algorithm: str, env: str | None) -> str:
    return f"**{markdown_text(f'{algorithm} on {env}' if env else algorithm)}**"


def trial_settings(algorithm: str, env: str | None, values: Mapping[str, Any]) -> str:
    shown = _pairs(dict(islice(values.items(), _MOST_SETTINGS)))[:500]
    more = f" and {len(values) - _MOST_SETTINGS} more" if len(values) > _MOST_SETTINGS else ""
    return _what(algorithm, env) + (f" with {markdown_text(shown)}{more}" if shown else "")


def sweep_settings(algorithm: str, env: str | None, searched: Sequence[str]) -> str:
    names = markdown_text(listed(searched, _MOST_SETTINGS)[:500])
    return _what(algorithm, env) + (f", searching over {names}" if names else "")


def error_summary(traceback: str) -> str:
    return f"**Last error:** {markdown_text(exception_line(traceback)[:300])}"


def best_trial_summary(
    score: Score, trial_name: str, iteration: int, searched: Mapping[str, Any]
) -> str:
    """The trial with the best score in training, in Markdown."""
    sample = f" over {sample_text(score.episodes, score.actions)}" if score.episodes else ""
    settings = _pairs(searched)
    lines = [
        f"**Best trial: {markdown_text(trial_name)}**",
        "",
        f"- Score: {score.value:g}{sample}, in training at iteration {iteration}",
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


def best_tags(score: Score, trial_id: str, trial_name: str) -> dict[str, str]:
    return {
        BEST_SCORE: repr(score.value),
        "best_trial_id": trial_id,
        "best_trial_name": trial_name,
        Tag.METRIC: score.objective.metric,
        **({Tag.ERA: str(score.era)} if score.era else {}),
    }
