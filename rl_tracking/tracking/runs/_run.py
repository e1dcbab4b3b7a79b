"""One trial's run: its params, tags, metrics and files."""

import json
import math
import shutil
import time
from collections.abc import Mapping
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from rl_tracking.delivery import Annotate, End, Log
from rl_tracking.registry import MOST_MODEL_PARAMS
from rl_tracking.results import (
    GRID_SCORE,
    PlainConfig,
    Result,
    as_number,
    env_steps,
    has_win_rates,
    is_searched,
    is_seed,
    param_text,
    safe_key,
    select_params,
)
from rl_tracking.rllib import RERUN_TAG
from rl_tracking.scores import GAME_TAG, Measurement, Objective, Tag, Task, beats
from rl_tracking.store import CONFIG_FILE, FOLDER_TAG, folder_key
from rl_tracking.tracking._recording import Recording
from rl_tracking.tracking._state import TrialState
from rl_tracking.tracking._trial import (
    LONGEST_TAG,
    CheckpointRef,
    Counters,
    TrialInfo,
    iteration_of,
)
from rl_tracking.tracking.checkpoints._pairing import Pairing
from rl_tracking.tracking.runs._recipe import recipe_tags
from rl_tracking.tracking.runs._texts import (
    ERROR,
    SETTINGS,
    configuration_of,
    error_summary,
    run_name,
    trial_settings,
    trial_title,
)
from rl_tracking.utils.files import Files, links_to_parents
from rl_tracking.utils.secrets import (
    Clues,
    environment_secrets,
    fingerprint,
    is_distinctive,
    masked,
)
from rl_tracking.utils.text import root_cause, storable, with_cause, without_colours

# A score this near a point of the grid, as a share of the spacing, stands for it. No round step is
# as near.
_SLACK = 0.237
_MOST_POINTS_A_SCORE = 50
_FIRST_HISTOGRAMS_S = 300  # Each sending draws a picture, which takes CPU from training.


def spacing_for(first_scored: int, first_logged: int) -> int:
    """The first score's step, cut to one digit. Runs that begin a few steps apart get the same."""
    step = max(1, min(first_scored, 10 * max(first_logged, 1))) * 1.05
    unit: int = 10 ** int(math.log10(step))
    return int(step // unit) * unit


def grid_points(
    earlier: tuple[int, float] | None, step: int, score: float, spacing: int
) -> list[tuple[int, float]]:
    """The points that a new score adds, on the line from the earlier one."""
    slack = _SLACK * spacing
    before, value = earlier or (step, score)
    after = before + slack if earlier else step - slack
    while step - after > _MOST_POINTS_A_SCORE * spacing:
        spacing *= 10
    points = []
    for index in range(int(after // spacing) + 1, int((step + slack) // spacing) + 1):
        share = min(1, (index * spacing - before) / (step - before)) if step > before else 1
        points.append((index * spacing, (1 - share) * value + share * score))
    return points


def _as_the_original(params: Mapping[str, Any], original: Mapping[str, str]) -> dict[str, Any]:
    """A rerun's params. A loop, an import or another release may have spelled the original's."""
    alike = {
        name: value for name, value in params.items() if param_text(value) == original.get(name)
    }
    seeds = {name: value for name, value in params.items() if is_seed(name)}
    return alike | {name: text for name, text in original.items() if name not in alike} | seeds


class TrialRun:
    """The events of one trial's run, while it is open."""

    def __init__(
        self, info: TrialInfo, state: TrialState, recording: Recording, pairing: Pairing
    ) -> None:
        self.state = state
        self.pairing = pairing
        self.task = Task("")  # Until `aim` gives it one
        self.secrets: set[str] = set()
        self._recording = recording
        self._began = time.monotonic()
        self._histograms_due = self._began + _FIRST_HISTOGRAMS_S
        self.is_repeating = False
        self.traceback = self.cause = ""  # Of its last failure
        self._runner_error = ""
        self._before_change: dict[str, Any] = {}
        self._identity = {"trial_id": info.id, "algorithm": storable(info.algorithm)}
        self._identity |= info.lineage_tags
        self._objective_tags: dict[str, str] = {}
        self._config = self.restart(info)

    def text(self, text: str) -> str:
        return masked(storable(text), self.secrets)

    def restart(self, info: TrialInfo) -> dict[str, Any]:
        """Take the config of a start, which a scheduler may have changed. Returns it as data."""
        config = info.plain(info.settings)
        self.info = info
        # The text of an object may hide a secret that it holds.
        in_objects = info.plain({"env": info.config.get("env_config")}, in_full=True).secrets
        self.secrets |= {*config.secrets, *in_objects, *info.secrets}
        # A plain word is no secret wherever it stands, so it is found by its key.
        has_words = not all(map(is_distinctive, config.secrets))
        keys = {*info.secret_keys, *(config.secret_keys if has_words else ())}
        self._clues = vars(Clues.of(keys, self.secrets))
        self._distinctive = list(filter(is_distinctive, self.secrets))
        variables = environment_secrets(keys)
        in_config = filter(is_distinctive, config.secrets)
        self.fingerprints = [fingerprint(each, variables.get(each, "")) for each in in_config]
        if info.env:
            self._identity[Tag.ENV] = self.text(info.env)
        state = self.state
        # A value that went back to its default must stay among the params, to be seen changing.
        kept = [*info.searched, *state.params]
        params = select_params(config.data, PlainConfig(info.defaults).data, kept)
        if info.original:
            params = _as_the_original(params, info.original.params)
        if state.step >= 0:
            self.is_repeating = True
            for name, value in params.items():
                if param_text(value) != param_text(state.params.get(name)):
                    self._before_change.setdefault(name, state.params.get(name))
        self._searched = [name for name in params if is_searched(name, info.searched)]
        state.params = params
        shown = islice(params.items(), MOST_MODEL_PARAMS)
        self._model_params = {name: param_text(value)[:500] for name, value in shown}
        return config.data

    def take_names(self) -> None:
        """Name the run and its configuration, by the values that the trial begins with."""
        state, info, searched = self.state, self.info, self.searched_values()
        state.name = run_name(self.text(info.name))
        title = trial_title(searched, info.id) if searched and not info.is_named else state.name
        state.title = state.title or run_name(title)
        algorithm = self._identity["algorithm"]
        if info.original:
            state.configuration = info.original.configuration
        state.configuration = state.configuration or configuration_of(
            algorithm, state.params, searched
        )

    def announce(self, tags: Mapping[str, str], files: Files, *, with_params: bool) -> None:
        state, info = self.state, self.info
        settings = self.searched_values() or {k: v for k, v in state.params.items() if k != "env"}
        tags = {**tags, **self._identity, "trial_name": state.name}
        tags["configuration"] = state.configuration
        tags[SETTINGS] = trial_settings(tags["algorithm"], info.env_id, settings)
        if info.folder:
            tags[FOLDER_TAG] = folder_key(info.folder)
        if self._config.get("seed") is not None:
            tags["seed"] = param_text(self._config["seed"])
        tags["searched_params"] = json.dumps(self._searched[:100])[:LONGEST_TAG]
        if info.original:
            tags[RERUN_TAG] = info.original.run_id
        if info.is_rllib and self._recording.is_live:
            with self._recording.notices.guard("recording how to train a run again"):
                recipe = recipe_tags(info, self._recording.options)
                tags |= {tag: text for tag, text in recipe.items() if self.text(text) == text}
        self._recording.append(Annotate(self.state.run, tags))
        if with_params:
            self.log_params()
        self.add_files({CONFIG_FILE: json.dumps(self._config, indent=2).encode(), **files})
        self._config = {}

    def aim(self, mode: str, task: Task) -> None:
        """Set what the trial's scores measure, and tag the run if that is news."""
        self.task = task
        tags = Objective("", mode, task).to_tags()
        if tags != self._objective_tags:
            self._objective_tags = tags
            self._recording.append(Annotate(self.state.run, tags))

    def searched_values(self) -> dict[str, Any]:
        return {name: self.state.params[name] for name in self._searched}

    def log_params(self) -> None:
        params = {name: param_text(value) for name, value in self.state.params.items()}
        self._recording.append(Annotate(self.state.run, params=params))

    def copied(self, donor: TrialState, donor_id: str, counters: Counters) -> None:
        """Note that PBT gave this trial the weights that `donor` had at `counters`."""
        state = self.state
        own_step = state.own_step(counters)
        state.offset = max(state.step, 0) - own_step
        state.exploits += 1
        state.opponents, state.era = dict(donor.opponents), donor.era
        self.is_repeating = False
        record = {
            "step": max(state.step, 0),
            "donor": donor_id,
            "donor_name": donor.name,
            "donor_iteration": counters.iteration,
            "donor_step": own_step,
            "changes": {
                name: [old, state.params.get(name)] for name, old in self._before_change.items()
            },
        }
        if len(json.dumps(record)) > LONGEST_TAG:
            del record["changes"]
        tags = {
            "pbt_donor": donor_id,
            "pbt_exploits": str(state.exploits),
            f"pbt_exploit_at_{record['step']}": json.dumps(record),
        }
        self._recording.append(Annotate(state.run, tags))

    def log(self, result: Result, metrics: dict[str, float], time_ms: int) -> int:
        """Log a result's metrics, and return by how many steps the trial's curve grew."""
        state = self.state
        step = state.own_step(Counters.of(result)) + state.offset
        # MLflow cannot replace a point, so what a retry repeats is left out.
        self.is_repeating = self.is_repeating and step <= state.step
        if self.is_repeating:
            return 0
        self._begin_series_of_changed_params(time_ms)
        for name in state.mutated:
            value = as_number(state.params.get(name))
            if value is not None:
                metrics.setdefault(safe_key(f"config/{name}"), value)
        names = "\n".join(metrics) if self._distinctive else ""
        if any(secret in names for secret in self._distinctive):
            metrics = {
                safe_key(masked(name, self._distinctive)): value for name, value in metrics.items()
            }
        self._recording.append(Log(state.run, time_ms, step, metrics))
        grown, state.step = step - max(state.step, 0), step
        if state.first_step < 0:
            state.first_step = step
        return max(grown, 0)

    def note_score(self, score: Measurement) -> Measurement:
        """Note a score, and return the trial's best."""
        best, score = self.state.best, replace(score, excess=None)  # Its curve ignores limits.
        if best and not beats(score, best):
            return best
        if score.era > (best.era if best else 0):  # After a restore, the sender must know too.
            self._recording.append(Annotate(self.state.run, {Tag.ERA: str(score.era)}))
        self.state.best = score
        return score

    def log_on_grid(self, score: float, spacings: dict[str, int], time_ms: int) -> None:
        """Log the last result's score at steps that the seeds of its configuration share.

        MLflow's Group by averages points of equal step only.
        """
        state = self.state
        if self.is_repeating or (state.last_score and state.step <= state.last_score[0]):
            return
        if state.configuration not in spacings:
            spacings[state.configuration] = spacing_for(state.step, state.first_step)
        spacing = spacings[state.configuration]
        for step, value in grid_points(state.last_score, state.step, score, spacing):
            self._recording.append(Log(state.run, time_ms, step, {GRID_SCORE: value}))
        state.last_score = state.step, score

    def _begin_series_of_changed_params(self, time_ms: int) -> None:
        """Log a changed param as a metric, from its start, since MLflow cannot change a param."""
        state = self.state
        for name, old in self._before_change.items():
            if name not in state.mutated:
                state.mutated.append(name)
                value = as_number(old)
                if value is not None:
                    for step in sorted({state.first_step, state.step}):
                        point = {safe_key(f"config/{name}"): value}
                        self._recording.append(Log(state.run, time_ms, step, point))
        self._before_change.clear()

    def checkpoint_ref(self, result: Result) -> CheckpointRef:
        iteration = iteration_of(result)
        iteration = self.state.step if iteration is None else iteration
        tags = self._identity | {"training_iteration": str(iteration)}
        steps = env_steps(result)
        if steps is not None:
            tags["env_steps"] = str(steps)
        if has_win_rates(result):
            tags[GAME_TAG] = "two sides"
        return CheckpointRef(
            self.state.run, self.state.exploits, iteration, tags, self._model_params, self._clues
        )

    def add_histograms(self, series: Mapping[str, Any]) -> None:
        if self.is_repeating:
            return
        self._recording.writer.append_histograms(
            self.state.run, {"step": self.state.step, "series": series}
        )
        now = time.monotonic()
        if now >= self._histograms_due:
            # Ever less often, so that a week of training makes dozens of files, not thousands.
            self._histograms_due = now + max(_FIRST_HISTOGRAMS_S, (now - self._began) / 4)
            self._recording.writer.send_histograms(self.state.run)

    def add_files(self, files: Files) -> None:
        self._recording.upload_files(self.state.run, files, self.secrets)

    def add_folder(self, source: Path) -> None:
        def fill(folder: Path) -> None:
            shutil.copytree(
                source,
                folder,
                ignore=links_to_parents,
                copy_function=shutil.copyfile,
                dirs_exist_ok=True,
            )

        self._recording.upload(self.state.run, fill, self.secrets)

    def add_error(self, traceback: str) -> None:
        self.state.failures += 1
        self.traceback = self.text(without_colours(traceback)).strip()
        self._show_error()
        self.add_files({"error.txt": self.traceback.encode()})

    def note_runner_error(self, cause: str) -> None:
        """Note what a remote runner died of. That may arrive before its trial's error, or after."""
        self._runner_error = cause
        if self._has_lost_a_runner:
            self._show_error()

    @property
    def _has_lost_a_runner(self) -> bool:
        """RLlib logs a remote runner's error and has it exit, so the trial sees only the exit."""
        return "Worker exits with an exit code 1" in root_cause(self.traceback)

    def _show_error(self) -> None:
        traceback = self.traceback
        if self._runner_error and self._has_lost_a_runner:
            traceback = with_cause(traceback, self._runner_error)
        self.cause = root_cause(traceback)
        excerpt = traceback[-LONGEST_TAG:]
        if root_cause(excerpt) != self.cause:  # What followed has pushed it out.
            excerpt = self.cause[:LONGEST_TAG]
        tags = {"failures": str(self.state.failures), "error": excerpt}
        self._recording.append(Annotate(self.state.run, tags | {ERROR: error_summary(self.cause)}))

    def end(self, status: str, time_ms: int) -> None:
        self._recording.append(End(self.state.run, time_ms, status))
        self.pairing.end()
        self._recording.writer.send_histograms(self.state.run)
