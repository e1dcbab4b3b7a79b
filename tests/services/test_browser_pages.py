"""MLflow's own UI and the report, as Chromium shows them."""

import re

import numpy as np
import pytest
from click.testing import CliRunner
from mlflow import MlflowClient
from playwright.sync_api import expect

from rl_tracking.cli import main
from rl_tracking.rllib._videos import encode_video
from tests.support.browser import browser_page
from tests.support.report_data import HOSTILE, write_grid
from tests.support.servers import mlflow_server
from tests.support.sweeps import runs

pytestmark = pytest.mark.services


@pytest.fixture(scope="module")
def grid(new_store, tmp_path_factory):
    folder = tmp_path_factory.mktemp("grid")
    store, clip = new_store(folder), folder / "clip.mp4"
    encode_video([np.full((48, 64, 3), 20 * shade, np.uint8) for shade in range(10)], clip, 10)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        write_grid(store, folder / "journals", [("clip.mp4", clip.read_bytes())])
    return store


# The links that show in a folded description, and that a click would not reach
SEEN_BUT_COVERED = """all => all.filter(link => {
    const {x, y, height} = link.getClientRects()[0], hit = [x + 3, y + height / 2];
    const under = document.elementsFromPoint(...hit);
    return under.includes(link) && under[0] !== link;
}).map(link => link.innerText)"""
# A cell stands exactly under its heading, or has the heading in front of it.
HAS_ITS_HEADING = """all => all.map(cell => {
    const heading = cell.closest("table").querySelectorAll("th")[cell.cellIndex];
    const [own, above] = [cell, heading].map(each => each.getBoundingClientRect());
    const label = getComputedStyle(cell, "::before").content;
    if (!above.width) return label.includes(heading.textContent);
    const isInside = cell.scrollWidth <= cell.clientWidth + 1;
    return Math.abs(own.left - above.left) < 1 && Math.abs(own.right - above.right) < 1 && isInside;
})"""


@pytest.fixture
def page():
    with browser_page(1600, 1000) as page:
        dialogs = []
        page.on("dialog", lambda dialog: (dialogs.append(dialog.message), dialog.dismiss()))
        yield page
    assert dialogs == []


def wait_until(page, selector, condition):
    page.wait_for_function(f"[...document.querySelectorAll({selector!r})].some(e => {condition})")


def test_mlflows_ui_shows_a_sweep_with_no_set_up(grid, page, tmp_path):
    client = MlflowClient(grid)
    best = next(run for run in runs(client, "grid") if run.data.tags["trial_id"] == "r10s2")
    with mlflow_server(tmp_path, grid) as url:
        experiment = f"{url}/#/experiments/{best.info.experiment_id}"

        page.goto(experiment)
        page.get_by_text("Model training", exact=True).click()
        page.get_by_role("link", name="sweep", exact=True).click()

        page.get_by_text("Best version:").wait_for()
        compare, pool = (
            f"{url}/{page.get_by_text(text).get_attribute('href')}"
            for text in ("Compare the trials", "Pool the seeds")
        )
        assert page.eval_on_selector_all("p a", SEEN_BUT_COVERED) == []
        page.get_by_text("Show more").click()
        page.get_by_text("Compare the trials").click(trial=True)
        answer = page.get_by_text("When it ended:").locator("..")
        assert (
            "Deploy version" in answer.inner_text() and "(rate, note) #r10s2" in answer.inner_text()
        )
        assert "rl_tracking" not in answer.locator("..").inner_text()
        assert "<img src=x" in page.get_by_text("Configurations:").locator("..").inner_text()
        wait_until(page, "img[src*=learning_curves]", "e.naturalWidth > 500")

        for address, curves in ((compare, 6), (pool, 2 + 2)):  # A pooled curve has a band.
            page.goto(address)
            first_chart = page.locator(".js-plotly-plot").first
            expect(first_chart.locator(".scatter:has(.point)")).to_have_count(
                curves, timeout=60_000
            )
            assert page.get_by_text("1. Learning curves").first.bounding_box()["y"] < 500
            page.goto("about:blank")

        page.goto(f"{experiment}/models")
        models = client.search_logged_models([best.info.experiment_id])
        assert len(models) > 1
        for model in models:
            page.get_by_role("link", name=model.name, exact=True).wait_for()

        page.goto(f"{experiment}/runs/{best.info.run_id}/artifacts/videos/clip.mp4")
        wait_until(page, "video", "e.videoWidth === 64 && e.duration > 0.5")

        page.goto(f"{url}/#/models/grid")
        row = page.get_by_role("row").filter(has_text="Score 42")
        assert re.search(r"@\s*staging", row.inner_text())
        row.get_by_role("link").first.click()
        page.get_by_text("rl_tracking.load_checkpoint('models:/grid/").wait_for()


def test_the_report_stands_alone_and_keeps_text_as_text(grid, page, tmp_path):
    output = tmp_path / "report.html"
    command = ["report", "grid", "--output", str(output), "--tracking-uri", grid]
    assert CliRunner().invoke(main, command).exit_code == 0
    requested = []
    page.on("request", lambda request: requested.append(request.url))

    page.goto(output.as_uri())

    assert [url for url in requested if not url.startswith("data:")] == [output.as_uri()]
    assert page.get_by_role("cell", name=HOSTILE, exact=True).is_visible()
    for width in (1280, 390):
        page.set_viewport_size({"width": width, "height": 800})
        page.reload()
        # At its own size, a chart's text is 12 px high.
        scales = page.eval_on_selector_all("img", "all => all.map(e => e.width / e.naturalWidth)")
        assert len(scales) == 7 and all(0.9 < scale < 1.3 for scale in scales)
        hidden = "all => all.map(e => e.scrollWidth - e.clientWidth)"
        assert set(page.eval_on_selector_all("html, .scroll", hidden)) == {0}
        assert page.get_by_role("cell", name="worse", exact=True).is_visible()
        cells = page.eval_on_selector_all("td:not(:empty)", HAS_ITS_HEADING)
        assert len(cells) > 25 and all(cells)
        assert page.locator("pre").first.bounding_box()["y"] < 700
