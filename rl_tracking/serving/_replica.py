"""The deployment that acts. Serve gives it replicas, and batches its requests."""

import asyncio
from typing import Any

from ray import serve
from starlette.requests import Request
from starlette.responses import Response

from rl_tracking.serving._follower import Follower
from rl_tracking.serving._keeper import KeeperSource
from rl_tracking.serving._requests import Acted, Job, act_on
from rl_tracking.serving._serve_internals import keep_replica_port_local, stop_asking_after_the_body
from rl_tracking.serving._service import Service
from rl_tracking.serving._source import Following


class Replica:
    async def __init__(  # type: ignore[misc]
        self, keeper: Any, following: Following, max_batch_size: int, max_body_mb: float
    ) -> None:
        keep_replica_port_local()
        follower = await asyncio.to_thread(Follower, following, KeeperSource(keeper, following))
        # It began with the other replicas' version, which may have lost the stage.
        await asyncio.to_thread(follower.resume)
        self._service = Service(follower, self._act, max_body_mb)
        self._act.set_max_batch_size(max_batch_size)

    async def __call__(self, request: Request) -> Response:
        stop_asking_after_the_body(request)
        return await self._service.answer(request)

    # A batch is what has arrived during the one before, so a lone request waits for nothing.
    @serve.batch(max_batch_size=1, batch_wait_timeout_s=0)  # type: ignore[untyped-decorator]
    async def _act(self, jobs: list[Job]) -> list[list[Acted] | Exception]:
        return act_on(jobs)
