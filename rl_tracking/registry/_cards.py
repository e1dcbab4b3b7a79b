"""A version's description: a short model card, in Markdown."""

from collections.abc import Mapping

from rl_tracking._text import markdown_text
from rl_tracking.registry._versions import score_in


def model_card(name: str, number: int, tags: Mapping[str, str], acts: bool) -> str:
    text = {tag: markdown_text(value) for tag, value in tags.items()}
    title = text.get("algorithm", "Checkpoint") + (f" on {text['env']}" if "env" in text else "")
    # The registry's table shows the first few characters as they are, so those are the score.
    if (score := score_in(tags)) is None:
        lines = [f"No score: {title}", "", "- No score was measured for these weights"]
    else:
        direction = "lower" if tags.get("score_mode") == "min" else "higher"
        lines = [f"Score {score:g}: {title}", ""]
        if "score_metric" in text:
            lines.append(f"- Metric: {text['score_metric']} ({direction} is better)")
        if "score_source" in text:
            episodes = text.get("score_episodes")
            sample = f"{episodes} episode{'s' * (episodes != '1')}" if episodes else "one result"
            lines.append(f"- Evidence: {sample} from {text['score_source']}")
    origin = [
        template.format(text[tag])
        for tag, template in (
            ("trial_id", "trial {}"),
            ("training_iteration", "iteration {}"),
            ("env_steps", "{} env steps"),
        )
        if tag in text
    ]
    if origin:
        lines.append(f"- From: {', '.join(origin)}")
    variable, function = ("policy", "load_model") if acts else ("checkpoint", "load_checkpoint")
    uri = f"models:/{name}/{number}"
    return "\n".join(
        [*lines, "", "Load it:", "", f"    {variable} = rl_tracking.{function}({uri!r})"]
    )
