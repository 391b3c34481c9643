"""The update, rebuilt on blocks of a size that suits the processor, and the layout of those blocks in memory.

An optimizer makes a dozen passes over a weight. For small weights the cost is in starting each op, so neighbours
share a block. A large one does not stay in the cache between passes, so it is cut into several.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate

import numpy as np
from attrs import evolve

from builder._autodiff.cotangent import Cotangent
from builder._ir.array import core
from builder._ir.value import Value
from builder._ops import traits
from builder._runtime.buffers import Region, Span
from builder._train.step.averages import EMA
from builder._train.step.graph import StepGraph
from builder._train.step.rules import may_pack
from builder._train.step.update import STEP, Update, slot
from verify._exports import Array, Type

_SMALL, _LARGE = 2**15, 600_000  # elements


class PackedStep:
    """Adds a second update to the graph of `step`, which works on blocks and gives the same numbers.

    `outputs` start with the loss, the step counter, the `finite_checks`, the `swap_flags` and the metrics. The others
    are written to `regions`. Swap set 0 is written by every step, and set `i` if `swap_flags[i - 1]` is true.
    `updated_weights` maps the new value of each block to the weights in that block.
    """

    def __init__(self, step: StepGraph) -> None:
        self._step = step
        with step.graph.marking("update"):
            self._packable = {weight for weight in step.grads if self._may_pack(weight)}
            packs = [(weights, self._blocks(weights)) for weights in self._packs()]
            grads = {block: grad for _, blocks in packs for block, grad in blocks.items()}
            groups = {block: step.trained[weights[0]] for weights, blocks in packs for block in blocks}
            states = {block: self._state(block, weights[0]) for weights, blocks in packs for block in blocks}
            self._update = update = Update(step.update.config, groups, grads, states, step.update.averages, step.before)
            swap_sets = self._swap_sets(grads)
            updated = update.apply(grads)
        self.finite_checks, self.swap_flags = updated.finite_checks, list(swap_sets)
        self.outputs = [step.loss, updated.after[STEP], *self.finite_checks, *self.swap_flags, *step.metrics.values()]

        self._after = step.after | updated.after
        self.updated_weights = {self._after[block.name]: weights for weights, blocks in packs for block in blocks}
        self.regions = [region for weights, blocks in packs for region in self._regions(weights, list(blocks))]
        placed = {name for region in self.regions for name in region.arrays}
        changed = [name for name, value in step.after.items() if value is not step.before[name]]
        self.regions += [self._region([name], [name]) for name in changed if name not in placed]
        swap_set_of = {name: swap_set for swap_set, names in enumerate(swap_sets.values(), 1) for name in names}
        for region in self.regions:
            name, span = next(iter(region.reads.items()))
            if name in swap_set_of:
                region.swap_set, region.back_reads = swap_set_of[name], {update.idle[name].name: span}

    def _packs(self) -> Iterator[list[Value]]:
        """Yields the weights in runs that share a block, those with the latest gradients first.

        onnxruntime runs the last update first. So in this order each update directly follows its gradient and frees it.
        """
        grads, run, size = self._step.grads, list[Value](), 0
        for weight in sorted(grads, key=lambda weight: -_computed_at(grads[weight].value)):
            if run and not (self._may_share(run[0], weight) and size < _LARGE):
                yield run
                run, size = [], 0
            run.append(weight)
            size += int(weight.size)
        yield run

    def _may_pack(self, weight: Value) -> bool:
        """Whether `weight` may be joined with others or cut. An average that the graph reads has its own count."""
        update, optimizer = self._step.update, self._step.trained[weight].optimizer
        if self._step.grads[weight].reached is not None or weight.name in update.averages:
            return False
        return may_pack(optimizer, weight, update.states[weight])

    def _state(self, block: Value, first: Value) -> Mapping[str, Array]:
        """Returns arrays of the dtypes and shapes of a block's state."""
        state = self._step.update.states[first]
        if block is first:
            return state
        shape = tuple(map(int, block.shape))
        return {kind: np.broadcast_to(np.zeros((), array.dtype), shape) for kind, array in state.items()}

    def _may_share(self, a: Value, b: Value) -> bool:
        step = self._step
        small = all(w.size <= _SMALL and w in self._packable for w in (a, b))
        dtypes = [(w.dtype, {kind: x.dtype for kind, x in step.update.states[w].items()}) for w in (a, b)]
        return small and dtypes[0] == dtypes[1] and step.trained[a] is step.trained[b]

    def _blocks(self, weights: Sequence[Value]) -> dict[Value, Cotangent]:
        """Returns the blocks, with their gradients: small weights concatenated, or a large one cut into pieces."""
        first, grad = weights[0], self._step.grads[weights[0]]
        if len(weights) > 1:
            # onnxruntime computes the last of these Reshapes first. Without one, a bias's sum would wait until the end.
            rows = [self._step.grads[weight].value.reshape(1, 1, weight.size) for weight in weights]
            gradients = [core.op("Concat", *rows, axis=2)]
        elif first in self._packable and (first.size > _LARGE or _has_short_rows(first)):
            gradients = list(_pieces(core.shaped_like(grad.value, first)))
        else:
            return {first: grad}
        return {
            Value(
                first._graph, f"<block {index} of {first.name}>", Type(first.dtype, g._type.shape), "stored"
            ): Cotangent(g)
            for index, g in enumerate(gradients)
        }

    def _swap_sets(self, grads: dict[Value, Cotangent]) -> dict[Value, list[str]]:
        """Maps the flag that says whether a branch was taken to the arrays that are updated only then.

        An unused weight is not even copied: the step outputs its back buffer as it is, and the buffers are not swapped.
        """
        update, swap_sets = self._update, dict[Value, list[str]]()
        for weight, grad in grads.items():
            if grad.reached is not None and update.config.accumulate == 1:
                names = [weight.name, *(slot(weight.name, kind) for kind in (*update.kinds(weight), "step"))]
                swap_sets.setdefault(grad.reached, []).extend(names)
                for name in names:
                    update.idle[name] = Value(weight._graph, f"<spare {name}>", update.before[name]._type, "stored")
                grads[weight] = grad if grad.unmasked is None else evolve(grad, value=grad.unmasked)
        return swap_sets

    def _regions(self, weights: Sequence[Value], blocks: Sequence[Value]) -> Iterator[Region]:
        region = self._region([weight.name for weight in weights], [block.name for block in blocks])
        region.reads |= region.arrays
        yield region
        for kind in (*self._update.kinds(blocks[0]), *[EMA] * (self._update.config.ema is not None)):
            yield self._region(*([slot(each.name, kind) for each in values] for values in (weights, blocks)))

    def _region(self, arrays: Sequence[str], blocks: Sequence[str]) -> Region:
        """Lays out one allocation twice: as the `arrays` that users see, and as the `blocks` that the graph updates."""
        region = Region(self._after[arrays[0]].dtype, self._spans(arrays), reads=self._spans(blocks))
        for name, span in region.reads.items():
            region.writes[len(self.outputs)] = span
            self.outputs.append(self._after[name])
        return region

    def _spans(self, names: Sequence[str]) -> dict[str, Span]:
        shapes = [tuple(map(int, self._after[name].shape)) for name in names]
        starts = accumulate(map(math.prod, shapes), initial=0)
        return {name: Span(start, shape) for name, start, shape in zip(names, starts, shapes, strict=False)}


def _computed_at(g: Value) -> int:
    """A gradient's place in the backward pass. If a file transposes its weights first, those Transposes come last."""
    while g._node and (g._node.op == "Transpose" or g._node.op in traits.VIEWS):
        g = g._node.x
    return g._serial


def _has_short_rows(weight: Value) -> bool:
    return bool(weight.size > 1 and (weight.ndim > 2 or weight.shape[-1] == 1))


def _pieces(g: Value) -> Sequence[Value]:
    """Makes a gradient a matrix or a vector, since onnxruntime is slow on short rows, and splits a large one.

    It is split by rows if those are not too long, so that an embedding's can be computed piece by piece.
    """
    g = g.flatten(1) if 1 < g.size // g.shape[0] <= _SMALL else g.ravel()
    length = -(-g.shape[0] // -(-g.size // _LARGE) // 16) * 16  # so that each starts on a cache line
    lengths = [min(length, g.shape[0] - start) for start in range(0, g.shape[0], length)]
    return g._graph.emit("Split", [g, lengths], {}, len(lengths))
