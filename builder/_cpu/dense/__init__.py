"""Faster forms for the layers of transformers and perceptrons."""

from builder._cpu.dense.gelu import fuse_gelu, shorten_gelu_gradient
from builder._cpu.dense.layer_norm import LayerNorms
from builder._cpu.dense.softmax import expand_masked_softmax, shorten_softmax_gradient
from builder._cpu.dense.transposes import gather_before_transpose, multiply_by_rows
from builder._ops.versions import Rewrite
from builder._passes.driver import by_op


def dense_forms(native: bool) -> Rewrite:
    """The rewrite that picks them. With `native` they are those that suit generated kernels."""
    forms: dict[str, Rewrite] = {"Gather": gather_before_transpose, "MatMul": multiply_by_rows, "Mul": fuse_gelu}
    if native:
        return by_op(forms | {"Softmax": expand_masked_softmax})
    shorter = {"Gelu": shorten_gelu_gradient, "Softmax": shorten_softmax_gradient}
    return by_op(forms | shorter | {"LayerNormalization": LayerNorms()})
