"""Arrays that stay in onnxruntime's memory from run to run.

Each has two copies. A run reads one and writes the other, so the old one is whole until the caller changes sides.
"""

import math
from collections.abc import Callable, Mapping, Sequence, Set
from typing import Any

import numpy as np
from attrs import Factory, define, frozen

from builder._runtime.session import Session, output_name
from verify._exports import Array, DType, map_of

Sides = tuple[bool, ...]  # for each bank, which of its copies is the current one


@frozen
class Span:
    """Consecutive elements of a region."""

    start: int
    shape: tuple[int, ...]

    def of(self, flat: Array) -> Array:
        return flat[self.start : self.start + math.prod(self.shape)].reshape(self.shape)


@define(eq=False)
class Region:
    """One allocation. The regions of a bank change sides together."""

    dtype: DType
    arrays: dict[str, Span]  # what it holds, by the names that users know
    bank: int = 0
    reads: dict[str, Span] = Factory(dict)  # the session's inputs on the current side
    spares: dict[str, Span] = Factory(dict)  # its inputs on the other side
    writes: dict[int, Span] = Factory(dict)  # its outputs, by position


class Buffers:
    """Runs `session` on `regions`. The `scalars`, by the position of their output, are written to the host."""

    def __init__(
        self, session: Session, regions: Sequence[Region], scalars: Mapping[int, Array], others: Sequence[int]
    ) -> None:
        from onnxruntime import OrtValue

        self._session, self._regions, self._others = session, regions, others
        self._device = session.device
        self._allocated: dict[tuple[Region, bool], Any] = {}
        self._banks: dict[int, list[Region]] = {}
        for region in regions:
            self._banks.setdefault(region.bank, []).append(region)
        self._fed, self._read = [value.name for value in session.inputs], set(session.weights)
        self._frozen = dict.fromkeys(self._read.difference(*({*r.reads, *r.spares} for r in regions)), np.empty(0))
        self._given: dict[str, Array] = {}

        # Bank 0 changes sides at every run, so each of its sides has a binding.
        self._bindings = [session.binding(), session.binding()]
        self._bound: list[Sides] = [(), ()]
        for binding in self._bindings:
            for position in others:  # first, so that they are the first of a binding's results
                binding.bind_output(output_name(position))
            for position, array in scalars.items():
                binding.bind_ortvalue_output(output_name(position), OrtValue.ortvalue_from_numpy(array))

    def run(self, feeds: Mapping[str, Array], sides: Sides) -> list[Array]:
        """Writes the other sides and the scalars, and gives the other outputs."""
        binding = self._bindings[sides[0]]
        if self._bound[sides[0]] != sides:
            self._bind(binding, sides)
        for name in self._fed:
            binding.bind_cpu_input(name, feeds[name])
        for position in self._others:  # or the last run's result would be written over
            binding.bind_output(output_name(position))
        self._session.run_bound(binding)
        if not self._others:
            return []
        results = binding.get_outputs_as_ortvaluevector()
        return [results[index].numpy() for index in range(len(self._others))]

    def download(self, sides: Sides) -> dict[str, Array]:
        """The current arrays. On the CPU they are views, which the next run but one writes over."""
        flats = {region: self._memory(region, sides[region.bank]).numpy() for region in self._regions}
        self._given = {name: span.of(flat) for region, flat in flats.items() for name, span in region.arrays.items()}
        return self._given

    def views(self, names: Set[str], sides: Sides) -> list[Array]:
        """The regions that hold only `names`, to be changed in place. Another device's memory has no views."""
        regions = [r for r in self._regions if r.arrays.keys() <= names and self._device[0] == "cpu"]
        return [self._memory(region, sides[region.bank]).numpy() for region in regions]

    def upload(self, current: Callable[[str], Array], sides: Sides) -> bool:
        """Takes each array that is not the one which `download` gave, and says whether a region changed."""
        from onnxruntime import OrtValue

        for name in [name for name, array in self._frozen.items() if current(name) is not array]:
            value = OrtValue.ortvalue_from_numpy(np.require(current(name), requirements=["C", "A"]), *self._device)
            for binding in self._bindings:
                binding.bind_ortvalue_input(name, value)
            self._frozen[name] = current(name)
        stale = [r for r in self._regions if any(current(name) is not self._given.get(name) for name in r.arrays)]
        for region in stale:
            flat = np.concatenate([current(name).ravel() for name in region.arrays])
            self._memory(region, sides[region.bank]).update_inplace(flat)
        return bool(stale)

    def unbind_mapped(self) -> None:
        """Lets go of frozen arrays that view a mapped file, so that a save can close it. `upload` binds them again."""
        for name in [name for name, array in self._frozen.items() if map_of(array) is not None]:
            self._frozen[name] = np.empty(0, self._frozen[name].dtype)
            for binding in self._bindings:
                binding.bind_cpu_input(name, self._frozen[name])

    def _memory(self, region: Region, side: bool) -> Any:
        """Made at its first use, so that the second side can take the place of the arrays that were uploaded."""
        from onnxruntime import OrtValue

        if (region, side) not in self._allocated:
            size = sum(math.prod(span.shape) for span in region.arrays.values())
            self._allocated[region, side] = OrtValue.ortvalue_from_shape_and_type([size], region.dtype, *self._device)
        return self._allocated[region, side]

    def _bind(self, binding: Any, sides: Sides) -> None:
        before, self._bound[sides[0]] = self._bound[sides[0]], ()  # in case Ctrl-C leaves it half done
        for bank, regions in self._banks.items():
            for region in () if before and before[bank] == sides[bank] else regions:
                current, other = (self._memory(region, side) for side in (sides[bank], not sides[bank]))
                for spans, memory in ((region.reads, current), (region.spares, other)):
                    for name in self._read.intersection(spans):
                        binding.bind_input(name, *self._place(memory, region.dtype, spans[name]))
                for position, span in region.writes.items():
                    binding.bind_output(output_name(position), *self._place(other, region.dtype, span))
        self._bound[sides[0]] = sides

    def _place(self, memory: Any, dtype: DType, span: Span) -> tuple[Any, ...]:
        return *self._device, dtype, span.shape, memory.data_ptr() + span.start * dtype.itemsize
