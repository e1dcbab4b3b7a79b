"""What the algorithm asks of its env runners; below the class, the runners' side of it."""

from collections.abc import Callable
from typing import Any

from rl_tracking.rllib._camera import Camera, Frames
from rl_tracking.rllib._filters import training_state
from rl_tracking.rllib._options import MetricOptions
from rl_tracking.rllib._recorder import recorder_of
from rl_tracking.rllib._remote import Reply, call_in_runners, cannot_attach, portable


class Runners:
    """An algorithm's env runners, as far as we call them."""

    def __init__(
        self, algorithm: Any, options: MetricOptions, notice: Callable[[str, str], None]
    ) -> None:
        self._algorithm = algorithm
        self._equip = portable("_callback", "equip", vars(options))
        self._notice = notice
        self._all_equipped = True
        self._is_recording = False

    def equip(self, group: Any, remote_ids: list[int] | None = None) -> None:
        """Give the metrics callback to the runners that lack it."""
        for _, problem in call_in_runners(group, self._equip, remote_ids) if group else ():
            if problem:
                self._all_equipped = False
                self._notice(cannot_attach(problem), "attach")

    def repair(self) -> None:
        """Equip the runners again. Ray can restart an idle one without RLlib noticing."""
        if self._all_equipped:
            self.equip(self._algorithm.env_runner_group)
        if self._all_equipped:
            self._notice(
                "Some episodes were not recorded, probably on a restarted runner; "
                "env_runners/episodes/count says how many were. If this goes on, use "
                "config = rl_tracking.instrument(config), and call super() in overridden hooks.",
                "attach",
            )

    def prepare_evaluation(self) -> None:
        group, config = self._algorithm.eval_env_runner_group, self._algorithm.config
        if group is None:  # The training runner evaluates, and has all it needs.
            return
        self.equip(group)
        # RLlib honours this setting on remote runners only. Elsewhere, the first episode of an
        # evaluation by timesteps was begun by earlier weights.
        local = recorder_of(group.local_env_runner)
        if local and config.evaluation_force_reset_envs_before_iteration:
            local.forget_open_episodes()
        if state := training_state(self._algorithm):
            for _, problem in call_in_runners(group, portable("_filters", "hold_state", state)):
                if problem:
                    message = f"Evaluation may not use the training filter's statistics: {problem}"
                    self._notice(message, "filters")

    def start_video(self) -> None:
        self._on_video_runner("mount_camera")
        self._is_recording = True

    def finish_video(self) -> Frames | None:
        was_recording, self._is_recording = self._is_recording, False
        frames: Frames | None = self._on_video_runner("unmount_camera") if was_recording else None
        return frames

    def _on_video_runner(self, name: str) -> Any:
        group = self._algorithm.eval_env_runner_group or self._algorithm.env_runner_group
        call = portable("_runners", name)
        remote = group is self._algorithm.eval_env_runner_group and group.healthy_worker_ids()[:1]
        replies: list[Reply] = (
            call_in_runners(group, call, remote) if remote else [call(group.local_env_runner)]
        )
        value, problem = replies[0] if replies else (None, "the runner did not answer")
        if problem:
            self._notice(f"No video: {problem}", "video")
        return value


def mount_camera(runner: Any) -> None:
    if recorder := recorder_of(runner):
        recorder.camera = Camera(runner.env, recorder.outbox.add)


def unmount_camera(runner: Any) -> Frames | None:
    recorder = recorder_of(runner)
    if recorder is None or recorder.camera is None:
        return None
    camera, recorder.camera = recorder.camera, None
    return camera.frames()
