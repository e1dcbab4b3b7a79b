"""The driver's side of the sender process: start it, pass on its warnings, restart it, end it."""

import json
import math
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from tenacity import RetryCallState, Retrying, retry_if_result, wait_incrementing

from rl_tracking.delivery._faults import BLOCKED
from rl_tracking.delivery.journal._journal import Journal, Overflow
from rl_tracking.delivery.sender._playoffs import Holding, Rival, RivalRequest
from rl_tracking.utils.interrupts import interruptible, own_process_group
from rl_tracking.utils.notices import Notices

NOTICE_PREFIX = "rl_tracking notice "
PROGRESS_PREFIX = "rl_tracking sent "
RIVAL_PREFIX = "rl_tracking rival "  # The driver's request, and the answer to it
HOLDING_PREFIX = "rl_tracking holding "
RUN_PREFIX = "rl_tracking run "
GAVE_UP = 3  # The sender's exit code when it stops with events left.
_SILENCE_S = 120  # At the end, a sender that lives reports several times a second.
_FINAL_DEATHS = 5
_LOGIN_CHECK_S = 2


class Supervisor:
    """Runs the sender process, and restarts it if it dies.

    The sender follows the journal until the last line comes on its stdin, or the driver dies.
    `login` gives its variables. A token may expire, so a sender that is blocked is replaced as soon
    as they change.
    """

    def __init__(
        self,
        journal: Journal,
        login: Callable[[], Mapping[str, str]],
        timeout: float | None,
        notices: Notices,
    ) -> None:
        seconds = None if timeout is None else float(timeout)
        self._command = [sys.executable, "-m", "rl_tracking._sender", journal.folder, seconds]
        own = {"OMP_NUM_THREADS": "1", "PYTHONIOENCODING": "utf-8"}
        self._environment = {**os.environ, **login(), **own}
        self._login = login
        self._is_renewed = False  # The running sender has an older login.
        self.timeout = math.inf if timeout is None else timeout
        self._notices = notices
        self._lock = threading.Lock()
        self._closing = threading.Event()
        self._last_line = b"\n"
        self._stopped = False
        self.holdings: list[Holding] = []
        self._rivals: dict[str, tuple[bytes, Future[Rival]]] = {}  # By the request's folder
        self.run_id: Future[str] = Future()  # Of the outermost run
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
            **own_process_group(),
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
                self._process, self._is_renewed = self._start(), False
                if self._closing.is_set():
                    self._say_done()
                    return
                for line, answer in list(self._rivals.values()):
                    if not answer.done():
                        self._say(line)

    def _renew(self, process: "subprocess.Popen[bytes]") -> bool:
        """End a sender if there is a newer login than its own, and say whether there was."""
        login = self._login()
        with self._lock:
            if process is self._process and not login.items() <= self._environment.items():
                self._environment |= login
                self._is_renewed = True
                process.kill()
            return self._is_renewed

    def _pass_on(self, message: str, cause: str) -> None:
        process = self._process

        def wait_for_a_login() -> None:
            while process.poll() is None and not self._renew(process):
                time.sleep(_LOGIN_CHECK_S)

        if cause.startswith(BLOCKED):
            if self._renew(process):
                return
            threading.Thread(target=wait_for_a_login, daemon=True).start()
        self._notices.warn(message, cause)

    def _listen(self) -> bool:
        """Pass on what the sender says until it ends. True if another must take its place."""
        last_line, process = "", self._process
        with suppress(OSError, ValueError), process:  # Its pipes are closed if it did not restart.
            for line in (raw.decode(errors="replace").strip() for raw in process.stdout or ()):
                self._heard_at = time.monotonic()
                with suppress(ValueError):
                    if line.startswith(NOTICE_PREFIX):
                        self._pass_on(*json.loads(line.removeprefix(NOTICE_PREFIX)))
                    elif line.startswith(HOLDING_PREFIX):
                        self.holdings.append(
                            Holding(**json.loads(line.removeprefix(HOLDING_PREFIX)))
                        )
                    elif line.startswith(RUN_PREFIX):
                        if not self.run_id.done():
                            self.run_id.set_result(line.removeprefix(RUN_PREFIX))
                    elif line.startswith(RIVAL_PREFIX):
                        folder, rival = json.loads(line.removeprefix(RIVAL_PREFIX))
                        self._rivals[folder][1].set_result(Rival(**rival))
                    elif not line.startswith(PROGRESS_PREFIX):
                        last_line = line or last_line
                    elif count := int(line.removeprefix(PROGRESS_PREFIX)):
                        self._sent, self._final_deaths = self._sent + count, 0
        code = process.wait()
        if self._is_renewed and not self._stopped:
            return True
        if self._stopped or (self._closing.is_set() and code in (0, GAVE_UP)):
            return False
        detail = f": {last_line}" if code > 0 else ""
        self._notices.warn(
            f"The sender process ended (code {code}{detail}) and is restarted.", "sender died"
        )
        return True

    def ask_for_rival(self, request: RivalRequest) -> Future[Rival]:
        """Have the sender fetch a playoff's rival. If MLflow is down, no answer comes."""
        line, answer = f"{RIVAL_PREFIX}{json.dumps(asdict(request))}\n".encode(), Future[Rival]()
        with self._lock:  # A sender that starts just now must be asked only once.
            self._rivals[request.folder] = line, answer
            self._say(line)
        return answer

    def _say_done(self) -> None:
        """Send the last line. Closing is not enough: a forked child holds the pipe open too."""
        self._say(self._last_line)

    def _say(self, line: bytes) -> None:
        def write(process: "subprocess.Popen[bytes]") -> None:
            with suppress(OSError, ValueError):
                if process.stdin:
                    process.stdin.write(line)
                    process.stdin.flush()

        # A long line fills the pipe, and a sender that hangs must not hold the driver.
        threading.Thread(target=write, args=[self._process], daemon=True).start()

    def finish(self, overflow: Overflow, progress: Callable[[int], None]) -> bool:
        """Wait until the sender ends, the timeout passes or the user presses Ctrl-C.

        Returns whether all is sent. No process is left either way.
        """
        self._heard_at = time.monotonic()
        deadline, shown = self._heard_at + self.timeout, 0
        try:
            with interruptible():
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
