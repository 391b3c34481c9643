"""The functions of the Python Array API standard, with `einsum` and `pad`, on values.

They take symbolic sizes and have gradients. A builder is the standard's device.

Example:
    >>> b = Builder()
    >>> x = b.input("x", "float32", ["N", 2])
    >>> y = xp.concat([x, xp.ones((x.shape[0], 1))], axis=1)
    >>> b.run(y, {"x": [[3, 4]]}).tolist()
    [[3.0, 4.0, 1.0]]
"""

# ruff: noqa: F403

import math as _math
import typing as _typing

import numpy as _np

from builder.xp import (
    _creation,
    _dtypes,
    _manipulation,
    _mathematics,
    _operators,
    _products,
    _sorting,
    _statistics,
    linalg,
)
from builder.xp._creation import *
from builder.xp._dtypes import *
from builder.xp._manipulation import *
from builder.xp._mathematics import *
from builder.xp._operators import *
from builder.xp._products import *
from builder.xp._sorting import *
from builder.xp._statistics import *

__array_api_version__ = "2025.12"

e, inf, nan, newaxis, pi = _math.e, _math.inf, _math.nan, None, _math.pi
bool, float16, float32, float64 = map(_np.dtype, ["bool", "float16", "float32", "float64"])
int8, int16, int32, int64 = map(_np.dtype, ["int8", "int16", "int32", "int64"])
uint8, uint16, uint32, uint64 = map(_np.dtype, ["uint8", "uint16", "uint32", "uint64"])

_HINTS = {
    **dict.fromkeys(["complex64", "complex128", "fft"], "ONNX has no arithmetic on complex numbers"),
    **dict.fromkeys(["cat", "concatenate"], "Use xp.concat"),
    **dict.fromkeys(["permute", "transpose"], "Use xp.permute_dims"),
    **dict.fromkeys(["rand", "randn", "random"], "Use b.rand or b.randn"),
    **dict.fromkeys(["array", "tensor"], "Use xp.asarray"),
    **{name: f"Use x.{name}()" for name in ("relu", "sigmoid", "softmax", "log_softmax", "logsumexp", "erf")},
    "one_hot": "Use b.eye(classes)[labels]",
    "clamp": "Use xp.clip",
    "cumprod": "Use xp.cumulative_prod",
    "cumsum": "Use xp.cumulative_sum",
    "gather": "Use xp.take_along_axis",
    "unsqueeze": "Use xp.expand_dims",
}

if not _typing.TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name):
        numpys = f" For NumPy's function, call np.{name} on the value." if callable(vars(_np).get(name)) else ""
        hint = f" {_HINTS[name]}." if name in _HINTS else numpys
        raise AttributeError(f"builder.xp has no {name!r}.{hint}")

    __all__ = ["e", "inf", "linalg", "nan", "newaxis", "pi", "float16", *_dtypes.STANDARD]
    for _part in (_creation, _dtypes, _manipulation, _mathematics, _operators, _products, _sorting, _statistics):
        __all__ += _part.__all__
