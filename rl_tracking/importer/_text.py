"""Opening text that an editor or a spreadsheet may have saved in another encoding."""

import codecs
from pathlib import Path
from typing import TextIO

_MARKS = {codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}
_SAMPLE_BYTES = 2**20


def open_text(path: Path) -> TextIO:
    """Lines keep their endings, which the csv module needs."""
    with path.open("rb") as file:
        sample = file.read(_SAMPLE_BYTES)
    encoding = _MARKS.get(sample[:2], "utf-8-sig")
    if encoding == "utf-8-sig":
        try:
            codecs.getincrementaldecoder("utf-8")().decode(sample)
        except UnicodeDecodeError:
            encoding = "cp1252"  # What Excel on Windows saves by default.
    return path.open(encoding=encoding, errors="replace", newline="")
