"""Runs a session on arrays that stay in a device's memory.

onnxruntime copies an input to the device that reads it when the input is bound, and not when the session runs. A
binding that is kept would therefore go on reading old numbers. So every run binds all its inputs again, which copies
nothing if they are already in the right place.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from builder._runtime.ort_values import to_ort_value
from builder._runtime.session import Session, output_name
from verify._exports import Array

_HOST = ("cpu", 0)
# The starts of onnxruntime's names for the kinds of memory that its Python API can allocate.
_DEVICES = {"WebGPU_Buf": "webgpu", "Cuda": "cuda", "Cann": "cann"}


class DeviceSession:
    """Runs `session` on OrtValues. `outputs` says of each whether to leave it on the device that makes it.

    A run allocates its outputs and writes to no input, so the caller loses nothing if it fails.
    """

    def __init__(self, session: Session, outputs: Sequence[bool]) -> None:
        self._session = session
        self._inputs = {name: _device_of(memory) for name, memory in session.memory().items()}
        made = {name: self._inputs.pop(name) for name in map(output_name, range(len(outputs)))}
        self._outputs = {name: made[name] if stays else _HOST for name, stays in zip(made, outputs, strict=True)}

    def upload(self, name: str, array: Array) -> Any:
        """Returns `array` in the memory from which the session reads the input `name`."""
        return to_ort_value(array, self._inputs[name] if array.size else _HOST)

    def run(self, feeds: Mapping[str, Array], values: Mapping[str, Any]) -> Sequence[Any]:
        inputs = {name: to_ort_value(feeds[name]) if name in feeds else values[name] for name in self._inputs}
        return self._session.run_on_devices(inputs, self._outputs)


def _device_of(memory: Any) -> tuple[str, int]:
    kinds = (kind for start, kind in _DEVICES.items() if memory.name.startswith(start) and "Pinned" not in memory.name)
    return next(((kind, memory.device_id) for kind in kinds), _HOST)
