"""`b.grad`, custom gradients, `b.jvp`, `b.jacobian` and `b.hessian`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from builder._api.base import BuilderBase
from builder._autodiff.custom import Gradients, custom_gradient, register_gradient
from builder._ir.array import core
from builder._ir.value import Operand, Value
from builder._util.collector import collector_paused


class Derivatives(BuilderBase):
    """The Builder's derivatives. Each is an ordinary value, and can be differentiated again."""

    def grad(self, y: Value, xs: Iterable[Value] | Value, cotangent: Operand | None = None) -> list[Value]:
        """Adds the nodes that compute the gradient of `(y * cotangent).sum()` with respect to each of `xs`.

        Args:
            y: The value to differentiate.
            xs: Float values. An input, weight or state that `y` does not depend on gets zeros.
            cotangent: The weight of each element of `y`. Ones by default.

        Returns:
            One gradient for each of `xs`. They are ordinary values, and can be differentiated again.

        Raises:
            MissingGradientError: A node between `xs` and `y` has no gradient.
            BuildError: One of `xs` is not a float, or is a computed value that `y` does not depend on.

        Example:
            >>> b = Builder()
            >>> x = b.input("x", "float32", ["N"])
            >>> (slope,) = b.grad(x**3, [x])
            >>> b.run(slope, {"x": [1, 2]}).tolist()
            [3.0, 12.0]
        """
        from builder._autodiff.grad import grad

        with collector_paused():
            return grad(self._graph, y, [xs] if isinstance(xs, Value) else list(xs), cotangent)

    def stop_gradient(self, x: Value) -> Value:
        """Returns `x` as a value through which no gradient passes, like PyTorch's `detach`."""
        return core.stop_gradient(self._graph.read(x))

    def custom_gradient(self, y: Value, xs: Sequence[Value] | Value, rule: Callable[[Value], Gradients]) -> Value:
        """Returns `y` with a gradient of your own: for its cotangent `g`, `rule(g)` gives the gradients of `xs`."""
        return custom_gradient(self._graph, y, [xs] if isinstance(xs, Value) else list(xs), rule)

    def register_gradient(self, domain: str, op_type: str, rule: Callable[..., Gradients]) -> None:
        """Sets the gradient of this builder's nodes of a custom op, old and new, to `rule(node, *cotangents)`."""
        register_gradient(self._graph, domain, op_type, rule)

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
