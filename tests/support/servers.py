"""Real servers on 127.0.0.1, each a context manager that ends what it started."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import requests

ROOT = Path(__file__).parents[2]
S3_KEYS = {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test"}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_for(condition, timeout=120):
    """The condition's first true value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {condition}"
        time.sleep(0.05)
    return value


@contextmanager
def running(command, log, is_ready, stop=signal.SIGKILL, **options):
    with log.open("wb") as output:
        process = subprocess.Popen(
            [str(part) for part in command],
            stdout=output,
            stderr=output,
            cwd=log.parent,
            start_new_session=True,
            **options,
        )

    def has_started():
        assert process.poll() is None, log.read_text()[-3000:]
        with suppress(OSError):
            return is_ready()

    try:
        wait_for(has_started, 180)
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, stop)
        process.wait()


@contextmanager
def mlflow_server(folder, store_uri, *arguments, env=None):
    """Yields the server's URL. It keeps artifacts in `folder`, unless `arguments` say otherwise."""
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    command = [sys.executable, "-m", "mlflow", "server", "--backend-store-uri", store_uri]
    command += ["--host", "127.0.0.1", "--port", port, "--workers", "1", *arguments]
    env = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"} | (env or {})

    def is_ready():
        return requests.get(f"{url}/health", timeout=5).ok

    with running(command, Path(folder) / "mlflow-server.log", is_ready, env=env):
        # MLflow 3.19 can break for good if its first search meets its first use of the registry.
        requests.post(f"{url}/api/2.0/mlflow/runs/search", json={}, timeout=60)
        yield url


def _program(name, *patterns):
    found = [path for pattern in patterns for path in sorted(Path("/").glob(pattern.lstrip("/")))]
    program = shutil.which(name) or (found and found[-1])
    assert program, f"{name} is missing: run scripts/install-services"
    return program


@contextmanager
def postgres():
    """Yields the URI of an empty database, with a password in it."""
    initdb = Path(_program("initdb", "/usr/lib/postgresql/*/bin/initdb")).resolve()
    as_user = {"user": "postgres"} if os.geteuid() == 0 else {}  # It refuses to run as root.
    with tempfile.TemporaryDirectory() as name:
        folder, port = Path(name), free_port()
        (folder / "password").write_text("pg-hunter2")
        if as_user:
            shutil.chown(folder, **as_user)
        subprocess.run(
            [initdb, "-D", "data", "-U", "mlflow", "--pwfile=password", "-A", "md5", "-E", "UTF8"],
            cwd=folder,
            check=True,
            capture_output=True,
            **as_user,
        )
        command = [
            initdb.with_name("postgres"),
            "-D",
            "data",
            "-h",
            "127.0.0.1",
            "-p",
            port,
            "-k",
            "",
        ]

        def is_ready():
            check = [initdb.with_name("pg_isready"), "-q", "-h", "127.0.0.1", "-p", str(port)]
            return subprocess.run(check).returncode == 0

        with running(command, folder / "log", is_ready, signal.SIGQUIT, **as_user):
            login = "mlflow:pg-hunter2"
            yield f"postgresql+psycopg2://{login}@127.0.0.1:{port}/postgres"


@contextmanager
def s3_server(folder):
    """Yields the endpoint of a SeaweedFS that has a bucket named `bucket`."""
    import boto3
    from botocore.config import Config
    from botocore.exceptions import BotoCoreError, ClientError

    weed = _program("weed", f"{ROOT}/.services/seaweedfs/bin/weed")
    ports = {part: free_port() for part in ("master", "volume", "filer", "s3")}
    command = [weed, "server", "-s3", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"]
    command += ["-master.volumeSizeLimitMB=64", "-volume.max=50", "-master.telemetry=false"]
    command += ["-s3.port.iceberg=0"]
    for part, port in ports.items():
        command += [f"-{part}.port={port}", f"-{part}.port.grpc={free_port()}"]
    endpoint = f"http://127.0.0.1:{ports['s3']}"
    client = boto3.client(
        "s3",
        endpoint_url=endpoint,
        region_name="us-east-1",
        config=Config(retries={"total_max_attempts": 1}),
        **{name.lower(): value for name, value in S3_KEYS.items()},
    )

    def is_ready():
        with suppress(BotoCoreError, ClientError):
            if not client.list_buckets()["Buckets"]:
                client.create_bucket(Bucket="bucket")
            return client.put_object(Bucket="bucket", Key="ready", Body=b"1")

    with running(command, Path(folder) / "weed.log", is_ready, env=os.environ | S3_KEYS):
        yield endpoint
