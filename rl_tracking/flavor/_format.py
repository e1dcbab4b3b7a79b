"""Writing and reading the files that make a checkpoint, or an export, an MLflow model."""

import base64
import hashlib
import io
import zipfile
from collections.abc import Sequence
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from rl_tracking import __version__
from rl_tracking.errors import FormatError
from rl_tracking.packing import CODE_FOLDER
from rl_tracking.runtime import Route, is_array, leaves
from rl_tracking.utils.files import content_hash, write_files

FLAVOR = "rl_tracking"
FORMAT_VERSION = 1
CHECKPOINT_FOLDER = "checkpoint"
MLMODEL = "MLmodel"
_EXPORT_MARK = "rl_tracking_export"  # In the metadata of a registered export

_SERVED = "served.onnx"

_WHEELS = "wheels"


def checkpoint_in(folder: Path) -> Path:
    """The checkpoint inside a model folder, or the folder itself if it is a bare checkpoint."""
    folder = Path(folder)
    if not (folder / MLMODEL).is_file():
        return folder
    try:
        stored = yaml.safe_load((folder / MLMODEL).read_bytes())
        flavors, is_export = dict(stored["flavors"]), _EXPORT_MARK in (stored.get("metadata") or ())
        version = int(flavors[FLAVOR]["format_version"]) if FLAVOR in flavors else None
    except (yaml.YAMLError, LookupError, TypeError, ValueError) as error:
        raise FormatError(f"{folder / MLMODEL} is damaged: {error!r}") from error
    if version is None and is_export:
        raise FormatError(
            "This model is an ONNX export, which has no checkpoint. load_model() acts with it; for "
            "anything else, use the version that its tag exported_from names."
        )
    if version is None:
        raise FormatError(
            f"This MLflow model has the flavors {sorted(flavors)}, and was not saved by "
            "rl_tracking. Load it with mlflow.pyfunc.load_model()."
        )
    if version > FORMAT_VERSION:
        raise FormatError(
            f"This model has format {version}, and rl_tracking {__version__} reads formats up to "
            f"{FORMAT_VERSION}. Upgrade to {flavors[FLAVOR].get('rl_tracking_version')} or newer."
        )
    if not (folder / CHECKPOINT_FOLDER).is_dir():
        raise FormatError(f"The model is incomplete: {folder / CHECKPOINT_FOLDER} is missing.")
    return folder / CHECKPOINT_FOLDER


def write_metadata(
    model_dir: Path,
    description: dict[str, Any],
    *,
    run_id: str | None = None,
    metadata: dict[str, Any] | None = None,
    mlflow_model: Any = None,
    signature: Any = None,
) -> None:
    """Write everything but `checkpoint/`, from its description alone. It opens no pickle."""
    import mlflow
    from mlflow.models import Model

    model_dir = Path(model_dir)
    model_dir.mkdir(parents=True, exist_ok=True)
    model = mlflow_model or Model(run_id=run_id)
    model.signature = signature or _signature(
        description["signature"], "trained_modules" in description
    )
    if metadata is not None:
        model.metadata = metadata
    # What `mlflow.pyfunc.add_to_model` writes, but with the Python that made the checkpoint.
    model.add_flavor(
        "python_function",
        loader_module="rl_tracking.flavor",
        python_version=description["python"],
        env={"conda": "conda.yaml", "virtualenv": "python_env.yaml"},
        **({"code": CODE_FOLDER} if (model_dir / CODE_FOLDER).is_dir() else {}),
    )
    model.add_flavor(
        FLAVOR,
        format_version=FORMAT_VERSION,
        rl_tracking_version=__version__,
        kind=description["kind"],
    )

    requirements = list(description["requirements"])
    if not any(line.startswith("mlflow") for line in requirements):
        requirements.insert(0, f"mlflow=={mlflow.__version__}")
    # No other kind can be served.
    for_pip, for_conda = _write_wheel(model_dir) if description["kind"] == "new-stack" else ([], [])
    python = description["python"]
    _write_environment(model_dir, python, requirements + for_pip, requirements + for_conda)
    model.save(str(model_dir / MLMODEL))


def _signature(tensors: dict[str, Any] | None, is_multi_agent: bool) -> Any:
    from mlflow.models import ModelSignature
    from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema, TensorSpec
    from mlflow.types.schema import AnyType

    if tensors is None:  # Some registries take no model without a signature.
        return ModelSignature(*(Schema([ColSpec("string", name)]) for name in ("input", "output")))

    def schema(side: list[dict[str, Any]], required: bool = True) -> Any:
        if required and all("dtype" in t for t in side):
            return Schema([TensorSpec(np.dtype(t["dtype"]), t["shape"], t["name"]) for t in side])
        return Schema([ColSpec(AnyType(), t["name"] or "value", required=required) for t in side])

    # Not every agent acts at every step, and MLflow has no optional tensors.
    inputs, outputs = schema(tensors["inputs"], not is_multi_agent), schema(tensors["outputs"])
    # MLflow has no type for the params state, reward and info.
    params = [
        ParamSpec("deterministic", "boolean", True),
        ParamSpec("episode_start", "boolean", False),
    ]
    if is_multi_agent:
        params.append(ParamSpec("module", "string", ""))
    return ModelSignature(inputs, outputs, ParamSchema(params))


def _write_environment(
    model_dir: Path, python: str, requirements: Sequence[str], for_conda: Sequence[str]
) -> None:
    conda = {
        "name": "mlflow-env",
        "channels": ["conda-forge"],
        "dependencies": [f"python={python}", "pip", {"pip": list(for_conda)}],
    }
    virtualenv = {
        "python": python,
        "build_dependencies": ["pip", "setuptools", "wheel"],
        "dependencies": ["-r requirements.txt"],
    }
    (model_dir / "requirements.txt").write_bytes(_lines(*requirements))
    (model_dir / "conda.yaml").write_text(yaml.safe_dump(conda), "utf-8")
    (model_dir / "python_env.yaml").write_text(yaml.safe_dump(virtualenv), "utf-8")


def tensor_name(route: Route) -> str | None:
    """A tensor's name. It is None for a space that is one array."""
    return "/".join(map(str, route)) if route else None


def tensors_of(space: Any) -> list[dict[str, Any]]:
    """A space as a signature's named tensors. A part that is no array has no dtype or shape."""
    tensors = []
    for route, leaf in leaves(space):
        tensor: dict[str, Any] = {"name": tensor_name(route)}
        if is_array(leaf):
            tensor |= {"dtype": leaf.dtype.name, "shape": [-1, *map(int, leaf.shape)]}
        tensors.append(tensor)
    return tensors


def save_export(model: Any, served: Any, folder: Path, run_id: str) -> None:
    """Save in MLflow's own ONNX flavor, which needs nothing of ours.

    `served` is the graph that pyfunc runs, which may be `model` itself.
    """
    import mlflow.onnx
    from mlflow.models import Model, ModelSignature
    from mlflow.types import Schema, TensorSpec
    from onnx.helper import tensor_dtype_to_np_dtype

    def spec(value: Any) -> Any:
        tensor = value.type.tensor_type
        shape = [axis.dim_value if axis.HasField("dim_value") else -1 for axis in tensor.shape.dim]
        return TensorSpec(tensor_dtype_to_np_dtype(tensor.elem_type), shape, value.name)

    sides, card = (served.graph.input, served.graph.output), Model(run_id=run_id)
    mlflow.onnx.save_model(
        model,
        str(folder),
        mlflow_model=card,
        signature=ModelSignature(*(Schema([spec(value) for value in side]) for side in sides)),
        pip_requirements=[pinned(name) for name in ("onnx", "onnxruntime")],
        onnx_execution_providers=["CPUExecutionProvider"],
        save_as_external_data=False,
        metadata={_EXPORT_MARK: True},
    )
    if served is not model:
        (folder / _SERVED).write_bytes(served.SerializeToString())
        card.flavors["python_function"]["data"] = _SERVED
        card.save(str(folder / MLMODEL))


def export_in(folder: Path) -> Path | None:
    """The ONNX file, if this is the folder of a registered export."""
    try:
        stored = yaml.safe_load((folder / MLMODEL).read_bytes())
        name = Path(stored["flavors"]["onnx"]["data"]).name
        return folder / name if stored["metadata"][_EXPORT_MARK] else None
    except (OSError, yaml.YAMLError, LookupError, TypeError):
        return None


def _write_wheel(model_dir: Path) -> tuple[list[str], list[str]]:
    """Put this package into a model. Returns the lines for requirements.txt, and for conda.yaml.

    It is on no index, where a stranger could take its name. So the wheel has a local version, which
    no index may serve. pip and uv look for `--find-links` beside the requirements file.
    """
    version, content = _wheel()
    pin, constraint = f"rl-tracking=={version}", f"{_WHEELS}/{version}.txt"
    wheel = f"{_WHEELS}/rl_tracking-{version}-py3-none-any.whl"
    write_files({wheel: content, constraint: _lines(pin)}, model_dir)
    links = f"--find-links {_WHEELS}"
    # As a requirement, the local version would make MLflow warn of a mismatch at every load.
    for_pip = [links, f"--constraint={constraint}", f"rl-tracking=={__version__}"]
    # `build-docker` copies conda.yaml out of the model, which it keeps in /opt/ml/model.
    return for_pip, [links, f"--find-links /opt/ml/model/{_WHEELS}", pin]


@cache
def _wheel() -> tuple[str, bytes]:
    package = Path(__file__).parent.parent
    files = {
        path.relative_to(package.parent).as_posix(): path.read_bytes()
        for path in sorted(package.rglob("*"))
        if path.suffix in (".py", ".pyi", ".html", ".typed")
    }
    version = f"{__version__}+h{content_hash(files)[:10]}"
    info = f"rl_tracking-{version}.dist-info"
    files[f"{info}/METADATA"] = _lines(
        "Metadata-Version: 2.1",
        "Name: rl-tracking",
        f"Version: {version}",
        *(f"Requires-Dist: {requirement}" for requirement in _own_requirements()),
    )
    files[f"{info}/WHEEL"] = _lines(
        "Wheel-Version: 1.0", "Generator: rl-tracking", "Root-Is-Purelib: true", "Tag: py3-none-any"
    )
    files[f"{info}/RECORD"] = _lines(
        *(f"{name},sha256={_record_hash(data)},{len(data)}" for name, data in files.items()),
        f"{info}/RECORD,,",
    )
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as wheel:
        for name, data in files.items():
            wheel.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)
    return version, buffer.getvalue()


def _own_requirements() -> list[str]:
    try:
        return [line for line in metadata.requires("rl-tracking") or () if "extra ==" not in line]
    except metadata.PackageNotFoundError:  # A checkout on PYTHONPATH.
        return []


def _lines(*lines: str) -> bytes:
    return "".join(f"{line}\n" for line in lines).encode()


def _record_hash(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()


@cache
def pinned(package: str) -> str:
    try:
        version = metadata.version(package.partition("[")[0])
    except metadata.PackageNotFoundError:
        return package
    return f"{package}=={version.partition('+')[0]}"  # PyPI has no local builds such as +cpu.
