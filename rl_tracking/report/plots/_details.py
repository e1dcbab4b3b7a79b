"""Curves and pictures of a study's best configuration."""

import re
from collections.abc import Iterable

from matplotlib.figure import Figure

from rl_tracking.report.data._ancestry import Stretch, exploits_of, lineage
from rl_tracking.report.data._pooling import Band, pool
from rl_tracking.report.data._studies import Study
from rl_tracking.report.data._trials import Trial, read_histories
from rl_tracking.report.plots import _pictures as pictures
from rl_tracking.results import AGENTS, MODULES, RETURN, Metric
from rl_tracking.store import Client
from rl_tracking.utils.drawing import COLOURS

_SHAPING = re.compile(r"(.+/shaping/(?:(.+)/)?)raw_(reward|return)_mean")

Groups = dict[str, dict[str, Band]]  # For each panel, its curves by name


def _bands(client: Client, study: Study, keys: dict[str, str]) -> dict[str, Band]:
    best, bands = study.ranked[0], {}
    for name, key in keys.items():
        if seeds := best.by_seed(read_histories(client, best.trials, key)):
            bands[name] = pool(seeds)
    return bands


def _return_keys(keys: Iterable[str], namespace: str, phase: str) -> dict[str, str]:
    """The key of each agent's or module's return. Imported trials have only RLlib's own."""
    found: dict[str, str] = {}
    for key in sorted(keys, key=lambda key: (not key.endswith("/return_mean"), key)):  # Ours first
        metric = Metric.logged(key)
        if (metric.namespace, metric.name, metric.phase) == (namespace, RETURN, phase):
            found.setdefault(metric.part, key)
    return found


def agent_curves(client: Client, study: Study) -> Groups:
    latest = {key: value for t in study.ranked[0].trials for key, value in t.latest.items()}
    groups = {}
    for phase, prefix in (("Training", ""), ("Evaluation", "evaluation/")):
        found = {
            "agent": _return_keys(latest, AGENTS, prefix),
            "module": _return_keys(latest, MODULES, prefix),
        }
        if len(found["agent"]) > 1 and len(found["module"]) in (1, len(found["agent"])):
            del found["module"]  # It would repeat the agents, or their mean.
        for kind, keys in found.items():
            if len(keys) > 1 or (keys and not {"default_agent", "default_policy"} & keys.keys()):
                heading = f"{phase} return by {kind}"
                if len(keys) > len(COLOURS):
                    heading += f" (best and worst of {len(keys)})"
                    order, half = sorted(keys, key=lambda n: -latest[keys[n]]), len(COLOURS) // 2
                    keys = {name: keys[name] for name in order[:half] + order[-half:]}
                keys = {pictures.named(kind, name): key for name, key in keys.items()}
                if bands := _bands(client, study, keys):
                    groups[heading] = bands
    return groups


def reward_curves(client: Client, study: Study) -> Groups:
    groups = {}
    for key in sorted(study.ranked[0].trials[0].latest):
        if match := _SHAPING.fullmatch(key):
            folder, module, what = match.groups()
            keys = {"raw": key, "shaped": f"{folder}shaped_{what}_mean"}
            heading = "Reward per step" if what == "reward" else "Return"
            if bands := _bands(client, study, keys):
                groups[f"{heading}: {module}" if module else heading] = bands
    return groups


def population_of(study: Study) -> list[Trial]:
    """The best sweep in which trials copied each other, with its best trial first."""
    sweeps = {trial.sweep for trial in study.trials if exploits_of(trial)}
    best = next((trial for trial in study.scored if trial.sweep in sweeps), None)
    if best is None:
        return []
    return [best, *(t for t in study.trials if t.sweep == best.sweep and t is not best)]


def ancestry(study: Study) -> tuple[Figure, list[Stretch]] | None:
    population = population_of(study)
    if not population:
        return None
    ends = {run_id: history.steps[-1] for run_id, history in study.ranked[0].scores.items()}
    winner = lineage(population[0], population)
    return pictures.ancestry(population, ends, winner, study.step_unit), winner


def mutated_params(client: Client, study: Study) -> Groups:
    """The values that a scheduler gave the best trials over time."""
    trials = [trial for trial in study.scored if exploits_of(trial)][: pictures.MOST_CURVES]
    keys = sorted({key for trial in trials for key in trial.latest if key.startswith("config/")})
    groups = {}
    for key in keys[: pictures.MOST_PANELS]:
        histories = read_histories(client, trials, key)
        if bands := {t.id: pool([[histories[t.run_id]]]) for t in trials if t.run_id in histories}:
            groups[key.removeprefix("config/")] = bands
    return groups
