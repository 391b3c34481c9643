"""Computes in a wider dtype what onnxruntime has no narrow kernel for. Each result is rounded back, as in PyTorch."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from attrs import evolve
from onnx import TensorProto

from builder._ir.array.core import op
from builder._ir.graph import Graph
from builder._ir.node import Node
from builder._ir.value import Value
from builder._ir.walk import Live
from builder._ops.versions import Rewritten
from builder._passes.driver import run_pass
from builder._passes.fold import inline_call
from builder._runtime.ort_values import is_narrow
from verify._exports import FLOAT32, DType, elem_type, is_float

_ANY_DTYPE = {"BitCast", "Cast", "CastLike", "Identity"}
_BFLOAT16_KERNELS = {"Concat", "Flatten", "Gather", "Reshape", "Shape", "Slice", "Squeeze", "Transpose", "Unsqueeze"}
# The ops whose narrower dtypes are those of quantized tensors, and so part of their meaning.
_QUANTIZED = ("QuantizeLinear", "DequantizeLinear", "QLinearMatMul")
_DTYPE_ATTRIBUTES = ("dtype", "output_dtype", "output_datatype", "precision", "softmax_precision", "stash_type")


def widen(graph: Graph, outputs: Mapping[str, Value]) -> tuple[Graph, Mapping[str, Value]]:
    """The graph and its outputs, in a copy if they have narrow values. Its leaves and outputs keep their dtypes."""
    if not any(map(is_narrow, {value.dtype for value in Live(outputs.values()).values})):
        return graph, outputs
    copy = run_pass(graph, outputs.values(), [inline_call, _widen_node])
    return copy.graph, {name: _own_output(copy[value]) for name, value in outputs.items()}


def _own_output(y: Value) -> Value:
    """An output may need an Identity, which has no kernel for packed integers. A Cast makes a new value instead."""
    return y.astype("int8").astype(y.dtype) if is_narrow(y.dtype) and not is_float(y.dtype) else y


def _widen_node(node: Node) -> Rewritten:
    values = [*node.operands, *node.outputs]
    wide = {x.dtype: FLOAT32 if is_float(x.dtype) else np.dtype("int8") for x in values if _lacks_kernel(node, x.dtype)}
    if not wide or node.frames or any(x._type.containers for x in values):
        return None
    inputs = tuple(x if x is None or x.dtype not in wide else x.astype(wide[x.dtype]) for x in node.inputs)
    twin = node.moved(inputs, node.frame)
    twin.attrs = {name: _widened_attribute(name, value, wide) for name, value in node.attrs.items()}
    types = [evolve(y._type, dtype=wide.get(y.dtype, y.dtype)) for y in node.outputs]
    results = node.y._graph.add(twin, types, [y.name for y in node.outputs])
    return [_narrowed(result, y.dtype) for result, y in zip(results, node.outputs, strict=True)]


def _lacks_kernel(node: Node, dtype: DType) -> bool:
    if not is_narrow(dtype) or node.op in _ANY_DTYPE:
        return False
    if node.foreign:
        return dtype.name == "bfloat16" and node.op.startswith("com.microsoft.")
    return node.op not in (_BFLOAT16_KERNELS if dtype.name == "bfloat16" else _QUANTIZED)


def _widened_attribute(name: str, value: Any, wide: Mapping[DType, DType]) -> Any:
    if isinstance(value, np.ndarray):
        return value.astype(wide.get(value.dtype, value.dtype))
    return TensorProto.FLOAT if name in _DTYPE_ATTRIBUTES and value == TensorProto.BFLOAT16 else value


def _narrowed(x: Value, dtype: DType) -> Value:
    """Only ops that move data take float8, so an infinity in their results must stay."""
    has_infinity = dtype.name == "float8_e5m2" and x.dtype != dtype
    return op("Cast", x, to=elem_type(dtype), saturate=0) if has_infinity else x.astype(dtype)
