"""Has MLflow hand a request to our models as it was given.

MLflow would cut 3.7 to 3 for an integer tensor, refuse float64 for a float32 one, and drop a state.
It also fills in params, and older versions say that `episode_start` is true by default. It has no
hook for any of this, so we wrap its two functions, for our own models alone.
"""

from functools import cache
from typing import Any

_PARAMS = {"deterministic", "episode_start", "state", "reward", "info", "module"}


@cache
def take_requests_as_given() -> None:
    from mlflow import pyfunc
    from mlflow.pyfunc import scoring_server
    from mlflow.types.schema import AnyType

    validate = vars(pyfunc)["_validate_prediction_input"]
    parse = vars(scoring_server)["_parse_json_data"]

    def validate_others(
        data: Any, params: Any, input_schema: Any, params_schema: Any, flavor: str | None = None
    ) -> Any:
        if flavor != __package__ or not isinstance(params, dict | None):
            return validate(data, params, input_schema, params_schema, flavor)
        ours = {name: value for name, value in (params or {}).items() if name in _PARAMS}
        unknown = {name: value for name, value in (params or {}).items() if name not in _PARAMS}
        _, defaults = validate(data, unknown, None, params_schema, flavor)
        return data, defaults | {"episode_start": None} | ours

    def parse_others(data: Any, metadata: Any, input_schema: Any) -> Any:
        is_ours = metadata.flavors.get("python_function", {}).get("loader_module") == __package__
        if is_ours and input_schema and not isinstance(input_schema.inputs[0].type, AnyType):
            input_schema = None
        return parse(data, metadata, input_schema)

    vars(pyfunc)["_validate_prediction_input"] = validate_others
    vars(scoring_server)["_parse_json_data"] = parse_others
