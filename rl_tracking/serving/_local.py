"""The command's service: an application on a Ray of its own, until a signal ends it."""

import logging
import os
import re
import signal
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import psutil

from rl_tracking.errors import ArgumentError, RLTrackingError
from rl_tracking.serving._app import QUIET, serve_app
from rl_tracking.serving._source import Following, Registry

_APP = "rl-tracking"


def serve_here(
    name: str,
    stage: str,
    *,
    host: str,
    port: int,
    replicas: int,
    ready: Callable[[str], None],
    **options: Any,
) -> None:
    """Serve until SIGTERM or Ctrl-C, and tell `ready` the URL. It must come before Ray's import."""
    # Despite its name, this keeps Ray's own ports, through which anyone can run code, on 127.0.0.1.
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    os.environ.setdefault("PYTHONWARNINGS", "ignore::DeprecationWarning")  # Of Ray to itself
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt, SystemExit):  # Ray's handler raises the second.
        options |= {"graceful_shutdown_wait_loop_s": 0.5, "max_constructor_retry_count": 1}
        app = serve_app(name, stage, num_replicas=replicas, **options)
        same = (options[key] for key in ("every", "module", "tracking_uri", "registry_uri"))
        Registry(Following.of(name, stage, *same)).first()  # A typo shows before Ray starts.
        _run(app, host, _free_port(host, port), replicas, ready)


def _free_port(host: str, port: int) -> int:
    """Serve would share a port that another Serve has, and each would get half of the requests."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        with socket.create_server((host, port), family=family) as probe:
            return int(probe.getsockname()[1])
    except OSError as error:
        raise ArgumentError(
            f"Cannot listen on {host}, port {port}: {error.strerror}. Choose another --port."
        ) from None


@contextmanager
def _children_deaf_to_sigterm() -> Iterator[None]:
    """systemd signals every process at once, but Ray must outlive the last requests."""
    mask = getattr(signal, "pthread_sigmask", lambda *_: None)  # Windows has none.
    mask(signal.SIG_BLOCK, [signal.SIGTERM])
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # Ray has set its own.
        mask(signal.SIG_UNBLOCK, [signal.SIGTERM])


def _run(app: Any, host: str, port: int, replicas: int, ready: Callable[[str], None]) -> None:
    import ray
    from ray import serve

    try:
        # Never a cluster that is running: the end of this command would end all that it serves.
        with _children_deaf_to_sigterm():
            ray.init("local", num_cpus=replicas, include_dashboard=False, logging_level="WARNING")
        logging.getLogger("ray.serve").setLevel(logging.WARNING)
        serve.start(http_options={"host": host, "port": port}, logging_config=QUIET)
        try:
            serve.run(app, name=_APP)
        except RuntimeError:
            status = serve.status().applications[_APP]
            messages = [status.message, *(each.message for each in status.deployments.values())]
            cause = max(messages, key=len).strip().rpartition("\n")[2]  # The end of its traceback
            cause = re.sub(r"^rl_tracking\S+: ", "", cause)
            raise RLTrackingError(f"The service did not start. {cause}") from None
        with suppress(KeyboardInterrupt):
            ready(f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}")
            while True:
                time.sleep(60)
        serve.delete(_APP)  # It lets the requests end that are under way.
    finally:
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, signal.SIG_IGN)
        # Ray would wait a second for each to heed SIGTERM. It still needs its GCS for this.
        for child in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                if child.name() != "gcs_server":
                    child.kill()
        ray.shutdown()
