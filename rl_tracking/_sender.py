"""The sender process: `python -m rl_tracking._sender JOURNAL TIMEOUT`. TIMEOUT may be None."""

import json
import math
import os
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue

from rl_tracking._notices import Notices
from rl_tracking._sending import send_and_draw
from rl_tracking.delivery import GAVE_UP, NOTICE_PREFIX, PROGRESS_PREFIX, Drain, Journal, Overflow

_STALL_S = 60


def _tell_the_driver(line: str) -> None:
    with suppress(OSError):  # The driver may be dead.
        os.write(1, f"\n{line}\n".encode())


class _DriverNotices(Notices):
    """Passes warnings on to the driver, whose log the user reads."""

    def _emit(self, message: str, cause: str) -> None:
        _tell_the_driver(NOTICE_PREFIX + json.dumps([message, cause]))


def _take_stdin() -> int:
    """Move stdin to a new descriptor. On Windows, loading a library waits for any read of it."""
    pipe = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    return pipe


def _read_last_line(pipe: int, journal: Journal, driver_done: threading.Event) -> None:
    """Wait for the driver's last line, which has the events that it had no space for."""
    with os.fdopen(pipe, "rb") as lines, suppress(ValueError):
        journal.overflow = Overflow(**json.loads(lines.readline()))
    driver_done.set()


def _end_after_the_driver(
    driver_done: threading.Event, timeout: float, sent: "SimpleQueue[int]"
) -> None:
    driver = os.getppid()
    while not driver_done.wait(1):
        if os.getppid() != driver:  # It died, and a child that it forked holds the pipe open.
            driver_done.set()
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        time.sleep(0.1)
        _tell_the_driver(f"{PROGRESS_PREFIX}{sum(sent.get() for _ in range(sent.qsize()))}")
    os._exit(GAVE_UP)


def main() -> None:
    journal, driver_done = Journal(Path(sys.argv[1])), threading.Event()
    timeout = math.inf if sys.argv[2] == "None" else float(sys.argv[2])
    sent: SimpleQueue[int] = SimpleQueue()
    for target, arguments in (
        (_read_last_line, (_take_stdin(), journal, driver_done)),
        (_end_after_the_driver, (driver_done, timeout, sent)),
    ):
        threading.Thread(target=target, args=arguments, daemon=True).start()
    drain = Drain(
        journal,
        stall_timeout=_STALL_S if sys.argv[2] == "None" else max(timeout, _STALL_S),
        best_first=True,
        writer_done=driver_done,
        notices=_DriverNotices(),
        progress=sent.put,
    )
    outcome = send_and_draw(drain)
    os._exit(0 if outcome.delivered else GAVE_UP)  # Tearing down MLflow's modules takes a second.


if __name__ == "__main__":
    main()
