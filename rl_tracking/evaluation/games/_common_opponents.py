"""The same opponents for all, where a selection, a playoff or a gate holds no matches."""

from contextlib import suppress

from rl_tracking.errors import CheckpointError
from rl_tracking.evaluation._evaluator import Evaluator
from rl_tracking.evaluation.episodes._episode import GameKind
from rl_tracking.evaluation.episodes._metrics import RETURN
from rl_tracking.evaluation.games._arena import scout
from rl_tracking.evaluation.games._question import Question, is_of_one_side
from rl_tracking.evaluation.workers._batch import Opponent
from rl_tracking.policy import read_settings, read_spaces_only
from rl_tracking.results import is_multi_agent
from rl_tracking.utils.notices import say


def share_task_and_opponents(evaluator: Evaluator) -> None:
    """Have all play the last checkpoint's env and opponents, wherever their own would differ."""
    tasks = {}
    for index in range(len(evaluator.candidates)):
        with suppress(CheckpointError):  # Playing says why.
            tasks[index] = evaluator.env_of(index).task
    if not tasks:
        return
    last = max(tasks)
    if len(set(tasks.values())) > 1:
        evaluator.host = last
        say(f"These checkpoints had different tasks, so all play the last one's: {tasks[last]}.")
    settings = evaluator.read(last, lambda _, path: read_settings(path, read_spaces_only))
    has_untrained = is_multi_agent(settings) and settings.get("policies_to_train") is not None
    scouted = scout(evaluator, last) if has_untrained and len(tasks) > 1 else None
    if scouted and scouted.kind.meets_untrained:
        share_opponents(evaluator, last, scouted.kind, Question({}, None, {}))


def share_opponents(evaluator: Evaluator, host: int, kind: GameKind, question: Question) -> bool:
    """Have all meet the `host`'s opponents, if they would each meet their own. Says if they do."""
    metric, label = evaluator.options.metric, evaluator.candidates[host].label
    is_contest = kind.is_competitive or question.is_known_contest
    score = question.score  # A team's sum may be constant in random play alone.
    says_nothing = score is None or score.recency or score.value == 0
    if evaluator.options.opponent is not None or evaluator.options.module is not None:
        return evaluator.options.opponent is not None
    if kind.meets_untrained or (is_contest and is_of_one_side(metric, kind)):
        subject = "" if kind.meets_untrained else metric
        name = f"the opponents of {label}"
        evaluator.opponent = Opponent(name, evaluator.parcel(host), hosts=subject)
    elif (is_contest or (kind.has_constant_sum and says_nothing)) and metric in (None, RETURN):
        evaluator.opponent = Opponent(label, evaluator.parcel(host))
    else:
        return False
    return True
