"""The driver's side of the sender process: start it, pass on its warnings, restart it, end it."""

import itertools
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path

from rl_tracking.delivery._channel import (
    BLOCKED,
    GAVE_UP,
    Answer,
    Channel,
    Finish,
    Message,
    Notice,
    Progress,
    Report,
    Request,
    RunCreated,
)
from rl_tracking.delivery.journal._journal import Journal, Overflow
from rl_tracking.delivery.sender._playoffs import Holding, Rival, RivalRequest
from rl_tracking.utils.interrupts import interruptible, own_process_group
from rl_tracking.utils.notices import Notices

_SILENCE_S = 120  # At the end, a sender that lives reports several times a second.
_FINAL_DEATHS = 5
_LONGEST_PAUSE_S = 30
_LOGIN_CHECK_S = 2


class _SenderProcess:
    """One life of the sender."""

    def __init__(self, arguments: list[str], variables: Mapping[str, str]) -> None:
        self.process = process = subprocess.Popen(
            [sys.executable, "-m", "rl_tracking.delivery.sender", *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            # `-m` imports from the working folder, where a user's file could shadow a library.
            cwd=Path(__file__).parents[2],
            env=variables,
            **own_process_group(),
        )
        assert process.stdin and process.stdout
        self.channel = Channel(process.stdout, process.stdin)
        self.has_old_login = False
        self.last_printed = ""
        self._reader = threading.Thread(target=self._read_what_it_prints, daemon=True)
        self._reader.start()

    def _read_what_it_prints(self) -> None:
        assert self.process.stderr
        with self.process.stderr as lines:
            for line in lines:
                self.last_printed = line.decode(errors="replace").strip() or self.last_printed

    def tell(self, message: Message) -> None:
        """A long message fills the pipe, and a sender that hangs must not hold the driver."""
        threading.Thread(target=self.channel.send, args=[message], daemon=True).start()

    def exit_code(self) -> int:
        code = self.process.wait()
        self._reader.join(1)
        for pipe in filter(None, (self.process.stdout, self.process.stdin)):
            with suppress(OSError):
                pipe.close()
        return code


class Supervisor:
    """Runs the sender process, and restarts it if it dies.

    The sender follows the journal until it is told to finish, or the driver dies. Closing its pipe
    would not do: a forked child holds that open too. `login` gives its variables. A token may
    expire, so a sender that is blocked is replaced as soon as they change.
    """

    def __init__(
        self,
        journal: Journal,
        login: Callable[[], Mapping[str, str]],
        timeout: float,
        notices: Notices,
    ) -> None:
        self.timeout = timeout
        self.holdings: Sequence[Holding] = ()
        self.run_id: Future[str] = Future()  # Of the outermost run
        self._arguments = [str(journal.folder), str(float(timeout))]
        own = {"OMP_NUM_THREADS": "1", "PYTHONIOENCODING": "utf-8"}
        self._variables = {**os.environ, **login(), **own}
        self._login = login
        self._notices = notices
        self._lock = threading.Lock()
        self._closing = threading.Event()
        self._finish = Finish(Overflow())
        self._is_stopped = False
        self._requests: list[tuple[Request, Future[Rival]]] = []  # By number
        self._sent = 0
        self._heard_at = 0.0
        self._final_deaths = 0  # In a row, since the sweep's end and without progress
        self._sender = _SenderProcess(self._arguments, self._variables)
        self._thread = threading.Thread(target=self._watch, name="rl_tracking", daemon=True)
        self._thread.start()

    def _watch(self) -> None:
        for deaths in itertools.count(1):
            for message in self._sender.channel:
                self._heard_at = time.monotonic()
                self._take(message)
            if not self._needs_a_successor(self._sender):
                return
            if self._closing.is_set():
                self._final_deaths += 1
            if self._final_deaths >= _FINAL_DEATHS:
                return
            self._closing.wait(min(0.1 * deaths, _LONGEST_PAUSE_S))
            with self._lock, self._notices.guard("restarting the sender"):
                self._restart()

    def _take(self, message: Message) -> None:
        match message:
            case Notice(text, cause) if cause.startswith(BLOCKED):
                if not self._replace_if_login_is_old(self._sender):
                    self._notices.warn(text, cause)
                    waiting = threading.Thread(target=self._wait_for_a_login, daemon=True)
                    waiting.start()
            case Notice(text, cause):
                self._notices.warn(text, cause)
            case RunCreated(run_id) if not self.run_id.done():
                self.run_id.set_result(run_id)
            case Answer(number, content):
                self._requests[number][1].set_result(content)
            case Progress(events) if events:
                self._sent += events
                self._final_deaths = 0
            case Report(holdings):
                self.holdings = holdings

    def _needs_a_successor(self, ended: _SenderProcess) -> bool:
        code = ended.exit_code()
        if self._is_stopped:
            return False
        if ended.has_old_login:
            return True
        if self._closing.is_set() and code in (0, GAVE_UP):
            return False
        detail = f": {ended.last_printed}" if code > 0 else ""
        self._notices.warn(
            f"The sender process ended (code {code}{detail}) and is restarted.", "sender died"
        )
        return True

    def _restart(self) -> None:
        if self._is_stopped:
            return
        self._sender = _SenderProcess(self._arguments, self._variables)
        if self._closing.is_set():
            self._sender.tell(self._finish)
            return
        for request, answer in self._requests:
            if not answer.done():
                self._sender.tell(request)

    def _replace_if_login_is_old(self, sender: _SenderProcess) -> bool:
        login = self._login()
        with self._lock:
            if sender is self._sender and not login.items() <= self._variables.items():
                self._variables |= login
                sender.has_old_login = True
                sender.process.kill()
            return sender.has_old_login

    def _wait_for_a_login(self) -> None:
        sender = self._sender
        while sender.process.poll() is None and not self._replace_if_login_is_old(sender):
            time.sleep(_LOGIN_CHECK_S)

    def ask_for_rival(self, content: RivalRequest) -> Future[Rival]:
        """Have the sender fetch a playoff's rival. If MLflow is down, no answer comes."""
        with self._lock:  # A sender that starts just now must be asked only once.
            request, answer = Request(len(self._requests), content), Future[Rival]()
            self._requests.append((request, answer))
            self._sender.tell(request)
        return answer

    def finish(self, overflow: Overflow, progress: Callable[[int], None]) -> bool:
        """Wait until the sender ends, the timeout passes or the user presses Ctrl-C.

        Returns whether all is sent. No process is left either way.
        """
        self._heard_at = time.monotonic()
        deadline, shown = self._heard_at + self.timeout, 0
        try:
            with interruptible():
                with self._lock:
                    self._finish = Finish(overflow)
                    self._closing.set()
                    self._sender.tell(self._finish)
                while self._thread.is_alive():
                    if time.monotonic() >= min(deadline, self._heard_at + _SILENCE_S):
                        break
                    time.sleep(0.02)
                    sent = self._sent
                    progress(sent - shown)
                    shown = sent
        finally:
            with self._lock:
                self._is_stopped = True
                self._sender.process.kill()
            self._thread.join(5)
        return self._sender.process.returncode == 0
