"""The ops of ai.onnx.ml."""

from functools import partial

import numpy as np
import onnx
import pytest
from contrib_nodes import check_node, normal, softmax

from builder import Builder

check = partial(check_node, domain="ai.onnx.ml", symbols={5: "N"})
X, W, C = normal(5, 4), normal(3, 4), normal(3)
TRANSFORMS = {"NONE": lambda s: s, "LOGISTIC": lambda s: 1 / (1 + np.exp(-s)), "SOFTMAX": softmax}


@pytest.mark.parametrize(("dtype", "count"), [("float32", 4), ("float64", 1), ("int64", 4)])
def test_scaler(dtype, count):
    offset, scale = W[:2, :count]
    attrs = {"offset": offset.tolist(), "scale": scale.tolist()}
    check("Scaler", lambda x: (x - offset) * scale, [(X * 3).astype(dtype)], attrs, gradient=dtype != "int64")


@pytest.mark.parametrize("norm", ["MAX", "L1", "L2"])
def test_normalizer_leaves_a_row_of_zeros(norm):
    def define(x):
        size = x.max(-1) if norm == "MAX" else np.linalg.norm(x, int(norm[1]), axis=-1)
        return x / np.where(size == 0, 1, size)[..., None]

    check("Normalizer", define, [X[0]], {"norm": norm})
    check("Normalizer", define, [np.float32([[0, 0], [-1, -2], [3, -4]])], {"norm": norm}, gradient=False)


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_linear_regressor(transform):
    attrs = {"coefficients": W.ravel().tolist(), "intercepts": C.tolist(), "targets": 3, "post_transform": transform}
    check("LinearRegressor", lambda x: TRANSFORMS[transform](x @ W.T + C), [X], attrs)


def test_linear_regressor_takes_a_vector_for_one_row():
    check("LinearRegressor", lambda x: x[None] @ W[:1].T, [X[0]], {"coefficients": W[0].tolist()})


def test_softmax_zero_skips_a_score_of_zero():
    attrs = {"coefficients": [1.0, 0.0, 2.0], "targets": 3, "post_transform": "SOFTMAX_ZERO"}
    check("LinearRegressor", lambda x: np.insert(softmax(x * [1, 2]), 1, 0, axis=1), [X[:, :1].copy()], attrs)


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("labels", [np.array([7, 3, 5]), np.array(["ant", "bee", "cat"], object)], ids=["int", "str"])
def test_linear_classifier(labels, transform):
    attrs = {"coefficients": W.ravel().tolist(), "intercepts": C.tolist(), "post_transform": transform}
    attrs[f"classlabels_{'ints' if labels.dtype == int else 'strings'}"] = labels.tolist()
    check(
        "LinearClassifier", lambda x: (labels[(x @ W.T + C).argmax(1)], TRANSFORMS[transform](x @ W.T + C)), [X], attrs
    )


@pytest.mark.parametrize("transform", ["NONE", "LOGISTIC"])
def test_a_classifier_with_one_score_gives_two(transform):
    def define(x):
        second = TRANSFORMS[transform](score := x @ W[0] + 0.5)
        return np.where(score > 0, 9, 4), np.stack([1 - second, second], 1)

    attrs = {
        "coefficients": W[0].tolist(),
        "intercepts": [0.5],
        "classlabels_ints": [4, 9],
        "post_transform": transform,
    }
    check("LinearClassifier", define, [X], attrs)


def test_other_ops_get_their_types_from_onnx():
    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 17, "ai.onnx.ml": 3]>
        g (int64[N] x) => (float[N,3] y) {
            k = ai.onnx.ml.LabelEncoder<keys_int64s = [5, 6], values_int64s = [1, 2]>(x)
            h = ai.onnx.ml.OneHotEncoder<cats_int64s = [0, 1, 2]>(k)
            y = Neg(h) }""")
    b = Builder.from_onnx(model)
    assert [(b.values[name].dtype, b.values[name].shape) for name in "kh"] == [("int64", ("N",)), ("float32", ("N", 3))]
    assert b.run(b.outputs["y"].sum(0), {"x": [5, 6, 6]}).tolist() == [0, -1, -2]
