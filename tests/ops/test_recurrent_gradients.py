"""Gradients of RNN, GRU, LSTM and LinearAttention, against finite differences of the ops' own kernels."""

import numpy as np
import onnx
import pytest
from helpers import all_nodes, check_derivatives, declare, op_types, run_model, sample
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from onnx.reference import ReferenceEvaluator

from builder import Builder, FeedError, MissingGradientError, Trainer, convert, optim, vjp

pytestmark = pytest.mark.filterwarnings("ignore::verify.PortabilityWarning")

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
FUNCTIONS = {"RNN": 1, "GRU": 2, "LSTM": 3}
INPUTS = ["X", "W", "R", "B", "sequence_lens", "initial_h", "initial_c", "P"]
OUTPUTS = ["Y", "Y_h", "Y_c"]
# How many of alpha and beta each takes.
ACTIVATIONS = {"Tanh": 0, "Sigmoid": 0, "Softsign": 0, "Softplus": 0, "Relu": 0, "LeakyRelu": 1, "Elu": 1}
ACTIVATIONS |= {"ThresholdedRelu": 1, "Affine": 2, "ScaledTanh": 2, "HardSigmoid": 2}


def arrays_for(op, ways=1, steps=3, batch=2, features=2, hidden=2, seed=0):
    rows, state = GATES[op] * hidden, (ways, batch, hidden)
    shapes = {"X": (steps, batch, features), "W": (ways, rows, features), "R": (ways, rows, hidden)}
    shapes |= {"B": (ways, 2 * rows), "initial_h": state}
    shapes |= {"initial_c": state, "P": (ways, 3 * hidden)} if op == "LSTM" else {}
    rng = np.random.default_rng(seed)
    return {name: rng.uniform(-0.8, 0.8, shape).astype("float32") for name, shape in shapes.items()}


def model_of(op, feeds, attrs, opset=21, symbolic=False, inputs=INPUTS, outputs=None):
    b = Builder(opset=opset)
    values = dict(zip(feeds, declare(b, feeds, symbolic), strict=True))
    given = [values.get(name) for name in inputs[: max(map(inputs.index, feeds)) + 1]]
    if outputs is None:
        attrs, outputs = {"hidden_size": feeds["R"].shape[2], **attrs}, OUTPUTS[: 2 + (op == "LSTM")]
    return b.to_onnx(dict(zip(outputs, b.emit(op, given, attrs, len(outputs)), strict=True)))


def reference(model, feeds):
    evaluator = ReferenceEvaluator(model)
    return dict(zip(evaluator.output_names, evaluator.run(None, feeds), strict=True))


def gradients(model, feeds, of, run=run_model):
    """The gradients of every float input for drawn cotangents, and the function that they are those of."""
    wrt, rng = [name for name, array in feeds.items() if array.dtype.kind == "f"], np.random.default_rng(1)
    results = run(model, feeds)
    weights = {name: rng.uniform(-1, 1, results[name].shape).astype(results[name].dtype) for name in of}
    derived = vjp(model, wrt, of)
    assert "SequenceInsert" not in op_types(derived), "a tape of changing shapes takes quadratic time"
    derived = convert(derived, 21) if run is reference else derived
    found = run_model(derived, feeds | {f"grad_{name}": weight for name, weight in weights.items()})

    def total(moved):
        results = run(model, feeds | moved)
        return sum((results[name].astype("float64") * weight).sum() for name, weight in weights.items())

    return {name: found[f"grad_{name}"] for name in wrt}, total


def check_slopes(model, feeds, of, run=run_model):
    found, total = gradients(model, feeds, of, run)
    for name, gradient in found.items():
        assert (gradient.shape, gradient.dtype) == (feeds[name].shape, feeds[name].dtype)
        direction = sample(*gradient.shape, dtype="float32")
        slope = (gradient * direction).sum()
        # A kink within one step spoils that difference, so a smaller step gets its turn.
        differences = (
            (total({name: feeds[name] + step * direction}) - total({name: feeds[name] - step * direction})) / (2 * step)
            for step in (4e-3, 1e-3, 2e-4)
        )
        assert any(abs(slope - each) < 3e-3 * max(1, abs(each)) for each in differences), name


@st.composite
def recurrent_nodes(draw):
    op, direction = draw(st.sampled_from(list(GATES))), draw(st.sampled_from(["forward", "reverse", "bidirectional"]))
    ways, (steps, batch, features, hidden) = (
        1 + (direction == "bidirectional"),
        draw(st.tuples(*[st.integers(1, 3)] * 4)),
    )
    feeds = arrays_for(op, ways, steps, batch, features, hidden, draw(st.integers(0, 99)))
    feeds = {name: array for name, array in feeds.items() if name in "XWR" or draw(st.booleans())}
    if draw(st.booleans()):
        feeds["sequence_lens"] = np.int32([draw(st.integers(0, steps)) for _ in range(batch)])
    attrs = {"direction": direction}
    if op != "RNN":
        attrs["input_forget" if op == "LSTM" else "linear_before_reset"] = draw(st.integers(0, 1))
    if draw(st.booleans()):
        names = [draw(st.sampled_from(list(ACTIVATIONS))) for _ in range(FUNCTIONS[op] * ways)]
        names = attrs["activations"] = names[:1] * ways if op == "RNN" else names
        for kind, least in (("alpha", 1), ("beta", 2)):
            numbers = [0.3 + at / 9 + least / 7 for at, name in enumerate(names) if ACTIVATIONS[name] >= least]
            attrs[f"activation_{kind}"] = numbers or None
    if op != "LSTM" and draw(st.booleans()):
        attrs["clip"] = 0.6
    of = draw(st.lists(st.sampled_from(OUTPUTS[: 2 + (op == "LSTM")]), min_size=1, unique=True))
    return model_of(op, feeds, attrs, draw(st.sampled_from([7, 13, 14, 21, 22])), draw(st.booleans())), feeds, of


@pytest.mark.slow
@settings(max_examples=settings().max_examples // 2)
@given(recurrent_nodes())
def test_recurrent_gradients(case):
    check_slopes(*case)


@pytest.mark.slow
@settings(max_examples=settings().max_examples // 4)
@given(recurrent_nodes())
def test_a_step_has_the_loss_of_the_kernel_and_the_gradients_of_the_node(case):
    model, feeds, of = case
    expected, total = gradients(model, feeds, of)
    b, rng = Builder(), np.random.default_rng(1)
    inputs = dict(zip(feeds, declare(b, feeds, symbolic=True), strict=True))
    shifts = {name: b.param(f"shift_{name}", np.zeros_like(feeds[name])) for name in expected}
    shifted = {name: inputs[name] + shift.reshape(b.op.Shape(inputs[name])) for name, shift in shifts.items()}
    outputs, results = b.inline(model, inputs | shifted), run_model(model, feeds)
    loss = sum((outputs[name] * rng.uniform(-1, 1, results[name].shape).astype("float32")).sum() for name in of)
    trainer = Trainer(loss, optim.SGD(1e-30, momentum=0.5), threads=1)
    assert trainer.step(feeds) == pytest.approx(total({}), rel=1e-4, abs=1e-5)
    state = trainer.state()
    for name, gradient in expected.items():
        assert_allclose(state.get(f"optim.shift_{name}.momentum_buffer", 0), gradient, rtol=1e-4, atol=1e-5)


def test_a_step_does_not_broadcast_an_initial_state(b):
    feeds = arrays_for("LSTM") | {"initial_c": np.zeros((1, 1, 2), "float32")}
    x, w, r, bias, h, c, _ = declare(b, feeds, symbolic=True)
    y, *_ = b.emit("LSTM", [x * b.param("scale", np.float32(1)), w, r, bias, None, h, c], {"hidden_size": 2}, 3)
    with pytest.raises(FeedError, match="do not fit its input"):
        Trainer(y.sum(), optim.SGD(0.1)).step(feeds)


@pytest.mark.slow
@pytest.mark.parametrize("op", GATES)
@pytest.mark.parametrize("direction", ["reverse", "bidirectional"])
def test_every_input_at_once_with_ragged_and_empty_sequences(op, direction):
    feeds = arrays_for(op, 1 + (direction == "bidirectional"), batch=3) | {"sequence_lens": np.int32([2, 0, 3])}
    model = model_of(op, feeds, {"direction": direction}, symbolic=True)
    check_slopes(model, feeds, [output.name for output in model.graph.output])


@pytest.mark.parametrize("op", GATES)
def test_padding_reaches_no_gradient(op):
    feeds = arrays_for(op, 2) | {"sequence_lens": np.int32([1, 3])}
    model = model_of(op, feeds, {"direction": "bidirectional"})
    clean, _ = gradients(model, feeds, ["Y", "Y_h"])
    feeds["X"][1:, 0] = np.nan
    for name, gradient in gradients(model, feeds, ["Y", "Y_h"])[0].items():
        assert_array_equal(gradient, clean[name])
    assert not clean["X"][1:, 0].any()


def test_no_steps_give_zero_gradients():
    feeds = arrays_for("RNN", steps=0)
    found, _ = gradients(model_of("RNN", feeds, {}, symbolic=True), feeds, ["Y", "Y_h"])
    for name, gradient in found.items():
        assert_array_equal(gradient, np.zeros_like(feeds[name]), strict=True)


@pytest.mark.parametrize("op", GATES)
def test_batch_first_layout(op):
    feeds = arrays_for(op, 2, steps=4, batch=3)
    feeds |= {name: feeds[name].swapaxes(0, 1).copy() for name in ("X", "initial_h", "initial_c") if name in feeds}
    model = model_of(op, feeds, {"layout": 1, "direction": "bidirectional"})
    older, expected = convert(model, 13), reference(model, feeds)
    assert op in op_types(older)
    for name, array in run_model(older, feeds).items():
        assert_allclose(array, expected[name], atol=1e-6, strict=True)
    cotangent = {"grad_Y": sample(*expected["Y"].shape, dtype="float32")}
    direct, through = convert(vjp(model, list(feeds), "Y"), 13), vjp(older, list(feeds), "Y")
    expected = run_model(through, feeds | cotangent)
    for name, array in run_model(direct, feeds | cotangent).items():
        assert_allclose(array, expected[name], atol=1e-6, strict=True)


def test_a_clipped_lstm_fails_only_where_the_spec_and_onnxruntime_differ():
    feeds = arrays_for("LSTM", steps=2) | {"sequence_lens": np.int32([1, 2])}
    feeds["initial_c"] /= 4
    model = model_of("LSTM", feeds, {"clip": 0.6})
    assert not np.allclose(run_model(model, feeds)["Y"], run_model(model_of("LSTM", feeds, {}), feeds)["Y"])
    check_slopes(model, feeds, ["Y", "Y_c"])
    imported = Builder.from_onnx(model)
    with pytest.raises(FeedError, match=r"cell state of this LSTM exceeds clip=0\.6"):
        imported.run(imported.grad(imported.outputs["Y"], imported.inputs["W"]), feeds | {"initial_c": [[[9, 9]] * 2]})


@pytest.mark.parametrize("name", ["LeakyRelu", "HardSigmoid", "Elu"])
def test_default_alphas_and_betas(name):
    feeds = arrays_for("GRU")
    check_slopes(model_of("GRU", feeds, {"activations": ["Sigmoid", name]}), feeds, ["Y"])


@pytest.mark.parametrize(
    ("op", "attrs"),
    [
        ("RNN", {"activations": ["LeakyRelu"] * 2}),
        ("RNN", {"activations": ["Tanh", "Elu"], "activation_alpha": [0.5, 0.7]}),
        ("GRU", {"activations": ["Sigmoid", "ThresholdedRelu"] * 2, "activation_alpha": [0.5]}),
        ("LSTM", {"activations": ["Sigmoid", "Affine", "Tanh"] * 2}),
    ],
)
def test_numbers_that_are_missing_or_misread_are_refused(op, attrs):
    model = model_of(op, arrays_for(op, 2), {"direction": "bidirectional", **attrs})
    with pytest.raises(MissingGradientError, match="activation_alpha"):
        vjp(model, "X", "Y")


@pytest.mark.parametrize("op", GATES)
def test_second_derivatives(b, op):
    feeds = arrays_for(op, steps=2, batch=1, features=1, hidden=1)
    x, w, r, bias, *_ = declare(b, feeds)
    y, _ = b.emit(op, [x, w, r, bias], {"hidden_size": 1}, 2)
    check_derivatives(b, y, [x], feeds)


def test_unknown_ranks_and_float16():
    feeds = arrays_for("GRU")
    expected, _ = gradients(model_of("GRU", feeds, {}), feeds, ["Y"])
    halves = {name: array.astype("float16") for name, array in feeds.items()}
    b = Builder()
    x, w, r, bias, h = (b.input(name, "float16", None) for name in feeds)
    y, _ = b.emit("GRU", [x, w, r, bias, None, h], {"hidden_size": 2}, 2)
    cotangent = np.random.default_rng(1).uniform(-1, 1, (3, 1, 2, 2)).astype("float16")
    for name, gradient in zip(feeds, b.run(b.grad(y, [x, w, r, bias, h], cotangent), halves), strict=True):
        assert_allclose(gradient, expected[name].astype("float16"), atol=5e-3, strict=True)


def test_float64_stays_float64():
    feeds = {name: array.astype("float64") for name, array in arrays_for("LSTM").items()}
    derived = vjp(model_of("LSTM", feeds, {}), list(feeds), "Y")
    casts = [node.attribute[0].i for node in all_nodes(derived.graph) if node.op_type == "Cast"]
    assert onnx.TensorProto.FLOAT not in casts
    assert {output.type.tensor_type.elem_type for output in derived.graph.output} == {onnx.TensorProto.DOUBLE}


@pytest.mark.parametrize(
    ("rule", "heads", "shapes", "symbolic"),
    [
        ("linear", (4, 2, 0), {}, True),
        ("gated", (2, 1, 0), {"decay": 1, "past_state": None}, False),
        ("gated", (2, 2, 0), {"decay": 6}, True),
        ("delta", (2, 2, 4), {"beta": 1}, False),
        ("gated_delta", (2, 2, 4), {"decay": 4, "beta": 4, "past_state": None}, True),
        ("gated_delta", (4, 2, 0), {"decay": 6, "beta": 1, "past_state": None}, True),
    ],
)
def test_linear_attention(rule, heads, shapes, symbolic):
    queries, keys, values = heads
    widths = {"query": 3 * queries, "key": 3 * keys, "value": 2 * (values or keys), **shapes}
    feeds = {
        name: sample(*((2, 3, width) if width else (2, values or keys, 3, 2)), dtype="float32", seed=len(name))
        for name, width in widths.items()
    }
    attrs = {"update_rule": rule, "q_num_heads": queries, "kv_num_heads": keys, "v_num_heads": values or None}
    attrs["scale"] = None if symbolic else 0.7
    inputs = ["query", "key", "value", "past_state", "decay", "beta"]
    outputs = ["output", "present_state", "states"][: 3 if values else 2]
    model = model_of("LinearAttention", feeds, attrs, 29 if values else 27, symbolic, inputs, outputs)
    expected = reference(model, feeds)
    for name, array in run_model(convert(model, 21), feeds).items():
        assert_allclose(array, expected[name], atol=1e-5, strict=True)
    check_slopes(model, feeds, outputs, reference)
