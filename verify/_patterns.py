"""The patterns of legal nodes that onnxruntime 1.32 gets wrong with its default options.

`verify.check` warns of them, and the builder writes another form in their place. Each public function tests whether a
pattern ends in the value `y`, and its docstring says what onnxruntime then does wrong.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, Protocol

from verify._types import Type, is_float

_REACH = 256  # values that a search visits, so that a whole graph takes linear time

CALL = "a call of a local function"  # in place of an op: the optimizer inlines the call, so any op may be last

# The optimizer copies a quantization across these.
MOVES = frozenset(["MaxPool", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze"])
# Each op that magnifies a small absolute error, or has a bounded domain, to the input at which it does.
SENSITIVE = {"Div": 1, **dict.fromkeys(["Acos", "Asin", "Atanh", "Log", "Reciprocal", "Sqrt"], 0)}

_ARITHMETIC = frozenset(["Add", "Cast", "Div", "Identity", "Mul", "Neg", "Pow", "Sub"])
_GATES = frozenset(["Erf", "Sigmoid", "Sqrt", "Tanh"])
_FIXES_AXES = frozenset(["Conv", "ConvTranspose", "Einsum", "Flatten", "Gemm", "MatMul", "Shape", "Size"])
_NEUTRAL = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1}
_MAY_VANISH = frozenset([*_NEUTRAL, "Cast", "Dropout", "Expand", "Identity"])


class PatternValue(Protocol):
    """A value, with the node that makes it. `op` is empty for an input, a weight or a constant."""

    @property
    def key(self) -> Hashable: ...
    @property
    def type(self) -> Type | None: ...
    @property
    def stored(self) -> bool: ...
    @property
    def may_be_output(self) -> bool: ...
    @property
    def op(self) -> str: ...
    @property
    def attrs(self) -> Mapping[str, Any]: ...
    @property
    def inputs(self) -> Sequence[PatternValue | None]: ...


def transposed_matrix_by_vector(y: PatternValue) -> bool:
    """The fused MatMul overlooks the Transpose."""
    a, b = _operands(y)
    return _rank(b) == 1 and _rank(a) != 1 and _is_float(y) and _may_be_transposed(a)


def transposed_resize(y: PatternValue) -> bool:
    """The Transpose moves behind the Resize. That fails if it is cubic, has `axes`, or now interpolates channels."""
    x, mode = _operands(y)[0], y.attrs.get("mode")
    if mode == "cubic" or "axes" in y.attrs:
        return _may_be_transposed(x)
    return mode == "linear" and _may_be_transposed(x, but=(0, 3, 1, 2))


def transposed_pad_with_axes(y: PatternValue) -> bool:
    """The Transpose moves behind the Pad, whose `axes` are overlooked."""
    return _input(y, 3) is not None and _may_be_transposed(_operands(y)[0])


def transposed_output_of_gemm(y: PatternValue) -> bool:
    """A Gemm absorbs the Transposes before and after it, although its own result is an output of the graph."""
    x = _skip_no_ops(_operands(y)[0])
    return x.op == "Gemm" and x.may_be_output and any(map(_may_be_transposed, _operands(x)[:2]))


def gather_of_a_range(y: PatternValue) -> bool:
    """The pair becomes a Slice, which reads negative bounds in another way and passes over those out of range."""
    return _skip_no_ops(_operands(y)[1]).op == "Range"


def gather_of_a_negative_range(y: PatternValue) -> bool:
    bounds = _operands(_skip_no_ops(_operands(y)[1])) if gather_of_a_range(y) else []
    return any((_number(x) or 0) < 0 for x in bounds) or any(x.op in ("Neg", "Sub") for x in bounds[:1])


def racing_scatter(y: PatternValue) -> bool:
    """Threads that reduce into one element lose each other's updates."""
    indices = _operands(y)[1].type
    array = None if indices is None else indices.array
    if array is not None and array.size and array.min() >= 0:
        rows = array.reshape(-1, array.shape[-1]).tolist()
        if len(set(map(tuple, rows))) == len(rows):
            return False
    return bool(y.attrs.get("reduction", "none") != "none")


def product_by_an_inverse(y: PatternValue) -> bool:
    """`a * (1 / b)` becomes `a / b`, and loses `a` if the node that makes it is removed in the same pass."""
    a, b = _operands(y)
    for factor, other in (a, b), (b, a):
        if _is_inverse(_skip_no_ops(factor)) and _skip_no_ops(other) is not other:
            return other.op != "Cast" or not _changes_dtype(other)
    return False


def false_layer_normalization(y: PatternValue) -> bool:
    """`a / sqrt(mean(b ** p) + c)` is fused whatever `p`, `keepdims`, the order of a difference, or the dtypes."""
    return any(not _is_usual_variance(mean, power) for mean, power in _variances(y))


def normalization_scaled_in_float32(y: PatternValue) -> bool:
    """The fused normalization takes the 16-bit input from before its Cast, which does not fit a float32 scale."""
    for x in _operands(y):
        quotients = filter(_is_inverse, _operands(x)) if x.op == "Mul" else [] if _is_inverse(x) else [x]
        for _, power in (variance for quotient in quotients for variance in _variances(quotient)):
            centred = _operands(power)[0]
            base = _operands(centred)[0] if centred.op == "Sub" else centred
            if base.type and base.type.dtype.itemsize > 2 and _dtypes_behind(base) & {"bfloat16", "float16"}:
                return True
    return False


def adds_axes(y: PatternValue) -> bool:
    """A stored number has more axes than the other operand, and so gives them to the result."""
    if y.op not in _NEUTRAL and y.op != "Pow":
        return False
    low, high = sorted(_operands(y), key=lambda x: _rank(x) or 0)
    rank = _rank(low)
    return rank is not None and rank < (_rank(high) or 0) and _is_stored_number(high) and _is_float(y)


def fusion_that_drops_axes(y: PatternValue) -> bool:
    """A fused activation, normalization or quotient has the shape of its input, whatever that of its constants."""
    nodes = list(islice(_upstream(y, lambda x: x.op in _ARITHMETIC or x.op in _GATES or x.op == "ReduceMean"), 32))
    return any(map(adds_axes, nodes)) and any(x.op in _GATES or _is_inverse(x) for x in nodes)


def magnified_tails(y: PatternValue) -> list[PatternValue]:
    """The Sigmoids and Tanhs whose error near their limits this node turns into a large one, or into a NaN."""
    nodes = islice(_upstream(_operands(y)[SENSITIVE[y.op]], lambda x: x.op in _ARITHMETIC or x.op in MOVES), _REACH)
    return [x for x in nodes if x.op in ("Sigmoid", "Tanh")]


def stated_int8(y: PatternValue) -> bool:
    """The optimizer makes an int8 zero point uint8, and leaves `output_dtype` as it was."""
    return bool(y.attrs.get("output_dtype")) and _is_int8(y)


def moved_int8(y: PatternValue) -> bool:
    """From opset 21 the optimizer adds a QuantizeLinear after the move, with the fault of `stated_int8`."""
    x = _skip_no_ops(_operands(y)[0])
    return x.op == "DequantizeLinear" and _is_int8(_operands(x)[0]) and _is_per_tensor(x)


def biased_int8_products(y: PatternValue) -> list[int]:
    """The inputs of an Add that are fused with it into a Gemm behind a Reshape, which has the fault of `moved_int8`."""
    terms = enumerate(map(_skip_no_ops, _operands(y)))
    return [index for index, x in terms if x.op == "MatMul" and _rank(x) != 2 and moved_int8(x)]


def spreading_quantization(y: PatternValue) -> bool:
    """The optimizer lets a QuantizeLinear round more than its own input.

    It merges two quantizations into a third, and quantizes the float weights of a product between two.
    """
    if (earlier := _before_moves(_skip_no_ops(_operands(y)[0]))).op == "DequantizeLinear":
        return _skip_no_ops(_operands(earlier)[0]).op == "QuantizeLinear" and _grid(earlier) != _grid(y)
    x = _skip_no_ops(_operands(earlier)[0]) if earlier.op in ("Relu", "Clip") else earlier
    if x.op in ("Conv", "ConvTranspose", "Gemm"):
        data, weights = map(_skip_no_ops, _operands(x)[:2])
        return weights.op != "DequantizeLinear" and _before_moves(data, "Pad").op == "DequantizeLinear"
    return False


def quantized_move(y: PatternValue) -> bool:
    """A QuantizeLinear is copied to before the moves, and rounds a value there that is an output too."""
    x, rounded = _skip_no_ops(_operands(y)[0]), list[PatternValue]()
    while x.op in MOVES:
        rounded += _through_no_ops(_operands(x)[0])
        x = rounded[-1]
    return x.op != "DequantizeLinear" and any(value.op and value.may_be_output for value in rounded)


def _variances(y: PatternValue) -> Iterator[tuple[PatternValue, PatternValue]]:
    """The ReduceMean and the Pow, if `y` is `a / sqrt(mean(b ** p) + c)`."""
    if y.op != "Div" or (root := _skip_no_ops(_operands(y)[1])).op != "Sqrt":
        return
    sums = [x for x in _through_no_ops(_operands(root)[0]) if x.op == "Add"]
    for mean in (_skip_no_ops(term) for total in sums for term in _operands(total)):
        if mean.op == "ReduceMean" and (power := _skip_no_ops(_operands(mean)[0])).op == "Pow":
            yield mean, power


def _dtypes_behind(x: PatternValue) -> set[str]:
    """The dtypes of `x` and of what it is cast from."""
    return {value.type.dtype.name for value in _through_no_ops(x) if value.type}


def _is_usual_variance(mean: PatternValue, power: PatternValue) -> bool:
    base, exponent = _operands(power)
    centred = _skip_no_ops(base)
    if centred.op == "Sub":
        base, other = _operands(centred)
        if _skip_no_ops(base).op == "ReduceMean" or not _skip_no_ops(other).attrs.get("keepdims", 1):
            return False
    listed = _input(mean, 1)
    axes = (listed.type and listed.type.numbers) if listed else mean.attrs.get("axes")
    has_rows = _rank(base) is None or 0 < len(axes or ()) < (_rank(base) or 0)
    dtypes = _dtypes_behind(base)
    floats = dtypes <= {"bfloat16", "float16", "float32"} or dtypes == {"float64"}
    return _number(exponent) == 2 and mean.attrs.get("keepdims", 1) and has_rows and floats


def _may_be_transposed(x: PatternValue, but: Sequence[int] | None = None) -> bool:
    """The optimizer pushes a Transpose through most ops. A single one in the order `but` does not count."""
    for count, y in enumerate(_upstream(x, lambda y: y.op not in _FIXES_AXES)):
        if y.op == "Transpose" and tuple(y.attrs.get("perm", ())) == but:
            but = None
        elif y.op in ("Transpose", CALL) or count == _REACH:
            return True
    return False


def _upstream(x: PatternValue, passes: Callable[[PatternValue], bool]) -> Iterator[PatternValue]:
    """`x` and what it is made from, nearest first, through the nodes that `passes` accepts."""
    found, seen = [x], {x.key}
    for y in found:
        yield y
        for operand in _operands(y) if passes(y) else ():
            if operand.key not in seen:
                seen.add(operand.key)
                found.append(operand)


def _skip_no_ops(x: PatternValue) -> PatternValue:
    """`x` before the nodes that the optimizer may remove, or looks through."""
    return list(_through_no_ops(x))[-1] if x.op in _MAY_VANISH else x


def _through_no_ops(x: PatternValue) -> Iterator[PatternValue]:
    """`x`, then the input of each such node in turn."""
    for _ in range(_REACH):
        yield x
        operands = _operands(x) if x.op in _MAY_VANISH else []
        if x.op in _NEUTRAL:
            a, b = operands
            operands = [a] if _is_neutral(b, x.op) else [b] if x.op in ("Add", "Mul") and _is_neutral(a, x.op) else []
        if not operands:
            return
        x = operands[0]


def _before_moves(x: PatternValue, *more: str) -> PatternValue:
    while x.op in MOVES or x.op in more:
        x = _skip_no_ops(_operands(x)[0])
    return x


def _operands(y: PatternValue) -> list[PatternValue]:
    return [x for x in y.inputs if x is not None]


def _input(y: PatternValue, index: int) -> PatternValue | None:
    inputs = y.inputs
    return inputs[index] if index < len(inputs) else None


def _rank(x: PatternValue) -> int | None:
    return None if x.type is None or x.type.shape is None else len(x.type.shape)


def _number(x: PatternValue) -> Any:
    numbers = x.type and x.type.numbers
    return numbers[0] if numbers and len(numbers) == 1 else None


def _is_stored_number(x: PatternValue) -> bool:
    return x.stored and x.type is not None and x.type.shape is not None and set(x.type.shape) <= {1}


def _is_neutral(x: PatternValue, op: str) -> bool:
    """A stored number whose value is not tracked may be neutral too."""
    return _is_stored_number(x) and _number(x) in (None, _NEUTRAL[op])


def _changes_dtype(y: PatternValue) -> bool:
    before = _operands(y)[0].type
    return bool(before and y.type and before.dtype != y.type.dtype)


def _is_inverse(y: PatternValue) -> bool:
    return y.op == "Div" and _is_neutral(_operands(y)[0], "Div")


def _grid(y: PatternValue) -> list[Hashable]:
    """What is known of the scale and the zero point."""
    return [x.type if x.type and x.type.numbers else x.key for x in _operands(y)[1:]]


def _is_per_tensor(y: PatternValue) -> bool:
    scale = _operands(y)[1].type
    return scale is None or set(scale.shape or ()) <= {1}


def _is_float(x: PatternValue) -> bool:
    return x.type is None or is_float(x.type.dtype)


def _is_int8(x: PatternValue) -> bool:
    return x.type is not None and x.type.dtype.name == "int8"
