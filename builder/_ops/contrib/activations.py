"""The Gelus, with and without a bias."""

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
