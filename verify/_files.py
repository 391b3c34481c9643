"""Models as they are stored: the file, and the data files beside it."""

import math
import os
import re
import stat
import sys
from pathlib import Path
from typing import Any, TypeAlias, cast

import numpy as np
import onnx
from attrs import Factory, define
from google.protobuf import json_format, message, text_format
from onnx import ModelProto, SparseTensorProto, TensorProto, numpy_helper

from verify._findings import ModelFileError
from verify._packed import PackedArray
from verify._protos import as_text, element_bits, is_external, storage_fault, stored_tensors
from verify._sparse import flat_indices, index_fault, layout_fault
from verify._types import Array, is_float

ModelOrPath: TypeAlias = ModelProto | str | os.PathLike[str]

# A binary model starts with its IR version: the field's tag, then a small number.
BINARY_START = rb"\x08[\x01-\x1f]"
DECODE_ERRORS = message.Error, text_format.Error, json_format.Error, onnx.parser.ParseError, ValueError, RuntimeError
_LFS_POINTER = b"version https://git-lfs"
_FETCH = "is a Git LFS pointer, not the file that it stands for. Fetch that with `git lfs pull`."
_REWRITE = "Correct it, or give a binary model the extension .onnx."
# Each map holds a file open, and some exporters write a file for each tensor.
_SMALLEST_MAPPED = 2**20
_MAX_COPIED = 4096  # bytes: a smaller tensor keeps no map open
_MAX_UNPACKED = 2**14  # elements
_MAX_ATTEMPTS = 20
_ELEMENTS_PER_VALUE, _MAX_EXCESS = 100, 2**27
_MISTAKEN = {
    rb"PK\x03\x04": "a zip archive, such as a PyTorch or Keras checkpoint. Unpack it, or export the model to ONNX",
    rb"\x1f\x8b": "a gzip archive. Unpack it",
    rb"\x80[\x02-\x05]": "a pickle, such as a PyTorch checkpoint. Export the model to ONNX",
    rb"(?s).{4}ORTM": "in onnxruntime's own format. Use the .onnx file that it was made from",
    rb"(?i)\s*<(!doctype|html|\?xml)": "a web page. Download the raw file",
}


@define(eq=False)
class ModelFile:
    """A model whose external data stays on disk. `proto` may be the caller's own, so it is only read."""

    proto: ModelProto
    folder: Path | None
    _label: str = "The model"
    _real_folder: Path | None = None  # where the model's own file lies, if that is a link, as in Hugging Face's cache
    _data: dict[Path, Array] = Factory(dict)
    _dense: dict[bytes, Array] = Factory(dict)
    _excess: int = 0  # the bytes of `_dense` past _ELEMENTS_PER_VALUE
    _places: dict[tuple[object, ...], tuple[Path, int, int]] = Factory(dict)

    def array(self, tensor: TensorProto) -> Array:
        """A tensor's elements. Those of a large data file are mapped read-only, and large packed integers stay so."""
        if fault := storage_fault(tensor):
            raise self._error(tensor, f"{fault}. Export the model again.")
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
        is_packed = element_bits(tensor.data_type) < 8
        stays_packed = is_packed and not is_float(dtype) and math.prod(tensor.dims) > _MAX_UNPACKED
        if stays_packed and not is_external(tensor) and tensor.HasField("raw_data"):
            return cast(Array, PackedArray(np.frombuffer(tensor.raw_data, np.uint8), dtype, tuple(tensor.dims)))
        if is_external(tensor):
            path, offset, length = self._locate(tensor)
            data = self._read(tensor, path)[offset : offset + length]
            data = data.copy() if length <= _MAX_COPIED else data
            if stays_packed:
                return cast(Array, PackedArray(data, dtype, tuple(tensor.dims)))
            if not is_packed:
                return data.view(dtype if sys.byteorder == "little" else dtype.newbyteorder("<")).reshape(tensor.dims)
            tensor = TensorProto(data_type=tensor.data_type, dims=tensor.dims, raw_data=data.tobytes())
        try:
            return numpy_helper.to_array(tensor)
        except (ValueError, OverflowError) as error:
            raise self._error(tensor, f"cannot be decoded ({_brief(error)}). Export the model again.") from None

    def dense(self, tensor: SparseTensorProto) -> Array:
        """A sparse tensor as a dense array. A limit for the whole model keeps a small file from filling the memory."""
        if fault := layout_fault(tensor):
            raise self._error(tensor.values, f"{fault}. Export the model again.")
        if (key := tensor.SerializeToString()) in self._dense:  # a function's constant is read at each call
            return self._dense[key]
        values, dims = self.array(tensor.values), list(tensor.dims)
        indices = self.array(tensor.indices) if values.size else np.zeros(0, np.int64)
        if fault := index_fault(dims, indices):
            raise self._error(tensor.values, f"{fault}. Export the model again.")
        excess = self._excess + max(0, math.prod(dims) - _ELEMENTS_PER_VALUE * values.size) * values.itemsize
        if excess > _MAX_EXCESS:
            raise self._error(
                tensor.values,
                f"is sparse, and would take {math.prod(dims) * values.itemsize:,} bytes as a dense {dims!s:.80}. "
                f"A model's sparse tensors may expand to {_ELEMENTS_PER_VALUE} elements for each stored value, and "
                f"{_MAX_EXCESS >> 20} MiB more in all. Store it dense, or compute with its values and indices.",
            )
        dense = np.full(dims, "", object) if values.dtype.kind == "O" else np.zeros(dims, values.dtype)
        dense.reshape(-1)[flat_indices(dims, indices)] = values
        self._dense[key], self._excess = dense, excess
        return dense

    def close(self) -> None:
        """Lets go of the data files. A map then lasts only as long as the arrays that view it."""
        self._data.clear()
        self._dense, self._excess = {}, 0

    def _read(self, tensor: TensorProto, path: Path) -> Array:
        if path not in self._data:
            try:
                if path.stat().st_size < _SMALLEST_MAPPED:
                    self._data[path] = np.frombuffer(path.read_bytes(), np.uint8)
                else:
                    self._data[path] = np.asarray(np.memmap(path, np.uint8, "r"))
            except OSError as error:
                raise self._error(tensor, f"is in {path.name!r}, which {_unreadable(error)}") from None
        return self._data[path]

    def _locate(self, tensor: TensorProto) -> tuple[Path, int, int]:
        """The file, offset and length of external data. They are looked up once, since a save may move the file."""
        key = (tensor.data_type, tuple(tensor.dims), *((entry.key, entry.value) for entry in tensor.external_data))
        if key not in self._places:
            self._places[key] = self._find(tensor)
        return self._places[key]

    def _find(self, tensor: TensorProto) -> tuple[Path, int, int]:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location, offset = entries.get("location", ""), entries.get("offset") or "0"

        def refusal(reason: str) -> ModelFileError:
            return self._error(tensor, f"is in the data file {location!r:.200}, which {reason}")

        if self.folder is None:
            raise refusal("has no folder to be found in. Pass the model's path instead of a ModelProto.")
        if not isinstance(location, str) or "\0" in location or not re.fullmatch("[0-9]{1,19}", str(offset)):
            raise refusal(f"is no valid place with the offset {offset!r:.40}. Export the model again.")
        folders = [self.folder, self._real_folder or self.folder]
        named = next((folder / location for folder in folders if os.path.lexists(folder / location)), None)
        path = Path(os.path.realpath(named or self.folder / location))
        if not any(map(path.is_relative_to, folders)):
            raise refusal("lies or links outside the model's folder. Put the file itself beside the model.")
        try:
            size, head = _peek(path)
        except FileNotFoundError:
            raise refusal("is missing. Copy it into the model's folder.") from None
        except OSError as error:
            raise refusal(_unreadable(error)) from None
        if head.startswith(_LFS_POINTER):
            raise refusal(_FETCH)
        length = -(-math.prod(tensor.dims) * element_bits(tensor.data_type) // 8)
        if (end := int(offset) + length) > size:
            raise refusal(f"is truncated: it has {size:,} bytes and needs {end:,}. Copy or download it again.")
        return path, int(offset), length

    def _error(self, tensor: TensorProto, reason: str) -> ModelFileError:
        return ModelFileError(f"{self._label}: the tensor {tensor.name!r:.200} {reason}")


def read_model(model_or_path: ModelOrPath, *, open_data: bool = False) -> ModelFile:
    """Reads a model, and makes sure that its data files are there. With `open_data`, it also reads or maps them."""
    if isinstance(model_or_path, ModelProto):
        return ModelFile(model_or_path, None)
    if not isinstance(model_or_path, str | os.PathLike):
        raise TypeError(f"Expected an onnx.ModelProto or the path of a model, not {type(model_or_path).__name__}.")
    path = Path(model_or_path)
    label = as_text(str(path))
    # If a save replaces the model meanwhile, the data files may be another model's.
    for _ in range(_MAX_ATTEMPTS):
        version = _version(path)
        try:
            proto = _parse(path, label)
            model = ModelFile(proto, Path(os.path.realpath(path.parent)), label, Path(os.path.realpath(path)).parent)
            external = [t for t in stored_tensors(model.proto) if is_external(t) and not storage_fault(t)]
            for tensor in external:
                data, _, _ = model._locate(tensor)
                if open_data:
                    model._read(tensor, data)
            if not external or version == _version(path):
                return model
        except ModelFileError:
            if version == _version(path):
                raise
    raise ModelFileError(f"{label} is saved again each time that it is read. Read it when the saves have ended.")


def format_of(path: str | os.PathLike[str]) -> str:
    """The format that the extension names, in upper or lower case. For a link without one, its target's counts."""
    suffixes = (Path(name).suffix.lower() for name in (path, os.path.realpath(path)))
    return next(filter(None, map(onnx.serialization.registry.get_format_from_file_extension, suffixes)), "protobuf")


def map_of(array: Any) -> Any:
    """The `np.memmap` that `array` is a view of, or None."""
    while isinstance(array, np.ndarray | PackedArray) and not isinstance(array, np.memmap):
        array = array.base
    return array if isinstance(array, np.memmap) else None


def _version(path: Path) -> tuple[int, ...] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def _parse(path: Path, label: str) -> ModelProto:
    def refusal(reason: str) -> ModelFileError:
        return ModelFileError(f"{label} {reason}")

    try:
        size, head = _peek(path)
        if not size:
            raise refusal("is empty. Export or download the model again.")
        if head.startswith(_LFS_POINTER):
            raise refusal(_FETCH)
        if kind := next((kind for magic, kind in _MISTAKEN.items() if re.match(magic, head)), None):
            raise refusal(f"is not an ONNX model: it is {kind}.")
        if size > onnx.checker.MAXIMUM_PROTOBUF:
            raise refusal("is not an ONNX model: none exceeds 2 GB. Save its weights as external data.")
        data = path.read_bytes()
    except OSError as error:
        raise refusal(_unreadable(error)) from None

    form = "protobuf" if re.match(BINARY_START, head) else format_of(path)
    try:
        proto = decode(data, form)
    except (message.DecodeError, RecursionError) as error:
        if "depth" in str(error).lower():
            raise refusal("nests its subgraphs or types deeper than protobuf reads. Flatten them.") from None
        proto = ModelProto()
    except DECODE_ERRORS as error:
        raise refusal(f"is not an ONNX model in the {form} format ({_brief(error)}). {_REWRITE}") from None
    if proto.HasField("graph"):
        return proto
    if proto.ir_version or re.match(BINARY_START, head):
        raise refusal("is truncated or damaged: it has no whole graph. Copy or download it again.")
    raise refusal("is not an ONNX model. One in a text format needs the extension .onnxtxt, .textproto or .json.")


def decode(data: bytes, form: str) -> ModelProto:
    if form == "protobuf":
        return ModelProto.FromString(data)
    text: Any = data.decode("utf-8-sig")
    if form == "onnxtxt":  # its serializer warns at every call
        return onnx.parser.parse_model(text)
    return onnx.serialization.registry.get(form).deserialize_proto(text, ModelProto())


def _peek(path: Path) -> tuple[int, bytes]:
    """A file's size and first bytes. Opening a pipe or a device could wait for ever."""
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise OSError(0, "it is a directory" if stat.S_ISDIR(status.st_mode) else "it is no regular file")
    with path.open("rb") as file:
        return status.st_size, file.read(64)


def _unreadable(error: OSError) -> str:
    if isinstance(error, FileNotFoundError):
        return "does not exist. Check the path."
    return f"cannot be read: {error.strerror}. Give the path of a file that you may read."


def _brief(error: Exception) -> str:
    reason = error.args[0] if error.args and isinstance(error.args[0], bytes) else str(error)
    text = " ".join(map(as_text, reason.split()))
    return text if len(text) <= 240 else f"{text[:140]} ... {text[-100:]}"
