"""An env that was registered under a name, for a program in which it is not."""

import pickle
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class PackedEnv:
    """An env factory. It holds pickles, so it can be sent ahead of the code that they name."""

    name: str
    factory: bytes = b""  # Without one, the name is a Gymnasium id.
    specs: dict[str, bytes] = field(default_factory=dict)  # Of the Gymnasium ids that it may make
    is_local: bool = False  # Whether the factory is this program's own, and not a model's

    def __call__(self, config: Any) -> Any:
        import gymnasium

        # Importing the factory may register them. Another model may mean another env by an id.
        factory = pickle.loads(self.factory) if self.factory else None
        specs = {env_id: pickle.loads(spec) for env_id, spec in self.specs.items()}
        lent = {env_id: spec for env_id, spec in specs.items() if env_id not in gymnasium.registry}
        gymnasium.registry.update(lent)
        try:
            return factory(config) if factory else gymnasium.make(self.name, **config)
        finally:
            for env_id, spec in lent.items():
                if gymnasium.registry.get(env_id) is spec:
                    del gymnasium.registry[env_id]


def gymnasium_specs(texts: Iterable[str]) -> dict[str, Any]:
    """The registered specs whose ids are among some texts. An id may follow `module:`."""
    registry = getattr(sys.modules.get("gymnasium"), "registry", {})
    ids = {text.rpartition(":")[2] for text in texts}
    return {env_id: registry[env_id] for env_id in sorted(ids) if env_id in registry}


def comes_with_gymnasium(env_id: str) -> bool:
    return f'id="{env_id}"' in _gymnasiums_registrations()


@cache
def _gymnasiums_registrations() -> str:
    import gymnasium.envs

    return Path(gymnasium.envs.__file__).read_text("utf-8")
