"""The end of a live sweep: its playoffs, its verdicts in the journal, and its last lines.

Nothing here raises into training.
"""

import math
import tempfile
import threading
import time
from concurrent.futures import Future, wait
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from rl_tracking import evaluation
from rl_tracking.delivery import Annotate, Rival, RivalRequest, Session
from rl_tracking.errors import RLTrackingError
from rl_tracking.playoff._outcome import (
    DisagreementError,
    Ending,
    UnplayableError,
    Verdict,
    closing_lines,
    why_no_playoff,
)
from rl_tracking.playoff._plan import Plan
from rl_tracking.playoff._shortlist import Shortlist, Shortlisted
from rl_tracking.scores import Contest, Measurement, best_scores, playoff_tags
from rl_tracking.utils.clock import now_ms
from rl_tracking.utils.interrupts import interruptible, terminable
from rl_tracking.utils.notices import Notices, log_traceback, say
from rl_tracking.utils.secrets import masked
from rl_tracking.utils.text import error_text, printable_line, shell_command

_SENDING_AFTER_SIGTERM_S = 10
if TYPE_CHECKING:
    from rl_tracking.playoff._clock import Workers

_PLAYING = 0.97  # The share of the time limit
_LEAST_WAIT_FOR_THE_HOLDER_S = 10


def conclude(
    endings: list[Ending],
    status: str,
    plan: Plan,
    session: Session,
    notices: Notices,
    *,
    quiet: bool = False,
) -> list[str]:
    """Hold any playoffs, close the session, and say how each ranking ended, in these lines."""
    with terminable() as terminated:
        try:
            with notices.guard("holding the playoff"):
                try:
                    if plan.folder and status == "FINISHED":
                        _hold_playoffs(endings, plan, session, notices, terminated)
                finally:
                    _settle_the_shortlists(endings, status, plan, notices)
        finally:
            seconds = _SENDING_AFTER_SIGTERM_S if terminated.is_set() else math.inf
            with notices.guard("delivering to MLflow"):
                session.close(quiet=quiet, most_seconds=seconds)
    lines = []
    with notices.guard("summing up"):
        holdings = {holding.other_env: holding for holding in session.holdings}
        for ending in endings:
            if session.destination.host.registry.problem_with(ending.model or "NAME"):
                ending.model = None  # A warning has said where its checkpoints can go.
            for line in closing_lines(ending, holdings.get(ending.top.other_env), plan):
                lines.append(masked(line, notices.secrets))
                say(lines[-1])
    return lines


def _settle_the_shortlists(
    endings: list[Ending], status: str, plan: Plan, notices: Notices
) -> None:
    """Keep those whose playoff can still be played in full, and say how."""
    if plan.folder is None:
        return
    kept = set()
    for ending in endings:
        if ending.is_unfinished and plan.is_saved:
            verdict = ending.verdict
            needs_more = verdict and verdict.is_undecided and not verdict.was_shortened
            more = ("--budget", str(plan.larger_budget)) if needs_more else ()
            ending.command = shell_command("playoff", str(plan.folder), *more)
            kept.add(ending.top.key)
        line = why_no_playoff(ending, status, plan)
        if line:
            line = printable_line(masked(line, notices.secrets))
            notices.warn(line, f"no playoff {ending.top.key}")
    if status == "FINISHED" or not plan.can_be_restored:
        with suppress(OSError):
            plan.remove_shortlists(kept)


def _hold_playoffs(
    endings: list[Ending],
    plan: Plan,
    session: Session,
    notices: Notices,
    terminated: threading.Event,
) -> None:
    """Give each ending its verdict, or the reason why it has none. Ctrl-C ends this."""
    with interruptible():
        from rl_tracking.playoff._clock import Workers

        stopwatch = evaluation.Stopwatch(plan.terms.worker_timeout)
        end = stopwatch.now() + _PLAYING * plan.seconds
        most = plan.terms.options.get("max_concurrent")
        workers = Workers(stopwatch, most, holds_idle_resources=plan.holds_idle_resources)
        with closing(workers):
            for done, ending in enumerate(endings):
                share = (end - stopwatch.now()) / (len(endings) - done)
                try:
                    _Playoff(ending, plan, session, notices).hold(workers, stopwatch.now() + share)
                except (Exception, SystemExit) as error:  # The user's code may call `sys.exit`.
                    if terminated.is_set():
                        raise
                    log_traceback(notices.secrets)
                    ending.failure = error_text(error, plain=RLTrackingError).rstrip(".")
                    ending.fix = error.fix if isinstance(error, UnplayableError) else None


class _Playoff:
    """One env's playoff."""

    def __init__(self, ending: Ending, plan: Plan, session: Session, notices: Notices) -> None:
        self._ending, self._plan = ending, plan
        self._session, self._notices = session, notices

    def hold(self, workers: "Workers", deadline: float) -> None:
        from rl_tracking.playoff._clock import Clock
        from rl_tracking.playoff._episodes import Field, PlayoffEpisodes

        ending, terms, began = self._ending, self._plan.terms, time.monotonic()
        shortlist = ending.top.shortlist
        if not (isinstance(shortlist, Shortlist) and shortlist.is_playable):
            raise UnplayableError("only checkpoints of RLlib's new API stack can play")
        own, by_need, newest = shortlist.entrants()
        best = next(iter(best_scores(own, 1, lambda each: each.score)), None)
        score = (best.score if best else None) or ending.top.latest
        if not (newest and best and score):
            raise UnplayableError("no checkpoint with a score could be kept on the local disk")
        era = max((each.score.era for each in own if each.score), default=0)
        episodes = PlayoffEpisodes(
            newest.folder, newest.checkpoint.tags, replace(score, era=era), terms
        )
        # Once opponents have changed, a checkpoint may not hold those that its score was against.
        references = [] if terms.names_the_env or era else shortlist.references.kept

        with tempfile.TemporaryDirectory(
            prefix="rl-tracking-", ignore_cleanup_errors=True
        ) as folder:
            tags = score.to_tags() | best.checkpoint.tags
            request = RivalRequest(ending.top.other_env, tags, [each.key for each in own], folder)
            answer = self._session.ask_for_rival(request)
            workers.start(episodes.resources, deadline)
            rival = self._wait_for_the_rival(answer, workers)
            entrants = [
                evaluation.Fetched(ending.by_run_name(each.checkpoint.label), each.folder)
                for each in own
            ]
            if rival.folder:  # It goes first, so it wins a tie.
                entrants.insert(
                    0, evaluation.Fetched(f"version {rival.number}", Path(rival.folder))
                )
                by_need = [0, *(index + 1 for index in by_need)]
            field = Field(
                entrants=entrants,
                by_need=by_need,
                newest=own.index(newest) + len(entrants) - len(own),
                defender=0 if rival.folder else None,
                worst=shortlist.worst_merit,
                references=references,
                by_run_name=ending.by_run_name,
            )
            clock = Clock(workers, deadline)
            try:
                verdict = episodes.hold(field, clock, self._plan.budget, self._notices.secrets)
            except DisagreementError as error:
                self._note_on_the_runs(own, error.numbers)
                raise

        labels = [entrant.label for entrant in entrants]
        self._record(verdict, own, rival, score)
        ending.verdict, ending.labels, ending.seconds = verdict, labels, time.monotonic() - began
        ending.has_a_rival = bool(rival.folder)
        self._warn_of_failures(verdict, rival)
        with self._notices.guard("describing the playoff"):
            ending.top.describe_playoff(verdict.files)

    def _wait_for_the_rival(self, answer: Future[Rival] | None, workers: "Workers") -> Rival:
        """The stage's holder. If no answer comes, the sender says later what that has meant."""
        if answer is None:
            return Rival(None)
        # How long the workers took to start shows how busy the machine is.
        began, seconds = time.monotonic(), max(_LEAST_WAIT_FOR_THE_HOLDER_S, 2 * workers.start_up_s)
        wait([answer], min(seconds, workers.stopwatch.waiting_left))
        workers.stopwatch.excuse(time.monotonic() - began)
        if not answer.done():
            return Rival(None)
        self._ending.model = answer.result().model or self._ending.model
        return answer.result()

    def _note_on_the_runs(self, own: list[Shortlisted], numbers: str) -> None:
        """Leave word for a later gate or leaderboard, which would play the same wrong task."""
        for run in {each.checkpoint.run for each in own}:
            self._session.writer.append(Annotate(run, {evaluation.DISAGREEMENT_TAG: numbers}))

    def _record(
        self, verdict: Verdict, own: list[Shortlisted], rival: Rival, best: Measurement
    ) -> None:
        top, first = self._ending.top, 1 if rival.folder else 0
        keys = ([rival.key] if rival.folder else []) + [each.key for each in own]
        results = {keys[index]: score for index, score in verdict.scores.items()}
        contest = Contest(self._ending.contest, now_ms(), place=None, playoff_of=top.key)
        contest = replace(contest, ties=len(verdict.tied), is_fresh=verdict.is_fresh)
        standings = playoff_tags(results, contest, best.objective)
        ours = next((own[index - first] for index in verdict.scores if index >= first), None)
        if ours is None:
            raise RLTrackingError(f"its episodes failed: {next(iter(verdict.errors.values()))}")
        number = rival.number if rival.key in standings else None
        top.confirm(ours.checkpoint, ours.score, ours.folder, best.objective, standings, number)

    def _warn_of_failures(self, verdict: Verdict, rival: Rival) -> None:
        errors, labels = dict(verdict.errors), self._ending.labels
        error = errors.pop(0, None) if rival.folder else rival.error
        if error:
            line = f"Version {rival.number} of {rival.model!r} could not join the playoff: {error}"
            self._notices.warn(printable_line(line), f"rival {self._ending.top.key}")
        if errors:
            index, error = next(iter(errors.items()))
            others = f" and {len(errors) - 1} more" if len(errors) > 1 else ""
            line = f"The playoff left out {labels[index]}{others}, which could not play: {error}"
            self._notices.warn(printable_line(masked(line, self._notices.secrets)))
