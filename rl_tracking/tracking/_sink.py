# TEMPORARY: use Recording, Recording.upload_files and Fill
from typing import Any

from rl_tracking.delivery import Upload
from rl_tracking.tracking._recording import Fill, Recording
from rl_tracking.utils.files import Files, write_files

EventSink = Recording
CheckpointWriter = Fill


def upload_files(writer: Any, run: str, files: Files, secrets: object) -> None:
    writer.append(Upload(run, writer.stage(lambda folder: write_files(files, folder)).name))
