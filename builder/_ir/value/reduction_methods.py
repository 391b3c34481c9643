"""Value's reductions."""

# mypy: disable-error-code="misc"
# A mixin's `self` is a Value, which mypy cannot be told in any other way.

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import TYPE_CHECKING, Concatenate, ParamSpec

from builder._ir import array
from builder._ir.value.calls import atomic
from builder._util.origin import called_by_user

if TYPE_CHECKING:
    from builder._ir.dim import Dim
    from builder._ir.value import Axes, Value


P = ParamSpec("P")


def _records_max_result(method: Callable[Concatenate[Value, P], Value]) -> Callable[Concatenate[Value, P], Value]:
    """Records the result of a call such as `x.max(1)`, which in PyTorch gives a pair, so that `[0]` can refuse it."""

    @wraps(method)
    def marking(value: Value, /, *args: P.args, **kwargs: P.kwargs) -> Value:
        result = method(value, *args, **kwargs)
        if args and isinstance(args[0], int) and not kwargs and called_by_user():
            value._graph.habits.max_results.add(result)
        return result

    return marking


class ReductionMethods:
    """The methods that combine or compare the elements along axes."""

    __slots__ = ()

    @atomic
    def sum(self: Value, axis: Axes = None, *, keepdims: bool = False) -> Value:
        """Computes the sum over `axis`, by default over all axes."""
        return array.reductions.reduce("sum", self, axis, keepdims)

    @atomic
    def mean(self: Value, axis: Axes = None, *, keepdims: bool = False) -> Value:
        """Computes the mean over `axis`, by default over all axes. Integers and booleans give float32."""
        return array.reductions.reduce("mean", self, axis, keepdims)

    @atomic
    def prod(self: Value, axis: Axes = None, *, keepdims: bool = False) -> Value:
        """Computes the product over `axis`, by default over all axes."""
        return array.reductions.reduce("prod", self, axis, keepdims)

    @_records_max_result
    @atomic
    def max(self: Value, axis: Axes = None, *, keepdims: bool = False) -> Value:
        """Computes the maximum over `axis`, by default over all axes. Unlike PyTorch's, it returns no indices."""
        return array.reductions.reduce("max", self, axis, keepdims)

    @_records_max_result
    @atomic
    def min(self: Value, axis: Axes = None, *, keepdims: bool = False) -> Value:
        """Computes the minimum over `axis`, by default over all axes. Unlike PyTorch's, it returns no indices."""
        return array.reductions.reduce("min", self, axis, keepdims)

    @atomic
    def any(self: Value, axis: Axes = None, *, keepdims: bool = False) -> Value:
        """Tests whether any element is true along `axis`, by default along all axes."""
        return array.reductions.reduce("any", self, axis, keepdims)

    @atomic
    def all(self: Value, axis: Axes = None, *, keepdims: bool = False) -> Value:
        """Tests whether all elements are true along `axis`, by default along all axes."""
        return array.reductions.reduce("all", self, axis, keepdims)

    @atomic
    def argmax(self: Value, axis: int | None = None, *, keepdims: bool = False) -> Value:
        """Finds the index of the first maximum along `axis`, by default among all elements."""
        return array.reductions.reduce("argmax", self, axis, keepdims)

    @atomic
    def argmin(self: Value, axis: int | None = None, *, keepdims: bool = False) -> Value:
        """Finds the index of the first minimum along `axis`, by default among all elements."""
        return array.reductions.reduce("argmin", self, axis, keepdims)

    @atomic
    def var(self: Value, axis: Axes = None, *, ddof: int = 0, keepdims: bool = False) -> Value:
        """Computes the variance over `axis`. The divisor is the count minus `ddof`; PyTorch's default is `ddof=1`."""
        return array.reductions.variance(self, axis, ddof, keepdims)

    @atomic
    def std(self: Value, axis: Axes = None, *, ddof: int = 0, keepdims: bool = False) -> Value:
        """Computes the standard deviation over `axis`, which is the square root of `var`."""
        return array.reductions.standard_deviation(self, axis, ddof, keepdims)

    @atomic
    def cumsum(self: Value, axis: int | None = None) -> Value:
        """Computes the cumulative sum along `axis`, by default along all elements in order."""
        return array.reductions.cumulative_sum(self, axis)

    @atomic
    def logsumexp(self: Value, axis: Axes = None, *, keepdims: bool = False) -> Value:
        """Computes `log(exp(x).sum(axis))` without overflow, by default over all axes."""
        return array.reductions.log_sum_exp(self, axis, keepdims)

    @atomic
    def topk(self: Value, k: int | Dim | Value, axis: int = -1, *, largest: bool = True) -> tuple[Value, Value]:
        """Finds the `k` largest or smallest elements along `axis`, in order. A NaN counts as the largest.

        Returns:
            The elements, and their int64 indices. Of equal elements, the first comes first.

        Example:
            >>> b = Builder()
            >>> values, indices = b.constant([1.0, 5.0, 3.0]).topk(2)
            >>> b.run(values).tolist(), b.run(indices).tolist()
            ([5.0, 3.0], [1, 2])
        """
        return array.sorting.top(self, k, axis, largest)
