"""An exported policy as a model of MLflow's own ONNX flavor, which needs nothing of ours."""

from pathlib import Path
from typing import Any

import yaml

from rl_tracking.flavor._description import pinned
from rl_tracking.flavor._format import EXPORT_MARK, MLMODEL

_SERVED = "served.onnx"


def save_export(model: Any, served: Any, folder: Path, run_id: str) -> None:
    """`served` is the graph that pyfunc runs, which may be `model` itself."""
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
        metadata={EXPORT_MARK: True},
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
        return folder / name if stored["metadata"][EXPORT_MARK] else None
    except (OSError, yaml.YAMLError, LookupError, TypeError):
        return None
