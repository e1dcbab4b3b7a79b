"""A GitLab project's experiments."""

import re

from tests.support.hosts.base import API, Imitation, as_reply, require, tags_in
from tests.support.proxy import Reply

_ROUTES = re.compile(
    r"experiments/(create|get|get-by-name|search)|registered-models/(create|get)|"
    r"runs/(create|get|search|update|delete|log-batch|set-tag)"
)


class GitLab(Imitation):
    """Searches without filters, tags that are set once, files without folders, and few routes."""

    token = "glpat-for-tests"  # pragma: allowlist secret

    def __init__(self, server, path="/api/v4/projects/7/ml/mlflow"):
        super().__init__(server)
        self._root = path

    uri = property(lambda self: self.url + self._root)

    def variables(self):
        return {"MLFLOW_TRACKING_TOKEN": self.token}

    def answer(self, request, path, data):
        if request.headers.get("Authorization") != f"Bearer {self.token}":
            return as_reply({"message": "401 Unauthorized"}, 401)
        if file := re.fullmatch(
            r".*/mlflow-artifacts/artifacts/\w+/(\w+)/artifacts/([\w.-]+)", path
        ):
            if request.method == "PUT":
                self.files["/".join(file.groups())] = request.body
            return Reply(200, body=self.files["/".join(file.groups())])
        route = path.removeprefix(self._root + API)
        if not _ROUTES.fullmatch(route):
            self.refused.append((path, "no route"))
            return as_reply({"error": "404 Not Found"}, 404)
        if route == "runs/search":
            data = {
                "experiment_ids": data["experiment_ids"][:1],
                "page_token": data.get("page_token"),
            }
        if route in ("runs/log-batch", "runs/set-tag") and tags_in(data):
            run = self.ask("GET", "runs/get", {"run_id": data["run_id"]})["run"]
            new = {k: v for k, v in tags_in(data).items() if k not in tags_in(run["data"])}
            require(new or route == "runs/log-batch", "The tag has already been taken.")
            data["tags"] = [{"key": key, "value": value} for key, value in new.items()]
        require(all(len(p["value"]) <= 250 for p in data.get("params", [])), "A param is too long.")
        return self.ask(request.method, route, data)
