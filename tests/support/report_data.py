"""Sweeps with known answers, written through the tracker or held in memory."""

import base64
import html
import itertools
import json
import re
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
from click.testing import CliRunner

from rl_tracking.cli import main
from rl_tracking.report.data._studies import studies_of
from rl_tracking.report.data._trials import History, Trial
from rl_tracking.tracking import checked_options
from tests.support.journals import send
from tests.support.sweeps import Recorded, finish, open_tracker, report, report_scores, trial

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


def write_seeds(store, experiment, sweep, finals, first_seed=0, **options):
    """A sweep whose trials score 0, and then `finals[env][lr][seed]`."""
    infos = {
        f"{env}{lr}s{seed}": ({"env": env, "lr": lr, "seed": seed}, final)
        for env, by_lr in finals.items()
        for lr, own in by_lr.items()
        for seed, final in enumerate(own, first_seed)
    }
    trials = [trial(name, config, searched=list(config)) for name, (config, _) in infos.items()]
    options |= {"experiment_name": experiment, "metric": "score", "keep_top_k": 0}
    checked = checked_options(tracking_uri=store, journal_dir="journals", offline=True, **options)
    tracker = Recorded(checked, trials[0], sweep, tags={})
    for info in trials:
        tracker.start_trial(info)
        report_scores(tracker, [0, infos[info.id][1]], info.id)
    finish(tracker)
    send("journals")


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


def grid(*seeds, **tags):
    return [
        scored({"lr": lr, "seed": seed}, [score], **tags)
        for lr, scores in enumerate(seeds, 1)
        for seed, score in enumerate(scores)
    ]


def sections(store, experiment, *arguments):
    """For each heading: its HTML, its table's rows, and the texts in and around its charts."""
    command = ["report", experiment, "--output", "page.html", "--tracking-uri", store, *arguments]
    outcome = CliRunner().invoke(main, command, catch_exceptions=False)
    assert outcome.exit_code == 0, outcome.output
    found = {}
    for section in Path("page.html").read_text("utf-8").split("<section")[1:]:
        rows = [re.findall(r"<td.*?>(.*?)</td>", row) for row in section.split("<tr")[2:]]
        charts = [base64.b64decode(data) for data in re.findall(r'base64,(.*?)"', section)]
        texts = [t.strip() for svg in charts for t in ElementTree.fromstring(svg).itertext()]
        around = re.findall(r"(?:<figcaption>|</i>)(.*?)</", section)
        texts += map(html.unescape, around)
        title = re.search("<h2>(.*)</h2>", section)[1]
        found[title] = section, [[html.unescape(c) for c in row] for row in rows if row], texts
    return found


def answers():
    """The texts under each question that the last page opens with."""
    top = Path("page.html").read_text("utf-8").partition("<h1>")[0]
    return [
        [html.unescape(text) for _, text in re.findall(r"<(p|pre)\b.*?>(.*?)</\1>", part)]
        for part in top.split('class="question"')[1:]
    ]
