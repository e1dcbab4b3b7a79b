"""Databricks, with Unity Catalog or with its workspace registry."""

import re
import uuid
from collections import Counter
from dataclasses import replace
from urllib.parse import quote

from tests.support.hosts.base import API, BY_NAME, Imitation, as_reply, no_route, require, tags_in
from tests.support.proxy import Reply

_TRACKED = "dbfs:/databricks/mlflow-tracking/"
_FILES, _FOLDERS = "/api/2.0/fs/files", "/api/2.0/fs/directories"
_REGISTRY = ("registered-models", "model-versions")


def _place_of(source):
    """Where the Files API has an artifact URI."""
    experiment, rest = source.removeprefix(_TRACKED).split("/", 1)
    rest = rest.replace("logged_models/", "LoggedModels/") if "logged_" in rest else f"Runs/{rest}"
    return f"/WorkspaceInternal/Mlflow/Artifacts/{experiment}/{rest}"


class _Databricks(Imitation):
    uri = "databricks"
    most_points = 10_000_000  # Of one run

    def __init__(self, server):
        super().__init__(server)
        self.user = f"{uuid.uuid4().hex[:8]}@example.com"
        self.token = "dapi-for-tests"  # pragma: allowlist secret
        self._points = Counter()

    def variables(self):
        return {"DATABRICKS_HOST": self.url, "DATABRICKS_TOKEN": self.token}

    def answer(self, request, path, data):
        if path.startswith("/signed/"):
            return self._file(request, path.removeprefix("/signed"))
        if path.startswith("/.well-known/"):
            return {}
        is_known = request.headers.get("Authorization") == f"Bearer {self.token}"
        require(is_known, "Invalid access token.", "PERMISSION_DENIED", 403)
        if path == "/api/2.0/preview/scim/v2/Me":
            return {"userName": self.user}
        if path.startswith(_FILES):
            return self._file(request, path.removeprefix(_FILES))
        if path.startswith(_FOLDERS):
            return self._folder(request, path.removeprefix(_FOLDERS).rstrip("/"))
        if path.endswith(("create-upload-url", "create-download-url")):
            return {"url": self.signed(data["path"])}
        route = path.removeprefix(API)
        if route.startswith(("unity-catalog/", *_REGISTRY)):
            return self.registry(request.method, route, data)
        if route.startswith("artifacts/"):
            return self._run_files(route, data)
        self._check_tracking(route, data)
        reply = self.ask(request.method, route, data)
        reply = self.with_locations(
            reply, lambda p: _TRACKED + p.replace("/models/", "/logged_models/")
        )
        return replace(as_reply(reply), headers={"x-databricks-org-id": "1"})

    def _run_files(self, route, data):
        """The way to a run's files that MLflow 3.1 takes."""
        run = self.ask("GET", "runs/get", {"run_id": data["run_id"]})["run"]["info"]
        root = _place_of(run["artifact_uri"].replace("mlflow-artifacts:/", _TRACKED))
        if route == "artifacts/list":
            return self.listing(root, data.get("path", ""))
        signed = [self.signed(f"{root}/{path}") for path in data["path"]]
        return {
            "credential_infos": [{"signed_uri": s, "type": "AWS_PRESIGNED_URL"} for s in signed]
        }

    def listing(self, root, inside):
        files = [
            {"path": f"{inside}/{name}".lstrip("/"), "is_dir": size is None, "file_size": size}
            for name, size in self.children(f"{root}/{inside}").items()
        ]
        return {"files": files}

    def signed(self, path):
        path = re.sub(
            r"^/Models(/[^/]+){3}", lambda name: name[0].lower().replace("/m", "/M", 1), path
        )
        return f"{self.url}/signed{quote(path)}"

    def _file(self, request, path):
        if request.method == "PUT":
            self.files[path] = request.body
            return {}
        require(path in self.files, "The file is not found.", "NOT_FOUND", 404)
        return Reply(200, body=self.files[path])

    def _folder(self, request, path):
        if not (children := self.children(path)):
            return Reply(404, "NOT_FOUND", body=b"" if request.method == "HEAD" else None)
        entries = [
            {
                "path": f"{path}/{name}",
                "name": name,
                "is_directory": size is None,
                "file_size": size or 0,
            }
            for name, size in children.items()
        ]
        return Reply(200, body=b"") if request.method == "HEAD" else {"contents": entries}

    def _check_tracking(self, route, data):
        if route in ("experiments/create", "experiments/get-by-name"):
            name = data.get("name") or data["experiment_name"]
            require(name.startswith("/"), "An experiment name must be an absolute path.")
            is_there = name.rpartition("/")[0] in ("/Shared", f"/Users/{self.user}")
            require(is_there, "Parent directory does not exist.", "RESOURCE_DOES_NOT_EXIST", 404)
        if route.startswith("runs/"):
            require(all(len(v) <= 5000 for v in tags_in(data).values()), "A tag is too long.")
        if metrics := data.get("metrics"):
            fits = self._points[data["run_id"]] + len(metrics) <= self.most_points
            require(
                fits, "The run has reached its limit of metric steps.", "RESOURCE_EXHAUSTED", 429
            )
            self._points[data["run_id"]] += len(metrics)

    def registry(self, method, route, data):
        raise NotImplementedError


class WorkspaceRegistry(_Databricks):
    """Stages and no aliases. The host copies a version's files, and signs each download."""

    stores = property(lambda self: {"tracking_uri": "databricks", "registry_uri": "databricks"})

    def registry(self, method, route, data):
        if route.startswith("unity-catalog/") or route.endswith("alias"):
            raise no_route(route)
        copy = f"/registry/{data.get('name')}/{data.get('version')}"
        if route == "model-versions/list-artifacts":
            return self.listing(copy, data.get("path", ""))
        if route == "model-versions/get-signed-download-uri":
            return {"signed_uri": self.signed(f"{copy}/{data['path']}")}
        if route == "model-versions/get-download-uri":
            return {
                "artifact_uri": f"dbfs:/databricks/mlflow-registry{copy}"
            }  # Nobody may read it.
        if route == "model-versions/search":
            require(BY_NAME.fullmatch(data.get("filter", "")), "Unsupported filter.")
        if route == "model-versions/delete":
            stage = self.ask("GET", "model-versions/get", data)["model_version"]["current_stage"]
            require(
                stage in ("None", "Archived"), "A version in an active stage cannot be deleted."
            )
        reply = self.ask(method, route, data)
        if route == "model-versions/create":
            version, place = reply["model_version"], _place_of(data["source"])
            for path in [path for path in list(self.files) if path.startswith(f"{place}/")]:
                target = f"/registry/{version['name']}/{version['version']}"
                self.files[path.replace(place, target)] = self.files[path]
        return reply


class UnityCatalog(_Databricks):
    """Names of three levels in lower case, no stages, and a search by name that gives no tags."""

    def __init__(self, server):
        super().__init__(server)
        self.pending = set()

    def registry(self, method, route, data):
        require(
            route.startswith("unity-catalog/"),
            "The legacy registry is disabled.",
            "PERMISSION_DENIED",
            403,
        )
        route = route.removeprefix("unity-catalog/")
        if route.endswith("repository-enabled"):
            return {}
        if "name" in data:
            data["name"] = data["name"].lower()
            has_levels = re.fullmatch(r"[^. ]+\.[^. ]+\.[^. ]+", data["name"])
            require(has_levels, "Bad model name: please specify all three levels.")
            require(data["name"].startswith("main."), "No such catalog.", "NOT_FOUND", 404)
        key = data.get("name"), data.get("version")
        if route == "model-versions/generate-temporary-credentials":
            return {"credentials": {"storage_mode": "DEFAULT_STORAGE"}}
        if route == "model-versions/get-download-uri":
            return {"artifact_uri": f"{self.url}/needs-scoped-credentials"}
        if route == "model-versions/finalize":
            self.pending.discard(key)
            method, route = "GET", "model-versions/get"
        if route == "model-versions/search":
            require(BY_NAME.fullmatch(data.get("filter", "")), "Only name='...' is supported.")
            data["filter"] = data["filter"].lower()
        if route in ("model-versions/create", "model-versions/set-tag"):
            self._check_tags(route, data)
        reply = self.ask(method, route, data)
        if route == "model-versions/create":
            self.pending.add((data["name"], reply["model_version"]["version"]))
        return self._translated(reply)

    def _check_tags(self, route, data):
        tags = tags_in(data)
        for key, value in tags.items():
            require(not re.search(r"[.,=/:-]", key), f"The tag {key} has a reserved character.")
            require(len(value) <= 256 and value == value.strip(), f"The value of {key} is refused.")
        if route.endswith("set-tag"):
            which = {"name": data["name"], "version": data["version"]}
            tags |= tags_in(self.ask("GET", "model-versions/get", which)["model_version"])
        require(len(tags) <= 50, "An object has at most 50 tags.")

    def _translated(self, reply):
        for version in filter(None, [reply.get("model_version"), *reply.get("model_versions", [])]):
            number = version["version"]
            version["aliases"] = [
                {"alias": a, "version": number} for a in version.get("aliases", [])
            ]
            is_pending = (version["name"], number) in self.pending
            version["status"] = "PENDING_REGISTRATION" if is_pending else "READY"
        if "registered_models" in reply:
            reply["registered_models"] = [
                m for m in reply["registered_models"] if m["name"].startswith("main.")
            ]
        return reply
