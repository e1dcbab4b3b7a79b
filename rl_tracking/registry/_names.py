"""The names of registered models."""

import re

from rl_tracking.errors import ArgumentError
from rl_tracking.utils.text import digest, shortened


def safe_model_name(text: str) -> str:
    """A name that registries take and that can stand in a `models:/` URI."""
    name = re.sub(r"[^A-Za-z0-9_-]+", "-", text).strip("-")
    if re.sub(r"[ /:.]+", "-", text).strip("-") != name or not name:
        name = f"{name or 'model'}-{digest(text)}"
    return shortened(name, 200)


def check_model_name(name: str) -> None:
    if not isinstance(name, str) or not name.strip(". ") or name.startswith(".."):
        raise ArgumentError(f"{name!r} cannot name a model. Use a name such as 'cartpole-ppo'.")
    if set(name) & set("/:@?#\0\t\r\n") or len(name) > 250:
        raise ArgumentError(
            f"{name!r} cannot name a model: a models:/ URI has no room for any of / : @ ? # or "
            f"for more than 250 characters. Use {safe_model_name(name)!r}."
        )


def model_of_exports(name: str) -> str:
    """The model in which the exports of a model's versions are registered by default."""
    return shortened(f"{name}-onnx")


def model_for_env(first_model: str, env: str, *, is_default: bool) -> str:
    """The model of a sweep's further env: by default the env's name, and else NAME-ENV."""
    return (
        safe_model_name(env) if is_default else shortened(f"{first_model}-{safe_model_name(env)}")
    )
