"""A loopback proxy in front of a real MLflow server, which injects faults."""

import json
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

DROP = "drop the connection"
LOSE_REPLY = "store the write, then drop the connection"


@dataclass
class Request:
    method: str
    path: str
    headers: dict
    body: bytes
    time: float = field(default_factory=time.monotonic)

    @property
    def json(self):
        with suppress(ValueError):
            return json.loads(self.body)
        return {}


@dataclass
class Reply:
    status: int
    code: str | None = None
    headers: dict = field(default_factory=dict)
    message: str = "injected"
    body: bytes | None = None  # Instead of an error


INVALID = Reply(400, "INVALID_PARAMETER_VALUE")


def without_logged_models(request):
    """The rule of a server of MLflow 2. A version's files then go on its run."""
    return Reply(404, "ENDPOINT_NOT_FOUND") if "logged-models" in request.path else None


class Proxy:
    """`rule(request)` returns None to pass the request on, or a Reply, DROP or LOSE_REPLY."""

    def __init__(self, url):
        self.url = url
        self.rule = lambda request: None
        self.requests = []


def forward(server_url, request):
    """The real server's status and body."""
    connection = HTTPConnection(upstream := server_url.removeprefix("http://"))
    headers = request.headers | {"Host": upstream, "Content-Length": str(len(request.body))}
    connection.request(request.method, request.path, request.body, headers)
    reply = connection.getresponse()
    content = reply.read()
    connection.close()
    return reply.status, content


@contextmanager
def proxy_to(server_url, tls=None):
    class Handler(BaseHTTPRequestHandler):
        def handle_request(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            request = Request(self.command, self.path, dict(self.headers), body)
            proxy.requests.append(request)
            verdict = proxy.rule(request)
            if isinstance(verdict, Reply) and verdict.body is not None:
                self.answer(verdict.status, verdict.headers, verdict.body)
            elif isinstance(verdict, Reply):
                error = {"error_code": verdict.code, "message": verdict.message}
                content = json.dumps(error).encode() if verdict.code else b"<html>injected</html>"
                self.answer(verdict.status, verdict.headers, content)
            elif verdict != DROP:
                status, content = forward(server_url, request)
                if verdict != LOSE_REPLY:
                    self.answer(status, {"Content-Type": "application/json"}, content)

        def answer(self, status, headers, content):
            with suppress(OSError):
                self.send_response(status)
                for name, value in (headers | {"Content-Length": len(content)}).items():
                    self.send_header(name, str(value))
                self.end_headers()
                self.wfile.write(content)

        def log_message(self, *args):
            pass

        do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = handle_request

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    if tls:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
    proxy = Proxy(f"http{'s' * bool(tls)}://127.0.0.1:{server.server_port}")
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    try:
        yield proxy
    finally:
        server.shutdown()
        server.server_close()
