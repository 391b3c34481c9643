"""The layers that act differently in training: Dropout and BatchNorm."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from builder._ir import branches
from builder._ir.array import core, random, reductions
from builder._ir.array.core import op, stop_gradient, widened
from builder._ir.array.elementwise import where
from builder._ir.literals import lift
from builder._ir.statistics import mark_update
from builder._ir.value import MaybeNone, Value
from builder._ops.families.normalizations import per_channel
from builder._util.arguments import check_fraction
from builder.nn._layer import Layer, WeightlessLayer
from builder.nn.init import Init
from verify._exports import at_least_float32


def _if_training(x: Value, training: Callable[[Value], Value], inference: Callable[[Value], Value]) -> Value:
    """Branches on the training switch. The If is folded away both in a step and in an export."""
    if x._graph.in_eval_mode:
        return inference(x)
    return branches.branch(x._graph.training, lambda: [training(x)], lambda: [inference(x)])[0]


class Dropout(WeightlessLayer):
    """In training, zeroes each element with probability `p` and scales the others by 1 / (1 - p).

    It follows `b.training`, so it does nothing in an export or inside `with b.eval_mode():`.

    Example:
        >>> b = Builder()
        >>> y = nn.Dropout(0.5)(b.constant([1.0] * 100))
        >>> set(b.run(y).tolist()), set(b.run(y, training=True).tolist())
        ({1.0}, {0.0, 2.0})
    """

    def __init__(self, p: float = 0.5, *, name: str | None = None) -> None:
        super().__init__(name=name)
        self._p = check_fraction("p", p)

    def _forward(self, x: Value) -> Value:
        self._check_float(x.dtype)
        return dropout(x, self._p)


class ChannelDropout(Dropout):
    """Like `Dropout`, for whole channels of `[batch, channels, *spatial]`: PyTorch's Dropout1d, 2d and 3d.

    Example:
        >>> b = Builder()
        >>> y = b.run(nn.ChannelDropout(0.5)(b.constant(np.ones((1, 50, 2)))), training=True)
        >>> set(y.sum(2).ravel().tolist())
        {0.0, 4.0}
    """

    def _forward(self, x: Value) -> Value:
        self._check_float(x.dtype)
        sizes = [*core.dims(x)[:2], *[1] * self._spatial_rank(x)]
        return _if_training(x, lambda x: x * dropout(core.full(x._graph, sizes, 1, x.dtype), self._p), x._graph.read)


def dropout(x: Value, p: float) -> Value:
    scale = 1 / (1 - p) if p < 1 else 0

    def drop(x: Value) -> Value:
        return x * (random.keep_mask(x, p).astype(x.dtype) * scale)

    return _if_training(x, drop, x._graph.read) if p else x._graph.read(x)


class BatchNorm(Layer):
    """Normalizes each channel (axis 1): by the batch's statistics in training, and else by running statistics.

    A training step updates the running statistics once for each call of the layer whose result the step reads.

    Args:
        eps: Is added to the variance.
        momentum: The weight of a new batch in the running statistics.
        affine: Whether each channel has a trainable weight and bias.
        track_running_stats: If false, there are no running statistics, and the batch's are always used.
        weight_init: An initializer of `nn.init`, a number or an array, in place of PyTorch's default.
        bias_init: The same for the bias.
        name: The prefix of the weights' names. By default a numbered one, such as `batchnorm_0`.

    Raises:
        BuildError: The input is not a float, or has no fixed number of channels.

    Example:
        >>> b = Builder()
        >>> y = nn.BatchNorm(eps=0)(b.constant([[1.0], [5.0]]))
        >>> b.run(y, training=True).tolist()
        [[-1.0], [1.0]]
    """

    def __init__(
        self,
        *,
        eps: float = 1e-5,
        momentum: float = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        weight_init: Init | None = None,
        bias_init: Init | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(name, weight_init, bias_init)
        self._eps, self._momentum = check_fraction("eps", eps), check_fraction("momentum", momentum)
        self._affine, self._tracks = affine, track_running_stats

    @property
    def running_mean(self) -> Value | MaybeNone:
        """The state that holds each channel's running mean. None with `track_running_stats=False`."""
        return self._weight_named("running_mean")

    @property
    def running_var(self) -> Value | MaybeNone:
        """The state that holds each channel's running variance. None with `track_running_stats=False`."""
        return self._weight_named("running_var")

    def _channels(self, x: Value) -> list[int]:
        return self._fixed_sizes(x, [1], "[batch, channels, ...]", 2)

    def _build(self, x: Value) -> None:
        self._shape = self._channels(x)
        if self._affine:
            self._add_weight("weight", np.ones(self._shape), x.dtype)
            self._add_weight("bias", np.zeros(self._shape), x.dtype)
        if self._tracks:
            self._check_float(x.dtype)
            dtype = at_least_float32(x.dtype)  # in 16 bits a small update rounds away, and a variance can overflow
            self._add_weight("running_mean", np.zeros(self._shape), dtype, "state")
            self._add_weight("running_var", np.ones(self._shape), dtype, "state")

    def _forward(self, x: Value) -> Value:
        self._check_float(x.dtype)
        self._check_reuse(x, self._channels(x), self._shape)
        return self._normalize(x) if self._tracks else self._with_batch_statistics(x)

    def _apply(self, x: Value, weight: Value, bias: Value, running_mean: Value, running_var: Value) -> Value:
        """Applies the layer with the weights and states of an imported model, in place of its own."""
        self._weights.update(weight=weight, bias=bias, running_mean=running_mean, running_var=running_var)
        self._shape = core.dims(weight)
        return self._normalize(x)

    def _normalize(self, x: Value) -> Value:
        y = _if_training(x, self._with_batch_statistics, self._with_running_statistics)
        if not x._graph.in_eval_mode:
            mark_update(y, [self._weights["running_mean"], self._weights["running_var"]])
        return y

    def _with_batch_statistics(self, x: Value) -> Value:
        # Primitive ops, because onnxruntime's training-mode BatchNormalization overwrites its inputs.
        others, wide = [0, *range(2, x.ndim)], widened(x)
        mean = wide.mean(others)
        centred = wide - per_channel(mean, x)
        var = (centred * centred).mean(others)
        if self._tracks:
            self._update_running_statistics(mean, var, lift(x._graph, reductions.count_along(x, others), wide.dtype))
        scale = (widened(self._weights["weight"]) if self._affine else 1) / (var + self._eps).sqrt()
        y = centred * per_channel(scale, x)
        return (y + per_channel(widened(self._weights["bias"]), x) if self._affine else y).astype(x.dtype)

    def _update_running_statistics(self, mean: Value, var: Value, count: Value) -> None:
        # One value says nothing about the variance, so it leaves the running one as it is.
        unbiased = where(count > 1, var * (count / (count - 1)), widened(self._weights["running_var"]))
        for name, batch in (("running_mean", mean), ("running_var", unbiased)):
            state = self._weights[name]
            old = widened(state)
            new = old + (stop_gradient(batch) - old) * self._momentum
            branches.assign(state._graph, state, new.astype(state.dtype))

    def _with_running_statistics(self, x: Value) -> Value:
        weights, dtype = self._weights, at_least_float32(x.dtype)
        scale = weights["weight"].astype(dtype) if self._affine else np.ones(self._shape, dtype)
        bias = weights["bias"].astype(dtype) if self._affine else np.zeros(self._shape, dtype)
        inputs = widened(x), scale, bias, weights["running_mean"].astype(dtype), weights["running_var"].astype(dtype)
        return op("BatchNormalization", *inputs, epsilon=self._eps).astype(x.dtype)
