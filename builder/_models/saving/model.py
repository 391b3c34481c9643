"""Saving a model. At every moment the path holds a whole one: the old or the new.

A data file is written once, under a name that no model uses, and deleted only when no model in its folder uses it.
Both happen under a lock on that name. So saves that overlap share no file, and the last model to arrive wins.
"""

import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

import onnx

from builder._models.saving.formats import encode
from builder._models.saving.locks import try_lock
from builder._models.saving.mappings import unmap
from builder._models.saving.references import data_files_of, unused
from builder._onnx.writer import Store, embed, placeholder
from builder._util.atomic import check_replaceable, check_writable, replacing, set_access
from builder._util.errors import BuildError
from verify._exports import MAX_CONTENTS, Array, format_of, is_external, raw_data

# An embedded weight is in memory four times while the model is checked and written.
_MAX_EMBEDDED_BYTES = 2**28
_PAGE = 4096  # runtimes map a tensor that starts at one


def save(path: str | os.PathLike[str], build: Callable[[Store], onnx.ModelProto], external: bool | None = None) -> None:
    """Writes a model. Large weights go to a data file if `external`, which by default depends on their size."""
    outside: dict[str, Array] = {}

    def store(arrays: Mapping[str, Array]) -> Iterator[onnx.TensorProto]:
        if sum(array.nbytes for array in arrays.values()) > _MAX_EMBEDDED_BYTES if external is None else external:
            outside.update((name, a) for name, a in arrays.items() if a.size > MAX_CONTENTS and a.dtype.kind != "O")
        inside = iter(embed({name: array for name, array in arrays.items() if name not in outside}))
        # onnx.checker looks for no file named "#".
        return (placeholder(name, array, "#") if name in outside else next(inside) for name, array in arrays.items())

    check_writable(path)
    model, target = build(store), Path(os.path.realpath(path))
    unmap({Path(os.path.realpath(file)) for file in data_files_of(target)}, outside)
    if outside:
        _save_with_data(model, outside, path)
    else:
        _write_model(model, path)


def _save_with_data(model: onnx.ModelProto, arrays: Mapping[str, Array], path: str | os.PathLike[str]) -> None:
    target = Path(os.path.realpath(path))
    usual = target.with_name(f"{target.name}.data")
    access = _check_data_file(usual, target, path)
    with ExitStack() as locks:
        # The old model needs its data until the new one replaces it, so the new data may start under another name.
        data = usual
        while not _reserve(data, locks):
            data = target.with_name(f"{target.name}.{secrets.token_hex(4)}.data")
        _write_both(model, path, data, partial(_write_data, model, arrays), access)
        _delete_unused(target)
        if data != usual and data in data_files_of(target) and _reserve(usual, locks):
            with data.open("rb") as source:
                _write_both(model, path, usual, partial(shutil.copyfileobj, source), access)
    _delete_unused(target)


def _check_data_file(data: Path, target: Path, path: str | os.PathLike[str]) -> os.stat_result | None:
    """Refuses a data file that cannot be written, and gives the status whose permissions a new one takes."""
    if Path(os.path.realpath(data)).parent != Path(os.path.realpath(Path(path).parent)):
        raise BuildError(
            f"{os.fspath(path)!r} or its data file is a link into another folder, where no runtime looks for weights. "
            "Remove the link, or save under another path."
        )
    if re.search("[\ud800-\udfff]", data.name):
        raise BuildError(f"A model cannot name the data file {data.name!r}, which is not UTF-8. Choose another path.")
    if data.exists() and unused([data], besides=target):  # else it is another model's, and stays
        check_replaceable(data)
        with suppress(FileNotFoundError):
            return data.stat()
    return target.stat() if target.exists() else None


def _reserve(data: Path, locks: ExitStack) -> bool:
    """Locks the name `data`, if it is free. A model may use the name of a file that is missing."""
    with ExitStack() as attempt:
        if attempt.enter_context(try_lock(data)) and not os.path.lexists(data) and unused([data]):
            locks.push(attempt.pop_all())
            return True
    return False


def _write_both(
    model: onnx.ModelProto,
    path: str | os.PathLike[str],
    data: Path,
    write_data: Callable[[BinaryIO], None],
    access: os.stat_result | None,
) -> None:
    try:
        with data.open("xb") as file:
            if access:
                set_access(data, access)
            write_data(file)
            file.flush()
            os.fsync(file.fileno())
        for tensor in filter(is_external, model.graph.initializer):
            tensor.external_data[0].value = data.name
        _write_model(model, path)
    except BaseException:
        with suppress(OSError):
            if unused([data]):  # Ctrl-C may have come after the model was in place
                data.unlink()
        raise


def _delete_unused(target: Path) -> None:
    """Deletes the data files of earlier saves to `target` that no model uses, and no save is working on."""
    pattern = re.compile(re.escape(target.name) + r"(\.[0-9a-f]{8})?\.data")
    files = [file for file in target.parent.iterdir() if pattern.fullmatch(file.name) and not file.is_symlink()]
    for file in unused(files):
        # On Windows another process may have it open. A later save tries again.
        with suppress(OSError), try_lock(file) as locked:
            if locked and unused([file]):
                check_replaceable(file)
                file.unlink()


def _write_data(model: onnx.ModelProto, arrays: Mapping[str, Array], file: BinaryIO) -> None:
    for tensor in filter(is_external, model.graph.initializer):
        array, offset = arrays[tensor.name], file.seek(-file.tell() % _PAGE, os.SEEK_CUR)
        length = file.write(raw_data(array).data)
        tensor.external_data.add(key="offset", value=str(offset))
        tensor.external_data.add(key="length", value=str(length))


def _write_model(model: onnx.ModelProto, path: str | os.PathLike[str]) -> None:
    with replacing(path) as temporary:
        temporary.write_bytes(encode(model, format_of(path)))
