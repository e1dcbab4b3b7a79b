"""This package as a wheel, to travel inside a model.

It is on no index, so a requirement by name would fail, or install a stranger's package of that
name. MLflow installs a model's requirements from inside its folder, so a relative path works.
"""

import base64
import hashlib
import io
import zipfile
from functools import cache
from importlib import metadata
from pathlib import Path

from rl_tracking import __version__

_NAME = f"rl_tracking-{__version__}"
WHEEL_PATH = f"wheels/{_NAME}-py3-none-any.whl"


@cache
def wheel_bytes() -> bytes:
    package = Path(__file__).parent.parent
    files = {
        path.relative_to(package.parent).as_posix(): path.read_bytes()
        for path in sorted(package.rglob("*"))
        if path.suffix in (".py", ".pyi", ".html", ".typed")
    }
    info = f"{_NAME}.dist-info"
    files[f"{info}/METADATA"] = _lines(
        "Metadata-Version: 2.1",
        "Name: rl-tracking",
        f"Version: {__version__}",
        *(f"Requires-Dist: {requirement}" for requirement in _requirements()),
    )
    files[f"{info}/WHEEL"] = _lines(
        "Wheel-Version: 1.0", "Generator: rl-tracking", "Root-Is-Purelib: true", "Tag: py3-none-any"
    )
    files[f"{info}/RECORD"] = _lines(
        *(f"{name},sha256={_digest(data)},{len(data)}" for name, data in files.items()),
        f"{info}/RECORD,,",
    )
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as wheel:
        for name, data in files.items():
            wheel.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def _requirements() -> list[str]:
    try:
        return [line for line in metadata.requires("rl-tracking") or () if "extra ==" not in line]
    except metadata.PackageNotFoundError:  # A checkout on PYTHONPATH.
        return []


def _lines(*lines: str) -> bytes:
    return "".join(f"{line}\n" for line in lines).encode()


def _digest(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
