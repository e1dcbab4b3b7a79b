"""An exported policy as a model of MLflow's own ONNX flavor, which needs nothing of ours."""

from pathlib import Path
from typing import Any

import yaml

from rl_tracking.flavor._description import pinned
from rl_tracking.flavor._format import EXPORT_MARK, MLMODEL


def save_export(model: Any, folder: Path, run_id: str) -> None:
    import mlflow.onnx
    from mlflow.models import Model, ModelSignature
    from mlflow.types import Schema, TensorSpec
    from onnx.helper import tensor_dtype_to_np_dtype

    def spec(value: Any) -> Any:
        tensor = value.type.tensor_type
        shape = [axis.dim_value if axis.HasField("dim_value") else -1 for axis in tensor.shape.dim]
        return TensorSpec(tensor_dtype_to_np_dtype(tensor.elem_type), shape, value.name)

    sides = model.graph.input, model.graph.output
    mlflow.onnx.save_model(
        model,
        str(folder),
        mlflow_model=Model(run_id=run_id),
        signature=ModelSignature(*(Schema([spec(value) for value in side]) for side in sides)),
        pip_requirements=[pinned(name) for name in ("onnx", "onnxruntime")],
        onnx_execution_providers=["CPUExecutionProvider"],
        save_as_external_data=False,
        metadata={EXPORT_MARK: True},
    )


def export_in(folder: Path) -> Path | None:
    """The ONNX file, if this is the folder of a registered export."""
    try:
        stored = yaml.safe_load((folder / MLMODEL).read_bytes())
        name = Path(stored["flavors"]["onnx"]["data"]).name
        return folder / name if stored["metadata"][EXPORT_MARK] else None
    except (OSError, yaml.YAMLError, LookupError, TypeError):
        return None
