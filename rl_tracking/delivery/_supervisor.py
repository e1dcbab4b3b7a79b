"""The driver's side of the sender process: start it, pass on its warnings, restart it, end it."""

import json
import os
import subprocess
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from rl_tracking._notices import Notices
from rl_tracking.delivery._journal import Journal

NOTICE_PREFIX = "rl_tracking notice "
GAVE_UP = 3  # The sender's exit code when it stops with events left.


class Supervisor:
    """The sender follows the journal until a line comes on its stdin, or the driver dies."""

    def __init__(
        self, journal: Journal, secrets: Mapping[str, str], timeout: float, notices: Notices
    ) -> None:
        self._command = [sys.executable, "-m", "rl_tracking._sender", journal.folder, str(timeout)]
        self._environment = {**os.environ, **secrets, "OMP_NUM_THREADS": "1"}
        self._timeout = timeout
        self._notices = notices
        self._lock = threading.Lock()
        self._closing = threading.Event()
        self._stopped = False
        self._process = self._start()
        self._thread = threading.Thread(target=self._watch, name="rl_tracking", daemon=True)
        self._thread.start()

    def _start(self) -> "subprocess.Popen[str]":
        return subprocess.Popen(
            [str(part) for part in self._command],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            # `-m` imports from the working folder, where a user's file could shadow a library.
            cwd=Path(__file__).parents[2],
            env=self._environment,
            text=True,
            errors="replace",
            start_new_session=True,  # Ctrl-C is for the driver, which then waits for the sender.
        )

    def _watch(self) -> None:
        for deaths in range(1, sys.maxsize):
            last_line = ""
            with self._process as process:
                for line in process.stdout or ():
                    if line.startswith(NOTICE_PREFIX):
                        with suppress(ValueError):
                            self._notices.warn(*json.loads(line.removeprefix(NOTICE_PREFIX)))
                    else:
                        last_line = line.strip() or last_line
            if self._stopped or (self._closing.is_set() and process.returncode in (0, GAVE_UP)):
                return
            detail = f": {last_line}" if process.returncode > 0 else ""
            self._notices.warn(
                f"The sender process ended (code {process.returncode}{detail}) and is restarted.",
                "sender died",
            )
            self._closing.wait(min(30.0, 0.1 * deaths))
            with self._lock, self._notices.guard("restarting the sender"):
                if self._stopped:
                    return
                self._process = self._start()
                if self._closing.is_set():
                    self._say_done()

    def _say_done(self) -> None:
        # Closing is not enough: a child that the driver forked holds the pipe open too.
        with suppress(OSError, ValueError):
            if stdin := self._process.stdin:
                os.write(stdin.fileno(), b"\n")

    def finish(self) -> None:
        """Wait until all is sent or the timeout passes. No process is left either way."""
        try:
            with self._lock:
                self._closing.set()
                self._say_done()
            self._thread.join(min(self._timeout, threading.TIMEOUT_MAX))
        finally:
            with self._lock:
                self._stopped = True
                self._process.kill()
            self._thread.join(5)
