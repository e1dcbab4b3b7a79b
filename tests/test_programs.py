"""What users run: each example, and the code on each page of the manual."""

import re
import runpy
import sys
from pathlib import Path

import pytest

import rl_tracking

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# test_install.py runs the quickstart, and the battery has a test of its own.
EXAMPLES = {path.stem for path in ROOT.glob("examples/*.py")} - {"quickstart", "battery"}
OUTCOMES = {
    "action_distributions": r"entropy\n +-\d+ ",
    "evaluate_checkpoints": r"It is version 1 of cartpole",
    "export_to_onnx": r"models:/pendulum-onnx/1[\s\S]+scored -\d+[\s\S]+alone scored -\d+",
    "fine_tuning": r"lr=0.001, from models:/pole/1: returns \[\d[\s\S]+Staging",
    "flappy_bird": r"Staging[\s\S]+passes [\d.]+ pipes",
    "per_agent_rewards": r"all agents, summed +-?\d+\.\d",
    "report": r"ci_high +seeds\n.*\d",
    "reward_shaping": r"shaped return\n +-\d+\.\d +-?\d",
    "tic_tac_toe": r"of them distinct[\s\S]+against random[\s\S]+opens on square \d",
}


def code_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.S | re.M))


@pytest.fixture
def run(ray_session, capsys, caplog, monkeypatch):
    """In this process, since starting Ray and importing torch take longer than most programs."""

    def run_program(path, *arguments):
        monkeypatch.setattr(sys, "argv", [str(path), *arguments])
        runpy.run_path(str(path), run_name="__main__")
        printed = capsys.readouterr()
        for trouble in ("failed, and training goes on", "has no verdict", "may not be your task"):
            assert trouble not in printed.out + printed.err + caplog.text
        return printed.out

    return run_program


@pytest.mark.slow
@pytest.mark.parametrize("example", sorted(EXAMPLES))
def test_example(run, example):
    assert re.search(OUTCOMES[example], run(ROOT / "examples" / f"{example}.py", "--quick"))


@pytest.mark.slow
def test_the_battery_earns_what_the_closing_line_says(run):
    printed = run(ROOT / "examples/battery.py", "--quick")
    said, low, high, earned = map(float, re.findall(r"-?\d+\.\d+", printed)[-4:])
    assert abs(said - earned) <= high - low < 2  # Twice the margin: 95% would fail at times.


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if code_of(page)], ids=lambda p: p.stem)
def test_code_in_the_manual(run, page):
    Path("page.py").write_text(code_of(page))
    run("page.py")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]


def test_each_public_name_exists_and_is_in_the_reference():
    reference = (ROOT / "docs/reference.md").read_text()
    for name in rl_tracking.__all__:
        assert getattr(rl_tracking, name).__name__ == name
        assert f"`{name}" in reference
