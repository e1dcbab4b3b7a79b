"""The sender process: `python -m rl_tracking._sender JOURNAL TIMEOUT`."""

import json
import os
import select
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

from rl_tracking._notices import Notices
from rl_tracking.delivery._drain import drain
from rl_tracking.delivery._journal import Journal
from rl_tracking.delivery._supervisor import GAVE_UP, NOTICE_PREFIX
from rl_tracking.report import illustrate


class _DriverNotices(Notices):
    """Warnings go to the driver, whose log the user reads."""

    def _emit(self, message: str, cause: str) -> None:
        with suppress(OSError):  # The driver may be dead.
            os.write(1, f"\n{NOTICE_PREFIX}{json.dumps([message, cause])}\n".encode())


def _end_after_the_driver(driver_done: threading.Event, timeout: float) -> None:
    driver = os.getppid()
    while not select.select([0], [], [], 1)[0] and os.getppid() == driver:
        pass
    driver_done.set()
    time.sleep(min(timeout, 1e9))
    os._exit(GAVE_UP)


def main() -> None:
    journal, timeout = Journal(Path(sys.argv[1])), float(sys.argv[2])
    driver_done = threading.Event()
    threading.Thread(target=_end_after_the_driver, args=(driver_done, timeout), daemon=True).start()
    outcome = drain(
        journal,
        patience=timeout,
        writer_done=driver_done,
        notices=_DriverNotices(),
        illustrate=illustrate,
    )
    os._exit(0 if outcome.delivered else GAVE_UP)  # Tearing down MLflow's modules takes a second.


if __name__ == "__main__":
    main()
