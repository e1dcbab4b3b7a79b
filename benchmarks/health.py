"""How many planted faults the health rules name, and how many healthy runs they speak of.

It replays the runs that record_health.py has recorded. A run is sick if it has a planted fact, or a
planted symptom and a last return below its env's bar. It is healthy if it reaches the bar. A third
of them repeat every second case with another seed, and were kept aside until the rules were fixed.
"""

import argparse
import gzip
import json
from pathlib import Path
from statistics import fmean

from rl_tracking.health import Checkup, History, Settings

FACTS = ("not_finite", "lost_runners", "memory_growth")
# A return that clearly beats chance. Chance has 22, -1,230, -500, -200, -40, -5, 0.2 and 0.
BARS = {
    "CartPole-v1": 40,
    "Pendulum-v1": -800,
    "Acrobot-v1": -350,
    "MountainCar-v0": -190,
    "Reach": -22,
    "Shop": 1,
    "Corridor": 0.8,
    "RockPaperScissors": 0,
}


def recorded():
    for file in sorted(Path(__file__).with_name("health_runs").glob("*.json.gz")):
        if file.stat().st_size:  # An empty one is being recorded.
            yield json.loads(gzip.decompress(file.read_bytes()))


def is_aside(run):
    return ", aside" in run["name"]


def last_return(run):
    """The mean of the last fifth, in the env's own units. Of two modules, it is the worse one's."""
    keys = (
        ["episodes"]
        if run["env"] == "RockPaperScissors"
        else ["modules/p0", "modules/p1", "episodes"]
    )
    rows = [metrics for _, step, metrics in run["rows"] if step is not None]
    keys = [f"env_runners/{key}/return_mean" for key in keys]
    curves = [curve for key in keys if (curve := [row[key] for row in rows if key in row])]
    means = [
        fmean(curve[-max(1, len(curve) // 5) :]) / run["reward_factor"] for curve in curves[:2]
    ]
    return min(means, default=float("nan"))


def learned(run):
    return last_return(run) >= BARS[run["env"]]


def examined(run, results=None):
    """The kinds that the rules say at any time, and those that stay, if it ends after `results`."""
    checkup, said = Checkup(History(), Settings(run["params"])), set()
    for seconds, step, metrics in run["rows"]:
        if step is None:
            checkup.read_load(seconds, metrics)
        elif checkup.history.results == results:
            break
        else:
            checkup.read_result(step, metrics | {"num_env_steps_sampled_lifetime": step})
        said |= {finding.kind for finding in checkup.findings}
    checkup.read_clues(run.get("clues", {}))
    checkup.read_error(run["error"] or "")
    checkup.conclude()
    return said | {finding.kind for finding in checkup.findings}, checkup.findings


def sorted_out(runs):
    """The sick runs, the healthy ones, and those that failed to learn with no fault planted."""
    sick = [r for r in runs if r["fault"] in FACTS or (r["fault"] and not learned(r))]
    healthy = [r for r in runs if r["fault"] not in FACTS and learned(r)]
    return sick, healthy, [r for r in runs if not (r["fault"] or learned(r))]


def report(title, runs, *, in_full):
    sick, healthy, others = sorted_out(runs)
    kinds = {run["name"]: examined(run)[0] for run in runs}
    missed = [run for run in sick if run["fault"] not in kinds[run["name"]]]
    alarmed = [run for run in healthy if kinds[run["name"]]]
    extra = [run for run in sick if kinds[run["name"]] - {run["fault"], "collapse"}]
    print(
        f"{title}: {len(sick) - len(missed)} of {len(sick)} faults named "
        f"({1 - len(missed) / len(sick):.0%}), {len(extra)} with another cause too; findings on "
        f"{len(alarmed)} of {len(healthy)} healthy runs ({len(alarmed) / len(healthy):.0%})"
    )
    halves = [
        r for r in healthy if examined(r, sum(row[1] is not None for row in r["rows"]) // 2)[0]
    ]
    print(f"  Stopped half way, {len(halves)} healthy runs have a finding.")
    lists = {"Missed": missed, "False alarm": alarmed, "Also": extra, "Half way": halves}
    for label, listed in (lists | {"Left out, since it did not learn": others}).items():
        for run in listed:
            said = ", ".join(sorted(kinds[run["name"]]))
            print(f"  {label}: {run['name']}, return {last_return(run):.3g}. {said}")
    for run in runs if in_full else ():
        for finding in examined(run)[1]:
            print(f"  {run['name']}: {finding.kind} at {finding.step}: {finding.message}")


def report_advice(runs):
    by_name = {run["name"]: run for run in runs}
    print("Following the advice:")
    for cured in sorted(
        (r for r in runs if r["cures"]), key=lambda r: by_name[r["cures"]]["fault"]
    ):
        sick = by_name[cured["cures"]]
        outcome = (
            "was not sick" if learned(sick) else "learns" if learned(cured) else "DOES NOT LEARN"
        )
        returns = f"{last_return(sick):.3g} -> {last_return(cured):.3g}"
        print(f"  {sick['fault']}, {sick['name']}: {returns}, {outcome}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--writing", action="store_true", help="leave the third that is aside unseen"
    )
    parser.add_argument("--messages", action="store_true", help="show each finding")
    arguments, runs = parser.parse_args(), list(recorded())
    report("Used for the rules", [r for r in runs if not is_aside(r)], in_full=arguments.messages)
    if not arguments.writing:
        report("Kept aside", [r for r in runs if is_aside(r)], in_full=arguments.messages)
    report_advice(runs)
