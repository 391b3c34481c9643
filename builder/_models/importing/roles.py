"""What an initializer is, judging by where it goes: a weight, a running statistic or a setting."""

import re
from collections.abc import Iterable, Mapping
from enum import IntEnum
from typing import Any

import onnx

from builder._onnx.header import STANDARD, all_nodes, function_key
from builder._onnx.writer import ROLES
from verify._exports import find_schema


class Role(IntEnum):
    SETTING = 0
    NO_GRADIENT = 1  # data for an op that has no derivative, such as a comparison
    STATISTIC = 2
    WEIGHT = 3


# The doc strings with which an export marks its tensors.
NOTED = {ROLES["param"]: Role.WEIGHT, ROLES["stored"]: Role.STATISTIC, ROLES["constant"]: Role.SETTING}
MARKED = "marked so by an export of ours"

# Float inputs that configure an op.
_SETTINGS = {
    "Attention": [3],
    "Clip": [1, 2],
    "DequantizeLinear": [0, 1, 2],
    "Dropout": [1],
    "NegativeLogLikelihoodLoss": [2],
    "Pad": [2],
    "Pow": [1],
    "QuantizeLinear": [1, 2],
    "Range": [0, 1, 2],
    "Resize": [1, 2],
    "RoiAlign": [1],
    "RotaryEmbedding": [1, 2],
    "SoftmaxCrossEntropyLoss": [2],
    "STFT": [2],
    "Upsample": [1],
}
_ALL_SETTINGS = ("QLinearConv", "QLinearMatMul", "NonMaxSuppression", "OneHot")
# The first input of these ops has the role of their output.
_CARRIERS = (
    "Identity",
    "Cast",
    "CastLike",
    "Reshape",
    "Squeeze",
    "Unsqueeze",
    "Slice",
    "Gather",
    "Expand",
    "Transpose",
)
# The inputs of these ops have the role of their output, if it is computed from constants and shapes alone.
_ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Floor", "Ceil", "Reciprocal")
# onnxruntime's own quantized ops, such as QGemm and MatMulNBits.
QUANTIZED = re.compile("^Q[A-Z]|[Qq]uant|NBits|Integer|Bnb4")
# The float inputs of those that are weights all the same: biases, and the inputs that are about to be quantized.
_UNQUANTIZED = {
    "DynamicQuantizeLSTM": [0, 3, 7],
    "DynamicQuantizeMatMul": [0, 4],
    "MatMulBnb4": [0],
    "MatMulIntegerToFloat": [6],
    "MatMulNBits": [0, 5],
    "QAttention": [2],
    "QuantizeLinear": [0],
}
# Masks, rotary tables, caches and their scales.
_CONTRIB_SETTINGS = {
    "Attention": [4, 5],
    "GroupQueryAttention": [3, 4, 7, 8, 10, 12, 13],
    "MRotaryEmbedding": [2, 3],
    "MultiHeadAttention": [5, 6, 7],
    "RotaryEmbedding": [2, 3],
}


class Roles:
    def __init__(self, functions: Mapping[tuple[str, str, str], onnx.FunctionProto], opset: int) -> None:
        self._functions, self._opset = functions, opset
        self._of_parameters: dict[tuple[str, str, str], list[Role]] = {}

    def of_names(self, nodes: Iterable[onnx.NodeProto], stored: Iterable[str] = ()) -> dict[str, Role]:
        """The highest role in which each name is read. One that no node reads counts as a weight."""
        listed = list(all_nodes(nodes))
        standard = [node for node in listed if node.domain in STANDARD]
        static = _static_names(standard, stored)
        scales = {node.output[1] for node in standard if node.op_type == "DynamicQuantizeLinear"}
        products = {node.output[0] for node in standard if node.op_type in ("MatMulInteger", "ConvInteger")}
        # What multiplies one of these is a scale.
        scales |= {node.output[0] for node in standard if node.op_type == "Cast" and node.input[0] in products}
        roles: dict[str, Role] = {}
        for node in reversed(listed):
            op = node.op_type if node.domain in STANDARD else None
            for index, name in enumerate(node.input):
                role = self.of_input(node, index)
                if op == "Mul" and name not in scales and not scales.isdisjoint(node.input):
                    role = Role.SETTING
                elif (
                    op == "Concat"
                    or (op in _CARRIERS and not index)
                    or (op in _ARITHMETIC and node.output[0] in static)
                ):
                    role = roles.get(node.output[0], role)
                roles[name] = max(role, roles.get(name, role))
        return roles

    def of_input(self, node: onnx.NodeProto, index: int) -> Role:
        if function := self._functions.get(key := function_key(node)):
            if key not in self._of_parameters:
                inner = self.of_names(function.node)
                self._of_parameters[key] = [inner.get(name, Role.WEIGHT) for name in function.input]
            return self._of_parameters[key][index]
        if node.domain == "com.microsoft":
            if QUANTIZED.search(node.op_type):
                return Role.WEIGHT if index in _UNQUANTIZED.get(node.op_type, ()) else Role.SETTING
            return Role.SETTING if index in _CONTRIB_SETTINGS.get(node.op_type, ()) else Role.WEIGHT
        schema = find_schema(node.op_type, self._opset) if node.domain in STANDARD else None
        if schema is None or schema.op in ("CastLike", "Shape"):
            return Role.WEIGHT
        if schema.op == "BatchNormalization" and index > 2:
            return Role.STATISTIC
        if schema.op in _ALL_SETTINGS or index in _SETTINGS.get(schema.op, ()):
            return Role.SETTING
        port: Any = schema.source.inputs[min(index, len(schema.inputs) - 1)]
        return Role.NO_GRADIENT if port.differentiation_category.name == "NonDifferentiable" else Role.WEIGHT


def _static_names(nodes: Iterable[onnx.NodeProto], stored: Iterable[str]) -> set[str]:
    static = {"", *stored}
    for node in nodes:
        plain = node.op_type in ("Concat", *_CARRIERS, *_ARITHMETIC) and static.issuperset(node.input)
        if plain or node.op_type in ("Constant", "Shape"):
            static.update(node.output)
    return static
