"""Arrays in safetensors files."""

import json
import os
from collections.abc import Mapping

import numpy as np

from builder._ir.literals import to_dtype
from builder._runtime.byte_view import as_bytes
from builder._util.atomic import replacing
from builder._util.errors import CheckpointError
from verify._exports import Array

Path = str | os.PathLike[str]

_NATIVE = {"bool", "bfloat16", "float16", "float32", "float64"} | {
    f"{u}int{n}" for u in ("", "u") for n in (8, 16, 32, 64)
}
_RAW = "onnxwright.raw"  # the dtypes of the other arrays, which are stored as their bytes along one more axis


def write_tensors(path: Path, arrays: Mapping[str, Array], metadata: Mapping[str, str]) -> None:
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    raw = {name: array.dtype.name for name, array in arrays.items() if array.dtype.name not in _NATIVE}
    # safetensors copies an array's memory as it lies, whatever its strides.
    tensors = {name: as_bytes(array) if name in raw else np.asarray(array, order="C") for name, array in arrays.items()}
    with replacing(path) as temporary:
        try:
            save_file(tensors, temporary, {**metadata, _RAW: json.dumps(raw)})
        except SafetensorError as error:
            raise OSError(f"Could not write {os.fspath(path)!r}, which stays as it was: {error}") from None


def read_tensors(path: Path, without: str | None = None) -> tuple[dict[str, Array], dict[str, str]]:
    """Returns the arrays whose names do not start with `without`, and the metadata."""
    from safetensors import SafetensorError, safe_open

    open(path, "rb").close()  # for the usual errors, which name the path
    try:
        with safe_open(path, "np") as file:
            metadata = file.metadata() or {}
            names = [name for name in file.keys() if not (without and name.startswith(without))]  # noqa: SIM118
            arrays = {name: file.get_tensor(name) for name in names}
        for name, dtype in json.loads(metadata.get(_RAW, "{}")).items():
            if name in arrays:
                arrays[name] = arrays[name].view(to_dtype(dtype)).reshape(arrays[name].shape[:-1])
    except SafetensorError as error:
        raise CheckpointError(
            f"{os.fspath(path)!r} is cut short, or is no safetensors file ({error}). Use a whole copy. "
            "Convert a .pt or .bin file with safetensors.torch.save_file."
        ) from None
    except (AttributeError, TypeError, ValueError) as error:
        raise CheckpointError(
            f"{os.fspath(path)!r} has an array that NumPy cannot read ({error}). Save it as float32."
        ) from None
    return arrays, metadata
