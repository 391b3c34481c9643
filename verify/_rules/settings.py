"""Settings that many ops have: a choice among strings, a flag, a dtype, a list of numbers."""

from collections.abc import Iterable
from typing import Any

from onnx import TensorProto

from verify._catalogue import error, warning
from verify._rules.common import OpCheck, Shapes, read_vector
from verify._schemas import NEWEST_OPSET
from verify._site import Site
from verify._sizes import Shape, unknown


def _choices(*always: str, **opsets: range) -> dict[str, range]:
    return {**dict.fromkeys(always, _since(1)), **opsets}


def _since(opset: int) -> range:
    return range(opset, NEWEST_OPSET + 1)


_REDUCTION = {"reduction": _choices("none", "sum", "mean")}
_SCATTER = {"reduction": _choices("none", "add", "mul", max=_since(18), min=_since(18), mean=_since(29))}
_DIRECTION = {"direction": _choices("forward", "reverse", "bidirectional")}

# For each string attribute, its values and the opsets that have them.
_CHOICES: dict[str, dict[str, dict[str, range]]] = {
    "BitShift": {"direction": _choices("LEFT", "RIGHT")},
    **{op: {"round_mode": _choices("up", "down", "nearest")} for op in ("Cast", "CastLike")},
    "CausalConvWithState": {"activation": _choices("none", "silu", "swish")},
    **{op: {"mode": _choices("DCR", "CRD")} for op in ("DepthToSpace", "SpaceToDepth")},
    **{op: {"approximate": _choices("none", "tanh")} for op in ("Gelu", "GeGLU")},
    "GridSample": {
        "mode": _choices("nearest", bilinear=range(16, 20), bicubic=range(16, 20), linear=_since(20), cubic=_since(20)),
        "padding_mode": _choices("zeros", "border", "reflection"),
    },
    "ImageDecoder": {"pixel_format": _choices("RGB", "BGR", "Grayscale")},
    "LinearAttention": {"update_rule": _choices("linear", "gated", "delta", "gated_delta")},
    **dict.fromkeys(["NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"], _REDUCTION),
    "Resize": {
        "mode": _choices("nearest", "linear", cubic=_since(11)),
        "nearest_mode": _choices("round_prefer_floor", "round_prefer_ceil", "floor", "ceil"),
        "keep_aspect_ratio_policy": _choices("stretch", "not_larger", "not_smaller"),
        "coordinate_transformation_mode": _choices(
            *("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric", "tf_crop_and_resize"),
            tf_half_pixel_for_nn=range(11, 13),
            half_pixel_symmetric=_since(19),
        ),
    },
    **dict.fromkeys(["RNN", "GRU", "LSTM"], _DIRECTION),
    "RoiAlign": {
        "mode": _choices("avg", "max"),
        "coordinate_transformation_mode": _choices("half_pixel", "output_half_pixel"),
    },
    **dict.fromkeys(["ScatterElements", "ScatterND"], _SCATTER),
    "StringNormalizer": {"case_change_action": _choices("NONE", "LOWER", "UPPER")},
    "TensorScatter": {"mode": _choices("linear", "circular")},
    "TfIdfVectorizer": {"mode": _choices("TF", "IDF", "TFIDF")},
    "Upsample": {"mode": _choices("nearest", bilinear=range(1, 7), linear=range(7, 10))},
}

error("attribute.choice", _CHOICES, "A string attribute has one of the values that its opset defines.")


def check_choices(site: Site) -> None:
    for name, choices in _CHOICES.get(site.op, {}).items():
        value = site.attrs.get(name)
        if value is None or site.opset in choices.get(value, ()):
            continue
        fix = f"Choose one of: {', '.join(repr(known) for known, opsets in choices.items() if site.opset in opsets)}"
        if opsets := choices.get(value):
            span = f"opset {opsets[0]} or later" if NEWEST_OPSET in opsets else f"opsets {opsets[0]} to {opsets[-1]}"
            site.fail("attribute.choice", f"Opset {site.opset} has no {name} {value!r}.", f"{fix}. Or use {span}.")
        site.fail("attribute.choice", f"{name} is {value!r:.60}.", f"{fix}.")


REDUCTIONS = [
    f"Reduce{name}" for name in ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare")
]

FLAGGED = [*REDUCTIONS, "ArgMax", "ArgMin", "CumProd", "CumSum", "Reshape", "TopK"]

warning("attribute.flag", FLAGGED, "A flag is 0 or 1. Implementations read other values differently.")


def check_flags(site: Site, *names: str) -> bool:
    """Whether every implementation reads these flags alike."""
    odd = [name for name in names if site.attrs.get(name, 0) not in (0, 1)]
    for name in odd:
        problem = f"{name} is {site.attrs[name]}, which implementations read differently, or refuse."
        site.warn("attribute.flag", problem, f"Set {name} to 0 or 1.")
    return not odd


_DTYPES = {
    **dict.fromkeys(["Cast", "BitCast"], "to"),
    **dict.fromkeys(["Bernoulli", "EyeLike", "Multinomial", "SequenceEmpty"], "dtype"),
    **dict.fromkeys(["RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"], "dtype"),
    **dict.fromkeys(["BlackmanWindow", "HammingWindow", "HannWindow", "MelWeightMatrix"], "output_datatype"),
    **dict.fromkeys(["GroupNormalization", "LayerNormalization", "RMSNormalization"], "stash_type"),
    "Attention": "softmax_precision",
}

error("attribute.dtype", _DTYPES, "An attribute that names a dtype holds a number of `TensorProto.DataType`.")


def check_dtype_attribute(site: Site) -> None:
    name = _DTYPES.get(site.op, "")
    value = site.attrs.get(name)
    if isinstance(value, int) and (value == TensorProto.UNDEFINED or value not in TensorProto.DataType.values()):
        fix = "Use a constant of onnx.TensorProto, such as FLOAT (1) or INT64 (7)."
        site.fail("attribute.dtype", f"{name} is {value}, which is the number of no dtype.", fix)


error(
    "shape.vector",
    [
        *("AffineGrid", "ConstantOfShape", "Expand", *REDUCTIONS, "Reshape", "Resize", "Slice", "Split", "Squeeze"),
        *("Tile", "Unsqueeze", "Upsample"),
    ],
    "An input that lists sizes, scales, bounds or axes has one axis.",
)
error(
    "shape.negative",
    ["AffineGrid", "ConstantOfShape", "Expand", "RandomNormal", "RandomUniform", "Resize", "Split", "Tile"],
    "A size or a number of copies is not negative.",
)


def read_list(site: Site, name: str, index: int) -> tuple[Any, ...] | None:
    """A list that is the attribute `name` in older versions and an input in newer ones, as `read_vector` gives it."""
    return read_vector(site, "shape.vector", index) if site.input(index) else site.attr(name)


def is_given(site: Site, name: str, index: int) -> bool:
    return name in site.attrs or site.input(index) is not None


def as_sizes(site: Site, name: str, sizes: Iterable[Any] | None) -> Shape | None:
    if sizes is None:
        return None
    if any(isinstance(size, int) and size < 0 for size in sizes):
        site.fail("shape.negative", f"{name} is {list(sizes)}.", "Give sizes of 0 or more.")
    return tuple(unknown() if size is None else size for size in sizes)


def read_sizes(site: Site, index: int) -> Shape | None:
    return as_sizes(site, site.name(index), read_vector(site, "shape.vector", index))


def _settings_only(site: Site) -> Shapes:
    check_choices(site)
    check_dtype_attribute(site)
    return None


CHECKS: dict[str, OpCheck] = dict.fromkeys(
    [
        *("BitCast", "BlackmanWindow", "CausalConvWithState", "HammingWindow", "HannWindow", "ImageDecoder"),
        *("LinearAttention", "MelWeightMatrix", "SequenceEmpty"),
    ],
    _settings_only,
)
