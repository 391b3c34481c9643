"""Double buffers: arrays that stay in the CPU provider's memory from run to run. Other providers use device.py.

A run reads the front buffer and writes the back buffer, so the old values stay intact until the caller swaps the two.
"""

import math
from collections.abc import Callable, Mapping, Sequence, Set
from typing import Any

import numpy as np
from attrs import Factory, define, frozen

from builder._runtime.ort_values import from_ort_value, is_narrow, storage_dtype, to_ort_value
from builder._runtime.session import Session, output_name
from verify._exports import Array, DType, elem_type, map_of

Fronts = tuple[bool, ...]  # for each swap set, which of its two buffers is the front one


@frozen
class Span:
    """Consecutive elements of a region."""

    start: int
    shape: tuple[int, ...]

    def of(self, flat: Array) -> Array:
        return flat[self.start : self.start + math.prod(self.shape)].reshape(self.shape)


@define(eq=False)
class Region:
    """One double buffer. Regions with the same `swap_set` are swapped together."""

    dtype: DType
    arrays: dict[str, Span]  # what it holds, by the names that users know
    swap_set: int = 0
    reads: dict[str, Span] = Factory(dict)  # the session's inputs in the front buffer
    back_reads: dict[str, Span] = Factory(dict)  # its inputs in the back buffer
    writes: dict[int, Span] = Factory(dict)  # its outputs by position, in the back buffer


class Buffers:
    """Runs `session` on `regions`.

    `scalars` maps the positions of outputs to the arrays that they are written to. `run` returns the outputs `others`.
    """

    def __init__(
        self, session: Session, regions: Sequence[Region], scalars: Mapping[int, Array], others: Sequence[int]
    ) -> None:
        self._session, self._regions, self._others = session, regions, others
        self._allocated: dict[tuple[Region, bool], Any] = {}
        self._swap_sets: dict[int, list[Region]] = {}
        for region in regions:
            self._swap_sets.setdefault(region.swap_set, []).append(region)
        self._fed = [value.name for value in session.inputs if not is_narrow(value.dtype)]
        self._fed_narrow = [value.name for value in session.inputs if is_narrow(value.dtype)]
        self._read = {*session.weights, *session.constants}
        self._frozen = dict.fromkeys(self._read.difference(*({*r.reads, *r.back_reads} for r in regions)), np.empty(0))
        self._bound_values: dict[str, Any] = {}  # a binding does not keep alive the memory that it reads
        self._downloaded: dict[str, Array] = {}

        # Swap set 0 is swapped after every run, so each of its two buffers has a binding.
        self._bindings = [session.binding(), session.binding()]
        self._bound: list[Fronts] = [(), ()]
        for binding in self._bindings:
            for position in others:  # first, so that they are the first of a binding's results
                binding.bind_output(output_name(position))
            for position, array in scalars.items():
                binding.bind_ortvalue_output(output_name(position), to_ort_value(array))

    def run(self, feeds: Mapping[str, Array], fronts: Fronts) -> list[Array]:
        """Writes the back buffers and the scalars, and returns the other outputs."""
        binding = self._bindings[fronts[0]]
        if self._bound[fronts[0]] != fronts:
            self._bind(binding, fronts)
        for name in self._fed:
            binding.bind_cpu_input(name, feeds[name])
        for name in self._fed_narrow:
            self._bound_values[name] = to_ort_value(feeds[name])
            binding.bind_ortvalue_input(name, self._bound_values[name])
        for position in self._others:  # or the last run's result would be written over
            binding.bind_output(output_name(position))
        self._session.run_bound(binding)
        if not self._others:
            return []
        results = binding.get_outputs_as_ortvaluevector()
        return [from_ort_value(results[index]) for index in range(len(self._others))]

    def download(self, fronts: Fronts) -> dict[str, Array]:
        """Returns the arrays in the front buffers. They are views, which later runs overwrite."""
        flats = {region: self._front(region, fronts) for region in self._regions}
        self._downloaded = {
            name: span.of(flat) for region, flat in flats.items() for name, span in region.arrays.items()
        }
        return self._downloaded

    def views(self, names: Set[str], fronts: Fronts) -> list[Array]:
        """Returns writable views of the regions that hold only `names`."""
        regions = [r for r in self._regions if r.arrays.keys() <= names]
        return [self._front(region, fronts) for region in regions]

    def upload(self, current: Callable[[str], Array], fronts: Fronts) -> bool:
        """Uploads the arrays that were replaced since `download`, and returns whether a region changed."""
        constants = self._session.constants
        for name in self._frozen:
            array: Any = constants[name]._array if name in constants else current(name)
            if array is not self._frozen[name]:
                self._bind_frozen(name, array)
        stale = [r for r in self._regions if any(current(name) is not self._downloaded.get(name) for name in r.arrays)]
        for region in stale:
            flat = np.concatenate([current(name).ravel() for name in region.arrays])
            self._memory(region, fronts[region.swap_set]).update_inplace(flat.view(storage_dtype(region.dtype)))
        return bool(stale)

    def unbind_mapped(self) -> None:
        """Unbinds frozen arrays that view a mapped file, so that a save can close it. `upload` binds them again."""
        for name in [name for name, array in self._frozen.items() if map_of(array) is not None]:
            self._bind_frozen(name, np.empty(0, self._frozen[name].dtype))

    def _bind_frozen(self, name: str, array: Array) -> None:
        value = self._bound_values[name] = to_ort_value(array)
        for binding in self._bindings:
            binding.bind_ortvalue_input(name, value)
        self._frozen[name] = array

    def _front(self, region: Region, fronts: Fronts) -> Array:
        flat: Array = self._memory(region, fronts[region.swap_set]).numpy()
        return flat.view(region.dtype)

    def _memory(self, region: Region, which: bool) -> Any:
        """Returns a buffer. It is allocated at first use, so that the second can reuse the uploaded arrays' memory."""
        from onnxruntime import OrtValue

        if (region, which) not in self._allocated:
            size = sum(math.prod(span.shape) for span in region.arrays.values())
            dtype = storage_dtype(region.dtype)
            self._allocated[region, which] = OrtValue.ortvalue_from_shape_and_type([size], dtype)
        return self._allocated[region, which]

    def _bind(self, binding: Any, fronts: Fronts) -> None:
        before, self._bound[fronts[0]] = self._bound[fronts[0]], ()  # in case Ctrl-C leaves it half done
        for swap_set, regions in self._swap_sets.items():
            for region in () if before and before[swap_set] == fronts[swap_set] else regions:
                front, back = (self._memory(region, which) for which in (fronts[swap_set], not fronts[swap_set]))
                for spans, memory in ((region.reads, front), (region.back_reads, back)):
                    for name in self._read.intersection(spans):
                        binding.bind_input(name, *self._place(memory, region.dtype, spans[name]))
                for position, span in region.writes.items():
                    binding.bind_output(output_name(position), *self._place(back, region.dtype, span))
        self._bound[fronts[0]] = fronts

    def _place(self, memory: Any, dtype: DType, span: Span) -> tuple[Any, ...]:
        return "cpu", 0, elem_type(dtype), span.shape, memory.data_ptr() + span.start * dtype.itemsize
