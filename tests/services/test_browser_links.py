"""Our links and tables in MLflow's own UI, and what it can do to rank checkpoints."""

from pathlib import Path

import numpy as np
import pytest
from mlflow import MlflowClient
from playwright.sync_api import expect

from rl_tracking.evaluation import Fetched
from rl_tracking.evaluation.tables._publishing import Measured, measurement, publish
from rl_tracking.scores import Fitness, Mean
from rl_tracking.store import connect
from tests.support.browser import browser_page
from tests.support.journals import drain
from tests.support.servers import mlflow_server
from tests.support.sweeps import finish, open_tracker, report_scores, runs, trial

pytestmark = pytest.mark.services

SCORES = {"early": [3, 70, 5], "late": [41, 42]}
# Where the text of each cell begins and ends, without its padding
TEXT_EDGES = """rows => rows.map(row => [...row.cells].map(cell => {
    const walker = document.createTreeWalker(cell, NodeFilter.SHOW_TEXT), range = new Range();
    const texts = [];
    while (walker.nextNode()) if (walker.currentNode.data.trim()) texts.push(walker.currentNode);
    range.setStart(texts[0], 0);
    range.setEnd(texts.at(-1), texts.at(-1).data.trimEnd().length);
    const box = range.getBoundingClientRect();
    return [box.left, box.right];
}))"""


@pytest.fixture(scope="module")
def ui(new_store, tmp_path_factory):
    """The address of an experiment with two sweeps, and its store."""
    folder = tmp_path_factory.mktemp("links")
    store = new_store(folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        for name, scores in SCORES.items():
            tracker = open_tracker(store, trial(name), metric="score")
            report_scores(tracker, scores, name)
            finish(tracker)
            drain(tracker.journal)
    number = MlflowClient(store).get_experiment_by_name("toy").experiment_id
    with mlflow_server(folder, store) as url:
        yield f"{url}/#/experiments/{number}", store


@pytest.fixture
def page():
    with browser_page(1700, 1200) as page:
        yield page


@pytest.mark.parametrize("link", ["Compare the trials", "Pool the seeds"])
def test_a_link_leaves_no_filter_behind(ui, page, link):
    experiment, store = ui
    early, _ = runs(MlflowClient(store))
    page.goto(f"{experiment}/runs/{early.info.run_id}")
    address = experiment.partition("#")[0] + page.get_by_text(link).get_attribute("href")
    page.goto("about:blank")

    page.goto(address)
    page.get_by_text("1. Learning curves").first.wait_for()
    if link == "Compare the trials":
        page.get_by_role("link", name="trial_early").wait_for()
        expect(page.get_by_role("link", name="trial_late")).to_have_count(0)
    page.goto("about:blank")

    page.goto(f"{experiment}/runs")
    expect(page.get_by_role("link", name="sweep", exact=True)).to_have_count(2, timeout=60_000)


def test_the_columns_of_published_tables_stand_apart(ui, page):
    experiment, store = ui
    settings = {"metric": "return", "mode": "max", "env": "CartPole-v1", "deterministic": True}
    fitness = Fitness("mean", {"calm": Mean(480, 440, 520), "a long and windy day": Mean(5, 4, 6)})
    rows = [
        Measured(label, measurement(interval, 10, settings, None, fitness=fitness), {}, None)
        for label, interval in (("a", (470, 410, 527.2)), ("the second of them", (9, 8, 10)))
    ]
    sources = [Fetched(row.label, Path(row.label)) for row in rows]
    run_id = publish(connect(store, None), "evaluation", rows, sources, settings, {}, "other", None)
    number = MlflowClient(store).get_run(run_id).info.experiment_id

    page.goto(f"{experiment.rpartition('/')[0]}/{number}/runs/{run_id}")
    page.get_by_text("Best of 2:").wait_for()

    for heading in ("Rank", "Scenario"):
        table = page.locator("table").filter(has_text=heading)
        edges = np.array(table.locator("tr").evaluate_all(TEXT_EDGES))
        starts, ends = edges[..., 0].min(axis=0), edges[..., 1].max(axis=0)
        assert len(edges) > 2 and min(starts[1:] - ends[:-1]) > 10


def test_the_chart_view_of_the_models_tab_has_a_bar_for_each_checkpoint(ui, page):
    page.goto(f"{ui[0]}/models?viewMode=CHART")
    page.get_by_text("registered/score").wait_for()
    bars = page.locator(".js-plotly-plot .bartext")
    expect(bars).to_have_count(5, timeout=60_000)
    assert sorted(map(float, bars.all_text_contents())) == [3, 5, 41, 42, 70]
