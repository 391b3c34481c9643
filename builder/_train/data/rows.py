"""Which axis of each feed holds the rows."""

import re
from collections.abc import Collection, Mapping, Sequence
from numbers import Integral
from typing import Any, TypeAlias

from attrs import frozen

from builder._ir.value import Value
from builder._ir.walk import Live, passed_to
from builder._runtime.feeds import by_name
from builder._train.data.axes import Axes
from builder._train.data.dependence import RowDependence
from builder._util.errors import FeedError
from verify._exports import named, suggestion

# The name of a size, or the axis of each feed, by name or Value. With None a feed goes whole into every batch.
Rows: TypeAlias = str | Mapping[Any, int | None]

ROWS_HINT = (
    'Say which axis holds the rows: by its name, as in rows="N", or for each feed, as in rows={"x": 1, "table": None}. '
    "With rows={} all the data is one batch."
)
_NAME_SCORES = [
    (2, r"b|bs|.*batch.*"),
    (1, r"n|rows|(n|num)_?(rows|samples|examples)"),
    (-1, r"t|l|.*(time|seq|len|step).*"),
]


@frozen
class RowLayout:
    """The row axis of each feed that has one. If no feed has, `problem` may say why.

    Feeds in `unsure` were not stated, and the graph does not tell whether they have rows.
    """

    axes: Mapping[str, int]
    problem: str | None = None
    stated: bool = False
    unsure: Sequence[str] = ()


def find_layout(
    results: Sequence[Value], others: Sequence[Value], known: Mapping[str, Value], rows: object
) -> RowLayout:
    """Returns the layout that `rows` states, or else one in which `results` do not depend on the order of the rows."""
    finder = _LayoutFinder(results, others, known)
    stated = {} if rows is None else _stated_axes(rows, known)
    leaves_open = stated and set(stated.values()) == {None} and finder.has_tensors_besides(stated)
    return finder.infer(stated) if rows is None or leaves_open else finder.complete(stated)


def _stated_axes(rows: object, known: Mapping[str, Value]) -> dict[str, int | None]:
    shapes = {name: value._type.shape for name, value in known.items()}
    if isinstance(rows, str):
        found = {name: shape.index(named(rows)) for name, shape in shapes.items() if shape and named(rows) in shape}
        if not found:
            sizes = sorted(
                {str(size) for shape in shapes.values() for size in shape or () if not isinstance(size, int)}
            )
            raise FeedError(f"rows is {rows!r}, but the sizes of the inputs are called {sizes}. {ROWS_HINT}")
        return dict(found)
    if not isinstance(rows, Mapping):
        raise FeedError(f"rows is {rows!r:.80}. {ROWS_HINT}")
    axes: dict[str, int | None] = {}
    for name, axis in by_name(rows, known).items():
        if name not in known:
            hint = suggestion(str(name), known) or f"The inputs are {list(known)}."
            raise FeedError(f"rows has {name!r}, which names no input. {hint}")
        shape = shapes[name]
        is_int = isinstance(axis, Integral) and not isinstance(axis, bool)
        if axis is not None and not (is_int and (axis >= 0 if shape is None else -len(shape) <= axis < len(shape))):
            raise FeedError(f"rows has {axis!r:.80} for {name!r}, which is {known[name]._type}. Give an axis, or None.")
        axes[name] = None if axis is None else int(axis) % len(shape) if shape else int(axis)
    return axes


class _LayoutFinder:
    def __init__(self, results: Sequence[Value], others: Sequence[Value], known: Mapping[str, Value]) -> None:
        self._results, self._all = results, [*results, *others]
        self._live = Live(self._all)
        self._axes = Axes(self._live, known.values())
        self._used = [value for value in known.values() if value in self._live.values]
        self._unranked = {name: 0 for name, value in known.items() if value._type.shape is None}
        self._shapes = {
            name: [self._axes.of(size) for size in value._type.shape or ()] for name, value in known.items()
        }
        self._dependences: dict[str, RowDependence] = {}

    def has_tensors_besides(self, names: Collection[str]) -> bool:
        return any(value.shape != () and value.name not in names for value in self._used)

    def infer(self, whole: Collection[str]) -> RowLayout:
        """Chooses the row axis from the graph. The feeds in `whole` are known to have no rows."""
        used = Live(self._results).values
        feeds = [value.name for value in self._used if value in used] or [value.name for value in self._used]
        axes = list(dict.fromkeys(axis for name in feeds for sizes in self._shapes[name] for axis in sorted(sizes)))
        obstacles = {axis: self._obstacle(axis, self._results) for axis in axes}
        obstacles |= {axis: f"{name!r} has no rows" for name in whole for sizes in self._shapes[name] for axis in sizes}
        outer = self._outer_axes()

        def qualifies(axis: str) -> bool:
            if obstacles[axis]:
                return False
            score, earlier = self._name_score(axis), [sizes for name in feeds for sizes in self._before(name, axis)]
            if score < 0 and (self._dependence(axis).pairwise is not None or self._lacks(feeds, axis)):
                return False  # the steps of one sequence
            if not earlier:
                return score > 0 or outer is None or axis in outer
            # A later axis needs a reason: its name, or that the rows cannot lie before it.
            if any(self._name_score(other) > max(score, 0) for sizes in earlier for other in sizes):
                return False
            return score > 0 or (
                score == 0 and (outer is None or axis in outer) and self._dependence(axis).pairwise is None
            )

        def priority(axis: str) -> tuple[bool, bool, bool, int, int]:
            score, depth = self._name_score(axis), max(len(self._before(name, axis)) for name in feeds)
            return score == 2, outer is None or axis in outer, self._dependence(axis).pairwise is None, score, -depth

        candidates = sorted(filter(qualifies, axes), key=priority, reverse=True)
        if not candidates:
            if self._unranked.keys() & set(feeds) and not any(obstacles.values()):
                return RowLayout({name: 0 for name in (*self._unranked, *self._first_axes()) if name not in whole})
            reasons = [obstacles[axis] or f"{self._label(axis)} lies within each example" for axis in axes]
            return RowLayout({}, "; ".join(reasons[:3]) or None)
        best = candidates[0]
        for rival in candidates[1:]:
            if priority(rival) == priority(best) and self._are_crossed({best}, rival):
                return RowLayout({}, f"it could be {self._label(best)} or {self._label(rival)}")
        cut, unsure = self._follow({best}, whole)
        return RowLayout(cut | dict.fromkeys(unsure, 0))

    def complete(self, stated: Mapping[str, int | None]) -> RowLayout:
        """Extends the `stated` axes to the other feeds that have the same sizes."""
        cut = {name: axis for name, axis in stated.items() if axis is not None}
        rows = {axis for name, at in cut.items() if self._shapes[name] for axis in self._shapes[name][at]}
        for value in self._used:
            count = sum(bool(sizes & rows) for sizes in self._shapes[value.name])
            if count > 1 or (count and stated.get(value.name, 0) is None):
                how = "be cut along one axis" if count > 1 else "go whole"
                raise FeedError(
                    f"{value.name!r} is {value._type}, so it cannot {how} in batches of these rows. "
                    "Pass rows={} to take all the data as one batch, or give a list of batches."
                )
        following, unsure = self._follow(rows, stated) if cut else ({}, [])
        return RowLayout(cut | following, stated=True, unsure=unsure)

    def _follow(self, rows: set[str], stated: Collection[str]) -> tuple[dict[str, int], list[str]]:
        """Returns the other feeds that have these rows, and those whose first axis may hold them too."""
        cut, unsure = {}, []
        for name, shape in self._shapes.items():
            if name in stated:
                continue
            if found := [at for at, sizes in enumerate(shape) if sizes & rows]:
                cut[name] = found[0]
            elif name in self._unranked or (
                shape
                and shape[0]
                and not any(self._obstacle(a, self._all) or self._are_crossed(rows, a) for a in shape[0])
            ):
                unsure.append(name)
        return cut, unsure

    def _lacks(self, feeds: Sequence[str], axis: str) -> bool:
        """Whether one of the feeds is a tensor without that axis."""
        return any(self._shapes[name] and axis not in set().union(*self._shapes[name]) for name in feeds)

    def _first_axes(self) -> dict[str, int]:
        return {name: 0 for name, shape in self._shapes.items() if shape and shape[0]}

    def _obstacle(self, axis: str, results: Sequence[Value]) -> str | None:
        """Says why the data cannot be cut and shuffled along an axis, or returns None if it can."""
        label = self._label(axis)
        for value in self._used:
            if sum(axis in sizes for sizes in self._shapes[value.name]) > 1:
                return f"{value.name!r} has two axes as long as {label}"
        if node := self._axes.pinned.get(axis):
            return f"{label} must have a fixed size for {node}"
        node = self._dependence(axis).first_order_dependent_node(results)
        return f"the order along {label} matters to {node}" if node else None

    def _are_crossed(self, rows: set[str], axis: str) -> bool:
        """Whether some value has the rows along one axis, and either `axis` along another or a summary over it."""
        summaries = self._dependence(axis).summaries
        for value in self._live.values:
            sizes = [self._axes.of(size) for size in value._type.shape or ()]
            has_axis = value in summaries or any(axis in own and not own & rows for own in sizes)
            if has_axis and any(own & rows for own in sizes):
                return True
        return False

    def _outer_axes(self) -> set[str] | None:
        """Returns the axes of the results, or of the tensors that they are last reduced from. None if unknown."""
        found: set[str] = set()
        pending, seen = list(self._results), set()
        while pending:
            if (value := pending.pop()) in seen:
                continue
            seen.add(value)
            shape, node = value._type.shape, value._node
            if shape is None or any(map(self._axes.is_opaque, shape)):
                return None
            if axes := {axis for size in shape for axis in self._axes.of(size)}:
                found |= axes
            else:
                pending += passed_to(value)
                pending += node.operands if node and not node.frames and node.op != "Shape" else ()
        return found

    def _dependence(self, axis: str) -> RowDependence:
        if axis not in self._dependences:
            cut = [value for value in self._used if any(axis in sizes for sizes in self._shapes[value.name])]
            self._dependences[axis] = RowDependence(self._live, self._axes, [axis], cut)
        return self._dependences[axis]

    def _before(self, name: str, axis: str) -> list[set[str]]:
        """Returns the axes of a feed that come before `axis`."""
        shape = self._shapes[name]
        return shape[: next((at for at, sizes in enumerate(shape) if axis in sizes), 0)]

    def _name_score(self, axis: str) -> int:
        """Scores how much the name of an axis suggests a batch axis."""
        names = self._axes.names(axis)
        return next((score for score, words in _NAME_SCORES for name in names if re.fullmatch(words, name, re.I)), 0)

    def _label(self, axis: str) -> str:
        name, at = next((n, at) for n, shape in self._shapes.items() for at, sizes in enumerate(shape) if axis in sizes)
        return next(iter(self._axes.names(axis)), f"axis {at} of {name!r}")
