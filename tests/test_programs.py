"""What users run: each example, and the code on each page of the manual."""

import re
import runpy
import sys
from pathlib import Path

import pytest

import rl_tracking
from rl_tracking.evaluation import RayPool, using_pool
from rl_tracking.store import connect
from tests.support.journals import send
from tests.support.sweeps import warnings, write_sweep

ROOT = Path(__file__).parent.parent
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
# test_install.py runs the quickstart, and two need a whole playoff, in tests of their own.
EXAMPLES = {path.stem for path in ROOT.glob("examples/*.py")} - {
    "quickstart",
    "battery",
    "inventory",
}
OUTCOMES = {
    "action_distributions": r"entropy\n +-\d+ ",
    "evaluate_checkpoints": r"It is version 1 of cartpole",
    "export_to_onnx": r"models:/pendulum-onnx/1[\s\S]+scored -\d+[\s\S]+alone scored -\d+",
    "fine_tuning": r"lr=0.001, from models:/pole/1: returns \[\d[\s\S]+Staging",
    "flappy_bird": r"Staging[\s\S]+passes [\d.]+ pipes",
    "per_agent_rewards": r"all agents, summed +-?\d+\.\d",
    "report": r"ci_high +seeds\n.*\d",
    "reward_shaping": r"shaped return\n +-\d+\.\d +-?\d",
    "serving": r"version 1 (scores \d+)\.\n.*, version 2 sc.*\n.*rollback, version 1 \1\.",
    "sick_sweep": r"For the chat: .*1 of 1 trial is sick[\s\S]+observation_scale at step \d",
    "tic_tac_toe": r"of them distinct[\s\S]+against random[\s\S]+opens on square \d",
}
# By program, the models whose staged version a playoff must have confirmed
CONFIRMED = {
    "action_distributions.py": {"Acrobot-v1"},
    "battery.py": {"Battery"},
    "export_to_onnx.py": {"pendulum", "pendulum-onnx"},  # The export takes its source's stage.
    "fine_tuning.py": {"pole", "long-pole"},
    "flappy_bird.py": {"flappy-bird"},
    "inventory.py": {"Shop"},
    "per_agent_rewards.py": {"adversary"},
    "reward_shaping.py": {"MountainCar-v0"},
    "tic_tac_toe.py": {"tic-tac-toe"},
    "page_README.py": {"CartPole-v1"},
    "page_checkpoints.py": {"cartpole", "cartpole-longer"},
    "page_playoff.py": {"cartpole"},
    "page_warm-start.py": {"first", "fine-tuned"},
}
# By program, the only warnings that it may give
WARNINGS = {
    "battery.py": ("only sources are packed",),
    "sick_sweep.py": ("observation_scale in",),
    "tic_tac_toe.py": ("so earlier scores do not compare",),
    "page_games.py": ("may not be playing against each other",),
    "page_secrets.py": ("Secrets are left out",),
}


def code_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.S | re.M))


def confirmed_models(store):
    confirmed = set()
    for model in connect(store, store).search_registered_models():
        versions = rl_tracking.list_models(model.name, tracking_uri=store)
        if any(each.stage == "Staging" and each.eval_ranks for each in versions.itertuples()):
            confirmed.add(model.name)
    return confirmed


def troubles(program, store, warned):
    """What went wrong in a program that ran to its end. Tracking never raises into training."""
    expected = WARNINGS.get(program, ())
    found = [f"warned: {line}" for line in warned if not any(each in line for each in expected)]
    found += [f"unsent: {journal}" for journal in Path("journals").glob("*")]
    differing = confirmed_models(store) ^ CONFIRMED.get(program, set())
    return found + [f"the playoff of {model} is not as listed" for model in sorted(differing)]


@pytest.fixture
def run(ray_session, store, capsys, caplog, monkeypatch):
    """In this process, since starting Ray and importing torch take longer than most programs.

    `store` is where MLflow puts its default one, so no program waits for the migrations.
    """
    monkeypatch.setenv("RL_TRACKING_JOURNAL_DIR", str(Path("journals").absolute()))

    def run_program(path, *arguments):
        monkeypatch.setattr(sys, "argv", [str(path), *arguments])
        runpy.run_path(str(path), run_name="__main__")
        printed = capsys.readouterr()
        for trouble in ("failed, and training goes on", "has no winner", "may not be the env"):
            assert trouble not in printed.out + printed.err
        assert troubles(path.name, store, warnings(caplog)) == []
        return printed.out

    return run_program


@pytest.fixture
def short_playoffs(monkeypatch):
    """An option would also force a playoff that the program, by default, might not have got."""
    monkeypatch.setattr("rl_tracking.playoff._plan.DEFAULT_BUDGET", 40)


def test_a_program_fails_for_a_warning_an_unsent_journal_or_a_missing_playoff(store):
    journal = write_sweep(store, [1, 2], model_name="cartpole")
    warned, unsent, unconfirmed = troubles("page_playoff.py", store, ["The upload was rejected."])
    assert "rejected" in warned and journal.folder.name in unsent and "cartpole" in unconfirmed
    send(journal.folder)  # It stages a version, which no playoff has confirmed.
    assert troubles("page_playoff.py", store, []) == [unconfirmed]


@pytest.mark.parametrize("example", sorted(EXAMPLES))
def test_example(run, short_playoffs, example):
    # The tests' Ray has six CPUs, and each further worker takes longer to start than to play.
    with using_pool(lambda _, stopwatch: RayPool(1, stopwatch, may_queue=False)):
        printed = run(ROOT / "examples" / f"{example}.py", "--quick")
    assert re.search(OUTCOMES[example], printed)


def test_the_battery_earns_what_the_closing_line_says(run):
    printed = run(ROOT / "examples/battery.py", "--quick")
    said, low, high, earned = map(float, re.findall(r"-?\d+\.\d+", printed)[-4:])
    assert abs(said - earned) <= high - low < 2  # Twice the margin: 95% would fail at times.


def test_the_shops_policy_is_shown_to_be_fit_to_ship(run):
    printed = run(ROOT / "examples/inventory.py", "--quick")
    assert re.search(r"surge +\d[\s\S]+It beats the baseline rule of thumb", printed)


@pytest.mark.parametrize("page", [page for page in PAGES if code_of(page)], ids=lambda p: p.stem)
def test_code_in_the_manual(run, short_playoffs, page):
    program = Path(f"page_{page.stem}.py")
    program.write_text(code_of(page))
    run(program)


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
