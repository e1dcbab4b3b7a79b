"""Searching every byte of some files, also where it is packed or encoded."""

import base64
import io
import re
import zipfile
from pathlib import Path


def _views(data):
    yield data
    if zipfile.is_zipfile(io.BytesIO(data)):
        archive = zipfile.ZipFile(io.BytesIO(data))
        for name in archive.namelist():
            yield from _views(archive.read(name))
    for text in re.findall(rb"[A-Za-z0-9+/]{40,}", data):
        yield base64.b64decode(text + b"==") if len(text) % 4 != 1 else b""


def leaks(secrets, *paths):
    """Each file that holds one of the secrets, with those."""
    files = [f for path in map(Path, paths) for f in (path, *path.rglob("*")) if f.is_file()]
    assert files
    found = {}
    for file in files:
        views = [*_views(file.read_bytes()), str(file).encode()]
        if held := [secret for secret in secrets if any(secret.encode() in v for v in views)]:
            found[str(file)] = held
    return found
