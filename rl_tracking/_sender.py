"""The sender process: `python -m rl_tracking._sender JOURNAL TIMEOUT`. TIMEOUT may be None."""

import json
import math
import os
import sys
import threading
import time
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from queue import SimpleQueue

from rl_tracking._sending import send_and_draw
from rl_tracking.delivery import (
    GAVE_UP,
    HOLDING_PREFIX,
    NOTICE_PREFIX,
    PROGRESS_PREFIX,
    RIVAL_PREFIX,
    RUN_PREFIX,
    Drain,
    Journal,
    Overflow,
    Rival,
    RivalRequest,
)
from rl_tracking.utils.notices import Notices

_STALL_S = 60
_TELLING = threading.Lock()  # A pipe may mix long lines.


def _tell_the_driver(line: str) -> None:
    with _TELLING, suppress(OSError):  # The driver may be dead.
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


def _listen_to_the_driver(pipe: int, drain: Drain) -> None:
    """Answer requests until the driver's last line, which has the events it had no space for."""
    with os.fdopen(pipe, "rb") as lines, suppress(ValueError):
        while (line := lines.readline().decode()).startswith(RIVAL_PREFIX):
            request = RivalRequest(**json.loads(line.removeprefix(RIVAL_PREFIX)))
            threading.Thread(target=_answer, args=(drain, request), daemon=True).start()
        drain.journal.overflow = Overflow(**json.loads(line))
    drain.writer_done.set()


def _answer(drain: Drain, request: RivalRequest) -> None:
    rival = Rival(None)
    with suppress(Exception):  # The lanes meet the same fault, and report it.
        rival = drain.fetch_rival(request)
    _tell_the_driver(RIVAL_PREFIX + json.dumps([request.folder, asdict(rival)]))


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
    drain = Drain(
        journal,
        stall_timeout=_STALL_S if sys.argv[2] == "None" else max(timeout, _STALL_S),
        best_first=True,
        writer_done=driver_done,
        notices=_DriverNotices(),
        progress=sent.put,
        on_run=lambda run_id: _tell_the_driver(RUN_PREFIX + run_id),
    )
    for target, arguments in (
        (_listen_to_the_driver, (_take_stdin(), drain)),
        (_end_after_the_driver, (driver_done, timeout, sent)),
    ):
        threading.Thread(target=target, args=arguments, daemon=True).start()
    outcome = send_and_draw(drain)
    for holding in outcome.holdings:
        _tell_the_driver(HOLDING_PREFIX + json.dumps(asdict(holding)))
    os._exit(0 if outcome.delivered else GAVE_UP)  # Tearing down MLflow's modules takes a second.


if __name__ == "__main__":
    main()
