"""Values, with NumPy's operators and methods."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any, Literal, NoReturn, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from builder._ir.dim import Dim, SizeComparison
from builder._ir.node import Node, next_serial
from builder._ir.value import hints
from builder._ir.value.calls import atomic
from builder._ir.value.elementwise_methods import ElementwiseMethods
from builder._ir.value.reduction_methods import ReductionMethods
from builder._ir.value.shape_methods import ShapeMethods
from builder._util.errors import BuildError
from verify._exports import Array, DType, Type

if TYPE_CHECKING:
    from builder._api.builder import Builder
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


def _operator(name: str, reflected: bool = False) -> Callable[[Value, Operand], Value]:
    def apply(value: Value, other: Any) -> Any:
        if not isinstance(other, OPERANDS):
            return NotImplemented
        return elementwise.binary(name, other, value) if reflected else elementwise.binary(name, value, other)

    left, right = ("other", "self") if reflected else ("self", "other")
    apply.__doc__ = f"Computes `{left} {name} {right}` as NumPy does, with broadcasting."
    return apply


class Value(ElementwiseMethods, ReductionMethods, ShapeMethods):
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
    def builder(self) -> Builder:
        """The builder that the value belongs to, so that a function of values needs no `b` argument.

        An optimizer's rule works on the trainer's own copy of the graph. Its builder makes nodes, but no weights.

        Example:
            >>> x = Builder().input("x", "float32", ["N", 3])
            >>> (x + x.builder.randn(x.shape)).shape
            ('N', 3)
        """
        builder: Builder = self._graph.builder or import_module("builder._api.private").PrivateBuilder(self._graph)
        return builder

    @property
    def device(self) -> Builder:
        """The value's builder, under the name that the Array API gives to the place of an array."""
        return self.builder

    def to_device(self, device: Builder, /, *, stream: None = None) -> Value:
        """Returns the value itself, if `device` is its builder. It cannot move to another."""
        if device is not self.builder or stream is not None:
            raise BuildError(f"{self._graph.origin()}: {self._name!r} cannot leave its builder, which is its device.")
        return self

    @property
    def module(self) -> str:
        """The path of the module, layer or scope that made or holds the value, such as "layers.0.fc". Empty if none."""
        return self._graph.metadata.module_of(self)

    @property
    def dtype(self) -> DType:
        """The NumPy dtype of the elements."""
        return self._type.dtype

    @property
    def shape(self) -> tuple[int | Dim | Any, ...]:
        """The size of each axis: an int if it is fixed, and else a `Dim`, which equals its name or None.

        If even the rank is unknown, the whole shape is None.
        """
        if self._type.shape is None:
            return None  # type: ignore[return-value]  # too rare to make every caller test for it
        return tuple(core.dims(self))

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

        __float__ = __int__ = __array__

    def __array_namespace__(self, *, api_version: str | None = None) -> ModuleType:
        """Returns `builder.xp`, which has the functions of the Array API standard."""
        xp = import_module("builder.xp")
        if api_version is not None and not "2021.12" <= api_version <= xp.__array_api_version__:
            raise ValueError(f"The Array API's version {api_version!r} is unknown. Use {xp.__array_api_version__}.")
        return xp

    if not TYPE_CHECKING:  # or a type checker would give NumPy's types to the results

        def __array_ufunc__(self, ufunc, method, *inputs, **options):
            """Makes NumPy's elementwise functions, and so `array + value`, add nodes."""
            return import_module("builder.xp._numpy.ufuncs").call(ufunc, method, inputs, options)

        def __array_function__(self, function, types, args, kwargs):
            """Makes NumPy's other functions, such as `np.concatenate`, add nodes."""
            return import_module("builder.xp._numpy.functions").call(function, args, kwargs)

    def __dir__(self) -> list[str]:
        return [name for name in super().__dir__() if name not in hints.ATTRIBUTES]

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


for _name in hints.ATTRIBUTES:
    setattr(Value, _name, hints.Missing(_name))

OPERANDS = (Value, float, int, Dim, SizeComparison, list, tuple, np.ndarray, np.generic)

# These modules import Value, so they come after it.
from builder._ir.array import core, elementwise, habits, indexing, reductions, shapes, sorting  # noqa: E402, F401
