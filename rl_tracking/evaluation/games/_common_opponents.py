"""The same opponents for all, where a playoff or a gate holds no matches."""

from rl_tracking.evaluation._evaluator import Evaluator
from rl_tracking.evaluation.episodes._episode import GameKind
from rl_tracking.evaluation.episodes._metrics import RETURN
from rl_tracking.evaluation.games._question import Question, is_of_one_side
from rl_tracking.evaluation.workers._batch import Opponent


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
