"""The lane `files` as MLflow calls: artifacts, pictures and, through the registrar, versions."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from rl_tracking.delivery._events import Event, Illustrate, Register, Upload
from rl_tracking.delivery._faults import Fault, classify
from rl_tracking.delivery._lane import Delivery
from rl_tracking.delivery._registrar import Registrar
from rl_tracking.delivery._staging import Staged

if TYPE_CHECKING:
    from mlflow import MlflowClient

Illustrator = Callable[["MlflowClient", str, str], None]


class ArtifactSender:
    def __init__(self, delivery: Delivery, illustrate: Illustrator | None) -> None:
        self.registrar = Registrar(delivery)
        self._delivery = delivery
        self._illustrate = illustrate

    def send(self, event: Event) -> bool:
        """Whether a new version was made."""
        if isinstance(event, Register):
            return self.registrar.register(event)
        client, run = self._delivery.store.client, self._delivery.runs.get(event.run)
        if isinstance(event, Upload):
            folder = Staged(self._delivery.journal, event.staged).existing_folder()
            client.log_artifacts(run.id, str(folder))
        elif isinstance(event, Illustrate) and self._illustrate:
            try:
                self._illustrate(client, run.id, event.subject)
            except Exception as error:
                # A picture holds no data of its own, so only the server's faults are waited out.
                if classify(error) is not Fault.REJECTED:
                    raise
                self._delivery.notices.warn(f"A picture could not be drawn: {error}", "picture")
        return False
