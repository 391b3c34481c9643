"""Hypothesis strategies for nodes that resize, sample, pool or rearrange an image."""

import math
import warnings

import numpy as np
from attrs import frozen
from helpers import declare, run_model, sample
from hypothesis import assume
from hypothesis import strategies as st
from onnx import helper

from builder import Builder
from verify import PortabilityWarning
from verify._schemas import ir_version

one_of = st.sampled_from


def ints(low, high, count):
    return st.lists(st.integers(low, high), min_size=count, max_size=count)


@frozen
class Case:
    op: str
    opset: int
    inputs: dict  # in order. Names that start with x are data, the others settings. None omits one.
    attrs: dict
    outputs: int = 1

    @property
    def feeds(self):
        return {name: array for name, array in self.inputs.items() if array is not None}

    def build(self, symbolic=False, fed_settings=False):
        """The builder, the data inputs and the outputs."""
        b = Builder(opset=self.opset)
        xs = declare(b, {name: array for name, array in self.feeds.items() if name[0] == "x"}, symbolic)
        declare(b, {name: array for name, array in self.feeds.items() if name[0] != "x"})
        inputs = [b.inputs.get(name) if fed_settings or name[0] == "x" else a for name, a in self.inputs.items()]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", PortabilityWarning)
            return b, xs, b.emit(self.op, inputs, self.attrs, self.outputs)

    def bare(self):
        """The node in a model that none of our code has touched."""
        names, results = [name * (name in self.feeds) for name in self.inputs], [f"y{i}" for i in range(self.outputs)]
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in self.feeds.items()
        ]
        node = helper.make_node(self.op, names, results, **self.attrs)
        graph = helper.make_graph([node], "bare", inputs, list(map(helper.make_empty_tensor_value_info, results)))
        stamp = helper.make_opsetid("", self.opset)
        return helper.make_model(graph, opset_imports=[stamp], ir_version=ir_version(self.opset))

    def expected(self, **changed):
        return list(run_model(self.bare(), self.feeds | changed).values())


def floats(*shape, seed=0):
    return sample(*shape, dtype="float32", seed=seed)


def noise(draw, *shape, dtype="float64"):
    """Numbers between -1 and 1 with no pattern, so that no position falls on a pixel."""
    return np.random.default_rng(draw(st.integers(0, 999))).uniform(-1, 1, shape).astype(dtype)


def _resized_axes(draw, mode):
    """A shape, and axes of it that onnxruntime resizes in this mode."""
    layouts = [(2, [0, 1]), (4, [2, 3]), (4, [3])]
    layouts += [(3, [2]), (4, [1, 2]), (5, [2, 3, 4])] * (mode != "cubic") + [(4, [0, 1, 3])] * (mode == "nearest")
    rank, axes = draw(one_of(layouts))
    return [draw(st.integers(1, 14 // len(axes) if axis in axes else 2)) for axis in range(rank)], axes


@st.composite
def old_resizes(draw):
    op, opset = draw(one_of([("Upsample", 7), ("Upsample", 9), ("Resize", 10), ("Resize", 10)]))
    mode = draw(one_of(["nearest", "linear"]))
    shape, axes = _resized_axes(draw, mode)
    choices = one_of([2, 1, 1.15, 1.5, 2.6] + [0.5, 0.6, 0.75] * (op == "Resize"))
    scales = np.array([draw(choices) if axis in axes else 1 for axis in range(len(shape))], np.float32)
    assume((scales * shape).min() >= 1)
    if opset == 7:
        return Case(op, opset, {"x": floats(*shape)}, {"mode": mode, "scales": scales.tolist()})
    return Case(op, opset, {"x": floats(*shape), "scales": scales}, {"mode": mode})


@st.composite
def resizes(draw):
    opset, mode = draw(one_of([19, 19, 18, 13, 11])), draw(one_of(["nearest", "linear", "cubic"]))
    shape, axes = _resized_axes(draw, mode)
    transforms = ["half_pixel", "asymmetric", "pytorch_half_pixel", "align_corners", "tf_crop_and_resize"]
    transforms += {19: ["half_pixel_symmetric"], 11: ["tf_half_pixel_for_nn"]}.get(opset, [])
    attrs = {"mode": mode, "coordinate_transformation_mode": (transform := draw(one_of(transforms)))}
    if mode == "nearest":
        attrs["nearest_mode"] = draw(one_of(["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"]))
    elif opset >= 18 and not (axes == [1, 2] and transform == "tf_crop_and_resize"):
        attrs["antialias"] = draw(st.integers(0, 1))
    if mode == "cubic":
        attrs["cubic_coeff_a"] = draw(one_of([-0.75, -0.5, -0.6]))
    if mode == "cubic" or attrs.get("antialias"):
        attrs["exclude_outside"] = draw(st.integers(0, 1))
    named = list(range(len(shape)))
    if opset >= 18 and draw(st.booleans()):
        named = draw(st.permutations(axes))
        attrs["axes"] = [axis - len(shape) * draw(st.integers(0, 1)) for axis in named]

    def for_each_axis(choices, idle):
        return [draw(choices) if axis in axes else idle(axis) for axis in named]

    roi = scales = np.zeros(0, np.float32) if opset < 13 else None
    sizes = None
    if transform == "tf_crop_and_resize":
        starts = for_each_axis(one_of([0, 0.25, -0.3, 0.9]), lambda _: 0)
        roi = np.array(starts + for_each_axis(one_of([1, 0.7, 1.4]), lambda _: 1), np.float32)
        attrs["extrapolation_value"] = 0.5
    if draw(st.booleans()):
        scales = np.array(for_each_axis(one_of([2, 2, 3, 1, 1.15, 1.5, 0.5, 0.6, 0.3]), lambda _: 1), np.float32)
        assume(all(scale * shape[axis] >= 1 for scale, axis in zip(scales, named, strict=True)))
    else:
        sizes = np.array(for_each_axis(st.integers(1, 9), shape.__getitem__))
        if "axes" in attrs:
            attrs["keep_aspect_ratio_policy"] = draw(one_of(["not_larger", "not_smaller", "stretch"]))
            attrs["axes"] = named
            ratios = sizes / [shape[axis] for axis in named]
            assume(ratios.min() * min(shape[axis] for axis in named) >= 1 and ratios.max() <= 4)
    return Case("Resize", opset, {"x": floats(*shape), "roi": roi, "scales": scales, "sizes": sizes}, attrs)


@st.composite
def grid_samples(draw):
    opset, mode = draw(one_of([20, 16, 22])), draw(one_of(["linear", "nearest", "cubic"]))
    rank = 2 if opset == 16 or mode == "cubic" else draw(st.integers(2, 3))
    (batch, channels), dtype = draw(ints(1, 2, 2)), "float32" if opset == 16 else "float64"
    x = sample(batch, channels, *draw(ints(1, 6 - rank, rank)), dtype=dtype)
    grid = noise(draw, batch, *draw(ints(1, 2, rank)), rank, dtype=dtype) * draw(one_of([1, 1.5, 5]))
    attrs = {
        "mode": f"bi{mode}" if opset == 16 and mode != "nearest" else mode,
        "padding_mode": draw(one_of(["zeros", "border", "reflection"])),
        "align_corners": draw(st.integers(0, 1)),
    }
    # A step that suits a float32 would cross pixels, so there the grid is a setting.
    return Case("GridSample", opset, {"x": x, "grid" if opset == 16 else "xgrid": grid}, attrs)


@st.composite
def affine_grids(draw):
    rank, batch, aligned = draw(st.integers(2, 3)), draw(st.integers(1, 2)), draw(st.integers(0, 1))
    size = np.array([batch, 3, *draw(ints(1 + aligned, 4, rank))])
    return Case("AffineGrid", 20, {"x": floats(batch, rank, rank + 1), "size": size}, {"align_corners": aligned})


@st.composite
def roi_aligns(draw):
    opset, (batch, channels, count) = draw(one_of([16, 10])), draw(ints(1, 2, 3))
    attrs = {
        "mode": draw(one_of(["avg", "max"])),
        "output_height": draw(st.integers(1, 3)),
        "output_width": draw(st.integers(1, 2)),
        "sampling_ratio": draw(one_of([0, 0, 1, 2])),
        "spatial_scale": draw(one_of([1.0, 0.7])),
    }
    if opset == 16:
        attrs["coordinate_transformation_mode"] = draw(one_of(["half_pixel", "output_half_pixel"]))
    starts = noise(draw, count, 2) * 2
    rois = np.concatenate([starts, starts + 3 + 3 * noise(draw, 2, count).T[:, ::-1]], 1)
    x, images = sample(batch, channels, *draw(ints(1, 4, 2))), np.array(draw(ints(0, batch - 1, count)))
    return Case("RoiAlign", opset, {"x": x, "xrois": rois, "images": images}, attrs)


@st.composite
def max_roi_pools(draw):
    batch, channels, count = draw(ints(1, 2, 3))
    rois = np.array(
        [[draw(st.integers(0, batch - 1)), *draw(ints(-1, 2, 2)), *draw(ints(1, 7, 2))] for _ in range(count)]
    )
    attrs = {"pooled_shape": draw(ints(1, 3, 2)), "spatial_scale": draw(one_of([1.0, 0.5]))}
    return Case(
        "MaxRoiPool", 21, {"x": floats(batch, channels, *draw(ints(1, 4, 2))), "rois": rois.astype("f4")}, attrs
    )


def _window(draw, rank):
    """Sizes, a kernel, its attributes and the number of windows along each axis."""
    kernel, strides, dilations = (draw(ints(1, most, rank)) for most in (2, 2, 2 if rank == 2 else 1))
    pads = draw(ints(0, 1, 2 * rank))
    extents = (np.array(kernel) - 1) * dilations + 1
    sizes = extents + draw(ints(0, 1, rank))
    counts = (sizes + pads[:rank] + pads[rank:] - extents) // strides + 1
    return sizes.tolist(), kernel, {"strides": strides, "dilations": dilations, "pads": pads}, counts.tolist()


@st.composite
def deform_convs(draw):
    sizes, kernel, attrs, counts = _window(draw, 2)
    batch, group, parts = draw(ints(1, 2, 3))
    taps = parts * math.prod(kernel)
    assume(batch * taps * math.prod(counts) <= 48)
    inputs = {
        "x": sample(batch, 2, *sizes),
        "xw": sample(2, 2 // group, *kernel),
        "xoffset": noise(draw, batch, 2 * taps, *counts) * 1.5,
        "xbias": sample(2) if draw(st.booleans()) else None,
        "xmask": sample(batch, taps, *counts) if draw(st.booleans()) else None,
    }
    return Case("DeformConv", draw(one_of([19, 22])), inputs, {**attrs, "group": group, "offset_group": parts})


@st.composite
def col2ims(draw):
    sizes, kernel, attrs, counts = _window(draw, draw(one_of([2, 2, 3])))
    assume(math.prod(kernel + counts) <= 36)
    x = floats(draw(st.integers(1, 2)), draw(st.integers(1, 2)) * math.prod(kernel), math.prod(counts))
    return Case("Col2Im", 18, {"x": x, "image": np.array(sizes), "block": np.array(kernel)}, attrs)


@st.composite
def conv_transposes(draw):
    rank, (batch, group) = draw(st.integers(1, 2)), draw(ints(1, 2, 2))
    sizes, kernel, strides, dilations = (draw(ints(1, 3, rank)) for _ in range(4))
    extras = [draw(st.integers(0, stride - 1)) for stride in strides]
    attrs = {"strides": strides, "dilations": dilations, "output_padding": extras, "group": group}
    attrs["auto_pad"] = draw(one_of(["SAME_UPPER", "SAME_LOWER", "NOTSET", "VALID"]))
    natural = (np.array(sizes) - 1) * strides + (np.array(kernel) - 1) * dilations + 1 + extras
    same = attrs["auto_pad"].startswith("SAME")
    if draw(st.booleans()):
        spare = [0 if same else stride - 1 - extra for stride, extra in zip(strides, extras, strict=True)]
        shape = [draw(st.integers(min(size, n), n + more)) for size, n, more in zip(sizes, natural, spare, strict=True)]
        attrs["output_shape"] = list(map(int, shape))
    elif same:
        assume((natural >= np.multiply(sizes, strides)).all())
    inputs = {"x": floats(batch, group, *sizes), "xw": floats(group, 2, *kernel, seed=1), "xb": floats(2 * group)}
    return Case("ConvTranspose", draw(one_of([11, 22])), inputs, attrs)


@st.composite
def pools(draw, op):
    rank = draw(st.integers(1, 2))
    kernel, dilations = draw(ints(1, 3, rank)), draw(one_of([[1] * rank, [2, 1][:rank]]))
    sizes = (np.array(kernel) - 1) * dilations + draw(ints(1, 4 - rank, rank))
    attrs = {"kernel_shape": kernel, "dilations": dilations, "strides": draw(ints(1, 3, rank))}
    attrs |= {"pads": [draw(st.integers(0, size - 1)) for size in kernel * 2], "ceil_mode": draw(one_of([1, 0]))}
    if op != "MaxPool":
        attrs |= {"p": draw(one_of([2, 1, 3]))} if op == "LpPool" else {"count_include_pad": draw(one_of([1, 0]))}
    return Case(op, 22, {"x": floats(draw(st.integers(1, 2)), 1, *sizes)}, attrs)


@st.composite
def global_lp_pools(draw):
    x = floats(*draw(st.lists(st.integers(1, 2), min_size=3, max_size=5)))
    return Case("GlobalLpPool", 21, {"x": x}, {"p": draw(st.integers(1, 4))})


@st.composite
def max_unpools(draw):
    """The indices may repeat, as they do after windows that overlap."""
    rank = draw(st.integers(1, 2))
    shape, kernel, strides = draw(ints(1, 2, rank + 2)), draw(ints(1, 3, rank)), draw(ints(1, 2, rank))
    full = np.array([*shape[:2], *((np.array(shape[2:]) - 1) * strides + kernel)])
    indices = np.reshape(draw(ints(0, full.prod() - 1, math.prod(shape))), shape)
    larger = full + ([0, 0] + [1] * rank) if draw(st.booleans()) else None
    inputs = {"x": floats(*shape), "indices": indices} | ({} if larger is None else {"shape": larger})
    return Case("MaxUnpool", draw(one_of([11, 9, 22])), inputs, {"kernel_shape": kernel, "strides": strides})


@st.composite
def lrns(draw):
    attrs = {"size": draw(one_of([3, 1, 5])), "alpha": 1.5, "beta": draw(one_of([0.75, 0.5])), "bias": 1.25}
    return Case(
        "LRN", draw(one_of([13, 9])), {"x": floats(draw(st.integers(1, 2)), draw(st.integers(1, 4)), 2, 1)}, attrs
    )


@st.composite
def block_moves(draw):
    op, (batch, channels, height, width) = draw(one_of(["DepthToSpace", "SpaceToDepth"])), draw(ints(1, 2, 4))
    shape = (batch, 4 * channels, height, width) if op == "DepthToSpace" else (batch, channels, 2 * height, 2 * width)
    return Case(op, 28, {"x": sample(*shape)}, {"blocksize": 2, "mode": draw(one_of(["CRD", "DCR"]))})


@st.composite
def center_crop_pads(draw):
    shape, axes = draw(ints(1, 5, 2)), draw(one_of([None, [-1], [1, 0]]))
    inputs = {"x": sample(*shape), "shape": np.array(draw(ints(1, 6, len(axes or shape))))}
    return Case("CenterCropPad", 18, inputs, {"axes": axes})


@st.composite
def causal_convs(draw):
    batch, channels, length, taps = *draw(ints(1, 2, 2)), *draw(ints(1, 4, 2))
    inputs = {
        "x": floats(batch, channels, length),
        "xw": floats(channels, 1, taps, seed=1),
        "xbias": floats(channels) if draw(st.booleans()) else None,
        "xpast": floats(batch, channels, taps - 1, seed=2) if draw(st.booleans()) else None,
    }
    return Case("CausalConvWithState", 27, inputs, {"activation": draw(one_of(["none", "silu"]))}, 2)


CASES = {
    "Resize": resizes(),
    "Upsample": old_resizes(),
    "GridSample": grid_samples(),
    "AffineGrid": affine_grids(),
    "RoiAlign": roi_aligns(),
    "MaxRoiPool": max_roi_pools(),
    "DeformConv": deform_convs(),
    "Col2Im": col2ims(),
    "ConvTranspose": conv_transposes(),
    **{op: pools(op) for op in ("LpPool", "MaxPool", "AveragePool")},
    "GlobalLpPool": global_lp_pools(),
    "MaxUnpool": max_unpools(),
    "LRN": lrns(),
    "DepthToSpace": block_moves(),
    "CenterCropPad": center_crop_pads(),
    "CausalConvWithState": causal_convs(),
}
