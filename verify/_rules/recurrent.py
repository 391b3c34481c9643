"""RNN, GRU and LSTM, and ReverseSequence, which also takes sequences of several lengths."""

from verify._catalogue import error, warning
from verify._rules.common import (
    OpCheck,
    Shapes,
    check_choice,
    check_positive,
    check_rank,
    check_shape,
    described,
    read_shape,
    same_shape,
)
from verify._rules.settings import check_choices
from verify._site import Site
from verify._sizes import Size, unknown

_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
_ACTIVATION_COUNTS = {"RNN": 1, "GRU": 2, "LSTM": 3}
_ACTIVATIONS = [
    *("Relu", "Tanh", "Sigmoid", "Affine", "LeakyRelu", "ThresholdedRelu", "ScaledTanh", "HardSigmoid", "Elu"),
    *("Softsign", "Softplus"),
]

error("rnn.settings", _GATES, "`hidden_size` is positive, `clip` is not negative, and `layout` is 0 or 1.")
error("rnn.input", _GATES, "`X` has three axes.")
error("rnn.weights", _GATES, "`W`, `R`, `B` and `P` fit `hidden_size`, `direction` and the last axis of `X`.")
error("rnn.state", _GATES, "`initial_h` and `initial_c` fit `hidden_size`, `direction` and the batch.")
warning("rnn.runtime", _GATES, "`hidden_size` is given, `layout` is 0, and `clip` is not 0.")


def _recurrent(site: Site) -> Shapes:
    check_choices(site)
    _check_settings(site)
    direction, batch_first = site.attr("direction"), site.attr("layout")
    ways = 2 if direction == "bidirectional" else 1
    _check_activations(site, ways)
    axes = ("batch_size", "seq_length") if batch_first else ("seq_length", "batch_size")
    *leading, features = read_shape(site, "rnn.input", 0, *axes, "input_size")
    steps, batch = reversed(leading) if batch_first else leading
    hidden = site.attr("hidden_size") or (site.shape(2) or [unknown()])[-1]
    rows = _GATES[site.op] * hidden
    reason = f"{site.op} has hidden_size {hidden}, direction {direction!r} and {described(site, 0)}"
    weights = {1: (ways, rows, features), 2: (ways, rows, hidden), 3: (ways, 2 * rows), 7: (ways, 3 * hidden)}
    for index, shape in weights.items():
        check_shape(site, "rnn.weights", index, shape, reason)
    _check_lengths(site, 4, batch, steps)
    state = (batch, ways, hidden) if batch_first else (ways, batch, hidden)
    for index in (5, 6):
        check_shape(site, "rnn.state", index, state, reason)
    sequence = (batch, steps, ways, hidden) if batch_first else (steps, ways, batch, hidden)
    return [sequence, state, state][: site.outputs]


def _check_settings(site: Site) -> None:
    check_positive(site, "rnn.settings", "hidden_size")
    check_choice(site, "rnn.settings", "layout", [0, 1])
    if not site.attr("clip", 0) >= 0:
        site.fail("rnn.settings", f"clip is {site.attr('clip'):g}.", "Give a positive threshold, or leave clip out.")
    if site.attr("hidden_size") is None:
        site.warn("rnn.runtime", "onnxruntime needs hidden_size.", "Set it to the last size of R.")
    if site.attr("layout"):
        site.warn(
            "rnn.runtime", "onnxruntime refuses layout=1.", "Transpose X to [seq_length, batch_size, input_size]."
        )
    if site.attr("clip") == 0:
        site.warn("rnn.runtime", "clip is 0, which onnxruntime refuses.", "Leave clip out for no clipping.")


error(
    "rnn.activations", _GATES, "`activations` names functions of the spec: for each direction 1, 2 in GRU, 3 in LSTM."
)


def _check_activations(site: Site, ways: int) -> None:
    given, count = site.attrs.get("activations"), _ACTIVATION_COUNTS[site.op] * ways
    if given is None:
        return
    # RNN's own default lists two, whatever the direction.
    if len(given) != count and (site.op, len(given)) != ("RNN", 2):
        problem = f"activations has {len(given)} names, but direction {site.attr('direction')!r} needs {count}."
        site.fail("rnn.activations", problem, f"Give {_ACTIVATION_COUNTS[site.op]} for each direction.")
    # Exporters write the gates' functions in lower case too, which onnxruntime takes for GRU and LSTM.
    known = _ACTIVATIONS if site.op == "RNN" else _ACTIVATIONS + [name.lower() for name in _ACTIVATIONS]
    for name in given:
        if name not in known:
            site.fail("rnn.activations", f"activations holds {name!r:.40}.", f"Choose from: {', '.join(_ACTIVATIONS)}.")


error(
    "sequence.lengths",
    [*_GATES, "ReverseSequence"],
    "`sequence_lens` has a length for each sequence, from 0 to the size of the time axis.",
)


def _check_lengths(site: Site, index: int, batch: Size, steps: Size) -> None:
    check_shape(site, "sequence.lengths", index, [batch], f"{described(site, 0)} holds {batch} sequences")
    for length in site.numbers(index) or ():
        if length < 0 or (isinstance(steps, int) and length > steps):
            problem = f"sequence_lens holds {length}, but {described(site, 0)} has {steps} steps."
            site.fail("sequence.lengths", problem, f"Give lengths from 0 to {steps}.")


error(
    "sequence.axes",
    ["ReverseSequence"],
    "`batch_axis` and `time_axis` are the first two axes of `input`, in either order.",
    since=10,
)


def _reverse_sequence(site: Site) -> Shapes:
    batch, time = site.attr("batch_axis"), site.attr("time_axis")
    if {batch, time} != {0, 1}:
        site.fail("sequence.axes", f"batch_axis is {batch} and time_axis is {time}.", "Make one 0 and the other 1.")
    check_rank(site, "sequence.axes", 0, "[time, batch, ...] or [batch, time, ...]", 2)
    data = site.shape(0) or (unknown(), unknown())
    _check_lengths(site, 1, data[batch], data[time])
    return same_shape(site)


CHECKS: dict[str, OpCheck] = {**dict.fromkeys(_GATES, _recurrent), "ReverseSequence": _reverse_sequence}
