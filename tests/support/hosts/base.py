"""What all imitations share."""

import json
import os
import re
from contextlib import contextmanager
from dataclasses import replace
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

from tests.support.proxy import Reply, Request, forward, proxy_to
from tests.support.servers import ROOT, free_port

API = "/api/2.0/mlflow/"
BY_NAME = re.compile(r"name ?= ?'[^']+'")


class RefusedError(Exception):
    def __init__(self, message, code="INVALID_PARAMETER_VALUE", status=400):
        self.reply = Reply(status, code, {"Content-Type": "application/json"}, message)


def require(condition, *refusal):
    if not condition:
        raise RefusedError(*refusal)


def no_route(route):
    return RefusedError(f"No API found for {route}", "ENDPOINT_NOT_FOUND", 404)


def as_reply(data, status=200):
    return Reply(
        status, headers={"Content-Type": "application/json"}, body=json.dumps(data).encode()
    )


def tags_in(data):
    """The tags of a request, be they one or many."""
    single = [data] if "key" in data else []
    return {tag["key"]: tag.get("value", "") for tag in data.get("tags", single)}


class Imitation:
    """`fault(request)` may answer ahead of the host. `refused` lists the routes that it refused."""

    plugin = None
    stores = property(lambda self: {"tracking_uri": self.uri})

    def __init__(self, server):
        self.server = server
        self.files = {}
        self.refused = []
        self.fault = lambda request: None

    def tls(self):
        return None

    @contextmanager
    def running(self):
        with proxy_to(self.server, self.tls()) as self.proxy:
            self.url, self.proxy.rule = self.proxy.url, self._rule
            yield self

    def variables(self):
        """The credentials that a user of the host has."""
        return {}

    def environment(self):
        """For a new process. Whatever a vendor's library sends elsewhere goes to a closed port."""
        nowhere = f"http://127.0.0.1:{free_port()}"
        fence = {"http_proxy": nowhere, "https_proxy": nowhere, "no_proxy": "127.0.0.1,localhost"}
        own = {"PYTHONPATH": os.environ["PYTHONPATH"]}
        if self.plugin:
            plugin = ROOT / ".services" / self.plugin
            assert plugin.is_dir(), f"{plugin} is missing: run scripts/install-services"
            own["PYTHONPATH"] += f"{os.pathsep}{plugin}"
        return (
            fence | {name.upper(): value for name, value in fence.items()} | own | self.variables()
        )

    def _rule(self, request):
        if verdict := self.fault(request):
            return verdict
        url = urlsplit(request.path)
        fields = request.json if isinstance(request.json, dict) else {}
        try:
            answer = self.answer(request, unquote(url.path), dict(parse_qsl(url.query)) | fields)
        except RefusedError as refusal:
            self.refused.append((url.path, refusal.reply.message))
            return refusal.reply
        return answer if isinstance(answer, Reply) else as_reply(answer)

    def answer(self, request, path, data):
        raise NotImplementedError

    def ask(self, method, route, data):
        """The real server's answer. Its errors become ours."""
        request = Request(method, API + route, {"Content-Type": "application/json"}, b"")
        if method == "GET":
            request = replace(request, path=f"{request.path}?{urlencode(data)}")
        else:
            request = replace(request, body=json.dumps(data).encode())
        status, content = forward(self.server, request)
        if not content.startswith(b"{"):
            require(
                status < 500, f"The server behind has failed: {route}", "INTERNAL_ERROR", status
            )
            raise no_route(route)
        reply = json.loads(content)
        require(status == 200, reply.get("message"), reply.get("error_code"), status)
        return reply

    def with_locations(self, reply, location):
        """A reply whose artifact URIs are the host's. `location` gets the server's own path."""
        text = re.sub(r'mlflow-artifacts:/([^"]*)', lambda m: location(m[1]), json.dumps(reply))
        return json.loads(text)

    def children(self, folder):
        """The names directly below a folder of `files`, each with its size or None for a folder."""
        prefix = folder.rstrip("/") + "/"
        below = {
            p.removeprefix(prefix): d for p, d in list(self.files.items()) if p.startswith(prefix)
        }
        return {p.split("/")[0]: None if "/" in p else len(d) for p, d in below.items()}
