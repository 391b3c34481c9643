"""The elementwise functions for which onnxruntime has no float64 kernel."""

import math

import numpy as np
from helpers import check_derivatives, op_types, run_model, sample
from numpy.testing import assert_allclose

from builder import Builder, Trainer, optim

erf, erfc = np.vectorize(math.erf), np.vectorize(math.erfc)
SELU = float(np.float32(1.6732632423543772)), float(np.float32(1.0507009873554805))
FUNCTIONS = {
    "x.erf()": erf,
    "x.gelu()": lambda x: x * erfc(-x / math.sqrt(2)) / 2,
    "x.softplus()": lambda x: np.logaddexp(x, 0),
    "x.log_sigmoid()": lambda x: -np.logaddexp(-x, 0),
    "x.elu()": lambda x: np.where(x > 0, x, np.expm1(x)),
    "x.elu(0.3)": lambda x: np.where(x > 0, x, 0.3 * np.expm1(x)),
    "x.leaky_relu()": lambda x: np.where(x > 0, x, 0.01 * x),
    "op.LeakyRelu(x, alpha=0.25)": lambda x: np.where(x > 0, x, x / 4),
    "op.PRelu(x, 0.1)": lambda x: np.where(x > 0, x, x * 0.1),
    "op.Selu(x)": lambda x: SELU[1] * np.where(x > 0, x, SELU[0] * np.expm1(x)),
    "op.Softsign(x)": lambda x: x / (1 + abs(x)),
    "op.Mish(x)": lambda x: x * np.tanh(np.logaddexp(x, 0)),
    "op.HardSwish(x)": lambda x: x * np.clip(x + 3, 0, 6) / 6,
    "op.HardSigmoid(x, alpha=0.25)": lambda x: np.clip(x / 4 + 0.5, 0, 1),
    "op.ThresholdedRelu(x, alpha=0.5)": lambda x: np.where(x > 0.5, x, 0),
    "op.Mean(x, x * 2)": lambda x: x * 1.5,
}


def built(b):
    x = b.input("x", "float64", ["N"])
    return x, {call: eval(call, {"x": x, "op": b.op}) for call in FUNCTIONS}


def test_they_have_the_accuracy_of_float64_in_a_run_and_in_an_export(b):
    sizes = np.concatenate([np.linspace(0, 7, 701), np.geomspace(1e-300, 1e300, 601), [np.inf, np.nan]])
    data, (_, ys) = np.concatenate([sizes, -sizes]), built(b)
    for found in (b.run(ys, {"x": data}), run_model(b.to_onnx(ys), {"x": data})):
        for call, formula in FUNCTIONS.items():
            with np.errstate(all="ignore"):
                assert_allclose(found[call], formula(data), rtol=3e-14 if "gelu" in call else 2e-15, err_msg=call)


def test_their_gradients_pass_a_check_in_float64(b):
    x, ys = built(b)
    check_derivatives(b, sum(ys.values()) + x.gelu("tanh"), [x], {"x": sample(5) * 4})


def test_a_float64_model_trains(b):
    w = b.param("w", np.float64([1.0]))
    Trainer(w.gelu().sum(), optim.SGD(1.0)).step({})
    assert_allclose(b.run(w), 1 - erfc(-(0.5**0.5)) / 2 - math.exp(-0.5) / math.sqrt(math.tau), rtol=1e-13)


def test_an_imported_node_runs_and_is_exported_as_it_came(b):
    model = b.to_onnx({"y": b.input("x", "float32", [1]).erf()})
    model.graph.input[0].type.tensor_type.elem_type = model.graph.output[0].type.tensor_type.elem_type = 11
    imported = Builder.from_onnx(model)
    assert_allclose(imported.run(imported.outputs["y"], {"x": [1.0]}), math.erf(1), rtol=1e-15)
    assert op_types(imported.to_onnx(imported.outputs)) == ["Erf"]
