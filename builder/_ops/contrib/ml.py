"""The scalers and linear models of ai.onnx.ml, as scikit-learn's converter writes them. They give float32."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from builder._ir.array import core
from builder._ir.array.core import op
from builder._ir.array.elementwise import where
from builder._ir.value import Value
from builder._ops.contrib.registry import contrib
from builder._ops.versions import Unsupported, known_rank
from verify._exports import FLOAT32, INT64

_ml = partial(contrib, domain="ai.onnx.ml")
_COUNTS_AS_ZERO = 1e-7  # for SOFTMAX_ZERO


@_ml("Scaler")
def scaler(x: Value, *, offset: Sequence[float], scale: Sequence[float]) -> Value:
    if len(scale) > 1 and known_rank(x) > 2:
        raise Unsupported("Runtimes disagree on which axis of a tensor holds the features. Give it a matrix.")
    x = x if x.dtype == np.float64 else x.astype(FLOAT32)
    shift, factor = (np.array(numbers, x.dtype).squeeze() for numbers in (offset, scale))
    return ((x - shift) * factor).astype(FLOAT32)


@_ml("Normalizer")
def normalizer(x: Value, *, norm: str = "MAX") -> Value:
    reduction = {"MAX": "ReduceMax", "L1": "ReduceL1", "L2": "ReduceL2"}.get(norm)
    if reduction is None:
        raise Unsupported(f"Its norm {norm!r:.80} is not supported.")
    x = x.astype(FLOAT32)
    size = op(reduction, x, [-1], keepdims=1)
    return x / where(size == 0, 1, size)


@_ml("LinearRegressor")
def linear_regressor(
    x: Value,
    *,
    coefficients: Sequence[float],
    intercepts: Sequence[float] = (),
    targets: int = 1,
    post_transform: str = "NONE",
) -> Value:
    if targets == 1 and post_transform != "NONE":
        raise Unsupported("Runtimes disagree on the post_transform of a single target.")
    return _transformed(_scores(x, coefficients, intercepts, targets), post_transform)


@_ml("LinearClassifier")
def linear_classifier(
    x: Value,
    *,
    coefficients: Sequence[float],
    intercepts: Sequence[float],
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    multi_class: int = 0,  # it only records how the model was fitted
    post_transform: str = "NONE",
) -> Sequence[Value]:
    labels = np.array(classlabels_strings, object) if classlabels_strings else np.array(classlabels_ints, INT64)
    scores = _scores(x, coefficients, intercepts, len(intercepts))
    if len(labels) != max(len(intercepts), 2):
        raise Unsupported(f"It has {len(labels)} labels for {len(intercepts)} scores.")
    if len(intercepts) > 1:
        return op("Gather", labels, scores.argmax(1)), _transformed(scores, post_transform)
    if post_transform not in ("NONE", "LOGISTIC"):
        raise Unsupported("Runtimes disagree on the post_transform of a single score.")
    both = op("Concat", 1 - scores if post_transform == "NONE" else -scores, scores, axis=1)
    return op("Gather", labels, (scores.squeeze(1) > 0).astype(INT64)), _transformed(both, post_transform)


def _scores(x: Value, coefficients: Sequence[float], intercepts: Sequence[float], count: int) -> Value:
    if count < 1 or len(coefficients) % count or len(intercepts) not in (0, count):
        raise Unsupported(f"Its coefficients and intercepts do not fit {count} scores.")
    graph, rows = x._graph, x.unsqueeze(0) if known_rank(x) == 1 else x
    weight = graph.constant(np.array(coefficients, FLOAT32).reshape(count, -1), "coefficients")
    bias = graph.constant(np.array(intercepts or [0] * count, FLOAT32), "intercepts")
    return op("Gemm", rows.astype(FLOAT32), weight, bias, transB=1)


def _transformed(scores: Value, transform: str) -> Value:
    match transform:
        case "NONE":
            return scores
        case "LOGISTIC":
            return scores.sigmoid()
        case "SOFTMAX":
            return scores.softmax()
        case "SOFTMAX_ZERO":
            powers = (scores - core.stop_gradient(scores.max(1, keepdims=True))).exp()
            powers = where(abs(scores) > _COUNTS_AS_ZERO, powers, 0)
            return powers / powers.sum(1, keepdims=True)
    raise Unsupported(f"Its post_transform {transform!r:.80} is not supported.")
