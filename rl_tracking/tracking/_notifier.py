"""`notify=`: notices go to the user's function or webhook, from a thread and at a limited rate."""

import base64
import json
import re
import threading
import time
import urllib.request
from collections.abc import Callable
from functools import partial
from typing import Any
from urllib.error import HTTPError, URLError
from urllib.parse import unquote, urlsplit

from tenacity import retry, retry_if_exception, stop_after_attempt, wait_fixed

from rl_tracking.utils.notices import Notices
from rl_tracking.utils.secrets import masked
from rl_tracking.utils.text import printable, storable

Notice = dict[str, Any]
Target = str | Callable[[Notice], object]

_AT_ONCE = 5  # So many go as they come. Later ones wait, and go as one.
_GAP_S = 30
_MOST_JOINED = 8
_TIMEOUT_S = 10
_LAST_WAIT_S = 5


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """A redirected POST would arrive without its body, and pass for sent."""

    def redirect_request(self, *args: Any, **kwargs: Any) -> None:
        return None


def _chat_text(text: str) -> str:
    """Text in which a chat service finds no link, and nobody to alert."""
    text = text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return re.sub(r"@(?=\w)|\](?=\()", "\\g<0>\u200b", text)


def _can_pass(error: BaseException) -> bool:
    """Whether it surely did not arrive. After a timeout it may have."""
    if isinstance(error, HTTPError):
        return error.code == 429 or error.code >= 500
    return isinstance(error, URLError)


@retry(
    retry=retry_if_exception(_can_pass),
    stop=stop_after_attempt(3),
    wait=wait_fixed(1),
    reraise=True,
)
def _post(url: str, notice: Notice) -> None:
    # Not with `requests`, whose debug log has the URL.
    parts, headers = (
        urlsplit(url),
        {"Content-Type": "application/json", "User-Agent": "rl-tracking"},
    )
    login, _, host = parts.netloc.rpartition("@")
    if login:
        headers["Authorization"] = f"Basic {base64.b64encode(unquote(login).encode()).decode()}"
    body = json.dumps(notice | {"text": _chat_text(notice["text"])}).encode()
    request = urllib.request.Request(parts._replace(netloc=host).geturl(), body, headers)
    urllib.request.build_opener(_NoRedirects).open(request, timeout=_TIMEOUT_S).close()


def _joined(notices: list[Notice]) -> Notice:
    if len(notices) == 1:
        return notices[0]
    lines = [each["text"] for each in notices[:_MOST_JOINED]]
    if len(notices) > _MOST_JOINED:
        lines.append(f"And {len(notices) - _MOST_JOINED} more.")
    return {"text": "\n".join(lines), "event": "several", "notices": notices[:_MOST_JOINED]}


class Notifier:
    """Sends notices in their order. Only `close` waits, and only for a few seconds."""

    def __init__(self, target: Target, notices: Notices) -> None:
        self._is_webhook = isinstance(target, str)
        self._deliver = partial(_post, target) if isinstance(target, str) else target
        self._notices = notices
        self._waiting: list[Notice] = []
        self._last: Notice | None = None
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._run, name="rl_tracking_notify", daemon=True)
        self._thread.start()

    def send(self, notice: Notice) -> None:
        with self._changed:
            self._waiting.append(self._masked(notice))
            self._changed.notify()

    def close(self, last: Notice) -> None:
        """Send what waits, and then the last notice."""
        with self._changed:
            self._last = self._masked(last)
            self._changed.notify()
        self._thread.join(_LAST_WAIT_S)
        if self._thread.is_alive():
            self._warn(f"it has not answered in {_LAST_WAIT_S} s")

    def _masked(self, notice: Notice) -> Notice:
        secrets = self._notices.secrets
        return {
            name: printable(masked(storable(value), secrets)) if isinstance(value, str) else value
            for name, value in notice.items()
        }

    def _run(self) -> None:
        allowance, counted_at = float(_AT_ONCE), time.monotonic()
        while self._waiting or not self._last:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting or self._last)
                self._changed.wait_for(lambda: self._last, (1 - allowance) * _GAP_S)
                now = time.monotonic()
                allowance = min(allowance + (now - counted_at) / _GAP_S, _AT_ONCE) - 1
                count = 1 if allowance >= 1 else len(self._waiting)
                taken, self._waiting, counted_at = self._waiting[:count], self._waiting[count:], now
            if taken:
                self._try(_joined(taken))
        self._try(self._last)

    def _try(self, notice: Notice) -> None:
        try:
            self._deliver(notice)
        except HTTPError as error:
            self._warn(f"it answered with status {error.code}")
        except BaseException as error:  # The user's function may call `sys.exit`.
            cause = getattr(error, "reason", error)
            # The text of a webhook's error may quote a part of its URL.
            self._warn(type(cause).__name__ + ("" if self._is_webhook else f": {error}"))

    def _warn(self, reason: str) -> None:
        where = "the webhook" if self._is_webhook else "the function"
        message = f"A notice did not reach {where} in notify=..., and training goes on: {reason}."
        self._notices.warn(masked(message, self._notices.secrets), "notify")
