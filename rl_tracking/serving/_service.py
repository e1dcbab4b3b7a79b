"""One replica's answers: `POST /predict` and `GET /health`."""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from rl_tracking.errors import ArgumentError, CheckpointError, RLTrackingError
from rl_tracking.policy import StateNeeded
from rl_tracking.serving._follower import Follower, Loaded
from rl_tracking.serving._requests import Acted, Job, Step, read_request, reply_to
from rl_tracking.serving._source import VersionId
from rl_tracking.store import StoreError
from rl_tracking.utils.notices import Notices, log_traceback
from rl_tracking.utils.secrets import masked
from rl_tracking.utils.text import cut_in_the_middle, error_text

_METHODS = {"/predict": ("POST",), "/health": ("GET", "HEAD")}
_IDLE_S, _IDLE_AMONG_MANY_S, _MANY = 10, 0.5, 4
_LONGEST_ERROR = 1000


class _Refused(Exception):
    def __init__(self, status: int, message: str, **headers: str) -> None:
        super().__init__(message)
        self.status, self.headers = status, headers


class Service:
    """`act` batches the jobs of all requests that are under way."""

    def __init__(
        self,
        follower: Follower,
        act: Callable[[Job], Awaitable[list[Acted] | Exception]],
        max_body_mb: float,
    ) -> None:
        self._follower, self._act, self._max_body_mb = follower, act, max_body_mb
        self._last_use: dict[Loaded, float] = {}  # It keeps the versions of open episodes loaded.
        self._notices = Notices()

    async def answer(self, request: Request) -> Response:
        try:
            path = (
                request.scope["path"].removeprefix(request.scope.get("root_path", "")).rstrip("/")
            )
            if path not in _METHODS:
                raise _Refused(404, "The routes are POST /predict and GET /health.")
            if request.method not in _METHODS[path]:
                raise _Refused(405, f"Use {_METHODS[path][0]}.", allow=", ".join(_METHODS[path]))
            if path == "/health":
                return _json(self._health())
            return _json(await self._predict(await self._body(request)))
        except Exception as error:
            refused = self._refusal(error)
            text = cut_in_the_middle(masked(str(refused)[:100_000]), _LONGEST_ERROR)
            reply = {"error": text, "version": self._follower.current.id.number}
            return _json(reply, refused.status, refused.headers)

    def _health(self) -> dict[str, Any]:
        follower = self._follower
        return {
            "status": "ok",
            "name": follower.following.name,
            "stage": follower.following.stage,
            "version": follower.current.id.number,
            "problem": follower.problem,
        }

    async def _body(self, request: Request) -> bytes:
        limit, body = self._max_body_mb * 1e6, bytearray()
        if int(request.headers.get("content-length", 0)) <= limit:
            async for chunk in request.stream():  # A body may not say how long it is.
                body += chunk
                if len(body) > limit:
                    break
            else:
                return bytes(body)
        raise _Refused(
            413, f"The body has over {self._max_body_mb:g} MB. The service's max_body_mb sets that."
        )

    async def _predict(self, body: bytes) -> dict[str, Any]:
        follower = self._follower
        now = follower.current
        try:
            step = read_request(body, follower)
        except (ValueError, TypeError, RecursionError) as error:
            raise _Refused(400, error_text(error, plain=ArgumentError)) from None
        numbers: dict[VersionId, list[int]] = {}
        for number, row in enumerate(step.rows):
            numbers.setdefault(row.version or now.id, []).append(number)
        acted: dict[int, Acted] = {}
        for version, own in numbers.items():
            loaded = follower.loaded(version) or await self._load(version)
            acted.update(zip(own, await self._act_on(loaded, step, own), strict=True))
        observations, _, rewards, infos, _ = map(list, zip(*step.rows, strict=True))
        follower.calls.append((observations, rewards, infos))
        return reply_to(step, [acted[number] for number in range(len(step.rows))])

    async def _act_on(self, loaded: Loaded, step: Step, numbers: list[int]) -> list[Acted]:
        rows = [step.rows[number] for number in numbers]
        has_state = loaded.served.has_memory or any(row.state for row in rows)
        if has_state:
            if loaded not in self._last_use:
                asyncio.get_running_loop().call_soon(self._drop_when_idle, loaded)
            self._last_use[loaded] = time.monotonic()
        result = await self._act(Job(loaded, step.deterministic, has_state, rows))
        if isinstance(result, Exception):
            raise result
        return result

    def _drop_when_idle(self, loaded: Loaded) -> None:
        """No client says that its episode has ended. One that comes back waits for a load."""
        limit = _IDLE_S if len(self._last_use) <= _MANY else _IDLE_AMONG_MANY_S
        if time.monotonic() - self._last_use[loaded] < limit:
            asyncio.get_running_loop().call_later(_IDLE_AMONG_MANY_S, self._drop_when_idle, loaded)
        else:
            del self._last_use[loaded]

    async def _load(self, version: VersionId) -> Loaded:
        began = f"This episode began with version {version.number}, which"
        loop = asyncio.get_running_loop()
        try:
            return await loop.run_in_executor(None, self._follower.load, version)
        except StoreError as error:
            text = f"{began} cannot be fetched now. Try again, or begin a new episode. {error}"
            raise _Refused(503, text) from None
        except RLTrackingError as error:
            text = f"{began} cannot act. Leave out the state, to begin a new one. {error}"
            raise _Refused(409, text) from None

    def _refusal(self, error: Exception) -> _Refused:
        if isinstance(error, _Refused):
            return error
        if isinstance(error, StateNeeded):
            text = "A connector has used the past, so this policy has memory after all. Begin the "
            return _Refused(409, f"{text}episode again, and pass each reply's state on.")
        if isinstance(error, ArgumentError | ClientDisconnect):
            return _Refused(400, str(error))
        if isinstance(error, CheckpointError):
            return _Refused(422, str(error))
        log_traceback()
        text = f"The policy failed on a request. {error_text(error)}"
        self._notices.warn(text[:_LONGEST_ERROR], type(error).__name__)
        return _Refused(500, text)


def _json(reply: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(json.dumps(reply, separators=(",", ":")), status, headers, "application/json")
