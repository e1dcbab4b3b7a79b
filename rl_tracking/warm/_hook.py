"""The `on_algorithm_init` callback that starts an algorithm from its parent.

Tune pickles a config for each trial and into each snapshot, so the parent's state is not in the
pickle. It goes into Ray's object store, and the pickle says where. Tune's saved state names this
class, so its path and its state stay as they are.
"""

import pickle
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import Any

import ray
from ray import cloudpickle

from rl_tracking.errors import CheckpointError
from rl_tracking.rllib import WARM_START, as_list, is_driver
from rl_tracking.utils.secrets import masked
from rl_tracking.utils.text import error_text
from rl_tracking.warm._source import Source

_FETCH_TIMEOUT_S = 600
WITH_OPTIMIZER = "with_optimizer"  # An attribute of the function that stays in a checkpoint


class WarmStart:
    """Gives an algorithm its parent's state, whenever a trial's actor starts.

    A restore or a PBT copy then replaces all that it did. A trial cannot know that one will come.
    """

    def __init__(self, source: Source, with_optimizer: bool, parent: bytes | None) -> None:
        self._source, self._with_optimizer, self._parent = source, with_optimizer, parent
        self._shipped: tuple[str, str, bytes] | None = None  # The owner's node and job; a reference
        self._has_tried = False
        setattr(self, WARM_START, source.name)

    def __repr__(self) -> str:
        option = "" if self._with_optimizer else ", optimizer=False"
        return f"warm_start({self._source.name!r}{option})"

    def __deepcopy__(self, memo: object) -> "WarmStart":
        return self

    def __getstate__(self) -> dict[str, Any]:
        state = {"source": vars(self._source.without_secrets()), "optimizer": self._with_optimizer}
        if ray.util.client.ray.is_connected():
            # A client's references mean nothing on the cluster. Tune's driver there ships it.
            return state | {"shipped": self._shipped, "parent": self._parent}
        with suppress(Exception):  # The trial then reads the parent itself, or says why it cannot.
            self._ship()
        return state | {"shipped": self._shipped}

    def __setstate__(self, state: dict[str, Any]) -> None:
        WarmStart.__init__(self, Source(**state["source"]), state["optimizer"], state.get("parent"))
        self._shipped = state["shipped"]

    def _ship(self) -> None:
        if not ray.is_initialized() or self._is_shipped():
            return
        if self._parent is None and is_driver() and not self._has_tried:  # After `Tuner.restore`
            self._has_tried = True
            self._parent = self._read(self._source)
        if self._parent is not None:
            # Pickled on its own, a reference keeps its object until this process ends. In this
            # thread, Ray would count it as a part of the task that it may be pickling.
            with ThreadPoolExecutor(1) as thread:
                reference = thread.submit(lambda: cloudpickle.dumps(ray.put(self._parent))).result()
            context = ray.get_runtime_context()
            self._shipped = context.get_node_id(), context.get_job_id(), reference

    def _is_shipped(self) -> bool:
        """Whether the reference is of this job on this cluster. Any other would never arrive."""
        if self._shipped is None or not ray.is_initialized():
            return False
        (node, job, _), context = self._shipped, ray.get_runtime_context()
        return job == context.get_job_id() and (
            node == context.get_node_id() or any(each["NodeID"] == node for each in ray.nodes())
        )

    def _read(self, source: Source) -> bytes:
        import torch

        from rl_tracking.warm._parent import read_parent

        # Building the parent's network draws random numbers, and a trial is already seeded.
        with torch.random.fork_rng(devices=[]), source.opened() as (checkpoint, code):
            parent = read_parent(checkpoint, code, with_optimizer=self._with_optimizer)
        return bytes(cloudpickle.dumps(parent))

    def _parent_named(self, uri: str) -> bytes:
        # A restored sweep that was given a new config has this callback, but keeps its own parent.
        if uri != self._source.name:
            return self._read(replace(self._source, location=uri))
        if self._parent is None and self._shipped and self._is_shipped():
            with suppress(ray.exceptions.RayError):
                return bytes(ray.get(cloudpickle.loads(self._shipped[2]), timeout=_FETCH_TIMEOUT_S))
        return self._parent or self._read(self._source)

    def __call__(self, *, algorithm: Any, **_: Any) -> None:
        from rl_tracking.warm._applying import fail_unless_restored, start_from

        uri = getattr(algorithm.config, WARM_START, None) or self._source.name
        self._retire(algorithm.config, uri)
        try:
            parent = pickle.loads(self._parent_named(uri))
        except Exception as error:
            cause = masked(error_text(error))
            message = f"{uri} cannot be read to train on from, by the driver or here. {cause}"
            fail_unless_restored(algorithm, CheckpointError(message))
        else:
            start_from(algorithm, parent, uri)

    def _retire(self, config: Any, uri: str) -> None:
        """Leave the config, so that the run's checkpoints open without the parent.

        The mark on the function that stays tells `warm_start_of` that this took place.
        """

        def warm_start_done(*, algorithm, **_):  # type: ignore[no-untyped-def]
            vars(algorithm.config)[WARM_START] = None  # Another one is being built of this config.

        setattr(warm_start_done, WARM_START, uri)
        setattr(warm_start_done, WITH_OPTIMIZER, self._with_optimizer)
        hooks = as_list(config.callbacks_on_algorithm_init)
        retired = [warm_start_done if each is self else each for each in hooks]
        vars(config)["callbacks_on_algorithm_init"] = retired  # The config is frozen.
