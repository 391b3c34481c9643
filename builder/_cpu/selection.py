"""The pass that picks onnxruntime's fastest kernels for a tuned step.

It follows tuning, because most choices depend on a value's readers, and tuning changes those.
"""

from functools import partial

from builder._cpu.dense.blocked import ProductsInBlocks
from builder._cpu.dense.sums import ScaledSums, sum_by_product
from builder._cpu.dense.thin import ThinGradients
from builder._cpu.native.copies import CopiesAsKernels
from builder._cpu.nchw.blocked import ChainedConvolutions
from builder._cpu.packed_weights import is_quantized
from builder._cpu.peepholes import peephole
from builder._cpu.sizes import ShapesFromInputs
from builder._ir.array import core
from builder._ir.copy import Copy
from builder._ir.node import Node
from builder._ops.versions import Rewritten
from builder._passes.driver import Rewrites, run_pass
from builder._passes.simplify import CommonSubexpressions, Identities, simplifications

_SMALL = 2**14  # elements


def select_kernels(step: Copy, native: bool) -> Copy:
    """With `native` it leaves elementwise ops and sums to generated kernels.

    A step on quantized weights stays as it is: there memory comes first, and these forms take some.
    """
    if any(map(is_quantized, step.live.leaves)):
        return step
    identities = Identities()
    subexpressions = CommonSubexpressions(identities)

    def merge_if_small(node: Node) -> Rewritten:
        """A large value may be computed twice on purpose, to save memory."""
        return subexpressions(node) if core.usual_count(node.y) < _SMALL else None

    rewrites: Rewrites = [
        ProductsInBlocks(),
        ThinGradients(),
        ChainedConvolutions(),
        *([CopiesAsKernels()] if native else [ScaledSums(), sum_by_product]),
        ShapesFromInputs(),
        partial(peephole, identities),
        *simplifications(identities),
        merge_if_small,
    ]
    return run_pass(step.graph, step.outputs, rewrites)
