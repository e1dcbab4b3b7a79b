"""rl-tracking list fits 100 columns, and keeps what tells versions apart."""

import json
from pathlib import Path

import pytest
from click.testing import CliRunner
from rich.cells import cell_len

from rl_tracking import promote
from rl_tracking.cli import main
from rl_tracking.scores import MATCH_SCORE, Evidence, Measurement, Tag
from tests.support.journals import send
from tests.support.sweeps import runs, trial, write_sweep

STAGE = "a_stage_for_the_customers_in_the_north_" * 2


@pytest.fixture
def listed(store):
    def run(*arguments):
        command = ["list", *arguments, "--tracking-uri", store]
        text = CliRunner().invoke(main, command, catch_exceptions=False).output
        if "--json" not in arguments:
            assert max(map(cell_len, text.splitlines())) <= 100, text
        return text

    return run


def add_playoff(client, number, **record):
    record = {
        **{"mean": -123456.7, "ci_low": -123999.1, "ci_high": -123000.2, "episodes": 4000},
        **{"metric": "return", "mode": "max", "task": None, "opponents": "", "actions": "greedy"},
        **{"source": "playoff", "id": "p", "time_ms": 1, "place": 1, "run_id": ""},
        "env": "Maze in the worst of the scenarios " + ", ".join(f"storm-{n}" for n in range(8)),
        "playoff_of": client.get_model_version("toy", number).tags[Tag.RANKING],
        **record,
    }
    evidence = Evidence.from_tags({}).with_more([Measurement.from_record(json.dumps(record))])
    for tag, text in evidence.played_tags().items():
        client.set_model_version_tag("toy", number, tag, text)


def test_a_plain_model_has_one_line_for_each_version_with_its_runs_name(store, client, listed):
    send(write_sweep(store, [9, 100]).folder)
    client.update_run(runs(client)[0].info.run_id, name="lr=0.05 #1")
    header, best, other, note = listed("toy").splitlines()
    assert header.split()[:3] == ["version", "stage", "score"]
    assert best.split()[:3] == ["2", "Staging", "100"] and other.split()[:2] == ["1", "9"]
    assert best.split()[-3:] == ["lr=0.05", "#1", "2"]
    assert "(higher is better)" in note


def test_long_names_limits_scenarios_games_and_tasks_fit(store, client, listed):
    for wind in (1, 2):
        first = trial(config={"env": "Maze", "env_config": {"wind": wind}})
        send(write_sweep(store, [wind, 10 * wind], first=first).folder)
    for run in runs(client):
        client.update_run(run.info.run_id, name="学習率=0.001 " * 20 + "#17")
    limit = {"metric": "violations", "condition": "<= 2", "scenario": "storm-1"}
    limit |= {"verdict": "undecided", "mean": 1.9, "at_worst": 2.1}
    add_playoff(client, "2", limits=[limit])
    add_playoff(client, "4", metric=MATCH_SCORE, id="q", mean=0.75, ci_low=0.7, ci_high=0.8)
    Path("foreign").mkdir()
    client.create_model_version("toy", str(Path("foreign").absolute()))
    for stage in ("Production", STAGE):
        promote("toy", stage, version=2, tracking_uri=store)

    text = listed("toy")
    words = " ".join(text.split())
    (row,) = (line for line in text.splitlines() if line.split()[:1] == ["2"])
    for cell in ("Production", "-123457", "[-123999, -123000]", "4000", "playoff", "undecided"):
        assert cell in row
    assert "#17" in text and "storm-7" in text and f"playoff: {MATCH_SCORE}" in text
    assert "do not compare with the first table, since their env_config" in words
    assert "These have no score" in text and "violations <= 2 is undecided" in words
    assert "promote" in listed("toy", "--history") and "production" in listed()

    rows = {row["version"]: row for row in json.loads(listed("toy", "--json"))}
    assert len(rows) == 5 and STAGE in rows[2]["aliases"]
    assert (rows[2]["headline"], rows[2]["score"]) == (-123456.7, 10)
