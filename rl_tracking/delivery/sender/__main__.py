"""The sender process: `python -m rl_tracking.delivery.sender JOURNAL TIMEOUT`. It may be inf."""

import math
import os
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue

from rl_tracking.delivery._channel import (
    GAVE_UP,
    Answer,
    Channel,
    Finish,
    Notice,
    Progress,
    Report,
    Request,
    RunCreated,
)
from rl_tracking.delivery.journal._journal import Journal
from rl_tracking.delivery.sender._drain import Drain
from rl_tracking.delivery.sender._playoffs import Rival
from rl_tracking.utils.notices import Notices

_STALL_S = 60


def _channel_to_the_driver() -> Channel:
    """Move stdin and stdout to descriptors of their own.

    Libraries print, and on Windows loading one waits for any read of stdin.
    """
    incoming, outgoing = os.dup(0), os.dup(1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    return Channel(os.fdopen(incoming, "rb"), os.fdopen(outgoing, "wb"))


def _listen(channel: Channel, drain: Drain) -> None:
    for message in channel:
        if isinstance(message, Finish):
            drain.journal.overflow = message.overflow
            break
        threading.Thread(target=_answer, args=(channel, drain, message), daemon=True).start()
    drain.writer_done.set()


def _answer(channel: Channel, drain: Drain, request: Request) -> None:
    rival = Rival(None)
    with suppress(Exception):  # The lanes meet the same fault, and report it.
        rival = drain.fetch_rival(request.content)
    channel.send(Answer(request.number, rival))


def _end_after_the_driver(
    channel: Channel, driver_done: threading.Event, timeout: float, sent: "SimpleQueue[int]"
) -> None:
    driver = os.getppid()
    while not driver_done.wait(1):
        if os.getppid() != driver:  # It died, and a child that it forked holds the pipe open.
            driver_done.set()
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        time.sleep(0.1)
        channel.send(Progress(sum(sent.get() for _ in range(sent.qsize()))))
    os._exit(GAVE_UP)


def main() -> None:
    channel, timeout = _channel_to_the_driver(), float(sys.argv[2])
    sent: SimpleQueue[int] = SimpleQueue()
    drain = Drain(
        Journal(Path(sys.argv[1])),
        stall_timeout=_STALL_S if timeout == math.inf else max(timeout, _STALL_S),
        best_first=True,
        writer_done=threading.Event(),
        notices=Notices(forward=lambda message, cause: channel.send(Notice(message, cause))),
        progress=sent.put,
        on_run=lambda run_id: channel.send(RunCreated(run_id)),
    )
    for target, arguments in (
        (_listen, (channel, drain)),
        (_end_after_the_driver, (channel, drain.writer_done, timeout, sent)),
    ):
        threading.Thread(target=target, args=arguments, daemon=True).start()
    outcome = drain.run()
    channel.send(Report(outcome.holdings))
    os._exit(0 if outcome.delivered else GAVE_UP)  # Tearing down MLflow's modules takes a second.


if __name__ == "__main__":
    main()
