"""Exports of the spatial ops to other opsets keep their values, or are refused."""

import numpy as np
import pytest
from helpers import op_types, run_model, sample
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from onnx.reference import ReferenceEvaluator
from spatial_nodes import CASES, Case, floats

from builder import ConversionError

ALWAYS = {
    "Upsample": [10, 11, 13, 21],
    "GridSample": [11, 13, 20],
    "AffineGrid": [11, 19],
    "RoiAlign": [11, 16],
    "DeformConv": [11, 18],
    "Col2Im": [11, 17],
    "DepthToSpace": [10, 13],
    "CenterCropPad": [11, 17],
    "CausalConvWithState": [11, 21],
}
WHERE_EXACT = {
    "Resize": [9, 10, 11, 13, 18, 21],
    "Upsample": [7, 9],
    "ConvTranspose": [10],
    "MaxPool": [9, 21],
    "AveragePool": [9, 18, 21],
    "LpPool": [11, 21],
}


def check_export(case, opset, symbolic=False, fed_settings=False, expected=None):
    b, _, ys = case.build(symbolic, fed_settings)
    expected = expected or case.expected()
    model = b.to_onnx({f"y{i}": y.ravel() for i, y in enumerate(ys)}, opset=opset)
    for found, array in zip(run_model(model, case.feeds).values(), expected, strict=True):
        assert_allclose(found, array.ravel(), atol=1e-5, strict=True, err_msg=f"opset {opset}")
    return model


@pytest.mark.parametrize("op", ALWAYS)
@settings(max_examples=settings().max_examples // 5)
@given(data=st.data(), symbolic=st.booleans(), fed_settings=st.booleans())
def test_these_always_convert(op, data, symbolic, fed_settings):
    check_export(data.draw(CASES[op]), data.draw(st.sampled_from(ALWAYS[op])), symbolic, fed_settings)


@pytest.mark.slow
@pytest.mark.parametrize("op", WHERE_EXACT)
@settings(max_examples=settings().max_examples // 2)
@given(data=st.data(), symbolic=st.booleans(), fed_settings=st.booleans())
def test_these_convert_exactly_or_name_the_opset_to_use(op, data, symbolic, fed_settings):
    case, refusals = data.draw(CASES[op]), []
    for opset in WHERE_EXACT[op]:
        try:
            check_export(case, opset, symbolic, fed_settings)
        except ConversionError as error:
            refusals.append(str(error))
    assert all("opset that works" in refusal for refusal in refusals)


@pytest.mark.parametrize("fed_settings", [False, True])
def test_resize_10_rounds_up_only_where_it_shrinks(fed_settings):
    x = np.arange(8, dtype=np.float32).reshape(2, 4)
    case = Case("Resize", 10, {"x": x, "scales": np.float32([1.5, 0.6])}, {})
    check_export(case, 19, fed_settings=fed_settings, expected=[np.float32([[0, 2], [0, 2], [4, 6]])])


@pytest.mark.parametrize("scales", [[1.15, 0.6], [1.15, 1]])
def test_resize_10_with_a_scale_that_keeps_the_size(scales):
    check_export(Case("Resize", 10, {"x": floats(3, 4), "scales": np.float32(scales)}, {}), 19, fed_settings=True)


@pytest.mark.parametrize(("opset", "op"), [(7, "Upsample"), (9, "Upsample"), (10, "Resize"), (11, "Resize")])
def test_a_plain_upsampling_reaches_every_opset(opset, op):
    inputs = {"x": floats(1, 2, 2, 3), "roi": None, "scales": None, "sizes": np.array([4, 9])}
    assert op in op_types(check_export(Case("Resize", 19, inputs, {"axes": [2, 3]}), opset))


@pytest.mark.parametrize(
    ("attrs", "opset"),
    [
        ({"mode": "linear", "antialias": 1}, 17),
        ({"keep_aspect_ratio_policy": "not_larger"}, 17),
        ({"coordinate_transformation_mode": "half_pixel_symmetric"}, 18),
        ({"mode": "linear"}, 10),
    ],
)
def test_a_resize_with_no_older_form_is_refused(attrs, opset):
    case = Case("Resize", 19, {"x": floats(4, 5), "roi": None, "scales": None, "sizes": np.array([3, 3])}, attrs)
    with pytest.raises(ConversionError, match=f"opset that works is {opset + 1}"):
        check_export(case, opset)


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize(
    ("op", "attrs"), [("MaxPool", {}), ("LpPool", {}), ("AveragePool", {}), ("AveragePool", {"count_include_pad": 1})]
)
def test_a_dropped_last_window_stays_dropped(op, attrs, symbolic):
    window = {"kernel_shape": [2, 3], "strides": [2, 2], "pads": [1, 1, 1, 1], "ceil_mode": 1}
    check_export(Case(op, 22, {"x": floats(1, 2, 5, 6)}, window | attrs), 9, symbolic)


@pytest.mark.parametrize(("op", "opset"), [("AveragePool", 18), ("LpPool", 17)])
def test_a_dilated_pool_becomes_a_convolution(op, opset):
    case = Case(op, 19, {"x": floats(2, 2, 7)}, {"kernel_shape": [2], "dilations": [3], "pads": [1, 0]})
    assert "Conv" in op_types(check_export(case, opset))


@pytest.mark.parametrize("mode", ["bilinear", "bicubic", "nearest"])
def test_grid_sample_modes_are_spelled_for_the_opset(mode):
    inputs = {"x": floats(1, 2, 3, 3), "xgrid": floats(1, 2, 2, 2)}
    assert "GridSample" in op_types(check_export(Case("GridSample", 16, inputs, {"mode": mode}), 20))
    assert "GridSample" in op_types(check_export(Case("GridSample", 20, inputs, {"mode": mode.removeprefix("bi")}), 16))


@pytest.mark.parametrize(
    "case",
    [
        Case("GridSample", 20, {"x": sample(2, 2, 4), "xgrid": sample(2, 5, 1) * 2}, {"padding_mode": "reflection"}),
        Case("GridSample", 20, {"x": sample(1, 1, 2, 3, 2), "xgrid": sample(1, 1, 2, 1, 3)}, {"mode": "cubic"}),
        Case("CausalConvWithState", 29, {"x": floats(1, 2, 3), "xw": floats(2, 1, 3)}, {"dilation": 2}, 2),
    ],
    ids=lambda case: case.op,
)
def test_nodes_that_onnxruntime_lacks_match_the_reference(case):
    check_export(case, 18, expected=ReferenceEvaluator(case.bare()).run(None, case.feeds))
