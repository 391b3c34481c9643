"""`b.vmap`: the axes and the nesting of its arguments and results."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from numbers import Integral
from typing import Any, TypeAlias

from builder._api.base import BuilderBase
from builder._ir.array import core, shapes
from builder._ir.dim import size_of
from builder._ir.graph import Graph
from builder._ir.literals import lift
from builder._ir.value import Value
from builder._ops.assertions import runtime_assert
from builder._util.collector import collector_paused
from builder._util.errors import BuildError
from verify._exports import differ

InAxes: TypeAlias = "int | Sequence[InAxes] | Mapping[str, InAxes] | None"
OutAxes: TypeAlias = "int | Sequence[OutAxes] | Mapping[str, OutAxes]"


class VmapMethods(BuilderBase):
    """The Builder's `vmap`."""

    def vmap(self, fn: Callable[..., Any], in_axes: InAxes = 0, out_axes: OutAxes = 0) -> Callable[..., Any]:
        """Turns a function of one row into a function of many, as `jax.vmap` and `torch.vmap` do.

        The result equals a Python loop over the rows, but `fn` is called once, and its ops act on all rows together.
        If the condition of a `b.if_` differs by row, each branch computes only its own rows.

        Args:
            fn: Takes and returns values, or tuples, lists and dicts of them. It may use layers, conditionals, loops,
                `grad` and `vmap`.
            in_axes: The axis of the rows, or None for an argument that all rows share. One for all arguments, or a
                tuple with one for each, which may be nested as they are.
            out_axes: Where the rows go in the results: one axis for all, or one for each.

        Returns:
            The function for many rows.

        Raises:
            BuildError: On a call, if the arguments differ in their number of rows, or if `fn` assigns a state.

        Example:
            >>> b = Builder()
            >>> x = b.input("x", "float32", ["N", 2])
            >>> y = b.vmap(lambda row: row / row.sum())(x)
            >>> b.run(y, {"x": [[1, 3], [2, 2]]}).tolist()
            [[0.25, 0.75], [0.5, 0.5]]
        """
        if not callable(fn):
            raise BuildError(f"{self._graph.origin()}: vmap takes a function, not {fn!r:.80}. Write b.vmap(fn)(x).")
        return partial(_call, self._graph, fn, in_axes, out_axes)


def _call(
    graph: Graph, fn: Callable[..., Any], in_axes: InAxes, out_axes: OutAxes, /, *arguments: Any, **named: Any
) -> Any:
    from builder._autodiff.vmap.driver import vmap  # with its rules, it would slow `import builder`

    if named:
        raise BuildError(
            f"{graph.origin()}: vmap got {list(named)} by name, for which in_axes has no place. "
            "Pass them by position, or bind shared ones with functools.partial."
        )
    results = None

    def on_rows(rows: list[Value]) -> list[Value]:
        nonlocal results
        results = fn(*_rebuild(arguments, in_axes, iter(rows)))
        leaves = list(_leaves(graph, results, out_axes, "out_axes"))
        if not leaves or any(y is None or axis is None for y, axis in leaves):
            raise BuildError(
                f"{graph.origin()}: the function under vmap returns {results!r:.80}, and out_axes is {out_axes!r}. "
                "Return at least one value, and give each an int as its axis."
            )
        outputs = [lift(graph, y) for y, _ in leaves]
        if sequences := [y for y in outputs if y._type.containers]:
            raise BuildError(f"{graph.origin()}: vmap cannot stack {sequences[0]._type}. Return tensors.")
        return outputs

    with graph.journal, collector_paused():
        stacks = vmap(on_rows, _stacks(graph, arguments, in_axes))
        axes = [axis for _, axis in _leaves(graph, results, out_axes, "out_axes")]
        return _rebuild(results, out_axes, map(shapes.move_axis, stacks, [0] * len(axes), axes))


def _stacks(graph: Graph, arguments: Sequence[Any], in_axes: InAxes) -> list[Value]:
    """The mapped arguments, with their rows first."""
    mapped = [(lift(graph, x), axis) for x, axis in _leaves(graph, arguments, in_axes, "in_axes") if axis is not None]
    if not mapped:
        raise BuildError(f"{graph.origin()}: vmap has no rows to map over. Give at least one argument an axis.")
    stacks = [shapes.move_axis(x, core.normal_axis(x, axis), 0) for x, axis in mapped]
    counts = [core.dims(x)[0] for x in stacks]
    first = next((at for at, count in enumerate(counts) if isinstance(count, int)), 0)
    for at, count in enumerate(counts):
        if differ(count, counts[first]):
            a, b = mapped[first][0], mapped[at][0]
            raise BuildError(
                f"{graph.origin()}: {a.name!r} has {counts[first]} rows, but {b.name!r} has {count}. "
                "Make them equal, or give None in in_axes for an argument that all rows share."
            )
        if size_of(count) != size_of(counts[first]):
            wrong = stacks[at].length(0) != stacks[first].length(0)
            checked = runtime_assert(wrong, "the arguments of vmap differ in their number of rows.", stacks[at])
            stacks[at] = checked.reshape([counts[first], *core.dims(checked)[1:]])
    return stacks


def _is_array(tree: Any) -> bool:
    """Whether it is a list of Python numbers, or of such lists, which stands for one tensor."""
    return isinstance(tree, list) and bool(tree) and all(isinstance(x, int | float) or _is_array(x) for x in tree)


def _children(tree: Any) -> dict[Any, Any] | None:
    if isinstance(tree, Mapping):
        return dict(tree)
    return dict(enumerate(tree)) if isinstance(tree, list | tuple) else None


def _leaves(graph: Graph, tree: Any, axes: Any, name: str) -> Iterator[tuple[Any, Any]]:
    """Each item of nested tuples, lists and dicts, with its axis. One axis may stand for a whole branch."""
    children, own = None if _is_array(tree) else _children(tree), _children(axes)
    if own is None and (isinstance(axes, bool) or not isinstance(axes, Integral | None)):
        raise BuildError(f"{graph.origin()}: {name} has {axes!r:.80}, which is no axis. Give an int.")
    if own is not None and (children is None or own.keys() != children.keys()):
        raise BuildError(
            f"{graph.origin()}: {name} has {axes!r:.80} for {tree!r:.160}. Give one axis for all, or one for each."
        )
    if children is None or axes is None:
        yield tree, axes
        return
    for key, child in children.items():
        yield from _leaves(graph, child, axes if own is None else own[key], name)


def _rebuild(tree: Any, axes: Any, values: Iterator[Value]) -> Any:
    """`tree`, with the next of `values` in place of each item that has an axis."""
    children, own = None if _is_array(tree) else _children(tree), _children(axes)
    if children is None or axes is None:
        return tree if axes is None else next(values)
    built = {key: _rebuild(child, axes if own is None else own[key], values) for key, child in children.items()}
    if isinstance(tree, Mapping):
        return built
    return getattr(tree, "_make", list if isinstance(tree, list) else tuple)(built.values())
