"""A sweep's findings and failures: on its runs, once in the terminal, and to `notify`."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from rl_tracking.delivery import Annotate
from rl_tracking.health import (
    REVISION_TAG,
    Checkup,
    Finding,
    History,
    Settings,
    health_tags,
    time_spent,
)
from rl_tracking.store import PART_PREFIX
from rl_tracking.tracking._notifier import Notifier
from rl_tracking.tracking._options import NOTIFY_VARIABLE
from rl_tracking.tracking._recording import Recording
from rl_tracking.tracking._state import TrialState
from rl_tracking.tracking.runs._run import TrialRun
from rl_tracking.utils.clock import now_ms
from rl_tracking.utils.notices import say
from rl_tracking.utils.secrets import masked
from rl_tracking.utils.text import counted, listed, markdown_text, printable_line, shell_command

_HEALTH, _TIME = PART_PREFIX + "health", PART_PREFIX + "time"
_MOST_DESCRIBED, _MOST_NAMED = 4, 4
_FIRST_TIME_S = 120
_ENDS = {"FINISHED": "has finished", "KILLED": "was interrupted", "FAILED": "has failed"}


def _described(findings: Sequence[Finding]) -> str:
    lines = [
        f"**{markdown_text(each.kind)}** at step {each.step:,}: {markdown_text(each.message)}"
        for each in findings[:_MOST_DESCRIBED]
    ]
    if len(findings) > _MOST_DESCRIBED:
        lines.append(f"`rl-tracking diagnose` lists {len(findings) - _MOST_DESCRIBED} more.")
    return "\n\n".join(lines)


class _Census:
    """How many of a sweep's trials are sick or have failed, and which."""

    def __init__(self, trials: Sequence[TrialState]) -> None:
        self.sick = sum(bool(trial.findings) for trial in trials)
        self.failed = sum(bool(trial.failed_with) for trial in trials)
        verb = "is" if self.sick == 1 else "are"
        self.counts = f"{self.sick} of {counted(len(trials), 'trial')} {verb} sick"
        self.counts += f", and {self.failed} failed"
        titles = defaultdict(list)
        for trial in trials:
            for kind in dict.fromkeys(each.kind for each in trial.findings):
                titles[kind].append(trial.title[:60])
            if trial.failed_with:
                titles["failed"].append(trial.title[:60])
        self.groups = [f"{kind}: {listed(each, _MOST_NAMED)}" for kind, each in titles.items()]


class HealthLog:
    """Examines a sweep's open trials, and tells of what changes."""

    def __init__(self, recording: Recording) -> None:
        self._recording, self._notices = recording, recording.notices
        self._state = recording.state
        self._open: dict[str, tuple[TrialRun, Checkup]] = {}
        self._time_due: dict[str, float] = {}
        self._revision = 0
        self._notifier = None
        if recording.options.notify and recording.is_live:
            self._notifier = Notifier(recording.options.notify, self._notices)
        elif recording.options.notify_handle and recording.is_live:
            self._notices.warn(
                "What was given as notify=... is never pickled, so it did not reach this process, "
                f"as with Ray Client or a restore. Set {NOTIFY_VARIABLE} to a webhook's URL where "
                "Tune's driver runs."
            )

    def start(self, trial_id: str, run: TrialRun) -> None:
        state = run.state
        state.health = state.health or History()
        state.health.memory.clear()  # Its processes are new.
        state.failed_with = ""
        self._open[trial_id] = run, Checkup(state.health, Settings(state.params))

    def note_copy(self, trial_id: str) -> None:
        self._open[trial_id][1].history.forget_weights()

    def read_result(self, trial_id: str, metrics: Mapping[str, float]) -> None:
        run, checkup = self._open[trial_id]
        aim = self._state.metric, self._state.mode, run.state.era > 0
        checkup.settings = Settings(run.state.params, *aim)
        checkup.read_result(run.state.step, metrics)
        self._publish(trial_id)

    def read_load(self, trial_id: str, seconds: float, load: Mapping[str, float]) -> None:
        if trial_id in self._open:
            self._open[trial_id][1].read_load(seconds, load)
            self._publish(trial_id)

    def read_clues(self, trial_id: str, clues: Mapping[str, str]) -> None:
        if trial_id in self._open:
            run, checkup = self._open[trial_id]
            checkup.read_clues({name: run.text(clue) for name, clue in clues.items()})
            if "runner_error" in clues:
                run.note_runner_error(run.text(clues["runner_error"]))
            self._publish(trial_id)

    def end(self, trial_id: str, status: str) -> None:
        run, checkup = self._open[trial_id]
        if status == "FAILED":
            run.state.failed_with = run.cause[:300] or "an unknown error"
            checkup.read_error(run.traceback)
        checkup.conclude()
        self._publish(trial_id, is_last=True)
        if status == "FAILED":
            text = f"{run.state.title} failed: {run.state.failed_with}"
            self._notify(text, event="failure", trial=run.state.title, step=max(run.state.step, 0))
        if status == "FINISHED":  # Any other may be restored.
            run.state.health = None
        del self._open[trial_id], self._time_due[trial_id]

    def _publish(self, trial_id: str, *, is_last: bool = False) -> None:
        run, checkup = self._open[trial_id]
        state, tags = run.state, {}
        before = state.findings
        findings = state.findings = checkup.findings
        seconds = checkup.history.seconds.get("all", 0)
        if is_last or seconds > self._time_due.get(trial_id, _FIRST_TIME_S):
            self._time_due[trial_id] = 4 * seconds
            if spent := time_spent(checkup.history, checkup.settings):
                tags[_TIME] = f"**Time:** {spent}"
        if is_last or findings != before:
            shown = [replace(each, message=run.text(each.message)) for each in findings]
            tags |= health_tags(shown, has_failed=bool(state.failed_with))
            if findings or before:
                tags[_HEALTH] = _described(shown)
        if tags:
            self._annotate(state.run, tags)
        for finding in findings:
            if all(finding.key != known.key for known in before):
                self._announce(state, replace(finding, message=run.text(finding.message)))
        if findings != before or state.failed_with:
            self.describe_sweep()

    def _annotate(self, run: str, tags: dict[str, str]) -> None:
        self._revision = max(self._revision + 1, now_ms())
        self._recording.append(Annotate(run, tags | {REVISION_TAG: str(self._revision)}))

    def _announce(self, state: TrialState, finding: Finding) -> None:
        text = f"{finding.kind} in {state.title}, at step {finding.step:,}. {finding.message}"
        if self._recording.is_live:
            self._notices.warn(printable_line(text), f"finding {finding.kind}")
        fields = {"kind": finding.kind, "step": finding.step, "message": finding.message}
        self._notify(text, event="finding", trial=state.title, **fields)

    def describe_sweep(self) -> None:
        if self._recording.sweep.name is not None:
            census = _Census(list(self._state.trials.values()))
            groups = "".join(f"\n- {markdown_text(group)}" for group in census.groups)
            text = f"**Health:** {census.counts}.\n{groups}".rstrip()[:3000]
            counts = {"sick_trials": str(census.sick), "failed_trials": str(census.failed)}
            self._annotate(self._state.key, counts | {_HEALTH: text})

    def close(self, status: str, closing_lines: Sequence[str]) -> None:
        """Group the findings over the trials, and send the sweep's outcome."""
        census, trials = _Census(list(self._state.trials.values())), len(self._state.trials)
        summary = f"{census.counts}."
        summary += f" {'; '.join(census.groups)}." if census.groups else ""
        if census.sick and trials > 1 and self._recording.is_live:
            say(
                masked(f"{summary} For each finding, run: {self._command()}", self._notices.secrets)
            )
        if self._notifier:
            is_sweep = self._recording.sweep.name is not None
            opening = f"The {'sweep' if is_sweep else 'run'} {_ENDS.get(status, status)}. {summary}"
            fields = {"trials": trials, "sick": census.sick, "failed": census.failed}
            text = "\n".join([opening, *closing_lines])
            self._notifier.close(self._notice(text, event="outcome", status=status, **fields))

    def _command(self) -> str:
        destination, options = self._recording.destination, self._recording.options
        arguments = [destination.experiment_name or destination.experiment_id or ""]
        if "tracking_uri" in options.plain_uris:
            arguments += ["--tracking-uri", options.plain_uris["tracking_uri"]]
        return shell_command("diagnose", *arguments)

    def _notify(self, text: str, **fields: Any) -> None:
        if self._notifier:
            self._notifier.send(self._notice(text, **fields))

    def _notice(self, text: str, **fields: Any) -> dict[str, Any]:
        destination, sweep = self._recording.destination, self._recording.sweep.name
        experiment = destination.experiment_name or destination.experiment_id
        where = ", ".join(dict.fromkeys(filter(None, [experiment, sweep])))
        return {"text": f"{where}: {text}", **fields, "experiment": experiment, "sweep": sweep}
