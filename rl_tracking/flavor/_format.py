"""Writing and reading the files that make a checkpoint an MLflow model."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from rl_tracking import __version__
from rl_tracking.errors import FormatError
from rl_tracking.flavor._wheel import write_wheel
from rl_tracking.packing import CODE_FOLDER

FLAVOR = "rl_tracking"
FORMAT_VERSION = 1
CHECKPOINT_FOLDER = "checkpoint"
MLMODEL = "MLmodel"
EXPORT_MARK = "rl_tracking_export"  # In the metadata of a registered export


def checkpoint_in(folder: Path) -> Path:
    """The checkpoint inside a model folder, or the folder itself if it is a bare checkpoint."""
    folder = Path(folder)
    if not (folder / MLMODEL).is_file():
        return folder
    try:
        stored = yaml.safe_load((folder / MLMODEL).read_bytes())
        flavors, is_export = dict(stored["flavors"]), EXPORT_MARK in (stored.get("metadata") or ())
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
    for_pip, for_conda = write_wheel(model_dir) if description["kind"] == "new-stack" else ([], [])
    python = description["python"]
    _write_environment(model_dir, python, requirements + for_pip, requirements + for_conda)
    model.save(str(model_dir / MLMODEL))


def _signature(tensors: dict[str, Any] | None, is_multi_agent: bool) -> Any:
    import numpy as np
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
    for name, text in (
        ("requirements.txt", "".join(f"{line}\n" for line in requirements)),
        ("conda.yaml", yaml.safe_dump(conda)),
        ("python_env.yaml", yaml.safe_dump(virtualenv)),
    ):
        (model_dir / name).write_text(text, "utf-8")
