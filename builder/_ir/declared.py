"""Shapes as users declare them."""

from collections.abc import Sequence
from numbers import Integral
from typing import TypeAlias

import numpy as np

from builder._ir.dim import Dim
from builder._util.errors import BuildError
from builder._util.journal import check_name
from verify._exports import Shape, Size, named, unknown

Dims: TypeAlias = Sequence[int | str | Dim | None]


def declared_shape(name: str, shape: Dims | None) -> Shape | None:
    if isinstance(shape, str) or not isinstance(shape, Sequence | np.ndarray | None):
        raise BuildError(f'The shape of {name!r} is {shape!r}. Give a list, such as ["N", 3].')
    return None if shape is None else tuple(_declared_size(name, dim) for dim in shape)


def _declared_size(name: str, dim: object) -> Size:
    if dim is None:
        return unknown()
    if isinstance(dim, str | Dim):
        return dim._size if isinstance(dim, Dim) else named(check_name(dim))
    if isinstance(dim, Integral) and not isinstance(dim, bool) and 0 <= int(dim) < 2**63:
        return int(dim)
    raise BuildError(
        f'The shape of {name!r} has the dim {dim!r}. Use an int of 0 or more, a name such as "N", or None.'
    )
