"""The driver's side of the sender process: start it, pass on its warnings, restart it, end it."""

import json
import math
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tenacity import RetryCallState, Retrying, retry_if_result, wait_incrementing

from rl_tracking._notices import Notices
from rl_tracking.delivery._journal import Journal, Overflow

NOTICE_PREFIX = "rl_tracking notice "
PROGRESS_PREFIX = "rl_tracking sent "
GAVE_UP = 3  # The sender's exit code when it stops with events left.
_SILENCE_S = 120  # At the end, a sender that lives reports several times a second.
_FINAL_DEATHS = 5


def _own_process_group() -> dict[str, Any]:
    """Options for a child that Ctrl-C does not reach. The driver then waits for it."""
    if sys.platform == "win32":
        return {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
    return {"start_new_session": True}


@contextmanager
def _interruptible() -> Iterator[None]:
    """Let one Ctrl-C end the block, and no more. Tune's own handler would only take note of it."""
    previous = None
    with suppress(ValueError):  # Only the main thread gets signals.
        previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with suppress(KeyboardInterrupt):
            yield
    finally:
        if previous is not None:
            signal.signal(signal.SIGINT, previous)


class Supervisor:
    """Runs the sender process, and restarts it if it dies.

    The sender follows the journal until a line comes on its stdin, or the driver dies.
    """

    def __init__(
        self, journal: Journal, secrets: Mapping[str, str], timeout: float | None, notices: Notices
    ) -> None:
        seconds = None if timeout is None else float(timeout)
        self._command = [sys.executable, "-m", "rl_tracking._sender", journal.folder, seconds]
        own = {"OMP_NUM_THREADS": "1", "PYTHONIOENCODING": "utf-8"}
        self._environment = {**os.environ, **secrets, **own}
        self._timeout = math.inf if timeout is None else timeout
        self._notices = notices
        self._lock = threading.Lock()
        self._closing = threading.Event()
        self._last_line = b"\n"
        self._stopped = False
        self._sent = 0
        self._heard_at = 0.0
        self._final_deaths = 0  # In a row, since the sweep's end and without progress
        self._process = self._start()
        self._thread = threading.Thread(target=self._watch, name="rl_tracking", daemon=True)
        self._thread.start()

    def _start(self) -> "subprocess.Popen[bytes]":
        return subprocess.Popen(
            [str(part) for part in self._command],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            # `-m` imports from the working folder, where a user's file could shadow a library.
            cwd=Path(__file__).parents[2],
            env=self._environment,
            **_own_process_group(),
        )

    def _watch(self) -> None:
        def has_died(attempt_failed: bool) -> bool:
            self._final_deaths += attempt_failed and self._closing.is_set()
            return attempt_failed and self._final_deaths < _FINAL_DEATHS

        Retrying(
            retry=retry_if_result(has_died),
            wait=wait_incrementing(0.1, 0.1, max=30),
            sleep=self._pause,
            before=self._restart,
        )(self._listen)

    def _pause(self, seconds: float) -> None:
        self._closing.wait(seconds)

    def _restart(self, attempt: RetryCallState) -> None:
        with self._lock, self._notices.guard("restarting the sender"):
            if attempt.attempt_number > 1 and not self._stopped:
                self._process = self._start()
                if self._closing.is_set():
                    self._say_done()

    def _listen(self) -> bool:
        """Pass on what the sender says until it ends. True if it died."""
        last_line, process = "", self._process
        with suppress(OSError, ValueError), process:  # Its pipes are closed if it did not restart.
            for line in (raw.decode(errors="replace").strip() for raw in process.stdout or ()):
                self._heard_at = time.monotonic()
                with suppress(ValueError):
                    if line.startswith(NOTICE_PREFIX):
                        self._notices.warn(*json.loads(line.removeprefix(NOTICE_PREFIX)))
                    elif not line.startswith(PROGRESS_PREFIX):
                        last_line = line or last_line
                    elif count := int(line.removeprefix(PROGRESS_PREFIX)):
                        self._sent, self._final_deaths = self._sent + count, 0
        code = process.wait()
        if self._stopped or (self._closing.is_set() and code in (0, GAVE_UP)):
            return False
        detail = f": {last_line}" if code > 0 else ""
        self._notices.warn(
            f"The sender process ended (code {code}{detail}) and is restarted.", "sender died"
        )
        return True

    def _say_done(self) -> None:
        """Send the last line. Closing is not enough: a forked child holds the pipe open too."""

        def write(process: "subprocess.Popen[bytes]") -> None:
            with suppress(OSError, ValueError):
                if process.stdin:
                    process.stdin.write(self._last_line)
                    process.stdin.flush()

        # A long line fills the pipe, and a sender that hangs must not hold the driver.
        threading.Thread(target=write, args=[self._process], daemon=True).start()

    def finish(self, overflow: Overflow, progress: Callable[[int], None]) -> bool:
        """Wait until the sender ends, the timeout passes or the user presses Ctrl-C.

        Returns whether all is sent. No process is left either way.
        """
        self._heard_at = time.monotonic()
        deadline, shown = self._heard_at + self._timeout, 0
        try:
            with _interruptible():
                with self._lock:
                    self._last_line = json.dumps(asdict(overflow)).encode() + b"\n"
                    self._closing.set()
                    self._say_done()
                while self._thread.is_alive():
                    if time.monotonic() >= min(deadline, self._heard_at + _SILENCE_S):
                        break
                    time.sleep(0.02)
                    sent = self._sent
                    progress(sent - shown)
                    shown = sent
        finally:
            with self._lock:
                self._stopped = True
                self._process.kill()
            self._thread.join(5)
        return self._process.returncode == 0
