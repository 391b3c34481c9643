"""Which data files the models in a folder use. A model is known by its content, since it may have any name."""

import io
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from builder._util.atomic import TEMPORARY
from verify._exports import BINARY_START, DECODE_ERRORS, decode, stored_tensors

_TEXT_STARTS = {
    "json": rb'\W*\{\s*"ir_?[vV]ersion"',
    "onnxtxt": rb"\W*<\s*ir_version",
    "textproto": rb"\W*ir_version",
}
_LOCATION = b"\x0a\x08location\x12"  # the key of an entry of external_data, and the tag of its value
_RAW_DATA = 7, 5, 9  # the numbers of the fields model.graph.initializer.raw_data
_MAX_READ_WHOLE = 2**20


def data_files_of(model: Path) -> set[Path]:
    """The data files of `model`, if it is a model that this user may read."""
    with suppress(FileNotFoundError, PermissionError), model.open("rb") as file:
        start = file.read(64)
        file.seek(0)
        return {model.parent / os.fsdecode(name) for name in _locations(file, start)}
    return set()


def unused(files: Sequence[Path], besides: Path | None = None) -> list[Path]:
    """Those of `files`, which share a folder, that no model in it uses, apart from the model `besides`."""
    models = _regular_files(files[0].parent) if files else ()
    used = {_identity(data) for model in models if model != besides for data in data_files_of(model)}
    return [file for file in files if _identity(file) not in used]


def _identity(file: Path) -> object:
    """A key for a file, which can have several names through links or on a file system that ignores case."""
    try:
        status = file.stat()
    except (OSError, ValueError):
        return file
    return status.st_dev, status.st_ino


def _regular_files(folder: Path) -> Iterator[Path]:
    """A folder's files. It is listed twice, so that a file which is renamed meanwhile comes under one of its names."""
    seen = set()
    for _ in range(2):
        for entry in list(os.scandir(folder)):
            with suppress(OSError):
                if (key := (entry.name, entry.inode())) not in seen and not TEMPORARY.match(entry.name):
                    seen.add(key)
                    if entry.is_file():
                        yield Path(entry.path)


def _locations(file: BinaryIO, start: bytes) -> set[str | bytes]:
    """The names of a model's data files. A binary model is searched and not parsed, to avoid reading its weights."""
    if re.match(BINARY_START, start):
        names: set[str | bytes] = set()
        for part in _parts(file, os.fstat(file.fileno()).st_size, _RAW_DATA):
            stream = io.BytesIO(part)
            for key in re.finditer(_LOCATION, part):
                stream.seek(key.end())
                names.add(stream.read(min(_varint(stream), len(part))))
        return names
    form = next((form for form, pattern in _TEXT_STARTS.items() if re.match(pattern, start)), None)
    with suppress(*DECODE_ERRORS):
        if form and b"location" in (text := file.read()):
            entries = (entry for tensor in stored_tensors(decode(text, form)) for entry in tensor.external_data)
            return {entry.value for entry in entries if entry.key == "location"}
    return set()


def _parts(file: BinaryIO, end: int, skipped: Sequence[int]) -> Iterator[bytes]:
    """The bytes of a protobuf message up to `end`, without reading a large field at the path `skipped`."""
    while end - file.tell() > _MAX_READ_WHOLE:
        (number, wire_type), length = divmod(_varint(file), 8), _varint(file)
        if wire_type == 0 and number:  # an integer, and no length
            continue
        stop = file.tell() + length
        if wire_type != 2 or stop > end:  # no model, or one that is cut short
            file.seek(end)
        elif number != skipped[0]:
            yield file.read(length)
        elif skipped[1:]:
            yield from _parts(file, stop, skipped[1:])
        else:
            file.seek(stop)
    yield file.read(max(0, end - file.tell()))


def _varint(file: BinaryIO) -> int:
    number = 0
    for shift in range(0, 70, 7):
        byte = int.from_bytes(file.read(1))
        number |= (byte & 0x7F) << shift
        if byte < 0x80:
            break
    return number
