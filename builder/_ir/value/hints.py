"""One-line hints for the names that PyTorch has and values lack."""

from collections.abc import Callable, Mapping
from inspect import signature
from typing import Any, NoReturn

from builder._util.origin import user_line

# For each keyword, the names that our functions may have for it.
_KEYWORDS = {
    "dim": ["axis", "axes"],
    "dims": ["axis", "axes"],
    "start_dim": [],
    "keepdim": ["keepdims"],
    "unbiased": ["ddof", "correction"],
    "correction": ["ddof"],
    "ddof": ["correction"],
    "diagonal": ["k", "offset"],
}

_CAST = 'Use .astype("{}")'
_RUN = "Elements exist only when the graph runs: get them with b.run(value, feeds)"
_PLACE = "Leave it out: a value has no place in memory"
_GRADIENT = "Get gradients with b.grad(y, [x]), or train with a Trainer"
_CHANGE = "A value cannot be changed: use the form without the underscore, and keep its result"
ATTRIBUTES = {
    "view": "Use .reshape(...)",
    "view_as": "Use .reshape(other.shape)",
    "reshape_as": "Use .reshape(other.shape)",
    "expand_as": "Use .expand(other.shape)",
    "data": "Use .detach(), or b.get_weights() and b.set_weights(...) for a weight's elements",
    "unflatten": "Use .reshape(...)",
    "permute": "Use .transpose(...), which takes the order of all axes",
    "t": "Use .T",
    "dim": "Use .ndim",
    "numel": "Use .size",
    "clamp": "Use .clip(min, max)",
    "clamp_min": "Use .clip(min=...)",
    "clamp_max": "Use .clip(max=...)",
    "amax": "Use .max(axis)",
    "amin": "Use .min(axis)",
    "pow": "Use x ** y",
    "rsqrt": "Use x ** -0.5",
    "neg": "Use -x",
    "to": "Cast with .astype(dtype)",
    "type_as": "Use .astype(other.dtype)",
    "float": _CAST.format("float32"),
    "double": _CAST.format("float64"),
    "half": _CAST.format("float16"),
    "long": _CAST.format("int64"),
    "int": _CAST.format("int32"),
    "bool": _CAST.format("bool"),
    "gather": "Use xp.take_along_axis(x, indices, axis=...)",
    "index_select": "Use xp.take(x, indices, axis=...)",
    "repeat": "Use xp.tile for PyTorch's repeat, or xp.repeat for NumPy's",
    "repeat_interleave": "Use xp.repeat(x, repeats, axis=...)",
    "unbind": "Use xp.unstack(x, axis=...)",
    "norm": "Use xp.linalg.vector_norm(x, axis=...)",
    "cumprod": "Use xp.cumulative_prod(x, axis=...)",
    "new_zeros": "Use x.builder.zeros(shape, x.dtype)",
    "new_ones": "Use x.builder.ones(shape, x.dtype)",
    **dict.fromkeys(["matmul", "mm", "bmm", "dot"], "Use x @ y"),
    **dict.fromkeys(["item", "numpy", "tolist", "__dlpack__"], _RUN),
    **dict.fromkeys(["contiguous", "clone", "copy", "cpu", "cuda"], _PLACE),
    **dict.fromkeys(["backward", "grad", "requires_grad", "requires_grad_"], _GRADIENT),
    **dict.fromkeys(["add_", "sub_", "mul_", "div_", "clamp_", "masked_fill_", "relu_"], _CHANGE),
    **{
        name: f"Use xp.{name}(x, ...), with `from builder import xp`"
        for name in """argsort expm1 flip isfinite isinf isnan log1p log2 maximum minimum nonzero reciprocal roll sort
        square take tan tile tril triu where""".split()  # noqa: SIM905
    },
}


def check_keywords(function: Callable[..., Any], given: Mapping[str, Any]) -> None:
    """Refuses a keyword that `function` has under another name."""
    if _KEYWORDS.keys().isdisjoint(given):
        return
    if "start_dim" in given:  # our `axis=` would give a matrix
        raise TypeError(f"{user_line()}: {function.__name__} has no `start_dim=`. Use nn.Flatten(start_dim)(x).")
    ours = signature(function).parameters
    for keyword in given:
        if keyword not in ours and (names := [name for name in _KEYWORDS.get(keyword, ()) if name in ours]):
            raise TypeError(f"{user_line()}: {function.__name__} has no `{keyword}=`. Write `{names[0]}=`.")


class Missing:
    """An attribute that only raises a hint. A `__getattr__` would slow down the reading of all other attributes."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, value: object, owner: type | None = None) -> NoReturn:
        raise AttributeError(f"A value has no .{self._name}. {ATTRIBUTES[self._name]}.")

    def __set__(self, value: object, new: object) -> NoReturn:
        self.__get__(value)
