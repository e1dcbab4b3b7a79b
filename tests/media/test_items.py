"""What each kind of value becomes."""

import io
import json
import time
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from PIL import Image

from rl_tracking import log_artifact
from rl_tracking.errors import ArgumentError
from rl_tracking.results import Flattener
from rl_tracking.rllib import bundled_nvml
from rl_tracking.tracking._options import checked_options
from rl_tracking.tracking.media import _encoding, _in_trial, _transport
from rl_tracking.tracking.media._encoding import encode
from rl_tracking.tracking.media._items import Kind, item_of
from rl_tracking.tracking.media._load import gpu_load
from rl_tracking.utils.notices import Notices
from tests.support.journals import send
from tests.support.sweeps import Recorded, files_under, finish, runs, trial, warnings

RED = np.zeros((5, 7, 3), np.uint8) + np.array([255, 0, 0], np.uint8)


def files(name, value):
    return encode(item_of(name, value), 40).files


def picture(value):
    (data,) = (data for name, data in files("a", value).items() if name.endswith(".png"))
    return np.asarray(Image.open(io.BytesIO(data)))


@pytest.mark.parametrize(
    "value",
    [RED, RED.transpose(2, 0, 1), RED / 255, RED.astype(int), RED * 2.0 - 100, RED > 0, RED[None]],
)
def test_an_image_has_its_colours_whatever_its_layout_and_range(value):
    assert np.array_equal(picture(value), RED)


def test_images_of_other_libraries_batches_and_gaps():
    import torch

    assert np.array_equal(picture(Image.fromarray(RED)), RED)
    tensor = torch.tensor(RED.transpose(2, 0, 1) / 255, requires_grad=True)
    assert np.array_equal(picture(tensor), RED)
    assert picture(np.stack([RED] * 3)).shape == (10, 14, 3)
    assert picture(np.array([[np.nan, 0.0], [1.0, np.inf]])).tolist() == [[0, 0], [255, 255]]


def test_a_value_is_copied_before_the_caller_changes_it():
    pixels, (figure, axes) = RED.copy(), plt.subplots(figsize=(2, 1), dpi=50)
    items = item_of("a.png", pixels), item_of("b.png", axes)
    pixels[:] = 0
    figure.set_size_inches(1, 1)
    plt.close(figure)
    first, second = (Image.open(io.BytesIO(encode(i, 0).files[f"{i.name}.png"])) for i in items)
    assert (first.getpixel((0, 0)), second.size) == ((255, 0, 0), (100, 50))
    assert not plt.get_fignums()


def test_a_map_of_values_is_stretched():
    assert picture(np.array([[0.0, 1.0], [4.0, 5.0]])).tolist() == [[0, 51], [204, 255]]


def test_a_suffix_keeps_the_numbers_or_says_that_it_cannot():
    import torch

    values = np.array([[0.25, -3.0], [1e-9, 7.0]])
    readers = {
        "q.npy": np.load,
        "q.pt": torch.load,
        "q.json": json.load,
        "q.csv": lambda file: np.loadtxt(file, delimiter=","),
    }
    for name, read in readers.items():
        assert np.array_equal(read(io.BytesIO(files(name, values)[name])), values)
    assert len(np.load(io.BytesIO(files("q.npy", torch.ones(3))["q.npy"]))) == 3
    assert (
        "its suffix does not fit" in encode(item_of("q.h5", values), 0).warnings["unfitting suffix"]
    )
    assert not encode(item_of("q.png", values), 0).warnings


def test_a_file_of_the_run_is_not_replaced():
    encoded = encode(item_of("config.json", {"mine": 1}), 0)
    assert list(encoded.files) == ["logged/config.json"] and "logged/" in str(encoded.warnings)


def test_text_that_looks_like_a_missing_file_is_kept_with_a_notice(monkeypatch):
    monkeypatch.setattr(_in_trial, "open_loops", [(items := []).append])
    for text in ("out/nope.csv", "see out/nope.csv", "https://example.com/a.html", "1/2.5"):
        log_artifact("a", text)
    (notice,) = (item.value for item in items if item.kind is Kind.NOTICE)
    assert "there is no file" in notice and len(items) == 5


def test_videos_play_with_or_without_an_encoder(monkeypatch):
    import imageio.v2 as imageio

    frames = [np.full((16, 16, 3), 40 * index, np.uint8) for index in range(5)]
    clip = np.stack(frames).transpose(0, 3, 1, 2)[None]
    Path("a.mp4").write_bytes(files("play", clip)["videos/play/step_000000000040.mp4"])
    assert [round(frame.mean() / 40) for frame in imageio.mimread("a.mp4")] == [0, 1, 2, 3, 4]
    monkeypatch.setattr(_encoding, "has_encoder", lambda: False)
    for value in (frames, np.stack(frames)):
        assert Image.open(io.BytesIO(files("play.mp4", value)["play.gif"])).n_frames == 5


def test_text_tables_and_paths():
    Path("results/deep").mkdir(parents=True)
    Path("results/deep/a.bin").write_bytes(b"\0\1")
    assert files("note", "results") == {"note.txt": b"results"}
    assert files("long", "é" * 5000) == {"long.txt": "é".encode() * 5000}
    assert files("lr=0.1", b"x").popitem()[0].startswith("lr_0.1-")
    assert files("one", "results/deep/a.bin") == {"one.bin": b"\0\1"}
    assert files("all", Path("results")) == {"all/deep/a.bin": b"\0\1"}
    table = pd.DataFrame({"cell": ["=1+1"]}, index=pd.Index(["row"], name="name"))
    assert files("t", table) == {"t.csv": b"name,cell\nrow,'=1+1\n"}
    assert json.loads(files("t.json", table)["t.json"])["data"] == [["row", "=1+1"]]


@pytest.mark.parametrize("name", ["../../out", "/etc/out", "a/../../b.txt", "a\0b", "x" * 999])
def test_a_name_stays_inside_the_run(name):
    for value in ("text", RED):
        for path in map(Path, files(name, value)):
            assert not path.is_absolute() and ".." not in path.parts and len(path.name) < 255


@pytest.mark.parametrize(
    ("name", "value", "why"),
    [
        ("a", np.broadcast_to(RED, (1_000_000, 5, 7, 3)), "105 MB, and the limit is 100 MB"),
        ("a", Path("missing.png"), "there is no file or folder"),
        ("a", np.zeros((5, 6, 7)), r"of shape \(5, 6, 7\). Give an image"),
        ("", "text", "its name must be text"),
        (RED, "swapped", "its name must be text"),
    ],
)
def test_what_cannot_be_logged_says_why(name, value, why):
    with pytest.raises(ArgumentError, match=why):
        item_of(name, value)


def test_outside_a_run_there_is_one_warning(caplog, monkeypatch):
    monkeypatch.setattr(_in_trial, "_process_notices", Notices(_in_trial._pass_on))
    log_artifact("a", "text")
    log_artifact("b", RED)
    (message,) = warnings(caplog)
    assert "logs nothing here" in message


def test_each_loop_is_told_what_is_left_out(monkeypatch):
    for _ in range(2):
        monkeypatch.setattr(_in_trial, "open_loops", [(items := []).append])
        log_artifact("odd", object())
        assert [item.kind for item in items] == [Kind.NOTICE]


def test_an_image_in_a_result_is_no_mean_of_pixels():
    flatten = Flattener(exclude=["private"])
    result = {"view": RED, "private": RED, "q": np.ones((2, 2, 2)), "date": "today", "mood": "ok"}
    assert set(flatten(result)) == {f"q/{name}" for name in ("mean", "std", "min", "max", "count")}
    assert [name for name, _ in flatten.take_media()] == ["view", "mood"]


def test_a_slow_encoder_holds_no_result_up_and_the_backlog_has_a_limit(
    store, client, caplog, monkeypatch
):
    may_go_on, real = [], _encoding._encode_image

    def held(*arguments):
        while not may_go_on:
            time.sleep(0.01)
        return real(*arguments)

    monkeypatch.setattr(_encoding, "_encode_image", held)
    monkeypatch.setattr(_transport, "LARGEST_BACKLOG", 2 * RED.nbytes)
    options = checked_options(
        tracking_uri=store, experiment_name="toy", journal_dir="journals", offline=True
    )
    tracker = Recorded(options, trial(), "sweep", tags={}, is_live=True)
    tracker.start_trial(trial())
    frames = [np.broadcast_to(RED[0, 0], (400, 600, 3))] * 200
    for iteration in (1, 2, 3):
        tracker.log_result("a", {"training_iteration": iteration, "view": RED, "frames": frames})
    may_go_on.append(True)
    finish(tracker)
    send(Path("journals"))
    assert sum(path.endswith(".png") for path in files_under(client, runs(client)[0])) == 2
    too_large, too_many = warnings(caplog)
    assert "144 MB" in too_large and "still wait to be encoded" in too_many


class TwoCards:
    """Stands in for NVIDIA's driver. This process computes on the second card."""

    NVMLError = bundled_nvml().NVMLError
    nvmlDeviceGetCount = staticmethod(lambda: 2)
    nvmlDeviceGetHandleByIndex = staticmethod(int)
    nvmlDeviceGetHandleByUUID = staticmethod(["GPU-a", "GPU-b"].index)

    def nvmlDeviceGetComputeRunningProcesses(self, card):
        import os

        process = bundled_nvml().c_nvmlProcessInfo_t
        return [
            process(pid=1, usedGpuMemory=9),
            process(pid=os.getpid() * card, usedGpuMemory=10**9),
        ]

    def nvmlDeviceGetUtilizationRates(self, card):
        return bundled_nvml().c_nvmlUtilization_t(gpu=30 + card)


@pytest.mark.parametrize(
    ("visible", "given", "cards"),
    [
        (None, None, ["1"]),
        ("0,1", None, ["1"]),
        ("0,1", [], []),  # A worker sees the cards of its node without having been given one.
        ("1", [1], ["1"]),
        ("GPU-b", ["GPU-b"], ["GPU-b"]),
    ],
)
def test_only_the_gpus_of_this_process_are_measured(monkeypatch, visible, given, cards):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert all(hasattr(bundled_nvml(), name) for name in vars(TwoCards) if name.startswith("nvml"))
    load = {"memory_usage_megabytes": 1000, "utilization_percentage": 31}
    assert gpu_load(TwoCards(), given) == dict.fromkeys(cards, load)
