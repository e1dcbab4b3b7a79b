"""An exported policy: an ONNX file that describes itself in JSON, behind `predict`."""

import json
import operator
import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any
from zlib import crc32

import numpy as np

from rl_tracking import __version__
from rl_tracking.errors import (
    ArgumentError,
    CheckpointError,
    FormatError,
    NotFoundError,
    RLTrackingError,
)
from rl_tracking.runtime._predictor import NAN_OUTPUT, Layout, Predictor, Signature
from rl_tracking.runtime._spaces import Array, parts

METADATA_KEY = "rl_tracking"
FORMAT_VERSION = 1
NAN_GUARD = "an input or a result is NaN"  # The name of the node that fails then


def describe_export(signature: Signature, **facts: Any) -> dict[str, Any]:
    """What the file says about itself, as JSON under `METADATA_KEY` in its metadata.

    The `facts` of an export are:
        source, source_version, score: The version, or else the URI or path; its number; its
            score tags, which an untrained module lacks.
        module, agents: Who plays, in a multi-agent env.
        check: `passed`, `env` (null for sampled observations), `episodes`, `cut_episodes`,
            `steps`, `largest_difference`, `tolerance` and `ties`.
    """
    arrays = [{"shape": list(each.shape), "dtype": each.dtype.name} for each in signature.state]
    return {
        "format_version": FORMAT_VERSION,
        "rl_tracking_version": __version__,
        **facts,
        "observation_space": to_plain(signature.observation.space),
        "action_space": to_plain(signature.action.space),
        "reward": signature.reward and {"shape": [], "dtype": signature.reward.dtype.name},
        "state": arrays,
    }


class ExportedPolicy:
    """A policy from `export_policy`, which acts with NumPy and ONNX Runtime alone.

    Get one from `load_model("policy.onnx")`. `description` is a dict with its source, its spaces
    and the result of its check. `session` is ONNX Runtime's `InferenceSession`. `version` and `uri`
    are as a Policy's: the export's own, and not its source's.
    """

    is_multi_agent = False
    version: int | None = None
    uri: str | None = None

    def __init__(self, model: bytes, name: str = "The model") -> None:
        self._model = model
        self.session = _session(model, name)
        text = self.session.get_modelmeta().custom_metadata_map.get(METADATA_KEY)
        try:
            self.description: dict[str, Any] = _description(text, name)
            signature = _signature(self.description)
        except (ValueError, LookupError, TypeError) as error:
            raise FormatError(f"{name} has damaged metadata: {error!r}") from error
        self._inputs, self._outputs = signature.input_names, signature.output_names
        self._text = f"{signature.observation.space} -> {signature.action.space}"
        self._predictor = Predictor(signature, self.run, crc32(model) if signature.state else 0)
        self._signature = signature

    @cached_property
    def observation_space(self) -> Any:
        """The env's observation space. This needs Gymnasium."""
        return self._space("observation_space")

    @cached_property
    def action_space(self) -> Any:
        """The env's action space. This needs Gymnasium."""
        return self._space("action_space")

    def predict(
        self,
        obs: Any,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = True,
        *,
        reward: Any = None,
        info: Any = None,
    ) -> tuple[Any, Any]:
        """As `Policy.predict`, for one agent's observations and greedy actions."""
        if not deterministic:
            raise ArgumentError(
                "An exported policy gives only greedy actions. To sample, load its source, "
                f"{self.description['source']}."
            )
        try:
            return self._predictor.predict(obs, state, episode_start, reward=reward, info=info)
        except ArgumentError as error:
            agents = set(self.description["agents"] or ())
            if isinstance(obs, Mapping) and agents & set(map(str, obs)):
                raise ArgumentError(
                    "This file has one module. Give it one agent's observation, not a dict by "
                    "agent id, and keep a state for each agent."
                ) from error
            raise

    def run(self, inputs: list[Any], explore: bool = False) -> Any:
        """The graph's outputs for its inputs, both in order."""
        try:
            return self.session.run(self._outputs, dict(zip(self._inputs, inputs, strict=False)))
        except Exception as error:  # ONNX Runtime's errors have no base class of their own.
            if NAN_GUARD in str(error):
                raise CheckpointError(NAN_OUTPUT) from None
            raise

    def __repr__(self) -> str:
        return f"ExportedPolicy({self._text})"

    def __reduce__(self) -> tuple[Any, ...]:
        return ExportedPolicy, (self._model,), {"version": self.version, "uri": self.uri}

    def _space(self, name: str) -> Any:
        try:
            return to_gymnasium(self.description[name])
        except ModuleNotFoundError as error:
            raise RLTrackingError(
                f"{name} needs Gymnasium. Install it, or read policy.description[{name!r}]."
            ) from error


def keep_onnx_runtime_quiet() -> None:
    """Call this before ONNX Runtime is imported, or its recent releases send usage data."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


def _session(model: bytes, name: str) -> Any:
    keep_onnx_runtime_quiet()
    try:
        import onnxruntime
    except ModuleNotFoundError as error:
        raise RLTrackingError(
            "An exported policy needs ONNX Runtime: pip install onnxruntime"
        ) from error
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # It would print each error that it also raises.
    try:
        return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    except Exception as error:
        raise FormatError(
            f"{name} cannot be read by ONNX Runtime {onnxruntime.__version__}. If the file is cut "
            f"short, or is only a Git LFS pointer, copy it again. {error}"
        ) from error


def _description(text: str | None, name: str) -> dict[str, Any]:
    if text is None:
        raise FormatError(
            f"{name} was not written by export_policy, or a converter has dropped its metadata. "
            "Run it with onnxruntime.InferenceSession."
        )
    description = dict(json.loads(text))
    if description["format_version"] > FORMAT_VERSION:
        raise FormatError(
            f"{name} has format {description['format_version']}, and rl_tracking {__version__} "
            f"reads formats up to {FORMAT_VERSION}. Upgrade to "
            f"{description['rl_tracking_version']} or newer."
        )
    return description


def _signature(description: Mapping[str, Any]) -> Signature:
    return Signature(
        Layout(_to_arrays(description["observation_space"])),
        description["reward"] and _to_arrays(description["reward"]),
        [_to_arrays(each) for each in description["state"]],
        Layout(_to_arrays(description["action_space"])),
    )


def load_exported(file: Path, module: Any = None) -> ExportedPolicy:
    """`load_model` for an .onnx file."""
    if not file.is_file():
        raise NotFoundError(f"There is no file {file}. `rl-tracking export` writes one.")
    policy = ExportedPolicy(file.read_bytes(), str(file))
    policy.uri = str(file.absolute())
    own, agents = policy.description["module"], policy.description["agents"] or ()
    is_own = module in (None, own or "default_policy") or (
        isinstance(module, Mapping)
        and all(str(a) in agents and m == own for a, m in module.items())
    )
    if not is_own:
        raise ArgumentError(
            f"An export has one module, so leave out module={module!r} here, and give it to "
            "export_policy."
        )
    return policy


@dataclass(frozen=True, repr=False)
class _Choices(Array):
    """A Discrete, MultiDiscrete or MultiBinary space."""

    n: Any
    start: Any
    text: str

    def __repr__(self) -> str:
        return self.text


def to_plain(space: Any) -> dict[str, Any]:
    """A space as JSON data. An infinite bound is null, and equal bounds are one number."""
    from gymnasium import spaces

    children = parts(space)
    if children is not None:
        plain = [to_plain(child) for _, child in children]
        if not isinstance(space, Mapping):
            return {"type": "Tuple", "spaces": plain}
        keys = [key if isinstance(key, str) else operator.index(key) for key, _ in children]
        return {"type": "Dict", "keys": keys, "spaces": plain}
    array = {"shape": [int(size) for size in space.shape], "dtype": space.dtype.name}
    if isinstance(space, spaces.Box):
        return {"type": "Box", **array, "low": _bounds(space.low), "high": _bounds(space.high)}
    if isinstance(space, spaces.MultiBinary):
        return {"type": "MultiBinary", **array}
    kind, n = ("MultiDiscrete", space.nvec) if space.shape else ("Discrete", space.n)
    return {"type": kind, **array, "n": n.tolist(), "start": space.start.tolist()}


def _bounds(values: Any) -> Any:
    if values.size and (values == values.flat[0]).all():
        values = np.asarray(values.flat[0])
    return np.where(np.isfinite(values), values.astype(object), np.array(None)).tolist()


def _to_arrays(plain: Mapping[str, Any]) -> Any:
    """As much of a space as `predict` needs."""
    if "spaces" in plain:
        children = tuple(map(_to_arrays, plain["spaces"]))
        return dict(zip(plain["keys"], children, strict=True)) if "keys" in plain else children
    array = tuple(plain["shape"]), np.dtype(plain["dtype"])
    if plain.get("type") == "MultiBinary":
        return _Choices(*array, 2, 0, f"MultiBinary({plain['shape']})")
    if "n" not in plain:
        return Array(*array)
    start = f", start={plain['start']}" if np.any(plain["start"]) else ""
    return _Choices(*array, plain["n"], plain["start"], f"{plain['type']}({plain['n']}{start})")


def to_gymnasium(plain: Mapping[str, Any]) -> Any:
    from gymnasium import spaces

    kind, children = plain["type"], [to_gymnasium(each) for each in plain.get("spaces", ())]
    if kind == "Dict":
        return spaces.Dict(list(zip(plain["keys"], children, strict=True)))
    if kind == "Tuple":
        return spaces.Tuple(children)
    shape, dtype = tuple(plain["shape"]), np.dtype(plain["dtype"])
    if kind == "MultiBinary":
        return spaces.MultiBinary(shape[0] if len(shape) == 1 else shape)
    if kind == "MultiDiscrete":
        return spaces.MultiDiscrete(plain["n"], dtype, start=plain["start"])
    if kind == "Discrete":
        more = {} if dtype == np.int64 else {"dtype": dtype}  # Gymnasium 1.1 has only that one.
        return spaces.Discrete(plain["n"], start=plain["start"], **more)
    bounds = []
    for name, infinite in (("low", -np.inf), ("high", np.inf)):
        values = np.array(plain[name], object)
        values[np.equal(values, np.array(None))] = infinite
        bounds.append(np.full(shape, values.astype(dtype)))
    return spaces.Box(*bounds, shape, dtype)
