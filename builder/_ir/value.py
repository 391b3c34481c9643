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


def _records_max_result(method: Callable[Concatenate[Value, P], Value]) -> Callable[Concatenate[Value, P], Value]:
    """Records the result of a call such as `x.max(1)`, which in PyTorch gives a pair, so that `[0]` can refuse it."""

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

    left, right = ("other", "self") if reflected else ("self", "other")
    apply.__doc__ = f"Computes `{left} {name} {right}` as NumPy does, with broadcasting."
    return apply


def _unary(op: str, result: str) -> Callable[[Value], Value]:
    def apply(value: Value) -> Value:
        return core.op(op, value)

    apply.__name__, apply.__doc__ = op.lower(), f"Computes {result} for each element x, with ONNX's {op}."
    return apply


def _reduce(name: str, value: Value, axis: Axes, keepdims: bool) -> Value:
    with value._graph.journal:
        return reductions.reduce(name, value, axis, keepdims)


class Value:
    """A tensor in a graph. Its dtype and shape are known at once, and its elements only when the graph runs.

    Values come from a `Builder` and from operations on other values. They have NumPy's operators, indexing and
    methods, each of which adds nodes to the graph. A value cannot be changed and has no truth value. `==` is
    elementwise, and hashing is by identity.

    A Python number takes the dtype of the other operand. Mixing two dtypes raises `verify.VerifyError`, as do
    shapes that do not fit. A reduction drops the axes that it reduces, or with `keepdims=True` leaves them of size 1.

    Example:
        >>> b = Builder()
        >>> x = b.input("x", "float32", ["N", 3])
        >>> y = (x[:, 1:] * 2).sum(1)
        >>> y.shape
        ('N',)
        >>> b.run(y, {"x": [[1, 2, 3]]}).tolist()
        [10.0]
    """

    __slots__ = "_array _discarded _frame _graph _index _kind _name _node _origin _serial _type".split()  # noqa: SIM905
    __array_ufunc__ = None  # makes NumPy leave `array + value` to __radd__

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
        """The value's name, which is its key in `b.values`."""
        return self._name

    @property
    def dtype(self) -> DType:
        """The NumPy dtype of the elements."""
        return self._type.dtype

    @property
    def shape(self) -> tuple[int | Dim | MaybeNone, ...]:
        """The size of each axis: an int if it is fixed, a `Dim` if it is symbolic, and None if it has no name.

        If even the rank is unknown, the whole shape is None.
        """
        if self._type.shape is None:
            return None  # type: ignore[return-value]  # too rare to make every caller test for it
        sizes = tuple(None if isinstance(dim, Dim) and dim._size.anonymous else dim for dim in core.dims(self))
        if any(size is None for size in sizes) and called_by_user():
            self._graph.habits.note_unknown_size(".shape gave None for a size that has no name")
        return sizes

    @property
    def ndim(self) -> int:
        """The number of axes. Raises BuildError if it is unknown."""
        return core.rank(self)

    @property
    def size(self) -> int | Dim:
        """The number of elements: an int, or a `Dim` if it is symbolic."""
        count: int | Dim = core.count(self)
        return count

    @atomic
    def length(self, axis: int) -> Value:
        """Returns the size of an axis at run time, as an int64 scalar."""
        return core.length(self, axis)

    def __repr__(self) -> str:
        return f"<Value {self._name!r}: {self._type}>"

    def __bool__(self) -> NoReturn:
        """Raises TypeError. Branch on a value with `b.if_` or `b.where`."""
        raise TypeError(
            f"{self._graph.origin()}: {self._name!r} has no truth value until the graph runs. Branch with "
            "`with b.if_(condition) as cond:`, choose per element with b.where, and write and, or, not as &, |, ~."
        )

    if not TYPE_CHECKING:  # or a type checker would take a value for an array, and `array * value` for NumPy's

        def __array__(self, *_: object, **__: object) -> NoReturn:
            """Raises TypeError. Get the elements with `b.run`."""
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

    __neg__, __pos__ = _unary("Neg", "-x"), _unary("Identity", "+x")
    __abs__ = abs = _unary("Abs", "|x|")
    sign, sqrt = _unary("Sign", "the sign (-1, 0 or 1)"), _unary("Sqrt", "the square root")
    exp, log = _unary("Exp", "e ** x"), _unary("Log", "the natural logarithm")
    sin, cos = _unary("Sin", "the sine"), _unary("Cos", "the cosine")
    tanh, erf = _unary("Tanh", "the hyperbolic tangent"), _unary("Erf", "the error function")
    floor, ceil = _unary("Floor", "the floor"), _unary("Ceil", "the ceiling")
    round = _unary("Round", "the nearest integer (the even one at a tie)")
    relu, sigmoid = _unary("Relu", "max(x, 0)"), _unary("Sigmoid", "1 / (1 + exp(-x))")
    softplus = _unary("Softplus", "log(1 + exp(x))")

    def __invert__(self) -> Value:
        """Computes the logical not of booleans, or the bitwise not of integers."""
        return core.op("Not" if self.dtype.kind == "b" else "BitwiseNot", self)

    @atomic
    def __getitem__(self, key: Any) -> Value:
        """Indexes as NumPy does: with ints, slices, None, `...`, integer arrays and boolean masks."""
        habits.check_index(self, key)
        return indexing.index(self, key)

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        """Raises TypeError. Make a new value with `b.where`."""
        raise TypeError("A value cannot be changed. Make a new one, as with b.where(mask, new, old).")

    def __len__(self) -> int:
        """Returns the size of the first axis, which must be fixed."""
        if not core.rank(self):
            raise TypeError(f"{self._name!r} is a scalar, which has no length.")
        return int(core.dims(self)[0])

    def __iter__(self) -> Iterator[Value]:
        """Iterates over the first axis, whose size must be fixed."""
        habits.check_index(self, 0)
        return (self[row] for row in range(len(self)))

    def astype(self, dtype: DTypeLike) -> Value:
        """Casts the elements to `dtype`."""
        return core.cast(self, dtype)

    def clip(self, min: Operand | None = None, max: Operand | None = None) -> Value:
        """Limits each element to the range from `min` to `max`. None leaves that side open."""
        with self._graph.journal:
            return elementwise.clip(self, min, max)

    def gelu(self, approximate: Literal["none", "tanh"] = "none") -> Value:
        """Computes the Gaussian error linear unit: exactly, or with `approximate="tanh"` by that approximation."""
        return core.op("Gelu", self, approximate=approximate)

    def softmax(self, axis: int = -1) -> Value:
        """Computes `exp(x) / exp(x).sum(axis)`, without overflow."""
        return core.op("Softmax", self, axis=axis)

    def log_softmax(self, axis: int = -1) -> Value:
        """Computes the logarithm of `softmax`, without its underflow."""
        return core.op("LogSoftmax", self, axis=axis)

    def sum(self, axis: Axes = None, *, keepdims: bool = False) -> Value:
        """Computes the sum over `axis`, by default over all axes."""
        return _reduce("sum", self, axis, keepdims)

    def mean(self, axis: Axes = None, *, keepdims: bool = False) -> Value:
        """Computes the mean over `axis`, by default over all axes. Integers and booleans give float32."""
        return _reduce("mean", self, axis, keepdims)

    def prod(self, axis: Axes = None, *, keepdims: bool = False) -> Value:
        """Computes the product over `axis`, by default over all axes."""
        return _reduce("prod", self, axis, keepdims)

    @_records_max_result
    def max(self, axis: Axes = None, *, keepdims: bool = False) -> Value:
        """Computes the maximum over `axis`, by default over all axes. Unlike PyTorch's, it returns no indices."""
        return _reduce("max", self, axis, keepdims)

    @_records_max_result
    def min(self, axis: Axes = None, *, keepdims: bool = False) -> Value:
        """Computes the minimum over `axis`, by default over all axes. Unlike PyTorch's, it returns no indices."""
        return _reduce("min", self, axis, keepdims)

    def any(self, axis: Axes = None, *, keepdims: bool = False) -> Value:
        """Tests whether any element is true along `axis`, by default along all axes."""
        return _reduce("any", self, axis, keepdims)

    def all(self, axis: Axes = None, *, keepdims: bool = False) -> Value:
        """Tests whether all elements are true along `axis`, by default along all axes."""
        return _reduce("all", self, axis, keepdims)

    def argmax(self, axis: int | None = None, *, keepdims: bool = False) -> Value:
        """Finds the index of the first maximum along `axis`, by default among all elements."""
        return _reduce("argmax", self, axis, keepdims)

    def argmin(self, axis: int | None = None, *, keepdims: bool = False) -> Value:
        """Finds the index of the first minimum along `axis`, by default among all elements."""
        return _reduce("argmin", self, axis, keepdims)

    @atomic
    def var(self, axis: Axes = None, *, ddof: int = 0, keepdims: bool = False) -> Value:
        """Computes the variance over `axis`. The divisor is the count minus `ddof`; PyTorch's default is `ddof=1`."""
        return reductions.variance(self, axis, ddof, keepdims)

    @atomic
    def std(self, axis: Axes = None, *, ddof: int = 0, keepdims: bool = False) -> Value:
        """Computes the standard deviation over `axis`, which is the square root of `var`."""
        return reductions.standard_deviation(self, axis, ddof, keepdims)

    @atomic
    def cumsum(self, axis: int | None = None) -> Value:
        """Computes the cumulative sum along `axis`, by default along all elements in order."""
        return reductions.cumulative_sum(self, axis)

    @atomic
    def reshape(self, *shape: Any) -> Value:
        """Gives the same elements another shape.

        Args:
            *shape: The sizes, one by one or as a sequence. Each is an int, a `Dim`, an int64 scalar value, or
                -1 for the size that is left.

        Example:
            >>> x = Builder().input("x", "float32", ["N", 3, 4])
            >>> x.reshape(x.shape[0], -1).shape
            ('N', 12)
        """
        return shapes.reshape(self, shapes.one_or_many(shape))

    def ravel(self) -> Value:
        """Reshapes to a vector, like `flatten` in NumPy and PyTorch."""
        return core.op("Reshape", self, [-1])

    def flatten(self, axis: int | None = None) -> Value:
        """Reshapes to a matrix, as ONNX's Flatten does: the axes before `axis` (by default 1) become its rows.

        Without an `axis`, a result of one column is refused, because the caller probably meant `ravel`.
        """
        if axis is None:
            habits.check_flatten(self)
        return core.op("Flatten", self, axis=1 if axis is None else axis)

    def transpose(self, *axes: Any) -> Value:
        """Puts all axes in the given order, by default the reverse, as in NumPy. PyTorch's is `swapaxes`."""
        habits.check_transpose(self, axes)
        return shapes.transpose(self, shapes.one_or_many(axes))

    @property
    def T(self) -> Value:
        """The value with its axes in reverse order."""
        return self.transpose()

    def swapaxes(self, axis1: int, axis2: int) -> Value:
        """Exchanges two axes, like PyTorch's `transpose`."""
        return shapes.swap_axes(self, axis1, axis2)

    def squeeze(self, axis: Axes = None) -> Value:
        """Removes the given axes of size 1, by default all of them."""
        return shapes.squeeze(self, axis)

    def unsqueeze(self, axis: int | Sequence[int]) -> Value:
        """Inserts axes of size 1 at the given positions of the result, like NumPy's `expand_dims`."""
        return shapes.unsqueeze(self, axis)

    def conv(self, w: Operand, bias: Operand | None = None, **attrs: Any) -> Value:
        """Convolves with the kernel `w`. `attrs` are ONNX's: `strides`, `pads`, `dilations`, `group`, `auto_pad`."""
        return self._graph.emit("Conv", [self, w, bias], attrs, opset=self._graph.opset)[0]

    def max_pool(self, kernel_shape: Sequence[int], **attrs: Any) -> Value:
        """Takes the maximum of each window. `attrs` are those of ONNX's MaxPool, so `strides` default to 1."""
        attrs["kernel_shape"] = kernel_shape
        return self._graph.emit("MaxPool", [self], attrs, opset=self._graph.opset)[0]

    def avg_pool(self, kernel_shape: Sequence[int], **attrs: Any) -> Value:
        """Takes the mean of each window. `attrs` are those of ONNX's AveragePool, so `strides` default to 1."""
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
        """Pads as ONNX's Pad does. `pads` lists all starts and then all ends, or a (start, end) pair for each axis."""
        return shapes.pad(self, pads, constant_value, mode, axes)


_OPERANDS = (Value, float, int, Dim, SizeComparison, list, tuple, np.ndarray, np.generic)

# These modules import Value, so they come after it.
from builder._ir.array import core, elementwise, habits, indexing, reductions, shapes  # noqa: E402
