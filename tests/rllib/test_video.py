import imageio.v2 as imageio
import numpy as np
import pytest
from mpe2 import simple_adversary_v3
from ray import tune
from ray.rllib.env.wrappers.pettingzoo_env import ParallelPettingZooEnv

from rl_tracking import RLTrackingError, instrument
from rl_tracking.rllib import _videos
from rl_tracking.rllib._videos import encode_video, finish_videos, take_videos
from tests.support.known_envs import Ledger, tiny


def decoded(path):
    with imageio.get_reader(path, format="FFMPEG") as reader:
        return reader.get_meta_data(), np.stack(list(reader.iter_data()))


def recorded(config, every=1):
    config.evaluation(evaluation_interval=1, evaluation_duration=1)
    return instrument(config, video_every=every)


def test_frames_of_odd_size_become_a_clip_that_browsers_play(tmp_path):
    frames = [np.full((33, 47, 3), shade, np.uint8) for shade in (0, 100, 200)]

    encode_video(frames, tmp_path / "clip.mp4", fps=10)

    meta, found = decoded(tmp_path / "clip.mp4")
    assert (meta["codec"], meta["pix_fmt"][:7], meta["fps"]) == ("h264", "yuv420p", 10)
    assert found.mean(axis=(1, 2, 3)) == pytest.approx([0, 100, 200], abs=4)


def test_a_missing_encoder_names_the_extra(monkeypatch):
    monkeypatch.setattr(_videos, "find_spec", lambda name: None)

    with pytest.raises(RLTrackingError, match=r"rl-tracking\[video\]"):
        instrument(tiny("PPO", Ledger), video_every=1)


def test_every_second_evaluation_gives_a_clip_of_its_episode(build, tmp_path):
    algo = build(recorded(tiny("PPO", "CartPole-v1", batch=10), every=2))

    videos = []
    for _ in range(4):
        videos += take_videos(result := algo.train(), algo)
    videos += finish_videos(algo)

    assert [name for name, _ in videos] == ["iteration_000002.mp4", "iteration_000004.mp4"]
    (tmp_path / "clip.mp4").write_bytes(videos[-1][1])
    _, frames = decoded(tmp_path / "clip.mp4")
    steps = result["evaluation"]["env_runners"]["episodes"]["length_mean"]
    assert frames.shape == (steps + 1, 200, 300, 3)
    assert np.abs(frames[0].astype(int) - frames[-1]).max() > 50
    assert finish_videos(algo) == []


def test_a_pettingzoo_env_is_filmed(build):
    tune.register_env(
        "adversary", lambda _: ParallelPettingZooEnv(simple_adversary_v3.parallel_env(max_cycles=3))
    )
    config = tiny("PPO", "adversary", batch=10).multi_agent(
        policies={"adversary_0", "agent_0", "agent_1"}, policy_mapping_fn=lambda agent, _: agent
    )
    algo = build(recorded(config))

    assert len(take_videos(algo.train(), algo) + finish_videos(algo)) == 1


def test_an_env_that_cannot_render_gives_one_notice(build, caplog):
    algo = build(recorded(tiny("PPO", Ledger)))

    results = [algo.train(), algo.train()]

    assert [take_videos(result, algo) + finish_videos(algo) for result in results] == [[], []]
    assert caplog.text.count("the env cannot render") == 1
    assert results[-1]["evaluation"]["env_runners"]["episodes"]["count"] == 1
