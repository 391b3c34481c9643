"""The pass that makes a whole step, with its backward pass and update, faster and smaller on a CPU."""

from collections.abc import Iterable
from functools import partial

from builder._cpu.dense.transposes import fuse_transposes
from builder._cpu.embeddings import EmbeddingGradients
from builder._cpu.masks import MasksAsProducts
from builder._cpu.nchw.blocked import blocked_convolution
from builder._cpu.packed_weights import DequantizeJustInTime
from builder._cpu.peepholes import peephole
from builder._cpu.recomputation import RecomputeActivations
from builder._cpu.rematerialization import Rematerialize
from builder._cpu.scans import cancel_flips, loop_as_scan
from builder._cpu.sizes import ShapesFromInputs
from builder._ir.copy import Copy
from builder._ir.graph import Graph
from builder._ir.value import Value
from builder._passes.driver import Rewrites, run_pass
from builder._passes.simplify import CommonSubexpressions, Identities, simplifications
from builder._runtime.folding import folding


def tune(graph: Graph, outputs: Iterable[Value], cotangents: set[Value], for_cpu: bool) -> tuple[Copy, bool]:
    """Returns a faster copy of a step, and whether that copy assumes that the `cotangents` are finite.

    A copy that does may let a NaN through to a weight where the original stops it.
    """
    identities = Identities()
    subexpressions = CommonSubexpressions(identities)
    masks, embeddings = MasksAsProducts(cotangents), EmbeddingGradients(cotangents, identities)
    rewrites: Rewrites = [
        ShapesFromInputs(),
        masks,
        embeddings,
        DequantizeJustInTime(),
        RecomputeActivations(cotangents),
        Rematerialize(subexpressions),
        partial(peephole, identities),
        *[partial(loop_as_scan, identities), partial(cancel_flips, identities)] * for_cpu,
        *[blocked_convolution] * for_cpu,
        *[partial(fuse_transposes, identities)] * for_cpu,
        *folding(graph, training=False),
        *simplifications(identities),
        subexpressions,
    ]
    return run_pass(graph, outputs, rewrites), masks.assumes_finite_gradients or embeddings.assumes_finite_gradients
