"""This package as a wheel, to travel inside a model.

It is on no index, where a stranger could take its name. So the wheel has a local version, which no
index may serve. pip and uv look for `--find-links` beside the requirements file, from any folder.
"""

import base64
import hashlib
import io
import zipfile
from functools import cache
from importlib import metadata
from pathlib import Path

from rl_tracking import __version__
from rl_tracking.utils.files import content_hash, write_files

WHEELS = "wheels"


def write_wheel(model_dir: Path) -> tuple[list[str], list[str]]:
    """Put the wheel into a model. Returns the lines for requirements.txt, and for conda.yaml."""
    version, content = _wheel()
    pin, constraint = f"rl-tracking=={version}", f"{WHEELS}/{version}.txt"
    wheel = f"{WHEELS}/rl_tracking-{version}-py3-none-any.whl"
    write_files({wheel: content, constraint: _lines(pin)}, model_dir)
    links = f"--find-links {WHEELS}"
    # As a requirement, the local version would make MLflow warn of a mismatch at every load.
    for_pip = [links, f"--constraint={constraint}", f"rl-tracking=={__version__}"]
    # `build-docker` copies conda.yaml out of the model, which it keeps in /opt/ml/model.
    return for_pip, [links, f"--find-links /opt/ml/model/{WHEELS}", pin]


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
    return version, buffer.getvalue()


def _requirements() -> list[str]:
    try:
        return [line for line in metadata.requires("rl-tracking") or () if "extra ==" not in line]
    except metadata.PackageNotFoundError:  # A checkout on PYTHONPATH.
        return []


def _lines(*lines: str) -> bytes:
    return "".join(f"{line}\n" for line in lines).encode()


def _digest(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
