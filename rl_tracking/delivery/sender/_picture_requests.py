"""A journal's requests for pictures, which the drain hands to its caller."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from rl_tracking.delivery._faults import Fault, classify, forget_reply, retry_after
from rl_tracking.delivery.journal._events import Illustrate
from rl_tracking.delivery.sender._lane import Delivery
from rl_tracking.delivery.sender._retries import Schedule

if TYPE_CHECKING:
    from mlflow import MlflowClient


class PictureRequest:
    """A run whose data has arrived, and can be drawn. Whoever fails to draw it sets `error`.

    It stays in the journal until it is done, so neither a kill nor an outage loses a picture.
    """

    def __init__(self, event: Illustrate, delivery: Delivery) -> None:
        self.event = event
        self.error: Exception | None = None
        self.is_done = False
        self.next_try = Schedule(0.5, 300)
        self._delivery = delivery

    def locate(self) -> tuple["MlflowClient", str]:
        """A client, and the id of the run. This may take requests."""
        return self._delivery.store.client, self._delivery.runs.get(self.event.run).id

    def settle(self) -> Exception | None:
        """Close the request after a try, or return the error for which it stays open.

        A picture holds no data of its own, so only the store's faults are waited out.
        """
        error, self.error = self.error, None
        forget_reply()
        if error and classify(error) is not Fault.REJECTED:
            self.next_try.postpone(retry_after(error))
            return error
        if error:
            self._delivery.notices.warn(f"A picture could not be drawn: {error}", "picture")
        self.is_done = True
        return None


def due(requests: Iterable[PictureRequest]) -> list[PictureRequest]:
    """Those to try now. Of several for the same picture, the last stands for all."""
    latest: dict[tuple[str, str], PictureRequest] = {}
    for request in requests:
        if earlier := latest.get(key := (request.event.run, request.event.subject)):
            earlier.is_done = True
        latest[key] = request
    return [request for request in latest.values() if request.next_try.is_due()]
