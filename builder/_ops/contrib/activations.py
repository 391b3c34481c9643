"""The Gelus, and other elementwise ops that are fused with a bias."""

from builder._ir.value import Value
from builder._ops.contrib.registry import contrib


@contrib("Gelu", typed_by=0)
def gelu(x: Value) -> Value:
    return x.gelu()


@contrib("BiasGelu", typed_by=0)
def bias_gelu(x: Value, bias: Value) -> Value:
    return (x + bias).gelu()


@contrib("FastGelu", typed_by=0)
def fast_gelu(x: Value, bias: Value | None = None) -> Value:
    return (x if bias is None else x + bias).gelu("tanh")


@contrib("QuickGelu", typed_by=0)
def quick_gelu(x: Value, *, alpha: float = 1.702) -> Value:
    return x * (x if alpha == 1 else x * alpha).sigmoid()


@contrib("BiasSplitGelu", typed_by=0)
def bias_split_gelu(x: Value, bias: Value) -> Value:
    linear, gate = x._graph.emit("Split", [x + bias], {"axis": -1, "num_outputs": 2}, 2)
    return linear * gate.gelu()


@contrib("BiasAdd", typed_by=0)
def bias_add(x: Value, bias: Value, skip: Value) -> Value:
    return x + bias + skip
