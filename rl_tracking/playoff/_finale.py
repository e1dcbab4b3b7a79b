"""The playoff as the tracker sees it: shortlists while a sweep trains, and its end."""

from rl_tracking.playoff._ending import conclude
from rl_tracking.playoff._later import save_for_later
from rl_tracking.playoff._plan import Plan
from rl_tracking.playoff._running import Ending
from rl_tracking.tracking import Recording, TopK, TrialInfo


class Finale:
    """The end of a live sweep, with or without a playoff."""

    def __init__(self, recording: Recording, first: TrialInfo) -> None:
        self._recording = recording
        self._plan = Plan.for_a_sweep(
            recording.options,
            first,
            recording.journal.folder,
            recording.notices,
            is_plain_loop=recording.sweep.name is None,
        )
        self.shortlist_for = self._plan.shortlist_for(recording.notices)

    def conclude(self, rankings: list[TopK], status: str, *, quiet: bool) -> None:
        recording, plan, notices = self._recording, self._plan, self._recording.notices
        endings = []
        with notices.guard("preparing the playoff"):
            endings = [Ending(top, recording.model_name(top.other_env)) for top in rankings]
            plan.allow_for(recording.elapsed())
            save_for_later(plan, endings, recording.state, recording.sweep, notices.secrets)
        conclude(endings, status, plan, recording.session, notices, quiet=quiet)
