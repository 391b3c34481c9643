"""NumPy's functions, with NumPy's own order and names of arguments."""

from collections.abc import Callable, Sequence
from inspect import signature
from operator import attrgetter
from typing import Any, get_args

import numpy as np

from builder import xp
from builder._ir.array import shapes
from builder._ir.value import Value
from builder._util.origin import user_line
from builder.xp import linalg
from builder.xp._calls import graph_of, operands
from builder.xp._manipulation import PadMode
from builder.xp._numpy import extras
from builder.xp._numpy.arguments import check_ignorable, missing

_LIKE = "dtype order subok shape"
_SPREAD = "a | axis dtype out ddof:correction keepdims"

# For each of NumPy's names: our function, and NumPy's parameters in order. Those before the bar are passed by position,
# and the others by name. "a:b" is NumPy's `a` and our `b`. A star passes all positional arguments on.
_TABLE: dict[str, tuple[Callable[..., Any], str]] = {
    "all": (xp.all, "a | axis out keepdims"),
    "any": (xp.any, "a | axis out keepdims"),
    "append": (lambda a, b, axis=None: xp.concat([a, b], axis=axis), "arr values | axis"),
    "argmax": (xp.argmax, "a | axis out"),
    "argmin": (xp.argmin, "a | axis out"),
    "argsort": (extras.flattening(xp.argsort), "a | axis kind order"),
    "argwhere": (lambda a: xp.stack(xp.nonzero(a), axis=1), "a |"),
    "array_split": (extras.array_split, "ary indices_or_sections | axis"),
    "astype": (xp.astype, "x dtype |"),
    "atleast_1d": (lambda *arrays: extras.at_least(1, *arrays), "* |"),
    "atleast_2d": (lambda *arrays: extras.at_least(2, *arrays), "* |"),
    "average": (extras.average, "a | axis weights returned"),
    "broadcast_arrays": (xp.broadcast_arrays, "* |"),
    "broadcast_to": (xp.broadcast_to, "array shape | subok"),
    "can_cast": (lambda x, to, casting="safe": np.can_cast(x.dtype, to, casting), "from_ to | casting"),
    "clip": (xp.clip, "a | a_min:min a_max:max out"),
    "column_stack": (extras.column_stack, "tup |"),
    "concatenate": (xp.concat, "arrays | axis out"),
    "copy": (xp.positive, "a | order subok"),
    "count_nonzero": (xp.count_nonzero, "a | axis"),
    "cross": (
        lambda a, b, axis=None: linalg.cross(a, b, axis=-1 if axis is None else axis),
        "a b | axisa axisb axisc axis",
    ),
    "cumprod": (extras.running(xp.cumulative_prod), "a | axis dtype out"),
    "cumsum": (extras.running(xp.cumulative_sum), "a | axis dtype out"),
    "cumulative_prod": (xp.cumulative_prod, "x |"),
    "cumulative_sum": (xp.cumulative_sum, "x |"),
    "diag": (extras.diag, "v | k"),
    "diagonal": (extras.diagonal, "a | offset axis1 axis2"),
    "diff": (xp.diff, "a | n axis prepend append"),
    "dot": (extras.dot, "a b | out"),
    "einsum": (xp.einsum, "* |"),
    "empty_like": (xp.empty_like, f"prototype | {_LIKE}"),
    "expand_dims": (xp.expand_dims, "a axis |"),
    "flatnonzero": (lambda a: xp.nonzero(a.ravel())[0], "a |"),
    "flip": (xp.flip, "m | axis"),
    "fliplr": (lambda m: xp.flip(m, axis=1), "m |"),
    "flipud": (lambda m: xp.flip(m, axis=0), "m |"),
    "full_like": (xp.full_like, f"a fill_value | {_LIKE}"),
    "hstack": (extras.hstack, "tup |"),
    "imag": (xp.imag, "val |"),
    "inner": (lambda a, b: extras.dot(a, b, last=True), "a b |"),
    "isclose": (extras.isclose, "a b | rtol atol equal_nan"),
    "isin": (xp.isin, "element test_elements | assume_unique invert"),
    "linspace": (extras.linspace, "start stop | num endpoint retstep dtype axis"),
    "matrix_transpose": (xp.matrix_transpose, "x |"),
    "max amax": (xp.max, "a | axis out keepdims initial where"),
    "mean": (extras.mean, "a | axis dtype out keepdims"),
    "median": (extras.median, "a | axis out overwrite_input keepdims"),
    "meshgrid": (xp.meshgrid, "* |"),
    "min amin": (xp.min, "a | axis out keepdims initial where"),
    "moveaxis": (xp.moveaxis, "a source destination |"),
    "nan_to_num": (extras.nan_to_num, "x | copy nan posinf neginf"),
    "nanmean": (extras.nanmean, "a | axis dtype out keepdims"),
    "nansum": (extras.nansum, "a | axis dtype out keepdims initial where"),
    "ndim": (attrgetter("ndim"), "a |"),
    "nonzero": (xp.nonzero, "a |"),
    "ones_like": (xp.ones_like, f"a | {_LIKE}"),
    "outer": (lambda a, b: linalg.outer(*(x.ravel() for x in operands(a, b))), "a b | out"),
    "pad": (xp.pad, "array pad_width | mode"),
    "prod": (xp.prod, "a | axis dtype out keepdims initial where"),
    "ptp": (extras.peak_to_peak, "a | axis out keepdims"),
    "ravel": (Value.ravel, "a | order"),
    "real": (xp.real, "val |"),
    "repeat": (xp.repeat, "a repeats | axis"),
    "reshape": (xp.reshape, "a | shape order newshape:shape"),
    "result_type": (xp.result_type, "* |"),
    "roll": (xp.roll, "a shift | axis"),
    "round around": (extras.round_to, "a | decimals out"),
    "searchsorted": (xp.searchsorted, "a v | side sorter"),
    "shape": (attrgetter("shape"), "a |"),
    "size": (extras.size, "a | axis"),
    "sort": (extras.flattening(xp.sort), "a | axis kind order"),
    "split": (extras.split, "ary indices_or_sections | axis"),
    "squeeze": (xp.squeeze, "a | axis"),
    "stack": (xp.stack, "arrays | axis out"),
    "std": (xp.std, _SPREAD),
    "sum": (xp.sum, "a | axis dtype out keepdims initial where"),
    "swapaxes": (Value.swapaxes, "a axis1 axis2 |"),
    "take": (xp.take, "a indices | axis out mode"),
    "take_along_axis": (extras.flattening(xp.take_along_axis), "arr indices | axis"),
    "tensordot": (xp.tensordot, "a b | axes"),
    "tile": (xp.tile, "A reps |"),
    "trace": (extras.trace, "a | offset axis1 axis2 dtype out"),
    "transpose": (lambda a, axes=None: shapes.transpose(a, () if axes is None else axes), "a | axes"),
    "tril": (xp.tril, "m | k"),
    "triu": (xp.triu, "m | k"),
    "unique": (extras.unique, "ar | return_index return_inverse return_counts axis"),
    "unique_all": (xp.unique_all, "x |"),
    "unique_counts": (xp.unique_counts, "x |"),
    "unique_inverse": (xp.unique_inverse, "x |"),
    "unique_values": (xp.unique_values, "x |"),
    "unstack": (xp.unstack, "x |"),
    "var": (xp.var, _SPREAD),
    "vstack": (lambda arrays: xp.concat([extras.at_least(2, x) for x in operands(*arrays)]), "tup |"),
    "where": (lambda condition, *pair: xp.where(condition, *pair) if pair else xp.nonzero(condition), "* |"),
    "zeros_like": (xp.zeros_like, f"a | {_LIKE}"),
    **{f"linalg.{name}": (getattr(linalg, name), "* |") for name in linalg.__all__},
    "linalg.eigh": (lambda a, UPLO="L": linalg.eigh(a if UPLO == "L" else a.mT), "a | UPLO"),
    "linalg.eigvalsh": (lambda a, UPLO="L": linalg.eigvalsh(a if UPLO == "L" else a.mT), "a | UPLO"),
    "linalg.matrix_power": (linalg.matrix_power, "a n |"),
    "linalg.matrix_rank": (linalg.matrix_rank, "A | tol hermitian"),
    "linalg.norm": (extras.norm, "x | ord axis keepdims"),
    "linalg.pinv": (linalg.pinv, "a | rcond:rtol hermitian"),
    "linalg.qr": (linalg.qr, "a | mode"),
    "linalg.svd": (extras.svd, "a | full_matrices compute_uv hermitian"),
}


_MODES: dict[Any, tuple[str, ...]] = {np.pad: get_args(PadMode), np.linalg.qr: ("reduced", "complete")}


def _numpy_function(name: str) -> Any:
    module, _, attribute = name.rpartition(".")
    return getattr(np.linalg if module else np, attribute, None)  # None if this NumPy is too old to have it


_FUNCTIONS = {_numpy_function(name): entry for names, entry in _TABLE.items() for name in names.split()}


def call(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    name = f"{function.__module__.replace('numpy', 'np')}.{function.__name__}"
    if function not in _FUNCTIONS:
        missing(name)
    ours, parameters = _FUNCTIONS[function]
    leading, others = (part.split() for part in parameters.split("|"))
    renamed = {item.partition(":")[0]: item.rpartition(":")[2] for item in others}
    if leading == ["*"]:
        positional, given = list(args), dict(kwargs)
    else:
        given = dict(zip([*leading, *renamed], args, strict=False)) | kwargs
        positional = [given.pop(key) for key in leading]
    if function in _MODES and given.get("mode", _MODES[function][0]) not in _MODES[function]:
        raise TypeError(
            f"{user_line()}: {name} cannot honour `mode={given['mode']!r}`. Choose from {_MODES[function]}."
        )
    options, accepted = {}, signature(ours).parameters if given else {}
    for key, argument in given.items():
        if renamed.get(key, key) not in accepted or key == "copy":
            check_ignorable(name, key, argument)
        elif argument is not getattr(np, "_NoValue", None) or argument is None:
            options[renamed.get(key, key)] = argument
    if not positional:
        raise TypeError(f"{user_line()}: {name} takes its values by position.")
    with graph_of(*positional, *options.values()).journal:
        return ours(*positional, **options)
