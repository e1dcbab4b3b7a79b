"""The gate under a team's terms, the file that holds them, and the pages that show the result."""

import html
import json
import re
from pathlib import Path

import pytest
from click.testing import CliRunner

from rl_tracking import CheckpointError, list_models, log_model, promote, stage_history
from rl_tracking.cli import main
from rl_tracking.cli._terms import read_terms
from rl_tracking.report import render_page
from rl_tracking.store import connect
from tests.support.journals import send
from tests.support.roads import DENTS, Road, crawl, race
from tests.support.sweeps import finish, open_tracker, report_scores, runs, warnings

pytestmark = pytest.mark.usefixtures("local_worker")
LIMIT = {"require": {"dents": "<= 1"}, "info_keys": DENTS}
TERMS = """\
env: tests.support.roads:Road
baselines:
  rule: tests.support.roads:crawl
scenarios:
  calm:
  storm: {wind: 1e-1}
aggregate: worst
require:
  dents: <= 1
info_keys: {dents: sum}
episode_metrics: {steps: "tests.support.roads:steps"}
"""


@pytest.fixture
def register(players, store, tmp_path):
    def add(*speeds, **options):
        for speed in speeds:
            checkpoint = players.stubborn(tmp_path / "scratch", speed)
            log_model(checkpoint, registered_model_name="road", tracking_uri=store, **options)

    return add


@pytest.fixture
def gate(store):
    def hold(version, **options):
        options = {"env": Road, "seed": 0, "episodes": 20} | options
        return promote("road", "Production", version=version, tracking_uri=store, **options)

    return hold


@pytest.fixture
def run(store):
    return lambda *words: CliRunner().invoke(main, [*words, "--tracking-uri", store])


def holders(store):
    return list(stage_history("road", tracking_uri=store).version)


@pytest.mark.slow
def test_a_higher_return_does_not_pass_a_limit_nor_a_lower_one_a_baseline(register, gate, store):
    register(1, 5, 2, 0)
    assert gate(4, baselines={"rule": crawl}).verdict == "baseline not beaten"
    assert gate(1, baselines={"rule": crawl}).verdict == "baseline not beaten"  # A tie
    assert gate(1, **LIMIT).verdict == "promoted"
    assert gate(2, **LIMIT).verdict == "limit broken"
    assert gate(3, baselines={"rule": race}, **LIMIT).verdict == "baseline not beaten"
    assert gate(3, baselines={"old": "models:/road/1", "rule": crawl}, bounds=(-9, 9)).verdict == (
        "baseline not beaten"  # Twenty episodes cannot show that within such bounds.
    )
    assert gate(3, baselines={"old": "models:/road/1", "rule": crawl}, **LIMIT)
    assert holders(store) == [1, 3]
    with pytest.raises(CheckpointError, match="'rule' could not play, so no stage moved"):
        gate(2, baselines={"rule": lambda _: None})


@pytest.mark.slow
def test_a_holder_that_breaks_a_limit_fails_its_check_and_need_not_be_beaten(register, gate, store):
    register(5, 1)
    promote("road", "Production", version=1, tracking_uri=store)
    assert gate(2).verdict == "worse"
    assert gate(1, dry_run=True, **LIMIT).verdict == "limit broken"
    assert "Version 1 breaks a limit" in str(gate(2, **LIMIT))
    assert gate(2, **LIMIT).verdict == "unchanged" and holders(store) == [1, 2]


def test_a_version_that_broke_a_limit_is_not_promoted_without_a_word(register, gate, run, caplog):
    register(5)
    assert not gate(1, **LIMIT)
    assert run("promote", "road", "Production", "--version", "1").exit_code == 0
    assert "dents <= 1 is broken" in warnings(caplog)[-1] and "broken" in run("list", "road").stdout


def test_a_rare_crash_does_not_slip_through_a_short_gate(register, gate):
    register(3)
    promotion = gate(1, env_config={"risk": 0.02}, **LIMIT)
    assert not promotion and promotion.evidence["episodes"] == 200


def test_a_dry_run_prints_the_verdict_as_json_and_writes_nothing(register, run, client):
    register(2, 5)
    Path("ship.yaml").write_text(TERMS)

    def check(version, *more):
        words = "promote", "road", "Production", "--version", version, "--terms", "ship.yaml"
        result = run(*words, "--dry-run", "--json", *more)
        return result.exit_code, json.loads(result.stdout, parse_constant=pytest.fail)

    def stored():
        return [(v.tags, v.description, v.aliases) for v in client.search_model_versions()]

    before, (code, passed) = stored(), check("1")
    evidence = passed["evidence"]
    assert (code, passed["verdict"], passed["dry_run"]) == (0, "promoted", True)
    calm, storm = (evidence["scenarios"][name]["mean"] for name in ("calm", "storm"))
    assert calm - storm == pytest.approx(0.8) and evidence["challenger_mean"] == storm
    assert evidence["baselines"]["rule"]["advantage"]["mean"] == pytest.approx(3.2 - 1.8)
    code, failed = check("1", "--require", "dents >= 3", "--scenario", 'gale={"wind": 1}')
    assert (code, failed["verdict"], len(failed["evidence"]["limits"])) == (3, "limit broken", 6)
    assert stored() == before


@pytest.mark.slow
def test_evaluate_reads_the_same_file(register, run, store):
    register(2, 5)
    Path("ship.yaml").write_text(TERMS + "budget: 400\nmargin: 1\n")
    result = run("evaluate", "models:/road/2", "--terms", "ship.yaml", "--episodes", "10")
    assert result.exit_code == 3 and "broken: 4" in result.stdout
    result = run("evaluate", "models:/road", "--terms", "ship.yaml", "--promote", "Production")
    assert result.exit_code == 0 and holders(store) == [1]


def test_options_stand_in_for_the_file(register, run):
    register(2)
    words = [
        *("evaluate", "models:/road", "--json", "--env", "tests.support.roads:Road"),
        *("--scenario", "calm={}", "--scenario", 'storm={"wind": 0.25}', "--aggregate", "worst"),
        *("--baseline", "rule=tests.support.roads:crawl", "--info-key", "dents=sum"),
        *("--episode-metric", "steps=tests.support.roads:steps"),
    ]
    own, rule = json.loads(run(*words).stdout)
    assert own["mean"] == own["scenarios/storm/mean"] and rule["diff"] == pytest.approx(1.5 - 2)
    assert (own["custom_metrics/steps_mean"], own["custom_metrics/dents_mean"]) == (2, 0)
    for wrong, fix in [("calm={}", "given twice"), ("gale", "as in"), ("gale={wind}", "as in")]:
        result = run(*words, "--scenario", wrong)
        assert result.exit_code == 2 and fix in result.stderr


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("requires:\n  dents: <= 1", "Unknown key 'requires'. Did you mean 'require'"),
        ("require:\ndents: <= 1", "Unknown key 'dents'. The usual keys"),
        ("require:\n", "require is empty"),
        ("require:\n  length: >= 100", "line 2 is no YAML .*'length: >= 100'. Put a limit in quo"),
        ("require:\n\tlength: '> 1'", "line 2 .*use plain spaces"),
        ("require:\n  dents: 2", r"require\['dents'\]=2 is not valid"),
        ("require: {a: <= 1}\nrequire: {b: <= 1}", "line 2 has 'require' a second time"),
        ("baselines: {rule: 'json:rule'}", r"baselines\['rule'\]='json:rule' cannot be imported"),
        ("baselines: {rule: !!python/name:os.getcwd ''}", "line 1 is no YAML"),
        ("scenarios:\n  icy: {toll:1}", "line 2 has 'toll:1'. Put a space"),
        ("margin: a lot", "margin='a lot' is not valid"),
        ("# nothing yet", "it has no keys"),
    ],
)
def test_a_mistake_in_the_file_names_its_place(run, text, message):
    Path("ship.yaml").write_text(text)
    result = run("promote", "road", "Production", "--terms", "ship.yaml")
    assert result.exit_code == 1 and re.search(f"ship.yaml: .*{message}", result.stderr)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_values_in_the_file_are_what_was_typed(encoding):
    text = "scenarios:\r\n  off: {rate: 1e-3, at: 08:30, day: 2024-01-02, no: no, n: 1_000}\r\n"
    Path("ship.yaml").write_bytes(f"{text}  2024: {{}}\r\nrequire: {{é: ≤ 2}}".encode(encoding))
    values = {"rate": 0.001, "at": "08:30", "day": "2024-01-02", "no": False, "n": 1000}
    scenarios = {"off": values, 2024: {}}
    assert read_terms(Path("ship.yaml")) == {"scenarios": scenarios, "require": {"é": "≤ 2"}}


def test_the_manuals_file_is_valid(monkeypatch):
    page = (Path(__file__).parents[2] / "docs/shipping.md").read_text()
    Path("ship.yaml").write_text(re.search(r"(?s)```yaml\n(.*?)```", page)[1])
    Path("shop.py").write_text("def fill_the_shelf(observation): ...")
    monkeypatch.syspath_prepend(Path.cwd())
    assert read_terms(Path("ship.yaml"))["require"] == {"stockouts": "<= 3"}


def test_the_page_and_the_report_show_the_latest_result(register, gate, store, client):
    tracker = open_tracker(store, keep_top_k=0)
    report_scores(tracker, [1, 2])
    finish(tracker)
    send(Path("journals"))
    run_id = runs(client)[0].info.run_id
    register(2, run_id=run_id)
    name = "<b>|$x$"
    client.update_model_version(
        "road", "1", client.get_model_version("road", "1").description + "!"
    )
    gate(1, scenarios={"first": {}}, dry_run=False)
    gate(1, scenarios={"calm": {}, name: {"wind": 0.1}}, baselines={name: race}, **LIMIT)
    card = client.get_model_version("road", "1").description
    assert card.count("Fit to ship?") == 1 and card.endswith("!") and "<b>" not in card
    assert [row.count(" | ") for row in card.splitlines() if row.startswith("| ")] == 4 * [3]
    (path,) = re.findall(r"get-artifact\?path=(\S+)&run_uuid", card)
    assert Path(client.download_artifacts(run_id, path, ".")).read_bytes().startswith(b"\x89PNG")
    page = render_page(connect(store, None), "toy")
    section = page.partition("<h2>Is version 1 fit to ship?")[2].partition("</section>")[0]
    assert f"It loses to the baseline {html.escape(name)}" in section and name not in page
    assert section.count("met: 0 (at most") == 2 and "<img" in section


def test_a_version_keeps_more_scenarios_than_a_tag_holds(register, gate, store, client):
    register(2)
    scenarios = {f"{'long ' * 20}{number}": {"wind": number / 100} for number in range(40)}
    assert gate(1, scenarios=scenarios, episodes=10)
    (kept,) = list_models("road", tracking_uri=store).measurements[0]
    version = client.get_model_version("road", "1")
    assert list(kept["scenarios"]) == list(scenarios)
    assert max(map(len, [version.description, *version.tags.values()])) <= 5000
