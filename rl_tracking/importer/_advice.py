"""The tracker's warnings, with advice for a training that is over and in the command's terms."""

import re

from rl_tracking.tracking import TrackingOptions
from rl_tracking.utils.notices import Notices

# `explain_scores` has seen all results, and so knows the cause better.
_EXPLAINED_LATER = ("no score", "not evaluated", "unexpected evaluation", "own evaluation")


def elsewhere(options: TrackingOptions) -> str:
    """How to import a folder under another score, so that the two do not mix."""
    return "import it into another experiment" + " and another model" * bool(options.model_name)


class ImportNotices(Notices):
    """Passes warnings on. Of some it keeps the first sentence, which says what happened."""

    def __init__(self, notices: Notices, options: TrackingOptions) -> None:
        super().__init__()
        self._notices = notices
        rescore = f"To rank by another metric, {elsewhere(options)} with --metric KEY."
        self._advice = {  # By the beginning of the cause
            "constant": f"{rescore} `rl-tracking rate` ranks a game's checkpoints by matches.",
            "limit:": "That part is left out.",
            "no scored checkpoint": rescore,
            "opponents changed": "Checkpoints that met later opponents rank first.",
            "secret in checkpoints": (
                "It is masked in params, but not in RLlib's checkpoints, which are uploaded. "
                "--keep-top-k 0 uploads none."
            ),
            "stage stays": (
                "To move the stage, run `rl-tracking promote MODEL STAGE --version N`. To give "
                "this sweep a model of its own, import it again with another --model-name."
            ),
            "tasks ranked as one": (
                "To rank them apart, move each setting's trials into a folder of its own, and "
                "import each with an --experiment of its own."
            ),
        }

    def _emit(self, message: str, cause: str) -> None:
        if cause in _EXPLAINED_LATER:
            return
        for beginning, advice in self._advice.items():
            if cause.startswith(beginning):
                message = f"{re.split(r'(?<=[.]) (?=[A-Z])', message)[0]} {advice}"
        self._notices.warn(message, cause)
