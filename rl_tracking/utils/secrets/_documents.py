"""A file of any format as the texts and numbers in it, and that file again once they change."""

import base64
import gzip
import io
import mmap
import os
import re
import shutil
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

from rl_tracking.utils.secrets._opcodes import Value, literal, read_pickle
from rl_tracking.utils.secrets._texts import MASK, PLACEHOLDER, PLACEHOLDER_START

Buffer = bytes | mmap.mmap | memoryview
KeyPath = tuple[str, ...]

# Beyond this size, binary data inside a pickle or an archive is an array, and is not read.
LARGE = 2**16
_BINARY = re.compile(rb"[\x00-\x06\x0e-\x1a]")
_PICKLE = re.compile(rb"\x80[\x02-\x05]")
_NOT_THAT_FORMAT = (
    *(ValueError, LookupError, AttributeError, EOFError, RuntimeError),
    *(gzip.BadGzipFile, zlib.error, zipfile.BadZipFile),
)
_IN_A_NAME = re.compile(r"\(withheld=(\w+)\)")  # A placeholder that any file system takes
_BASE64_PICKLE = re.compile(r'(?<=")(gA[SW]V[A-Za-z0-9+/]{12,}={0,2})(?=")')

# A trial's pickled configs are the same in all its checkpoints, and take the longest to read.
_CONFIG_SIZES = range(2**13, 2**17)
_read_pickle_again = lru_cache(maxsize=32)(read_pickle)


@dataclass(slots=True, eq=False)
class Part:
    """A value in a pickle, the text of a file, or binary data, whose length must stay."""

    original: str | int | Buffer
    file: str | None = None  # If it is the text of a file, that file's name
    paths: list[KeyPath] = field(default_factory=list)  # The keys under which it stands
    replacement: str | int | bytes | None = None

    @property
    def value(self) -> str | int | Buffer:
        return self.original if self.replacement is None else self.replacement


@dataclass
class Document:
    """Give some `parts` a replacement, and `pieces()` are the bytes of the changed file."""

    parts: list[Part]
    pieces: Callable[[], Iterable[Buffer]]

    @property
    def is_changed(self) -> bool:
        return any(part.replacement is not None for part in self.parts)

    def to_bytes(self) -> bytes:
        return b"".join(self.pieces())


class Folder:
    """The files below a path, and their names. A model's wheel is ours, and is left alone."""

    def __init__(self, path: Path, is_of_interest: Callable[[str], bool]) -> None:
        self.path, self.documents, self._names = path, dict[Path, Document](), dict[Path, Part]()
        for file in sorted(path.rglob("*")):
            name = file.relative_to(path).as_posix()
            if file.is_file() and not name.startswith("wheels/rl_tracking"):
                document = Reader(is_of_interest).read(_content(file), file.name, file)
                self._names[file] = Part(_IN_A_NAME.sub(rf"{PLACEHOLDER_START}\1>", name))
                self.documents[file] = document
        self.parts = [part for each in self.documents.values() for part in each.parts]
        self.parts += self._names.values()

    def parts_of(self, file: Path) -> list[Part]:
        return [*self.documents[file].parts, self._names[file]]

    def save(self) -> None:
        """A changed file is written anew, since it may be a hard link to the user's."""
        for file, document in self.documents.items():
            if document.is_changed:
                draft = file.with_name(f"{file.name}.changing")
                with draft.open("wb") as stream:
                    stream.writelines(document.pieces())
                file.unlink()  # Renaming over it would have ext4 write the data out at once.
                draft.rename(file)
            name = self._names[file].replacement
            if isinstance(name, str):
                name = PLACEHOLDER.sub(r"(withheld=\1)", name).replace(MASK, "___")
                os.renames(file, self.path / name)


def _content(file: Path) -> Buffer:
    """A large file is mapped, so that the arrays in it are never read."""
    if file.stat().st_size <= 16 * LARGE:
        return file.read_bytes()
    with file.open("rb") as stream:
        return mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)


class Reader:
    """Values under a key that `is_of_interest` get their whole path, and others their own key."""

    def __init__(self, is_of_interest: Callable[[str], bool]) -> None:
        self._is_of_interest = is_of_interest

    def read(self, data: Buffer, name: str, path: Path | None = None) -> Document:
        return self._structured(data, name, path) or _opaque(data)

    def _structured(self, data: Buffer, name: str | None, path: Path | None) -> Document | None:
        with suppress(*_NOT_THAT_FORMAT):
            if _PICKLE.match(data):
                return self._pickle(data)
            if data[:4] == b"PK\x03\x04":
                return self._archive(lambda: zipfile.ZipFile(path or io.BytesIO(data)))
            if data[:3] == b"\x1f\x8b\x08":
                inner = self.read(gzip.decompress(data), (name or "").removesuffix(".gz"))
                return Document(inner.parts, lambda: [gzip.compress(inner.to_bytes())])
            if name is not None and not _BINARY.search(data[:1024]):
                return self._text(str(data, "utf-8", "surrogateescape"), name)
        return None

    def _inner(self, data: Buffer, name: str | None) -> Document:
        found = self._structured(data, name, None)
        return found or (
            _opaque(bytes(data)) if len(data) <= LARGE else Document([], lambda: [data])
        )

    def _text(self, text: str, name: str) -> Document:
        texts = _BASE64_PICKLE.split(text) if name.endswith(".json") else [text]
        parts = [Part(each, name) for each in texts[::2]]
        pickles = [self._inner(base64.b64decode(each), None) for each in texts[1::2]]

        def pieces() -> Iterator[bytes]:
            for number, part in enumerate(parts):
                yield str(part.value).encode(errors="surrogateescape")
                if number < len(pickles):
                    yield base64.b64encode(pickles[number].to_bytes())

        return Document([*parts, *(part for each in pickles for part in each.parts)], pieces)

    def _archive(self, opened: Callable[[], zipfile.ZipFile]) -> Document:
        """As `torch.save` and NumPy write them."""
        members = {}
        with opened() as archive:
            for member in archive.infolist():
                if member.flag_bits & 1:  # It is encrypted.
                    continue
                with archive.open(member) as file:
                    head = file.read(1024)
                    is_an_array = _BINARY.search(head) and not head.startswith((b"\x80", b"PK"))
                    if member.file_size <= LARGE or not is_an_array:
                        members[member.filename] = self._inner(head + file.read(), member.filename)

        def pieces() -> list[Buffer]:
            written = io.BytesIO()
            with opened() as old, zipfile.ZipFile(written, "w") as new:
                for member in old.infolist():
                    inner = members.get(member.filename)
                    if inner and inner.is_changed:
                        new.writestr(member, inner.to_bytes())
                        continue
                    with old.open(member) as source, new.open(member, "w") as target:
                        shutil.copyfileobj(source, target, 2**20)
            return [written.getbuffer()]

        return Document([part for inner in members.values() for part in inner.parts], pieces)

    def _pickle(self, data: Buffer) -> Document:
        view = memoryview(data)
        if len(view) in _CONFIG_SIZES:
            read = _read_pickle_again(memoryview(bytes(view)), self._is_of_interest)
        else:
            read = read_pickle(view, self._is_of_interest)
        if read is None:
            return _opaque(bytes(data) if isinstance(data, memoryview) else data)
        values, frames, end = read
        contents: dict[Value, Part | Document] = {}
        for value in values:
            if isinstance(value.content, str | int):
                contents[value] = Part(value.content, None, value.paths)
                continue
            # Bytes without a key may be an array's, and those of a file have its name as their key.
            name = value.paths[-1][-1] if value.paths else None
            contents[value] = inner = self._inner(value.content, name)
            if len(inner.parts) == 1 and name and inner.parts[0].file == name:
                inner.parts[0].paths = value.paths
        # Several pickles may follow each other, or data may follow one, as joblib writes it.
        rest = self._inner(view[end:], None)

        def is_changed(value: Value) -> bool:
            content = contents.get(value)
            if isinstance(content, Document):
                return content.is_changed
            return content is not None and content.replacement is not None

        def pieces() -> Iterator[Buffer]:
            edits = dict.fromkeys(frames, b"")  # They hold lengths, and a pickle needs none.
            for value, content in contents.items():
                if is_changed(value) or (value.repeats and is_changed(value.repeats)):
                    new = content.to_bytes() if isinstance(content, Document) else content.value
                    edits[value.start, value.end] = literal(new, view[value.start])
            done = 0
            for (start, stop), edit in sorted(edits.items()):
                yield from (view[done:start], edit)
                done = stop
            yield view[done:end]
            yield from rest.pieces()

        parts = [each for each in contents.values() if isinstance(each, Part)]
        inside = (each for each in (*contents.values(), rest) if isinstance(each, Document))
        return Document(parts + [part for each in inside for part in each.parts], pieces)


def _opaque(data: Buffer) -> Document:
    part = Part(data)
    return Document(
        [part], lambda: [part.replacement if isinstance(part.replacement, bytes) else data]
    )
