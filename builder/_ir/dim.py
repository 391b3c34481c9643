"""A symbolic size that works as an operand."""

from __future__ import annotations

import operator
from collections.abc import Callable
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, NoReturn, Protocol, TypeAlias, overload

import numpy as np

from builder._util.origin import called_by_user
from verify._exports import INT64, Size, Symbolic, Type, unknown

if TYPE_CHECKING:
    from builder._ir.value import Value

_Operator = Callable[[Any, Any], Any]
# A float32 Value. It is typed as the float that a fixed size gives, since a type checker cannot tell the two apart.
_Float: TypeAlias = float | Any
_FloatOperator = Callable[["Dim", Any], _Float]


class _Arithmetic(Protocol):
    """The type of a bound operator of Dim."""

    @overload
    def __call__(self, other: int | Dim | np.integer[Any], /) -> int | Dim: ...
    @overload
    def __call__(self, other: float | np.floating[Any], /) -> _Float: ...


@overload
def _arithmetic(on_values: _Operator, on_sizes: _Operator) -> tuple[_Arithmetic, _Arithmetic]: ...
@overload
def _arithmetic(on_values: _Operator, on_sizes: None) -> tuple[_FloatOperator, _FloatOperator]: ...
def _arithmetic(on_values: _Operator, on_sizes: _Operator | None) -> tuple[Any, Any]:
    """Makes an operator of Dim and its reflected form. Without `on_sizes`, the result is always a float32 value."""

    def apply(dim: Dim, other: Any, order: int) -> Any:
        if not isinstance(other, Dim | Real):
            return NotImplemented
        if on_sizes is None or not isinstance(other, Dim | Integral):
            with dim._source._graph.journal:
                return on_values(*(dim._value().astype("float32"), other)[::order])
        other = other if isinstance(other, Dim) else int(other)
        if on_values in (operator.floordiv, operator.mod) and order == 1 and other == 0:
            raise ZeroDivisionError(f"{dim} is divided by zero.")
        size = on_sizes(*(dim._size, size_of(other))[::order])
        if isinstance(size, int):
            return size
        result = Dim(size, dim._source, lambda: on_values(*(dim._value(), other)[::order]))
        result._formula = (on_values, *(dim, other)[::order])
        return result

    methods = lambda dim, other: apply(dim, other, 1), lambda dim, other: apply(dim, other, -1)
    for method in methods:
        method.__doc__ = "Arithmetic on the size: an int or a Dim for an integer result, and else a float32 value."
    return methods


def _comparison(compare: _Operator) -> Callable[[Dim, Any], Value]:
    def apply(dim: Dim, other: Any) -> Any:
        """Compares the size at run time, and gives a boolean value."""
        with dim._source._graph.journal:
            size = dim._value()
            fractional = isinstance(other, Real) and not isinstance(other, Integral)
            return compare(size.astype("float32") if fractional else size, other)

    return apply


def _equality(compare: _Operator) -> Callable[[Dim, object], bool | SizeComparison]:
    at_run_time = _comparison(compare)

    def apply(dim: Dim, other: Any) -> Any:
        """Compares the size with a name or with itself at once, and with any other size as a SizeComparison."""
        if isinstance(other, str | None):
            return compare(dim._name, other)
        if isinstance(other, np.ndarray):
            return at_run_time(dim, other)
        if not isinstance(other, Dim | Real):
            return NotImplemented
        if isinstance(other, Dim) and dim._size == other._size:
            return compare is operator.eq
        if isinstance(other, Integral) and int(other) < 0 and all(factor > 0 for _, factor in dim._size.terms):
            return compare is operator.ne  # as when a shape is searched for -1
        return SizeComparison(dim._source, compare is operator.ne, lambda: at_run_time(dim, other))

    return apply


def _on_value(name: str) -> Callable[..., Value]:
    def apply(comparison: SizeComparison, *others: Any) -> Any:
        """Applies the operator to the comparison's boolean value."""
        with comparison._source._graph.journal:
            return getattr(comparison._value(), name)(*others)

    return apply


def _on_number(name: str) -> Callable[[SizeComparison, Any], Any]:
    def number(comparison: SizeComparison) -> Dim:
        return Dim(unknown(), comparison._source, lambda: comparison._value().astype(INT64))

    def apply(comparison: SizeComparison, other: Any) -> Any:
        """Arithmetic in which the comparison counts as 0 or 1."""
        return getattr(number(comparison), name)(number(other) if isinstance(other, SizeComparison) else other)

    return apply


class SizeComparison:
    """The result of `dim == 1` or `dim != 1`, which is decided at run time.

    As a condition it acts as a boolean value, and in arithmetic as 0 or 1. Python's own `if` needs an answer at
    once, as does a comparison of two shapes, so there a symbolic size differs from every other size.
    """

    __slots__ = ("_source", "_truth", "_value")
    __array_ufunc__ = None

    def __init__(self, source: Value, truth: bool, compute: Callable[[], Value]) -> None:
        self._source, self._truth, self._value = source, truth, compute

    def __bool__(self) -> bool:
        """Answers as if the two sizes differed."""
        if called_by_user():
            self._source._graph.habits.note_unknown_size("Python compared a symbolic size")
        return self._truth

    def __getattr__(self, name: str) -> Any:
        """Gives the attributes and methods of the comparison's boolean value."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._value(), name)

    def __array__(self, *_: object, **__: object) -> NoReturn:
        """Raises TypeError. Use the comparison as an operand."""
        raise TypeError("A comparison of a symbolic size has no elements until the graph runs. Use it as an operand.")

    __and__, __rand__, __or__, __ror__ = map(_on_value, ["__and__", "__rand__", "__or__", "__ror__"])
    __xor__, __rxor__, __invert__ = map(_on_value, ["__xor__", "__rxor__", "__invert__"])
    __add__, __radd__, __sub__, __rsub__ = map(_on_number, ["__add__", "__radd__", "__sub__", "__rsub__"])
    __mul__, __rmul__ = map(_on_number, ["__mul__", "__rmul__"])
    __eq__, __ne__ = _on_value("__eq__"), _on_value("__ne__")  # type: ignore[assignment]

    def __repr__(self) -> str:
        return f"<a comparison of a size of {self._source.name!r}>"


class Dim:
    """A size that is known only at run time, such as `x.shape[0]` of a batch "N".

    `str(dim)` is its name, and it equals that name, or None if it has none. As an operand it acts like a Python int: it
    takes the other operand's dtype. Arithmetic with ints gives another dim, and a comparison a boolean value.

    Example:
        >>> x = Builder().input("x", "float32", ["N", 6])
        >>> x.reshape(x.shape[0] * 2, 3).shape
        ('2*N', 3)
    """

    __slots__ = ("_compute", "_formula", "_size", "_source")
    __array_ufunc__ = None

    def __init__(self, size: Symbolic, source: Value, compute: Callable[[], Value]) -> None:
        # The size is read from the value that it came from, so that it needs no other input.
        self._size, self._source, self._compute = size, source, compute
        self._formula: tuple[Any, ...] = ()  # the operator and its two operands, if arithmetic made this size

    @property
    def _name(self) -> str | None:
        """The size as `b.input` takes it."""
        return None if self._size.anonymous else str(self._size)

    def _value(self) -> Value:
        value = self._compute()
        type_ = Type(INT64, (), (self._size,))
        return value if value._type == type_ else value._graph.assume(value, type_)

    __add__, __radd__ = _arithmetic(operator.add, operator.add)
    __sub__, __rsub__ = _arithmetic(operator.sub, operator.sub)
    __mul__, __rmul__ = _arithmetic(operator.mul, operator.mul)
    __floordiv__, __rfloordiv__ = _arithmetic(operator.floordiv, operator.floordiv)
    __mod__, __rmod__ = _arithmetic(operator.mod, lambda a, b: a - a // b * b)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv, None)
    __pow__, __rpow__ = _arithmetic(operator.pow, None)
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)
    __eq__, __ne__ = _equality(operator.eq), _equality(operator.ne)  # type: ignore[assignment]

    def __neg__(self) -> int | Dim:
        """Multiplies the size by -1."""
        return self * -1

    def __call__(self, *_: object) -> NoReturn:
        """Raises TypeError, with a hint for PyTorch's `x.size(0)`."""
        raise TypeError("x.size is the number of elements, and no method. For the size of an axis use x.shape[axis].")

    def __hash__(self) -> int:
        return hash(self._name)

    def __int__(self) -> NoReturn:
        """Raises TypeError, since Python cannot know the size while the graph is built."""
        raise TypeError(
            f"The size {self} is known only at run time, so Python cannot use it as a number. "
            "Use it as an operand of a value, or give the input a fixed size."
        )

    __index__ = __float__ = __bool__ = __int__

    def __str__(self) -> str:
        return str(self._size)

    def __repr__(self) -> str:
        return repr(self._name)


def size_of(dim: int | Dim) -> Size:
    """The verifier's form of a size."""
    return dim._size if isinstance(dim, Dim) else dim
