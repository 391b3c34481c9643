"""NumPy's ufuncs. An array's operators call them too, so those behave as a value's operators do."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from builder import xp
from builder._ir.array import core, elementwise
from builder._ir.array.reductions import floating
from builder._ir.value import OPERANDS, Value
from builder.xp._calls import as_value, graph_of, operands
from builder.xp._numpy.arguments import check_ignorable, missing

_SYMBOLS = {
    "add": "+", "subtract": "-", "multiply": "*", "divide": "/", "floor_divide": "//", "remainder": "%", "power": "**",
    "matmul": "@", "bitwise_and": "&", "bitwise_or": "|", "bitwise_xor": "^", "left_shift": "<<", "right_shift": ">>",
    "less": "<", "less_equal": "<=", "greater": ">", "greater_equal": ">=", "equal": "==", "not_equal": "!=",
}  # fmt: skip
_COMPARISONS = (np.less, np.less_equal, np.greater, np.greater_equal, np.equal, np.not_equal)


def _ignoring_nans(choose: Callable[[Value, Value], Value], x1: Any, x2: Any) -> Value:
    a, b = operands(x1, x2)
    return choose(xp.where(a == a, a, b), xp.where(b == b, b, a))


# NumPy's aliases, such as np.asin for np.arcsin, are the same objects.
_CALLS: dict[Any, Callable[..., Any]] = {
    **{ufunc: getattr(xp, name) for name in dir(xp) if isinstance(ufunc := vars(np).get(name), np.ufunc)},
    **{getattr(np, name): partial(elementwise.binary, symbol) for name, symbol in _SYMBOLS.items()},
    np.cbrt: lambda x: xp.copysign(abs(floating(x)) ** (1 / 3), floating(x)),
    np.deg2rad: lambda x: floating(x) * (math.pi / 180),
    np.degrees: lambda x: floating(x) * (180 / math.pi),
    np.divmod: lambda a, b: (elementwise.binary("//", a, b), elementwise.binary("%", a, b)),
    np.exp2: lambda x: 2 ** floating(x),
    np.fabs: lambda x: abs(floating(x)),
    np.fmax: partial(_ignoring_nans, xp.maximum),
    np.fmin: partial(_ignoring_nans, xp.minimum),
    np.fmod: lambda a, b: core.op("Mod", *operands(a, b), fmod=1),
    np.rad2deg: lambda x: floating(x) * (180 / math.pi),
    np.radians: lambda x: floating(x) * (math.pi / 180),
    np.rint: lambda x: floating(x).round(),
}
_METHODS: dict[tuple[Any, str], Callable[..., Value]] = {
    (np.add, "reduce"): xp.sum,
    (np.multiply, "reduce"): xp.prod,
    (np.maximum, "reduce"): xp.max,
    (np.minimum, "reduce"): xp.min,
    (np.logical_and, "reduce"): xp.all,
    (np.logical_or, "reduce"): xp.any,
    (np.logaddexp, "reduce"): Value.logsumexp,
    (np.add, "accumulate"): xp.cumulative_sum,
    (np.multiply, "accumulate"): xp.cumulative_prod,
}


def call(ufunc: Any, method: str, inputs: Sequence[Any], options: dict[str, Any]) -> Any:
    if not all(isinstance(item, OPERANDS) for item in inputs):
        return NotImplemented
    name = f"np.{ufunc.__name__}" if method == "__call__" else f"np.{ufunc.__name__}.{method}"
    if (ufunc, method) not in _METHODS and not (method in ("__call__", "outer") and ufunc in _CALLS):
        missing(name)
    dtype = options.pop("dtype", None)
    takes_axis = (ufunc, method) in _METHODS or ufunc is np.vecdot
    kept = {key: options.pop(key) for key in ("axis", "keepdims") if takes_axis and key in options}
    for key, argument in options.items():
        check_ignorable(name, key, argument)
    graph = graph_of(*inputs)
    with graph.journal:
        if dtype is not None:
            if ufunc in _COMPARISONS:
                check_ignorable(name, "dtype", dtype)
            inputs = [as_value(graph, item, np.dtype(dtype)).astype(dtype) for item in inputs]
        if (ufunc, method) in _METHODS:
            result = _METHODS[ufunc, method](inputs[0], **{"axis": 0} | kept)
            return result if dtype is None else result.astype(dtype)
        if method == "outer":
            a, b = (as_value(graph, item) for item in inputs)
            inputs = [a.unsqueeze(range(a.ndim, a.ndim + b.ndim)), b]
        if ufunc in _COMPARISONS and isinstance(inputs[0], np.ndarray) and not inputs[0].ndim:
            inputs = [inputs[0][()], inputs[1]]  # `np.float64(1) < x` arrives with its number wrapped
        return _CALLS[ufunc](*inputs, **kept)
