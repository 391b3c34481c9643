"""Values, with NumPy's operators and methods."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import wraps
from typing import TYPE_CHECKING, Any, Concatenate, Literal, NoReturn, ParamSpec, TypeAlias, TypeVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from builder._ir.dim import Dim, SizeComparison
from builder._ir.node import Node, next_serial
from builder._util.origin import called_by_user
from verify._exports import Array, DType, Type

if TYPE_CHECKING:
    from builder._ir.graph import Graph
    from builder._util.origin import Origin

# A "state" is the user's handle, and nodes never read it: they read what it was last assigned, or else
# its "stored" value. A "switch" is supplied by whoever runs the graph: the training flag, the random key.
# A "formal" is an input of a loop's body or of a user's gradient rule.
Kind: TypeAlias = Literal["result", "input", "param", "state", "stored", "constant", "switch", "formal"]
Operand: TypeAlias = "Value | Dim | ArrayLike | Sequence[Value | Dim | float]"
Axes: TypeAlias = int | Sequence[int] | None
# A bool is refused at run time. It is listed because a type checker cannot tell whether `x.shape[0] > 1` is one.
Predicate: TypeAlias = "Value | SizeComparison | bool"
# Stands for a rare None in a result's type. As in typeshed, callers may test for that None but need not.
MaybeNone: TypeAlias = Any

P = ParamSpec("P")
R = TypeVar("R")


def atomic(method: Callable[Concatenate[Value, P], R]) -> Callable[Concatenate[Value, P], R]:
    """Makes a function that adds several nodes add none if it fails."""

    @wraps(method)
    def guarded(value: Value, /, *args: P.args, **kwargs: P.kwargs) -> R:
        with value._graph.journal:
            return method(value, *args, **kwargs)

    return guarded


def _pair_in_pytorch(method: Callable[Concatenate[Value, P], Value]) -> Callable[Concatenate[Value, P], Value]:
    """Marks the results of calls as PyTorch's users write them: with one int, and no keyword."""

    @wraps(method)
    def marking(value: Value, /, *args: P.args, **kwargs: P.kwargs) -> Value:
        result = method(value, *args, **kwargs)
        if args and isinstance(args[0], int) and not kwargs and called_by_user():
            value._graph.habits.max_results.add(result)
        return result

    return marking


def _operator(name: str, reflected: bool = False) -> Callable[[Value, Operand], Value]:
    def apply(value: Value, other: Any) -> Any:
        if not isinstance(other, _OPERANDS):
            return NotImplemented
        return elementwise.binary(name, other, value) if reflected else elementwise.binary(name, value, other)

    return apply


def _unary(op: str) -> Callable[[Value], Value]:
    def apply(value: Value) -> Value:
        return core.op(op, value)

    apply.__doc__ = f"ONNX's {op}, element by element."
    return apply


def _reduce(name: str, value: Value, axis: Axes, keepdims: bool) -> Value:
    with value._graph.journal:
        return reductions.reduce(name, value, axis, keepdims)


class Value:
    """A tensor in a graph, whose dtype and shape are known at once.

    Values come from a `Builder` and from operations on other values. `==` is elementwise, and hashing
    is by identity.
    """

    __slots__ = "_array _discarded _frame _graph _index _kind _name _node _origin _serial _type".split()  # noqa: SIM905
    __array_ufunc__ = None  # so that `array + value` comes to us

    def __init__(
        self,
        graph: Graph,
        name: str,
        type_: Type,
        kind: Kind,
        node: Node | None = None,
        array: Array | None = None,
        origin: Origin | None = None,
    ) -> None:
        self._graph, self._name, self._type = graph, name, type_
        self._kind, self._node, self._array = kind, node, array
        if node:
            self._index, self._frame, self._origin = len(node.outputs), node.frame, node.origin
        else:
            self._index, self._frame, self._origin = 0, graph.root, origin or graph.origin()
        self._serial = next_serial()
        self._discarded = False

    def _discard(self) -> None:
        self._discarded = True

    @property
    def name(self) -> str:
        return self._name

    @property
    def dtype(self) -> DType:
        return self._type.dtype

    @property
    def shape(self) -> tuple[int | Dim | MaybeNone, ...]:
        """A tuple of ints, symbolic dims, and None for sizes with no name. None if the rank is unknown."""
        if self._type.shape is None:
            return None  # type: ignore[return-value]  # too rare to make every caller test for it
        sizes = tuple(None if isinstance(dim, Dim) and dim._size.anonymous else dim for dim in core.dims(self))
        if any(size is None for size in sizes) and called_by_user():
            self._graph.habits.note_unknown_size(".shape gave None for a size that has no name")
        return sizes

    @property
    def ndim(self) -> int:
        return core.rank(self)

    @property
    def size(self) -> int | Dim:
        """The number of elements: an int, or a symbolic dim."""
        count: int | Dim = core.count(self)
        return count

    @atomic
    def length(self, axis: int) -> Value:
        """The size of an axis at run time, as an int64 scalar."""
        return core.length(self, axis)

    def __repr__(self) -> str:
        return f"<Value {self._name!r}: {self._type}>"

    def __bool__(self) -> NoReturn:
        raise TypeError(
            f"{self._graph.origin()}: {self._name!r} has no truth value until the graph runs. Branch with "
            "`with b.if_(condition) as cond:`, choose per element with b.where, and write and, or, not as &, |, ~."
        )

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise TypeError(f"{self._name!r} has no elements until the graph runs. Get them with b.run(value, feeds).")

    __hash__ = object.__hash__

    __add__, __radd__ = _operator("+"), _operator("+", reflected=True)
    __sub__, __rsub__ = _operator("-"), _operator("-", reflected=True)
    __mul__, __rmul__ = _operator("*"), _operator("*", reflected=True)
    __truediv__, __rtruediv__ = _operator("/"), _operator("/", reflected=True)
    __floordiv__, __rfloordiv__ = _operator("//"), _operator("//", reflected=True)
    __mod__, __rmod__ = _operator("%"), _operator("%", reflected=True)
    __pow__, __rpow__ = _operator("**"), _operator("**", reflected=True)
    __matmul__, __rmatmul__ = _operator("@"), _operator("@", reflected=True)
    __and__, __rand__ = _operator("&"), _operator("&", reflected=True)
    __or__, __ror__ = _operator("|"), _operator("|", reflected=True)
    __xor__, __rxor__ = _operator("^"), _operator("^", reflected=True)
    __lshift__, __rlshift__ = _operator("<<"), _operator("<<", reflected=True)
    __rshift__, __rrshift__ = _operator(">>"), _operator(">>", reflected=True)
    __lt__, __le__, __gt__, __ge__ = _operator("<"), _operator("<="), _operator(">"), _operator(">=")
    __eq__, __ne__ = _operator("=="), _operator("!=")  # type: ignore[assignment]

    __neg__, __pos__, __abs__ = _unary("Neg"), _unary("Identity"), _unary("Abs")
    abs, sign, exp, log, sqrt = _unary("Abs"), _unary("Sign"), _unary("Exp"), _unary("Log"), _unary("Sqrt")
    sin, cos, tanh, erf = _unary("Sin"), _unary("Cos"), _unary("Tanh"), _unary("Erf")
    floor, ceil, round = _unary("Floor"), _unary("Ceil"), _unary("Round")
    relu, sigmoid, softplus = _unary("Relu"), _unary("Sigmoid"), _unary("Softplus")

    def __invert__(self) -> Value:
        return core.op("Not" if self.dtype.kind == "b" else "BitwiseNot", self)

    @atomic
    def __getitem__(self, key: Any) -> Value:
        habits.check_index(self, key)
        return indexing.index(self, key)

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        raise TypeError("A value cannot be changed. Make a new one, as with b.where(mask, new, old).")

    def __len__(self) -> int:
        if not core.rank(self):
            raise TypeError(f"{self._name!r} is a scalar, which has no length.")
        return int(core.dims(self)[0])

    def __iter__(self) -> Iterator[Value]:
        habits.check_index(self, 0)
        return (self[row] for row in range(len(self)))

    def astype(self, dtype: DTypeLike) -> Value:
        return core.cast(self, dtype)

    def clip(self, min: Operand | None = None, max: Operand | None = None) -> Value:
        with self._graph.journal:
            return elementwise.clip(self, min, max)

    def gelu(self, approximate: Literal["none", "tanh"] = "none") -> Value:
        return core.op("Gelu", self, approximate=approximate)

    def softmax(self, axis: int = -1) -> Value:
        return core.op("Softmax", self, axis=axis)

    def log_softmax(self, axis: int = -1) -> Value:
        return core.op("LogSoftmax", self, axis=axis)

    def sum(self, axis: Axes = None, *, keepdims: bool = False) -> Value:
        return _reduce("sum", self, axis, keepdims)

    def mean(self, axis: Axes = None, *, keepdims: bool = False) -> Value:
        return _reduce("mean", self, axis, keepdims)

    def prod(self, axis: Axes = None, *, keepdims: bool = False) -> Value:
        return _reduce("prod", self, axis, keepdims)

    @_pair_in_pytorch
    def max(self, axis: Axes = None, *, keepdims: bool = False) -> Value:
        return _reduce("max", self, axis, keepdims)

    @_pair_in_pytorch
    def min(self, axis: Axes = None, *, keepdims: bool = False) -> Value:
        return _reduce("min", self, axis, keepdims)

    def any(self, axis: Axes = None, *, keepdims: bool = False) -> Value:
        return _reduce("any", self, axis, keepdims)

    def all(self, axis: Axes = None, *, keepdims: bool = False) -> Value:
        return _reduce("all", self, axis, keepdims)

    def argmax(self, axis: int | None = None, *, keepdims: bool = False) -> Value:
        return _reduce("argmax", self, axis, keepdims)

    def argmin(self, axis: int | None = None, *, keepdims: bool = False) -> Value:
        return _reduce("argmin", self, axis, keepdims)

    @atomic
    def var(self, axis: Axes = None, *, ddof: int = 0, keepdims: bool = False) -> Value:
        return reductions.variance(self, axis, ddof, keepdims)

    @atomic
    def std(self, axis: Axes = None, *, ddof: int = 0, keepdims: bool = False) -> Value:
        return reductions.standard_deviation(self, axis, ddof, keepdims)

    @atomic
    def cumsum(self, axis: int | None = None) -> Value:
        return reductions.cumulative_sum(self, axis)

    @atomic
    def reshape(self, *shape: Any) -> Value:
        """NumPy's reshape. A size is an int, -1, a symbolic dim or an int64 scalar value."""
        return shapes.reshape(self, shapes.one_or_many(shape))

    def ravel(self) -> Value:
        """All elements along one axis."""
        return core.op("Reshape", self, [-1])

    def flatten(self, axis: int | None = None) -> Value:
        """ONNX's Flatten: a matrix whose rows span the axes before `axis`, by default the first.

        `ravel` is NumPy's flatten. Without an `axis`, a result of one column is refused, as it is mistaken for that.
        """
        if axis is None:
            habits.check_flatten(self)
        return core.op("Flatten", self, axis=1 if axis is None else axis)

    def transpose(self, *axes: Any) -> Value:
        """NumPy's transpose, which takes the new order of all axes. `swapaxes` is PyTorch's."""
        habits.check_transpose(self, axes)
        return shapes.transpose(self, shapes.one_or_many(axes))

    @property
    def T(self) -> Value:
        return self.transpose()

    def swapaxes(self, axis1: int, axis2: int) -> Value:
        return shapes.swap_axes(self, axis1, axis2)

    def squeeze(self, axis: Axes = None) -> Value:
        return shapes.squeeze(self, axis)

    def unsqueeze(self, axis: int | Sequence[int]) -> Value:
        """NumPy's expand_dims."""
        return shapes.unsqueeze(self, axis)

    def conv(self, w: Operand, bias: Operand | None = None, **attrs: Any) -> Value:
        """ONNX's Conv, with its attributes: `strides`, `pads`, `dilations`, `group`, `auto_pad`."""
        return self._graph.emit("Conv", [self, w, bias], attrs, opset=self._graph.opset)[0]

    def max_pool(self, kernel_shape: Sequence[int], **attrs: Any) -> Value:
        """ONNX's MaxPool, with its attributes. As there, `strides` default to 1."""
        attrs["kernel_shape"] = kernel_shape
        return self._graph.emit("MaxPool", [self], attrs, opset=self._graph.opset)[0]

    def avg_pool(self, kernel_shape: Sequence[int], **attrs: Any) -> Value:
        """ONNX's AveragePool, with its attributes. As there, `strides` default to 1."""
        attrs["kernel_shape"] = kernel_shape
        return self._graph.emit("AveragePool", [self], attrs, opset=self._graph.opset)[0]

    @atomic
    def pad(
        self,
        pads: Operand,
        constant_value: Operand | None = None,
        *,
        mode: str = "constant",
        axes: Sequence[int] | None = None,
    ) -> Value:
        """ONNX's Pad. `pads` lists all starts and then all ends, or a (start, end) pair for each axis."""
        return shapes.pad(self, pads, constant_value, mode, axes)


_OPERANDS = (Value, float, int, Dim, SizeComparison, list, tuple, np.ndarray, np.generic)

# These modules import Value, so they come after it.
from builder._ir.array import core, elementwise, habits, indexing, reductions, shapes  # noqa: E402
