"""Sending journals: in the test's own process, which spares a sender's imports, or as users do."""

import resource
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psutil
from click.testing import CliRunner

from rl_tracking.cli import main
from rl_tracking.delivery.journal._journal import find_journals
from rl_tracking.delivery.sender._drain import Drain

SENDER = "rl_tracking.delivery.sender"


def draw_nothing(client, run_id, subject):
    pass


def drain(journal, draw=False, **options):
    """Send one journal. Its pictures take a second each, so they are drawn only if asked for."""
    if not draw:
        options["draw"] = draw_nothing
    return Drain(journal, **{"gather_s": 0.1} | options).run()


def send(folder, **options):
    journals = find_journals(folder)
    assert journals, f"no journal in {folder}"
    outcomes = [drain(journal, **options) for journal in journals]
    assert all(outcome.delivered for outcome in outcomes)
    return outcomes


def command(*arguments, code=0, **options):
    """Run `rl-tracking` as users do, in a new interpreter. Returns all that it printed."""
    line = [sys.executable, "-m", "rl_tracking", *map(str, arguments)]
    done = subprocess.run(line, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **options)
    assert done.returncode == code, done.stdout.decode()
    return done.stdout.decode()


def command_here(*arguments, code=0):
    """The same in this process, which spares the imports."""
    done = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert done.exit_code == code, done.output
    return done.output


def senders(parent=None):
    children = psutil.Process(parent).children()
    return [c for c in children if c.status() != "zombie" and SENDER in c.cmdline()]


@contextmanager
def following(journal, **options):
    """Send a journal while the block writes to it, and to its end afterwards."""
    done = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        outcome = pool.submit(drain, journal, writer_done=done, **options)
        try:
            yield outcome
        finally:
            done.set()
    outcome.result()


@contextmanager
def full_disk(size=0):
    """No file of this process, or of those that it starts, can grow past `size`."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
