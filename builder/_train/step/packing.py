"""The update again, on blocks of a size that suits the processor, with the place of each array in memory.

An optimizer makes a dozen passes over a weight. For small weights the cost is in starting each op, so neighbours
share a block. A large one does not stay in the cache between passes, so it is cut into several.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate

from attrs import evolve

from builder._autodiff.cotangent import Cotangent
from builder._ir.array import core
from builder._ir.value import Value
from builder._runtime.buffers import Region, Span
from builder._train.step.graph import Step
from builder._train.step.update import STEP, Update, slot
from verify._exports import Type

_SMALL, _LARGE = 2**15, 600_000  # elements


class PackedStep:
    """More nodes in the graph of `step`, which give the same numbers.

    `outputs` start with the loss, the step counter, the `probes`, the `flags` and the metrics. The rest are written
    to `regions`. A flag says whether the step has written the bank of its number, counted from 1.
    """

    def __init__(self, step: Step) -> None:
        self._step = step
        with step.graph.marking("update"):
            packs = [(weights, self._blocks(weights)) for weights in self._neighbours()]
            flows = {block: flow for _, blocks in packs for block, flow in blocks.items()}
            groups = {block: step.trained[weights[0]] for weights, blocks in packs for block in blocks}
            self._update = update = Update(step.update.recipe, groups, flows)
            banks = self._banks(flows)
            updated = update.apply(flows)
        self.probes, self.flags = updated.probes, list(banks)
        self.outputs = [step.loss, updated.after[STEP], *self.probes, *self.flags, *step.metrics.values()]

        self._after = step.after | updated.after
        self.regions = [region for weights, blocks in packs for region in self._regions(weights, list(blocks))]
        placed = {name for region in self.regions for name in region.arrays}
        changed = [name for name, value in step.after.items() if value is not step.before[name]]
        self.regions += [self._region([name], [name]) for name in changed if name not in placed]
        bank_of = {name: bank for bank, names in enumerate(banks.values(), 1) for name in names}
        for region in self.regions:
            name, span = next(iter(region.reads.items()))
            if name in bank_of:
                region.bank, region.spares = bank_of[name], {update.idle[name].name: span}

    def _neighbours(self) -> Iterator[list[Value]]:
        """onnxruntime runs the last update first. In this order, each follows its gradient, which is then freed."""
        flows, run, size = self._step.flows, list[Value](), 0
        for weight in sorted(flows, key=lambda weight: -flows[weight].value._serial):
            if run and not (self._may_share(run[0], weight) and size < _LARGE):
                yield run
                run, size = [], 0
            run.append(weight)
            size += int(weight.size)
        yield run

    def _may_share(self, a: Value, b: Value) -> bool:
        step = self._step
        small = all(w.size <= _SMALL and step.flows[w].reached is None for w in (a, b))
        return small and a.dtype == b.dtype and step.trained[a] is step.trained[b]

    def _blocks(self, weights: Sequence[Value]) -> dict[Value, Cotangent]:
        first, flow = weights[0], self._step.flows[weights[0]]
        if len(weights) > 1:
            gradients = [core.op("Concat", *(self._step.flows[weight].value.ravel() for weight in weights), axis=0)]
        # onnxruntime multiplies by a scalar one element at a time if the last axis has a size of 1.
        elif flow.reached is None and (first.size > _LARGE or (first.size > 1 and first.shape[-1] == 1)):
            gradients = list(_pieces(core.shaped_like(flow.value, first)))
        else:
            return {first: flow}
        return {
            Value(
                first._graph, f"<block {index} of {first.name}>", Type(first.dtype, g._type.shape), "stored"
            ): Cotangent(g)
            for index, g in enumerate(gradients)
        }

    def _banks(self, flows: dict[Value, Cotangent]) -> dict[Value, list[str]]:
        """An idle weight is not even copied: its outputs are its spare copy, and its bank keeps its side."""
        update, banks = self._update, dict[Value, list[str]]()
        for weight, flow in flows.items():
            if flow.reached is not None and update.recipe.accumulate == 1:
                names = [weight.name, *(slot(weight.name, kind) for kind in (*update.kinds(weight), "step"))]
                banks.setdefault(flow.reached, []).extend(names)
                for name in names:
                    update.idle[name] = Value(weight._graph, f"<spare {name}>", update.before[name]._type, "stored")
                flows[weight] = flow if flow.unmasked is None else evolve(flow, value=flow.unmasked)
        return banks

    def _regions(self, weights: Sequence[Value], blocks: Sequence[Value]) -> Iterator[Region]:
        region = self._region([weight.name for weight in weights], [block.name for block in blocks])
        region.reads |= region.arrays
        yield region
        for kind in self._update.kinds(blocks[0]):
            yield self._region(*([slot(each.name, kind) for each in values] for values in (weights, blocks)))

    def _region(self, arrays: Sequence[str], blocks: Sequence[str]) -> Region:
        """The same elements, once as the arrays that users know, and once as the blocks that the graph updates."""
        region = Region(self._after[arrays[0]].dtype, self._spans(arrays), reads=self._spans(blocks))
        for name, span in region.reads.items():
            region.writes[len(self.outputs)] = span
            self.outputs.append(self._after[name])
        return region

    def _spans(self, names: Sequence[str]) -> dict[str, Span]:
        shapes = [tuple(map(int, self._after[name].shape)) for name in names]
        starts = accumulate(map(math.prod, shapes), initial=0)
        return {name: Span(start, shape) for name, start, shape in zip(names, starts, shapes, strict=False)}


def _pieces(g: Value) -> Sequence[Value]:
    """Of whole rows where those are short enough, as an embedding's gradient can then be made piece by piece."""
    if g.size // g.shape[0] > _SMALL or g.shape[-1] == 1:
        g = g.ravel()
    length = -(-g.shape[0] // -(-g.size // _LARGE) // 16) * 16  # so that each starts on a cache line
    lengths = [min(length, g.shape[0] - start) for start in range(0, g.shape[0], length)]
    return g._graph.emit("Split", [g, lengths], {}, len(lengths))
