"""What the functions share: finding their graph, and reading their operands and shapes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import wraps
from itertools import chain
from typing import Any, NoReturn, ParamSpec, TypeVar

import numpy as np

from builder._api.builder import Builder
from builder._ir import literals
from builder._ir.array import core, sorting
from builder._ir.dim import Dim, SizeComparison
from builder._ir.graph import Graph
from builder._ir.value import Value
from builder._ir.value.hints import check_keywords
from builder._util.errors import BuildError
from builder._util.origin import user_line
from builder.nn._tree import open_calls
from verify._exports import FLOAT32, DType, dtype_name, is_float, unknown

P = ParamSpec("P")
R = TypeVar("R")


def array_function(function: Callable[P, R]) -> Callable[P, R]:
    """Makes a function add no node if it fails, and answers PyTorch's keywords with ours."""

    @wraps(function)
    def guarded(*args: P.args, **kwargs: P.kwargs) -> R:
        check_keywords(function, kwargs)
        with graph_of(*args, *kwargs.values()).journal:
            return function(*args, **kwargs)

    return guarded


def fail(problem: str) -> NoReturn:
    raise BuildError(f"{user_line()}: {problem}")


def graph_of(*arguments: Any) -> Graph:
    """The graph of the first builder, value or symbolic size among `arguments`, or in their lists.

    Without any, it is that of the module which is being called.
    """
    if (graph := _find_graph(arguments)) is not None:
        return graph
    if not (calls := open_calls.get()):
        fail("no argument is a value, so the builder is unknown. Make one with b.constant, or give device=b.")
    return calls[-1].graph


def _find_graph(arguments: Iterable[Any]) -> Graph | None:
    for argument in _leaves(arguments):
        if isinstance(argument, Value | Builder):
            return argument._graph
        if isinstance(argument, Dim | SizeComparison):
            return argument._source._graph
    return None


def _leaves(items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        yield from _leaves(item) if isinstance(item, list | tuple) else [item]


def as_value(graph: Graph, operand: Any, like: DType | None = None) -> Value:
    """`operand` as a value. A list that holds values is stacked."""
    if isinstance(operand, list | tuple) and _find_graph(operand):
        rows = promoted(graph, operand, like)
        return core.op("Concat", *(row.unsqueeze(0) for row in rows), axis=0)
    return literals.lift(graph, operand, like)


def operands(*items: Any) -> list[Value]:
    """`items` as values of one dtype. At least one must belong to a builder."""
    return promoted(graph_of(*items), items)


def promoted(graph: Graph, items: Sequence[Any], like: DType | None = None) -> list[Value]:
    """`items` as values of their common dtype. A Python number or a size takes that of the others, where it can."""
    leaves = list(_leaves(items))
    if typed := [literals.to_dtype(leaf.dtype) for leaf in leaves if literals.is_typed(leaf)]:
        like = common_dtype(typed)
    elif like is None and any(isinstance(leaf, float) for leaf in leaves):
        like = FLOAT32
    values = [as_value(graph, item, like) for item in items]
    dtype = common_dtype([value.dtype for value in values])
    return [value.astype(dtype) for value in values]


def promote_pair(a: DType, b: DType) -> DType | None:
    """The standard's promotion, which stays within the bools, the integers or the floats. None if there is none."""
    if a == b:
        return a
    if is_float(a) and is_float(b):
        return FLOAT32 if a.itemsize == b.itemsize else max(a, b, key=lambda dtype: dtype.itemsize)
    if a.kind in "iu" and b.kind in "iu" and (both := np.promote_types(a, b)).kind in "iu":
        return both
    return None


def common_dtype(dtypes: Sequence[DType]) -> DType:
    result = dtypes[0]
    for dtype in dtypes[1:]:
        if (both := promote_pair(result, dtype)) is None:
            wider = dtype_name(max(result, dtype, key=lambda each: (is_float(each), each.kind == "i")))
            fail(f'{dtype_name(result)} and {dtype_name(dtype)} have no common dtype. Cast with .astype("{wider}").')
        result = both
    return result


def in_any_dtype(function: Callable[..., Value], *values: Value) -> Value:
    """Applies a function that only selects by order or place. Dtypes that lack its kernel pass through int64."""
    dtype = values[0].dtype
    if dtype.kind not in "biu" or dtype in ("int32", "int64"):
        return function(*values)
    return sorting.from_int64(function(*map(sorting.as_int64, values)), dtype)


def with_wide_integers(function: Callable[..., Value], *values: Value) -> Value:
    """Applies sums and products. Integers pass through int64, which has all kernels and wraps around as they do."""
    dtype = values[0].dtype
    if dtype.kind not in "biu":
        return function(*values)
    return function(*(x.astype("int64") for x in values)).astype(dtype)


def rebound(size: Any, x: Value) -> Any:
    """`size`, read from `x` or from the open frame where that is possible.

    einops caches the sizes that it computes by their names, and so hands out those of another value or builder.
    """
    if not isinstance(size, Dim):
        return size
    graph, source = x._graph, size._source
    usable = source._graph is graph and not source._discarded and graph.frame.sees(source._frame)
    if size._size in (x._type.shape or ()):
        return core.dims(x)[(x._type.shape or ()).index(size._size)]
    if size._formula:
        operator, left, right = size._formula
        return operator(rebound(left, x), rebound(right, x))
    for other in () if usable else chain(graph.inputs.values(), graph.values.taken.values()):
        if size._size in (other._type.shape or ()) and graph.frame.sees(other._frame):
            return rebound(size, other)
    return size


def along(vector: Value, axis: int, rank: int) -> Value:
    """A vector, shaped to broadcast along `axis` of a tensor of `rank` axes."""
    return vector.unsqueeze(list(range(1, rank - axis % rank)))


def sliced(x: Value, axis: int, start: Any = None, stop: Any = None) -> Value:
    return x[(*[slice(None)] * core.normal_axis(x, axis), slice(start, stop))]


def smaller(a: Any, b: Any) -> Any:
    """The smaller of two sizes, each an int or a Dim."""
    return min(a, b) if isinstance(a, int) and isinstance(b, int) else a if a == b else _size_by("Min", a, b)


def at_least_one(size: Any) -> Any:
    return max(size, 1) if isinstance(size, int) else _size_by("Max", size, 1)


def _size_by(op: str, a: Any, b: Any) -> Dim:
    source = next(size if isinstance(size, Value) else size._source for size in (a, b) if not isinstance(size, int))
    return Dim(unknown(), source, lambda: core.op(op, a, b))
