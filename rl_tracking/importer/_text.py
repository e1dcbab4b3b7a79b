"""Opening text that an editor or a spreadsheet may have saved in another encoding."""

from pathlib import Path
from typing import TextIO

import chardet

_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"]
_SAMPLE_BYTES = 2**20


def open_text(path: Path) -> TextIO:
    """Open a file in its own encoding. Lines keep their endings, which the csv module needs."""
    with path.open("rb") as file:  # A crash leaves zeros, and DOS an end mark. Neither is text.
        sample = file.read(_SAMPLE_BYTES).replace(b"\0\0", b"").rstrip(b"\x1a")
    found = chardet.detect(sample, max_bytes=_SAMPLE_BYTES, include_encodings=_ENCODINGS)
    return path.open(encoding=found["encoding"], errors="replace", newline="")
