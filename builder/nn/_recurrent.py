"""RNN, GRU and LSTM. Each stacked layer is one node of ONNX's op, which onnxruntime and other runtimes run fast."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar, Literal, SupportsIndex

from builder._ir.array import core
from builder._ir.array.core import op
from builder._ir.array.elementwise import where
from builder._ir.value import Operand, Value
from builder._util.arguments import check_fraction, check_int
from builder.nn._layer import BuiltIn
from builder.nn._regularizers import dropout
from builder.nn.init import Init


class _Recurrent(BuiltIn):
    _OP: ClassVar[str]
    _GATES: ClassVar[Sequence[int]]  # for each of ONNX's gates, its place among PyTorch's

    def __init__(
        self,
        hidden_size: SupportsIndex,
        *,
        batch_first: bool,
        num_layers: int = 1,
        bias: bool = True,
        dropout: float = 0.0,
        bidirectional: bool = False,
        weight_init: Init | None = None,
        bias_init: Init | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(name, weight_init, bias_init)
        self._hidden, self._num_layers = check_int("hidden_size", hidden_size), check_int("num_layers", num_layers)
        self._batch_first, self._has_bias = batch_first, bias
        self._dropout = check_fraction("dropout", dropout)
        self._suffixes = ["", "_reverse"] if bidirectional else [""]

    def _attrs(self) -> dict[str, Any]:
        return {}

    def _features(self, x: Value) -> list[int]:
        layout = "[batch, time, features]" if self._batch_first else "[time, batch, features]"
        self._check_rank(x, layout, 3)
        return self._fixed_sizes(x, [2], layout, 3)

    def _build(self, x: Value) -> None:
        self._shape, rows = self._features(x), len(self._GATES) * self._hidden
        for layer in range(self._num_layers):
            columns = len(self._suffixes) * self._hidden if layer else self._shape[0]
            weights = {"weight_ih": [rows, columns], "weight_hh": [rows, self._hidden]}
            biases = {"bias_ih": [rows], "bias_hh": [rows]} if self._has_bias else {}
            for suffix in self._suffixes:
                for stem, shape in (weights | biases).items():
                    self._add_uniform_weight(f"{stem}_l{layer}{suffix}", self._hidden**-0.5, shape, x.dtype)

    def _run(self, x: Value, starts: Sequence[Operand | None], lengths: Operand | None) -> list[Value]:
        """Returns the last layer's output at every step, followed by each final state (h, and c for an LSTM)."""
        self._build_once(x)
        self._check_reuse(x, self._features(x), self._shape)
        y, directions = x.swapaxes(0, 1) if self._batch_first else x, len(self._suffixes)
        steps, batch, _ = core.dims(y)
        counts = None if lengths is None else self._checked_argument("lengths", lengths, x, [batch])
        if counts is not None and counts.dtype.kind not in "iu":
            self._fail(f"got lengths of {counts._type}. Give integers")
        initials = [self._initial_states(start, x, batch) for start in starts]
        attrs = {"hidden_size": self._hidden, "direction": "bidirectional" if directions == 2 else "forward"}
        finals = []
        for layer in range(self._num_layers):
            inputs = [dropout(y, self._dropout) if layer else y, *self._onnx_weights(layer)]
            inputs += [
                None if counts is None else counts.astype("int32"),
                *(initial[layer] for initial in initials),
            ]
            y, *states = x._graph.emit(self._OP, inputs, attrs | self._attrs(), 1 + len(starts))
            y = y.squeeze(1) if directions == 1 else y.swapaxes(1, 2).reshape(steps, batch, directions * self._hidden)
            finals.append(
                [_final_state(*pair, counts) for pair in zip(states, (f[layer] for f in initials), strict=True)]
            )
        return [y.swapaxes(0, 1) if self._batch_first else y, *map(_concat, zip(*finals, strict=True))]

    def _initial_states(self, start: Operand | None, x: Value, batch: Any) -> Sequence[Value | None]:
        if start is None:
            return [None] * self._num_layers
        directions = len(self._suffixes)
        return _split(
            self._checked_argument("hx", start, x, [self._num_layers * directions, batch, self._hidden]),
            self._num_layers,
        )

    def _onnx_weights(self, layer: int) -> list[Value | None]:
        """Returns one layer's weights as the inputs W, R and B of ONNX's op."""

        def stacked(*stems: str) -> Value:
            directions = [[self._weights[f"{stem}_l{layer}{suffix}"] for stem in stems] for suffix in self._suffixes]
            return _concat(
                [_concat([gate for w in direction for gate in self._gates(w)]).unsqueeze(0) for direction in directions]
            )

        return [stacked("weight_ih"), stacked("weight_hh"), stacked("bias_ih", "bias_hh") if self._has_bias else None]

    def _gates(self, weight: Value) -> list[Value]:
        gates = _split(weight, len(self._GATES))
        return [gates[place] for place in self._GATES]


class _OneState(_Recurrent):
    def forward(self, x: Value, hx: Operand | None = None, *, lengths: Operand | None = None) -> tuple[Value, Value]:
        """Runs the layer over the sequences in `x`, and returns `output, h_n`.

        Args:
            x: The input, with three axes.
            hx: The initial state, `[num_layers * directions, batch, hidden_size]`. Zeros by default.
            lengths: The length of each sequence. After a sequence's last step, its output is zero and its
                state no longer changes.
        """
        output, h = self._run(x, [hx], lengths)
        return output, h


class RNN(_OneState):
    """An Elman network: `h = tanh(x @ weight_ih.T + bias_ih + h @ weight_hh.T + bias_hh)`.

    Args:
        hidden_size: The size of the hidden state.
        batch_first: Whether the input is `[batch, time, features]`, rather than `[time, batch, features]`.
        num_layers: The number of stacked layers.
        nonlinearity: The activation.
        bias: Whether there are biases.
        dropout: The probability of dropout between the stacked layers.
        bidirectional: Whether a second set of weights reads each sequence backwards.
        weight_init: An initializer of `nn.init` or a number, for each weight matrix, in place of PyTorch's default.
        bias_init: The same for the biases.
        name: The prefix of the weights' names. By default a numbered one.

    Example:
        >>> x = Builder().input("x", "float32", ["N", "T", 8])
        >>> output, h_n = nn.RNN(16, batch_first=True)(x)
        >>> output.shape, h_n.shape
        (('N', 'T', 16), (1, 'N', 16))
    """

    _OP, _GATES = "RNN", (0,)

    def __init__(
        self,
        hidden_size: SupportsIndex,
        *,
        batch_first: bool,
        num_layers: int = 1,
        nonlinearity: Literal["tanh", "relu"] = "tanh",
        bias: bool = True,
        dropout: float = 0.0,
        bidirectional: bool = False,
        weight_init: Init | None = None,
        bias_init: Init | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(
            hidden_size,
            batch_first=batch_first,
            num_layers=num_layers,
            bias=bias,
            dropout=dropout,
            bidirectional=bidirectional,
            weight_init=weight_init,
            bias_init=bias_init,
            name=name,
        )
        if nonlinearity not in ("tanh", "relu"):
            self._fail(f"has nonlinearity={nonlinearity!r}. Choose 'tanh' or 'relu'")
        self._activation = nonlinearity.capitalize()

    def _attrs(self) -> dict[str, Any]:
        return {"activations": [self._activation] * len(self._suffixes)}


class GRU(_OneState):
    """A gated recurrent unit. The rows of its weights are the reset, update and new gates.

    Args:
        hidden_size: The size of the hidden state.
        batch_first: Whether the input is `[batch, time, features]`, rather than `[time, batch, features]`.
        num_layers: The number of stacked layers.
        bias: Whether there are biases.
        dropout: The probability of dropout between the stacked layers.
        bidirectional: Whether a second set of weights reads each sequence backwards.
        weight_init: An initializer of `nn.init` or a number, for each weight matrix, in place of PyTorch's default.
        bias_init: The same for the biases.
        name: The prefix of the weights' names. By default a numbered one.

    Example:
        >>> x = Builder().input("x", "float32", ["N", "T", 8])
        >>> output, h_n = nn.GRU(16, batch_first=True)(x)
        >>> output.shape, h_n.shape
        (('N', 'T', 16), (1, 'N', 16))
    """

    _OP, _GATES = "GRU", (1, 0, 2)

    def _attrs(self) -> dict[str, Any]:
        return {"linear_before_reset": 1}


class LSTM(_Recurrent):
    """A long short-term memory. The rows of its weights are the input, forget, cell and output gates.

    Args:
        hidden_size: The size of the hidden state.
        batch_first: Whether the input is `[batch, time, features]`, rather than `[time, batch, features]`.
        num_layers: The number of stacked layers.
        bias: Whether there are biases.
        dropout: The probability of dropout between the stacked layers.
        bidirectional: Whether a second set of weights reads each sequence backwards.
        weight_init: An initializer of `nn.init` or a number, for each weight matrix, in place of PyTorch's default.
        bias_init: The same for the biases.
        name: The prefix of the weights' names. By default a numbered one.

    Example:
        >>> x = Builder().input("x", "float32", ["N", "T", 8])
        >>> output, (h_n, c_n) = nn.LSTM(16, batch_first=True)(x)
        >>> output.shape, h_n.shape
        (('N', 'T', 16), (1, 'N', 16))
    """

    _OP, _GATES = "LSTM", (0, 3, 1, 2)

    def forward(
        self, x: Value, hx: tuple[Operand, Operand] | None = None, *, lengths: Operand | None = None
    ) -> tuple[Value, tuple[Value, Value]]:
        """Runs the layer over the sequences in `x`, and returns `output, (h_n, c_n)`.

        Args:
            x: The input, with three axes.
            hx: The initial states `(h_0, c_0)`, each `[num_layers * directions, batch, hidden_size]`. Zeros by default.
            lengths: The length of each sequence. After a sequence's last step, its output is zero and its
                state no longer changes.
        """
        if hx is not None and not (isinstance(hx, tuple | list) and len(hx) == 2):
            self._fail("has two states. Give hx=(h_0, c_0)")
        output, h, c = self._run(x, hx or [None, None], lengths)
        return output, (h, c)


def _split(x: Value, count: int) -> Sequence[Value]:
    return x._graph.emit("Split", [x, [x.shape[0] // count] * count], {}, count) if count > 1 else [x]


def _final_state(final: Value, initial: Value | None, lengths: Value | None) -> Value:
    """Gives a sequence of length 0 its initial state as the final one, where ONNX's op gives zeros."""
    return final if initial is None or lengths is None else where(lengths.unsqueeze(1) == 0, initial, final)


def _concat(parts: Sequence[Value]) -> Value:
    return op("Concat", *parts, axis=0) if len(parts) > 1 else parts[0]
