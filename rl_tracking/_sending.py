"""Sending a journal, and drawing the pictures that it asks for once their data has arrived."""

import threading
from contextlib import closing

from rl_tracking.delivery import Drain, Outcome, PictureRequest

_LONGEST_DRAWING_S = 300


def send_and_draw(drain: Drain) -> Outcome:
    """Run a drain to its end. The sender process, `sync` and `import` all do."""
    with closing(iter(drain)) as requests:
        for request in requests:
            # On a thread, since a request to a database or a cloud's storage may have no timeout.
            drawing = threading.Thread(target=_draw, args=[request], daemon=True)
            drawing.start()
            drawing.join(_LONGEST_DRAWING_S)
            if drawing.is_alive():
                request.error = TimeoutError(f"a picture took more than {_LONGEST_DRAWING_S} s")
    return drain.outcome


def _draw(request: PictureRequest) -> None:
    try:
        from rl_tracking.report import illustrate  # Matplotlib takes half a second.

        illustrate(*request.locate(), request.event.subject)
    except Exception as error:
        request.error = error
