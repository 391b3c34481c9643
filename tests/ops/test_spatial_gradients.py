"""Gradients of the ops that resize, sample, pool or rearrange an image."""

import numpy as np
import pytest
from helpers import check_derivatives, declare, op_types, run_model, sample
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from spatial_nodes import CASES, Case, floats

from builder import Builder, MissingGradientError

pytestmark = pytest.mark.filterwarnings("ignore::verify.PortabilityWarning")

LINEAR = ["Resize", "Upsample", "AffineGrid", "Col2Im", "MaxUnpool", "DepthToSpace", "CenterCropPad"]
OTHERS = ["GridSample", "RoiAlign", "MaxRoiPool", "DeformConv", "ConvTranspose", "LpPool", "GlobalLpPool", "LRN"]


def examples(share):
    return settings(max_examples=int(settings().max_examples * share))


def check_transpose(case, symbolic=False, fed_settings=False, opset=None):
    """The gradient of a linear op is the transpose of the map that the bare node applies."""
    b, (x,), (y,) = case.build(symbolic, fed_settings)
    point, (expected,) = case.inputs["x"], case.expected()
    cotangent = sample(*expected.shape, dtype=point.dtype)
    (gradient,) = b.grad(y, [x], b.constant(cotangent))
    found = (
        run_model(b.to_onnx({"dx": gradient}, opset=opset), case.feeds)["dx"] if opset else b.run(gradient, case.feeds)
    )
    assert (found.dtype, found.shape) == (point.dtype, point.shape)
    (offset,) = case.expected(x=0 * point)
    for seed in range(2):
        direction = sample(*point.shape, dtype=point.dtype, seed=seed)
        slope = np.vdot((case.expected(x=direction)[0] - offset).astype(float), cotangent)
        assert np.vdot(found.astype(float), direction) == pytest.approx(slope, rel=1e-4, abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("op", LINEAR)
@examples(0.2)
@given(data=st.data(), symbolic=st.booleans(), fed_settings=st.booleans())
def test_linear_ops(op, data, symbolic, fed_settings):
    check_transpose(data.draw(CASES[op]), symbolic, fed_settings)


@pytest.mark.slow
@examples(1)
@given(case=CASES["Resize"], symbolic=st.booleans(), fed_settings=st.booleans())
def test_more_resizes_at_their_own_opset(case, symbolic, fed_settings):
    check_transpose(case, symbolic, fed_settings, case.opset)


@pytest.mark.slow
@pytest.mark.parametrize("op", [*OTHERS, "CausalConvWithState"])
@examples(0.15)
@given(data=st.data(), symbolic=st.booleans(), fed_settings=st.booleans())
def test_other_ops(op, data, symbolic, fed_settings):
    case = data.draw(CASES[op])
    # onnxruntime runs CausalConvWithState as its function body, which needs a fixed number of channels.
    b, xs, ys = case.build(symbolic and op in OTHERS, fed_settings)
    check_derivatives(b, b.op.Concat(*(y.ravel() for y in ys), axis=0), xs, case.feeds, order=1)


@pytest.mark.parametrize(
    ("op", "inputs", "attrs"),
    [
        ("Resize", {"x": floats(1, 1, 2, 3), "roi": None, "s": np.float32([1, 1, 1.5, 0.7])}, {"mode": "cubic"}),
        ("Resize", {"x": floats(1, 1, 2, 3), "roi": None, "s": np.float32([1, 1, 2, 3])}, {}),
        ("GridSample", {"x": sample(1, 2, 3, 2), "xgrid": sample(1, 2, 1, 2, seed=1)}, {"mode": "cubic"}),
        ("RoiAlign", {"x": sample(1, 1, 3, 3), "xrois": np.array([[0.2, 0.4, 2.3, 2.1]]), "n": np.array([0])}, {}),
        ("MaxRoiPool", {"x": floats(1, 1, 2, 3), "rois": np.float32([[0, 0, 0, 2, 1]])}, {"pooled_shape": [1, 2]}),
        ("MaxUnpool", {"x": floats(1, 1, 3), "indices": np.array([[[1, 1, 3]]])}, {"kernel_shape": [2]}),
        ("LpPool", {"x": floats(1, 1, 4)}, {"kernel_shape": [2], "p": 3}),
    ],
)
def test_second_derivatives(op, inputs, attrs):
    case = Case(op, 21, inputs, attrs)
    b, xs, (y,) = case.build(symbolic=op == "Resize")
    check_derivatives(b, y, xs, case.feeds)


@pytest.mark.parametrize(
    ("op", "others", "attrs"),
    [
        ("Resize", [None, np.float32([1, 1, 1.5, 2])], {"mode": "linear"}),
        ("GridSample", [floats(1, 2, 2, 2).astype("float16")], {}),
        ("MaxRoiPool", [np.float16([[0, 0, 0, 2, 2]])], {"pooled_shape": [2, 2]}),
    ],
)
def test_float16_is_close_to_float32(b, op, others, attrs):
    feeds = {dtype: floats(1, 2, 3, 3).astype(dtype) for dtype in ("float16", "float32")}
    gradients = []
    for x in declare(b, feeds):
        inputs = [each.astype(x.dtype) if each is not None and op != "Resize" else each for each in others]
        gradients += b.grad(b.emit(op, [x, *inputs], attrs)[0], [x])
    half, single = b.run(gradients, feeds)
    assert half.dtype == np.float16
    assert_allclose(half, single, atol=5e-3)


def test_nearest_resize_by_two_has_gradient_four(b):
    x = b.input("x", "float32", [1, 1, 2, 2])
    (gradient,) = b.grad(b.op.Resize(x, None, [1.0, 1.0, 2.0, 2.0]).sum(), [x])
    assert_array_equal(b.run(gradient, {"x": floats(1, 1, 2, 2)}), np.full((1, 1, 2, 2), 4))


@pytest.mark.slow
@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize(
    "attrs", [{"mode": "nearest"}, {"mode": "cubic"}, {"mode": "linear", "antialias": 1}], ids=lambda a: a["mode"]
)
def test_a_long_axis_needs_no_dense_matrix(attrs, symbolic):
    """That would take 24 GB."""
    inputs = {"x": floats(1, 100_000), "roi": None, "scales": np.float32([1, 0.6])}
    check_transpose(Case("Resize", 19, inputs, attrs), symbolic)


@pytest.mark.parametrize("scales", [[1.15, 2], [1.15, 1.15]])
def test_a_scale_that_keeps_the_size_still_moves_the_samples(scales):
    """Unless it keeps every size, and onnxruntime copies the input."""
    check_transpose(Case("Resize", 19, {"x": floats(5, 3), "roi": None, "s": np.float32(scales)}, {"mode": "linear"}))


@pytest.mark.parametrize("policy", ["not_larger", "not_smaller"])
def test_a_policy_takes_its_scale_from_any_axis(policy):
    inputs = {"x": floats(1, 1, 5, 7, 3), "roi": None, "scales": None, "sizes": np.array([4, 9, 5])}
    attrs = {"mode": "linear", "axes": [2, 3, 4], "keep_aspect_ratio_policy": policy}
    check_transpose(Case("Resize", 18, inputs, attrs), symbolic=True, fed_settings=True)


def test_repeated_samples_add_up_on_two_threads(b):
    x = b.input("x", "float32", [1, 8, 2, 2])
    (gradient,) = b.grad(b.op.GridSample(x, np.zeros((1, 100, 100, 2), np.float32)).sum(), [x])
    model = b.to_onnx({"dx": gradient})
    assert "ScatterND" not in op_types(model)
    assert_array_equal(run_model(model, {"x": floats(1, 8, 2, 2)}, threads=2)["dx"], np.full((1, 8, 2, 2), 2500))


@pytest.mark.slow
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("aligned", [0, 1])
def test_grid_slopes_on_pixels_are_pytorchs(b, padding, aligned):
    torch = pytest.importorskip("torch")
    feeds = {"x": sample(1, 1, 5 if aligned else 4, 2), "grid": np.stack([np.arange(-14, 15) / 4] * 2, -1)[None, None]}
    x, grid = declare(b, feeds)
    (found,) = b.run(b.grad(b.op.GridSample(x, grid, padding_mode=padding, align_corners=aligned).sum(), [grid]), feeds)
    x, grid = (torch.tensor(array, requires_grad=True) for array in feeds.values())
    torch.nn.functional.grid_sample(x, grid, padding_mode=padding, align_corners=bool(aligned)).sum().backward()
    assert_allclose(found, grid.grad, atol=1e-12)


@pytest.mark.parametrize("mode", ["avg", "max"])
@pytest.mark.parametrize("rois", [np.zeros((0, 4)), [[2.0, 2.0, 1.0, 1.0]], [[9.0, 9.0, 12.0, 12.0]]])
def test_no_region_or_an_empty_one_sends_nothing(b, mode, rois):
    feeds = {"x": sample(1, 2, 3, 3), "rois": np.array(rois), "images": np.zeros(len(rois), np.int64)}
    x, rois, images = (b.input(n, a.dtype, a.shape if n == "x" else ["R", *a.shape[1:]]) for n, a in feeds.items())
    (gradient,) = b.grad(b.op.RoiAlign(x, rois, images, mode=mode).sum(), [x])
    assert_array_equal(b.run(gradient, feeds), np.zeros((1, 2, 3, 3)))


def test_a_tie_in_a_region_goes_to_the_first_maximum(b):
    x = b.input("x", "float32", [1, 1, 2, 2])
    (gradient,) = b.grad(b.op.MaxRoiPool(x, np.float32([[0, 0, 0, 1, 1]]), pooled_shape=[1, 1]).sum(), [x])
    assert b.run(gradient, {"x": np.float32([[[[0, 1], [1, 1]]]])}).ravel().tolist() == [0, 1, 0, 0]


@pytest.mark.parametrize("p", [1, 2, 3])
def test_a_window_of_zeros_has_slope_zero(b, p):
    x = b.input("x", "float32", [1, 1, 4])
    (gradient,) = b.grad(b.op.LpPool(x, kernel_shape=[2], strides=[2], p=p).sum(), [x])
    assert_allclose(b.run(gradient, {"x": np.float32([[[0, 0, 0, -2]]])}).ravel(), [0, 0, 0, -1], rtol=1e-6)


def test_same_padding_with_dilations_has_the_gradient_of_explicit_pads(b):
    feeds = {"x": floats(1, 1, 6), "w": floats(1, 1, 2)}
    xs = declare(b, feeds)
    ys = [b.op.Conv(*xs, dilations=[3], **pads) for pads in ({"auto_pad": "SAME_LOWER"}, {"pads": [2, 1]})]
    found, expected = (b.run(b.grad(y, xs, b.constant(floats(1, 1, 6))), feeds) for y in ys)
    for one, other in zip(found, expected, strict=True):
        assert_allclose(one, other, rtol=1e-6)


@pytest.mark.parametrize(
    ("opset", "op", "shape", "others", "attrs", "message"),
    [
        (19, "Resize", [2**22 + 1], [None, [0.5]], {}, "Resize pieces"),
        (19, "Resize", [1, 5, 2, 1], [None, [1, 1.1, 2, 1]], {"mode": "cubic"}, "channels last"),
        (20, "AffineGrid", [1, 2, 3], [[1, 1, 1, 3]], {"align_corners": 1}, "size 1"),
        (10, "ConvTranspose", [1, 1, 5], [floats(1, 1, 2)], {"output_shape": [5]}, "odd pad"),
    ],
)
def test_a_disputed_node_is_refused(opset, op, shape, others, attrs, message):
    b = Builder(opset=opset)
    x = b.input("x", "float32", shape)
    (y,) = b.emit(op, [x, *others], attrs)
    with pytest.raises(MissingGradientError, match=message):
        b.grad(y.sum(), [x])
