"""The errors for a function of NumPy's that values lack, and for an argument that they cannot honour."""

from typing import Any, NoReturn

import numpy as np

from builder._util.origin import user_line

# These choose a layout in memory or an algorithm, and never change a result.
_IRRELEVANT = {"subok", "copy", "kind", "stable", "optimize", "assume_unique", "overwrite_input", "sorted", "hermitian"}
_DEFAULTS: dict[str, tuple[Any, ...]] = {
    "order": ("C", "K", "A"),
    "casting": ("same_kind", "safe"),
    "where": (True,),
    "mode": ("raise",),
    "sparse": (False,),
    "retstep": (False,),
    "returned": (False,),
    "reflect_type": ("even",),
}


def missing(name: str) -> NoReturn:
    raise TypeError(f"{user_line()}: {name} is not available for values. Write it with the functions of builder.xp.")


def check_ignorable(function: str, name: str, argument: Any) -> None:
    """Refuses an argument that our function lacks, unless it changes nothing."""
    if name in _IRRELEVANT or argument is None or argument is getattr(np, "_NoValue", None):
        return
    if isinstance(argument, str | bool) and argument in _DEFAULTS.get(name, ()):
        return
    fix = "An array cannot hold a value: write `a = a + x` in place of `a += x`." if name == "out" else "Leave it out."
    raise TypeError(f"{user_line()}: {function} cannot honour `{name}=` on values. {fix}")
