"""`b.jvp`, `b.jacobian` and `b.hessian`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from builder._api.base import BuilderBase
from builder._ir.value import Operand, Value
from builder._util.collector import collector_paused


class Derivatives(BuilderBase):
    """The Builder's derivatives beyond `grad`. Each is an ordinary value, and can be differentiated again."""

    def jvp(self, y: Value, xs: Iterable[Value] | Value, tangents: Sequence[Operand] | Operand) -> Value:
        """Computes the derivative of `y` in the direction `tangents`: the Jacobian-vector product.

        Args:
            y: The value to differentiate.
            xs: Float values, as for `grad`.
            tangents: One for each of `xs`, of its dtype and shape. A number fills that shape.

        Returns:
            A value of the dtype and shape of `y`.

        Raises:
            MissingGradientError: A node between `xs` and `y` has no gradient.
            BuildError: A tangent does not fit its value.

        Example:
            >>> b = Builder()
            >>> x = b.input("x", "float32", ["N"])
            >>> b.run(b.jvp(x.cumsum(0) ** 2, [x], [[1, 0]]), {x: [1, 2]}).tolist()
            [2.0, 6.0]
        """
        from builder._autodiff.jacobians import jvp

        listed: Any = tangents
        is_list = isinstance(tangents, list | tuple)
        if not is_list or (isinstance(xs, Value) and not (len(listed) == 1 and isinstance(listed[0], Value))):
            listed = [tangents]
        with collector_paused():
            return jvp(self._graph, y, [xs] if isinstance(xs, Value) else list(xs), listed)

    def jacobian(self, y: Value, x: Value) -> Value:
        """Computes the derivative of each element of `y` by each element of `x`.

        Returns:
            A value of the dtype of `x`, and of the shape `y.shape + x.shape`.

        Raises:
            MissingGradientError: A node between `x` and `y` has no gradient.
            BuildError: As for `grad`, or a rank is unknown.

        Example:
            >>> b = Builder()
            >>> x = b.input("x", "float32", ["N"])
            >>> b.run(b.jacobian(x.cumsum(0) ** 2, x), {x: [1, 2]}).tolist()
            [[2.0, 0.0], [6.0, 6.0]]
        """
        from builder._autodiff.jacobians import jacobian

        with collector_paused():
            return jacobian(self._graph, y, x)

    def hessian(self, y: Value, x: Value) -> Value:
        """Computes the second derivatives of the one number in `y` by each pair of elements of `x`.

        Returns:
            A value of the dtype of `x`, and of the shape `x.shape + x.shape`.

        Raises:
            MissingGradientError: A node between `x` and `y` has no gradient.
            BuildError: As for `grad`, or `y` may hold more than one number.

        Example:
            >>> b = Builder()
            >>> x = b.input("x", "float32", [2])
            >>> b.run(b.hessian(x[0] ** 2 * x[1], x), {x: [3, 5]}).tolist()
            [[10.0, 6.0], [6.0, 0.0]]
        """
        from builder._autodiff.jacobians import hessian

        with collector_paused():
            return hessian(self._graph, y, x)
