"""A journal's requests for pictures, which are drawn once their data has arrived."""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait

from rl_tracking.delivery._faults import explain, is_outage, retry_after
from rl_tracking.delivery.journal._events import Illustrate
from rl_tracking.delivery.sender._lane import Delivery
from rl_tracking.delivery.sender._retries import Schedule
from rl_tracking.store import Client, UnavailableError

Draw = Callable[[Client, str, str], None]  # Takes a run's id, and the subject.

_LONGEST_DRAWING_S = 300


def draw_with_report(client: Client, run_id: str, subject: str) -> None:
    from rl_tracking.report import illustrate  # Matplotlib takes half a second.

    illustrate(client, run_id, subject)


class PictureRequest:
    """It stays in the journal until it is done, so neither a kill nor an outage loses a picture."""

    def __init__(self, event: Illustrate, delivery: Delivery) -> None:
        self.event = event
        self.is_done = False
        self.next_try = Schedule(0.5, 300)
        self._delivery = delivery

    def attempt(self, draw: Draw) -> BaseException | None:
        """Draw the picture, or return the error for which the request stays open.

        A picture holds no data of its own, so only the store's faults are waited out.
        """
        # On a thread, since a request to a database or a cloud's storage may have no timeout.
        drawing: Future[None] = Future()
        threading.Thread(target=self._draw, args=(draw, drawing), daemon=True).start()
        if wait([drawing], _LONGEST_DRAWING_S).done:
            error = drawing.exception()
        else:
            error = UnavailableError(f"a picture took more than {_LONGEST_DRAWING_S} s")
        if error and is_outage(error):
            self.next_try.postpone(retry_after(error))
            return error
        if error:
            self._delivery.notices.warn(
                f"A picture could not be drawn: {explain(error)}", "picture"
            )
        self.is_done = True
        return None

    def _draw(self, draw: Draw, drawing: Future[None]) -> None:
        delivery, event = self._delivery, self.event
        try:
            draw(delivery.store.client, delivery.runs.get(event.run).run_id, event.subject)
        except Exception as error:
            drawing.set_exception(error)
        else:
            drawing.set_result(None)


def due(requests: Iterable[PictureRequest]) -> list[PictureRequest]:
    """Those to try now. Of several for the same picture, the last stands for all."""
    latest: dict[tuple[str, str], PictureRequest] = {}
    for request in requests:
        picture = request.event.run, request.event.subject
        if picture in latest:
            latest[picture].is_done = True
        latest[picture] = request
    return [request for request in latest.values() if request.next_try.is_due()]
