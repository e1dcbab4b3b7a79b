"""Where a trial's time went. That is no finding."""

from rl_tracking.health._history import History, Settings
from rl_tracking.health._wording import duration


def time_spent(history: History, settings: Settings) -> str | None:
    """The shares as one runner sees them: while it does not sample, it waits for the learner.

    Inference includes the runner's connectors. APPO and IMPALA learn while their runners sample, so
    there "learning" is only the time that those waited.
    """
    seconds = dict(history.seconds)
    total = seconds.pop("all", 0)
    if not (total > 0 and "env" in seconds):
        return None
    if str(settings.params.get("evaluation_parallel_to_training")) == "True":
        del seconds["evaluation"]
    total = max(total, sum(seconds.values()))
    seconds["learning"] = total - sum(seconds.values())
    names = [name for name in ("env", "inference", "learning", "evaluation") if seconds.get(name)]
    shares = ", ".join(f"{name} {seconds[name] / total:.0%}" for name in names)
    return f"{shares}, of {duration(total)}"
