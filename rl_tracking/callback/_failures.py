"""Why a trial failed, also where Tune's own traceback does not say."""

import re
from contextlib import suppress
from pathlib import Path

from ray.tune.experiment import Trial

from rl_tracking.rllib import creation_error_beside
from rl_tracking.utils.text import last_failure, with_cause


def traceback_of(trial: Trial) -> str:
    if not (trial.error_file and Path(trial.error_file).is_file()):
        return "Tune recorded no traceback."
    text = Path(trial.error_file).read_text("utf-8", "replace")
    # If a remote runner cannot make its env, RLlib only logs that, and then fails for want of it.
    unbuilt = re.search(r"creation task.*actor_id=(\w+)", last_failure(text))
    with suppress(Exception):  # It rests on private names of Ray.
        if unbuilt and (cause := creation_error_beside(unbuilt[1])):
            return with_cause(text, cause)
    return text
