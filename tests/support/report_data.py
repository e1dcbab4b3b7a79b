"""Sweeps with known answers, written through the tracker or held in memory."""

import itertools
import json

import numpy as np

from rl_tracking.report.data._studies import studies_of
from rl_tracking.report.data._trials import History, Trial
from tests.support.journals import send
from tests.support.sweeps import finish, open_tracker, report, trial

HOSTILE = "<img src=x onerror=alert(1)> $\\frac{ *a* b_c_ & :+1: @me 雪"
_numbers = itertools.count()


def _result(iteration, score, seed=0, **more):
    steps = 1000 * iteration + seed  # Seeds report a few steps apart, as RLlib's do.
    counters = {"training_iteration": iteration, "num_env_steps_sampled_lifetime": steps}
    return {"score": score, **counters, **more}


def _multi_agent(iteration):
    agents = {"red": {"return_mean": iteration}, "_blue $x": {"return_mean": 10 * iteration}}
    shaping = {"raw_reward_mean": 1 / iteration, "shaped_reward_mean": 2 + 1 / iteration}
    histograms = {
        "env_runners/actions/move": {"labels": ["0", "1", "2"], "counts": [5, iteration, 1]},
        "env_runners/actions/throttle": {"edges": [-1, 0, 0.5, 1], "counts": [4, 2, iteration]},
    }
    return {
        "env_runners": {"agents": agents},
        "learners": {"__all_modules__": {"shaping": shaping}},
        "rl_tracking": {"action_histograms": histograms},
    }


def write_grid(store, journals, videos=()):
    """Two settings, three seeds. At iteration i, seed s scores `rate * i + s`. One trial fails."""
    infos = [
        trial(
            f"r{rate}s{seed}",
            {"env": "Maze-v0", "rate": rate, "seed": seed, "note": HOSTILE if rate == 10 else "b"},
            searched=["rate", "note", "seed"],
        )
        for rate in (1, 10)
        for seed in (0, 1, 2)
    ]
    options = {"experiment_name": "grid", "journal_dir": journals, "metric": "score"}
    tracker = open_tracker(store, infos[0], keep_top_k=2, **options)
    for info in infos:
        tracker.start_trial(info)
        rate, seed = info.config["rate"], info.config["seed"]
        for i in range(1, 5):
            more = _multi_agent(i) if info.id == "r10s2" else {}
            report(tracker, _result(i, rate * i + seed, seed, **more), info.id)
    tracker.start_trial(trial("broken", {"env": "Maze-v0", "rate": 5}, searched=["rate"]))
    tracker.run_of("broken").add_error(f"Traceback\nValueError: {HOSTILE}")
    tracker.end_trial("broken", "FAILED")
    tracker.add_videos("r10s2", videos)
    finish(tracker)
    send(journals, draw=True)


def write_population(store, journals):
    """b copies a at iteration 2, and c copies b at iteration 4, and ends best."""

    def member(name, rate):
        return trial(name, {"rate": rate}, searched=["rate"])

    options = {"experiment_name": "population", "journal_dir": journals, "keep_top_k": 0}
    tracker = open_tracker(store, member("a", 1), metric="score", **options)
    for name, score, copy in (("a", 1, None), ("b", 2, ("a", 2)), ("c", 3, ("b", 4))):
        tracker.start_trial(member(name, 1))
        for iteration in range(1, 7):
            previous = None
            if copy and iteration == copy[1] + 1:
                tracker.start_trial(member(name, score))
                previous = _result(copy[1], 0, trial_id=copy[0])
            report(tracker, _result(iteration, score * iteration), name, previous=previous)
    finish(tracker)
    send(journals, draw=True)


def scored(params, scores, *, every=100, status="FINISHED", sweep=None, searched=(), **tags):
    """A trial in memory, with a score after each `every` env steps. By default its own sweep."""
    name = f"t{next(_numbers)}"
    tags = {"algorithm": "PPO", "searched_params": json.dumps(list(searched))} | tags
    tags["mlflow.parentRunId"] = sweep or name
    latest = {"training_iteration": len(scores), "num_env_steps_sampled_lifetime": 1}
    texts = {key: str(value) for key, value in params.items()}
    steps = every * np.arange(1.0, len(scores) + 1)
    run = Trial(name, name, status, texts, tags, latest, "score")
    return run, History(steps, np.array(scores, float))


def studies_from(*pairs, **options):
    """The studies of what `scored` gave."""
    scores = {run.run_id: history for run, history in pairs if len(history.steps)}
    return studies_of([run for run, _ in pairs], scores, **options)
