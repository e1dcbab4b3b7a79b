"""The lane `files` as MLflow calls: artifacts and, through a registrar for each env, versions."""

from rl_tracking.delivery.journal._events import Register, Upload
from rl_tracking.delivery.journal._staging import Staged
from rl_tracking.delivery.sender._descriptions import VersionPages
from rl_tracking.delivery.sender._lane import Delivery
from rl_tracking.delivery.sender._playoffs import Holding
from rl_tracking.delivery.sender._pruner import Pruner
from rl_tracking.delivery.sender._registrar import Registrar
from rl_tracking.packing.withholding import mask_files
from rl_tracking.store import upload_files

_MOST_ENVS_DESCRIBED = 5


class ArtifactSender:
    """Sends the events of the lane `files`."""

    def __init__(self, delivery: Delivery) -> None:
        self._delivery = delivery
        self._pruner = Pruner(delivery)
        self._registrars: dict[str | None, Registrar] = {}
        for env in (None, *delivery.sweep.other_envs):
            self._registrar(env)

    def _registrar(self, other_env: str | None) -> Registrar:
        if other_env not in self._registrars:
            has_room = len(self._registrars) < _MOST_ENVS_DESCRIBED
            pages = VersionPages(self._delivery, is_on_sweep=has_room)
            self._registrars[other_env] = Registrar(self._delivery, self._pruner, other_env, pages)
        return self._registrars[other_env]

    def send(self, event: Upload | Register) -> bool:
        """Send one event, and say whether it made a new version."""
        if isinstance(event, Register):
            return self._registrar(event.other_env).register(event)
        client, run = self._delivery.store.client, self._delivery.runs.get(event.run)
        folder = Staged(self._delivery.journal, event.staged).existing_folder()
        mask_files(folder)  # The driver masks only what it knows, since a search takes long.
        upload_files(client, run.id, folder)
        return False

    def watch(self, *, has_checkpoints_waiting: bool) -> None:
        if not has_checkpoints_waiting:
            for registrar in self._registrars.values():
                registrar.watch()

    def tidy(self) -> list[Holding]:
        return list(filter(None, (registrar.tidy() for registrar in self._registrars.values())))
