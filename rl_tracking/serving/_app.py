"""`serve_app`: a followed policy as a Ray Serve application."""

from typing import Annotated, Any

from pydantic import Field

from rl_tracking.errors import ArgumentError, RLTrackingError
from rl_tracking.policy import ModuleChoice
from rl_tracking.serving._keeper import Keeper
from rl_tracking.serving._source import Following
from rl_tracking.utils.validation import Number, Whole, checked

_Requests = Annotated[Whole, Field(ge=1), "give a number of requests, 1 or more"]
_Megabytes = Annotated[Number, Field(gt=0), "give a number of megabytes, above 0"]
QUIET = {"enable_access_log": False, "log_level": "WARNING"}  # Each step of an agent is a request.


def serve_app(
    name: str,
    stage: str,
    *,
    every: float = 10,
    module: ModuleChoice = None,
    max_batch_size: int = 64,
    max_body_mb: float = 10,
    tracking_uri: str | None = None,
    registry_uri: str | None = None,
    **deployment: Any,
) -> Any:
    """An application for `serve.run` or `serve deploy`, with `POST /predict` and `GET /health`.

    Args:
        name: The registered model.
        stage: The stage that each replica follows, as `follow` does.
        every: The seconds between two looks at the registry.
        module: As for `load_model`.
        max_batch_size: The most requests in one forward pass.
        max_body_mb: A longer request gets the status 413.
        tracking_uri: The MLflow store. By default, the one that this process would use.
        registry_uri: The model registry, if it is another store.
        **deployment: The options of `serve.deployment` for the deployment named Policy, such as
            `num_replicas`, `autoscaling_config` and `ray_actor_options`.
    """
    following = Following.of(name, stage, every, module, tracking_uri, registry_uri)
    batch = checked("max_batch_size", max_batch_size, _Requests)
    megabytes = checked("max_body_mb", max_body_mb, _Megabytes)
    try:
        from ray import serve
    except ImportError as error:
        raise RLTrackingError(
            "Serving needs Ray Serve: pip install 'rl-tracking[serve]'"
        ) from error
    from rl_tracking.serving._replica import Replica

    defaults = {"max_ongoing_requests": batch, "logging_config": QUIET}
    try:
        policy = serve.deployment(Replica, name="Policy", **defaults | deployment)
    except (TypeError, ValueError) as error:
        raise ArgumentError(
            f"Further options are those of serve.deployment, such as num_replicas=2. {error}"
        ) from None
    # The login to MLflow may be among the replicas' variables.
    environment = policy.ray_actor_options.get("runtime_env") or {}
    keeper = serve.deployment(
        Keeper,
        name="Keeper",
        ray_actor_options={"num_cpus": 0, "runtime_env": environment},
        max_ongoing_requests=100,
        graceful_shutdown_wait_loop_s=0.5,
        logging_config=QUIET,
    )
    return policy.bind(keeper.bind(), following, batch, megabytes)
