"""Selection, publishing and gated promotion, against a real registry."""

import io
import json
import re
import subprocess
import sys
from pathlib import Path

import imageio_ffmpeg
import pandas as pd
import pytest
from click.testing import CliRunner

from rl_tracking import (
    ArgumentError,
    CheckpointError,
    RLTrackingError,
    evaluate_checkpoints,
    load_model,
    log_model,
    promote,
    select_best,
    stage_history,
)
from rl_tracking.cli import main
from rl_tracking.evaluation._options import SEED_LIMIT
from rl_tracking.store import DESCRIPTION_TAG, logged_model_id
from tests.support.acting_envs import RAISE
from tests.support.workers import InThisProcess, in_this_process

pytestmark = pytest.mark.usefixtures("local_worker")


@pytest.fixture
def register(players, store, tmp_path):
    """Adds a version for each accuracy, with a training score that is in the wrong order."""

    def add(*accuracies):
        for accuracy in accuracies:
            tags = {"score": 1 - accuracy, "score_metric": "lucky", "score_mode": "max"}
            checkpoint = players.skilled(tmp_path / "scratch", accuracy)
            log_model(checkpoint, registered_model_name="signs", tags=tags, tracking_uri=store)

    return add


@pytest.fixture
def run(store):
    return lambda line: CliRunner().invoke(main, [*line.split(), "--tracking-uri", store])


def holder(client):
    return int(client.get_model_version_by_alias("signs", "production").version)


def test_select_best_measures_its_winner_afresh_and_registers_it(players, store, client, tmp_path):
    for index, accuracy in enumerate([0.3, 0.9, 0.5, 0.6, 0.4]):
        players.skilled(tmp_path / f"plain/{index}", accuracy)
    board = select_best(
        "plain",
        budget=120,
        seed=7,
        register_as="signs",
        episode_metrics={"mistakes": lambda episode: len(episode) - episode.get_return()},
        metric="mistakes",
        mode="min",
        max_concurrent=1,
        tracking_uri=store,
    )
    best, episodes = board.best, board.episodes_to_pandas()
    assert best.checkpoint == str(tmp_path / "plain/1")
    assert 24 + 3 * 15 <= len(episodes) <= 120 and episodes.seed.min() == 7
    final, selection = (episodes[episodes.phase == phase] for phase in ("final", "selection"))
    assert set(final.checkpoint) == {best.checkpoint}
    assert set(final.seed).isdisjoint(selection.seed)
    mistakes = "custom_metrics/mistakes"
    assert (best.mean, best.episodes) == (pytest.approx(final[mistakes].mean()), 24)
    own = selection[selection.checkpoint == best.checkpoint]
    assert best.selection_mean == pytest.approx(own[mistakes].mean())
    assert best["return_mean"] == pytest.approx(10 - best.mean)
    assert "24 seeds unused in selection" in repr(board)

    tags = client.get_model_version("signs", "1").tags
    assert (float(tags["score"]), tags["score_mode"]) == (best.mean, "min")
    assert (tags["score_source"], tags["score_episodes"]) == ("select_best", "24")
    assert load_model("models:/signs/1", tracking_uri=store).predict([1, 0])[0] == 1


def test_evaluate_publishes_and_promotes_on_evidence(register, run, client, store):
    register(0.5, 0.9)
    assert run("promote signs Production").output == "Version 1 of signs now holds production.\n"
    result = run(
        "evaluate models:/signs --episodes 8 --publish --promote Production --margin 1 "
        "--gate-episodes 30 --max-concurrent 1 --json --csv board.csv"
    )
    assert result.exit_code == 0, result.output
    best, _ = json.loads(result.stdout)
    assert best["checkpoint"] == pd.read_csv("board.csv").checkpoint[0] == "models:/signs/2"
    assert "Version 2 of signs now holds production (it was version 1)" in result.stderr
    assert holder(client) == 2

    evidence = stage_history("signs", tracking_uri=store).sort_values("version").evidence.iloc[-1]
    evidence = json.loads(evidence) if isinstance(evidence, str) else evidence
    assert 1 == evidence["margin"] < evidence["advantage_low"] < evidence["advantage_high"]
    assert evidence["episodes"] == 30

    version = client.get_model_version("signs", "2")
    assert float(version.tags["score"]) == pytest.approx(0.1)
    assert float(version.tags["eval_mean"]) == best["mean"]
    assert "8 episodes" in version.description and "load_model" in version.description
    published = client.get_run(version.tags["eval_run_id"])
    assert published.info.status == "FINISHED"
    assert published.data.metrics["best/mean"] == best["mean"]
    assert published.data.metrics["checkpoints/mean"] == best["mean"]
    ranks = re.findall(
        r"\| (\d)&emsp;\W+\[signs.*?versions/(\d)", published.data.tags[DESCRIPTION_TAG]
    )
    assert ranks == [("1", "2"), ("2", "1")]
    assert "Best of 2 versions" in client.get_registered_model("signs").description
    model = client.get_logged_model(logged_model_id(version.source))
    assert [each.key for each in model.metrics] == ["registered/score"]  # Not its own metric
    assert published.data.params["episodes"] == "8"
    file = Path(client.download_artifacts(published.info.run_id, "episodes.csv", "."))
    returns = pd.read_csv(io.StringIO(file.read_text())).groupby("checkpoint")["return"]
    assert returns.size().tolist() == [8, 8] and returns.mean().max() == best["mean"]


def test_publishing_passes_over_a_version_that_was_pruned_meanwhile(
    register, client, store, caplog
):
    register(0.9, 0.5)
    board = evaluate_checkpoints("models:/signs", episodes=4, max_concurrent=1, tracking_uri=store)
    client.delete_model_version("signs", "1")

    run_id = board.publish()

    assert client.get_run(run_id).info.status == "FINISHED"
    assert client.get_model_version("signs", "2").tags["eval_run_id"] == run_id
    assert "models:/signs/1 has been deleted" in caplog.text


def test_an_equal_challenger_is_not_distinguishable(register, run, client, store, tmp_path):
    register(0.7, 0.7)
    promote("signs", "Production", version=1, tracking_uri=store)
    config = json.dumps({"resets_in": str(tmp_path)}, separators=",:")
    result = run(
        f"promote signs Production --version 2 --episodes 10 --env-config {config} "
        "--max-concurrent 1"
    )
    assert result.exit_code == 3
    assert "Version 2 of signs is not distinguishable from version 1" in result.output
    assert "cannot rule out a failure in up to 31% of episodes" in result.output
    assert holder(client) == 1
    seeds = [int(line.split()[0]) for line in (tmp_path / "resets").read_text().splitlines()]
    assert set(seeds) == set(range(seeds[0], seeds[0] + 10)) and seeds.count(seeds[0] + 9) == 2
    assert min(seeds) >= SEED_LIMIT


def test_a_gate_with_bounds_stops_once_it_knows_and_checks_them(register, run, client, store):
    register(0.1, 1.0)
    promote("signs", "Production", version=1, tracking_uri=store)
    refused = run("promote signs Production --version 2 --bounds -1 5 --max-concurrent 1")
    assert refused.exit_code == 1 and "return of 10, outside bounds=(-1.0, 5.0)" in refused.output
    assert holder(client) == 1

    options = {"bounds": (0, 10), "episodes": 1000, "max_concurrent": 1, "tracking_uri": store}
    outcome = promote("signs", "Production", version=2, **options)
    assert outcome.verdict == "promoted" and outcome.evidence["episodes"] == 10
    assert "any score from 0 to 10" in str(outcome)


def test_a_challenger_that_cannot_play_gets_no_stage_even_an_empty_one(players, store, client):
    log_model(players.stubborn(Path("x"), RAISE), registered_model_name="signs", tracking_uri=store)
    with pytest.raises(CheckpointError, match=r"no stage moved.*simulator broke"):
        promote("signs", "Production", version=1, gate=True, max_concurrent=1, tracking_uri=store)
    assert not client.get_registered_model("signs").aliases


def test_evidence_against_a_former_holder_moves_nothing(register, store, client):
    register(0.5, 0.9, 1.0)
    promote("signs", "Production", version=1, tracking_uri=store)

    def start_while_someone_else_promotes():
        promote("signs", "Production", version=3, tracking_uri=store)
        return InThisProcess()

    with (
        in_this_process(start_while_someone_else_promotes),
        pytest.raises(RLTrackingError, match="changed hands"),
    ):
        promote("signs", "Production", version=2, episodes=10, tracking_uri=store)
    assert holder(client) == 3
    again = promote("signs", "Production", version=3, gate=True, tracking_uri=store)
    assert again and again.verdict == "unchanged"


@pytest.mark.slow
def test_an_ungated_promotion_imports_neither_ray_nor_torch(register, store, client):
    register(0.5)
    program = f"""
import sys, rl_tracking
rl_tracking.promote("signs", "Production", tracking_uri={store!r})
print({{"ray", "torch"}} & sys.modules.keys())
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"
    assert holder(client) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"episodes": 3}, "at least 10"),
        ({"confidence": 95}, "between 0.5 and 1"),
        ({"margin": float("nan")}, "finite"),
        ({"bounds": (1, 0)}, "lowest and the highest"),
        ({"bounds": 5}, "lowest and the highest"),
        ({"bounds": (0, float("inf"))}, "lowest and the highest"),
        ({"gate": False, "margin": 1}, "belongs to the gate"),
    ],
)
def test_wrong_terms_are_refused(options, message):
    with pytest.raises(ArgumentError, match=message):
        promote("signs", "Production", **options)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("evaluate x --episodes 1 --budget 9", "not both"),
        ("evaluate x --promote Staging", "--register NAME"),
        ("evaluate x --margin 1", "need --promote"),
        ("evaluate x --env-config [1]", "JSON object"),
        ("play x --video x.gif", ".mp4"),
    ],
)
def test_wrong_usage_is_refused_before_any_work(run, line, message):
    result = run(line)
    assert result.exit_code == 2 and message in result.output


def test_play_prints_returns_and_films_every_step(register, run):
    register(1.0, 0.5)
    result = run("play models:/signs/1 --episodes 2 --seed 5 --video clips/signs.mp4 --json")
    assert result.exit_code == 0, result.output
    assert [(row["seed"], row["return"]) for row in json.loads(result.stdout)] == [(5, 10), (6, 10)]
    assert imageio_ffmpeg.count_frames_and_secs("clips/signs.mp4")[0] == 20
    assert "names 2 checkpoints" in run("play models:/signs").output
