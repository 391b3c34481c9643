"""Nodes that the spec and onnxruntime read differently.

Such a node also makes the sizes after it wrong, since the optimizer takes them from onnx's inference and not from the
kernel. So each is written in a form with one meaning. Where a file may rely on the kernel's reading, an imported node
keeps that reading, and a node that the user built is refused.
"""

from collections import Counter
from fractions import Fraction

import numpy as np

from builder._ir.array import core
from builder._ir.array.core import op
from builder._ir.node import Node
from builder._ops.families.pool import drop_the_last_window
from builder._ops.versions import Rewritten, Unsupported
from builder._ops.workarounds.registry import emit_again, workaround
from verify._exports import DROPS_LAST_WINDOW, FLAGGED, POOLS, Window, read_windows

_FLAGS = (
    *("allowzero", "ceil_mode", "count_include_pad", "exclusive", "keepdims", "largest"),
    *("noop_with_empty_axes", "reverse", "select_last_index", "sorted"),
)
_LARGEST_INTS = (2**31 - 1, 2**63 - 1)


def _refuse_unless_imported(node: Node, problem: str) -> None:
    if node.origin.line:
        raise Unsupported(problem)


@workaround(*FLAGGED, *POOLS)
def _odd_flag(node: Node) -> None:
    for name, value in node.attrs.items():
        if name in _FLAGS and value not in (0, 1):
            raise Unsupported(f"Implementations disagree on {name}={value}. Give 0 or 1.")


def _windows(node: Node) -> list[tuple[Window, int | None]]:
    """A pool's windows, each with the size of its axis if that is fixed."""
    windows = read_windows(node.attr, node.attr("kernel_shape") or ())
    sizes = [None] * len(windows) if node.x.shape is None else node.x.shape[2:]
    return [(window, size if isinstance(size, int) else None) for window, size in zip(windows, sizes, strict=False)]


@workaround(*POOLS)
def _window_beyond_the_input(node: Node) -> None:
    for window, size in _windows(node):
        if size and not (window.same or window.ceil_mode) and 0 < window.transposed_size(1) - size < window.stride:
            _refuse_unless_imported(
                node,
                f"Its window spans {window.extent} of only {size} elements. The spec counts no window, and onnxruntime "
                "one. Use a smaller window, pads, or ceil_mode=1.",
            )


@workaround(*POOLS)
def _rounding_up_without_pads(node: Node) -> Rewritten:
    if node.attr("auto_pad") != "VALID" or not node.attr("ceil_mode"):
        return None
    if any(w.stride > 1 and (size is None or (size - w.extent) % w.stride) for w, size in _windows(node)):
        _refuse_unless_imported(
            node,
            "With auto_pad='VALID' the spec rounds down, and onnxruntime obeys ceil_mode. Leave out auto_pad to round "
            "up, or ceil_mode to round down.",
        )
    return emit_again(node, [node.x], auto_pad=None)


@workaround(*POOLS)
def _last_window_in_the_padding(node: Node) -> Rewritten:
    """The kernel drops that window at every opset, as PyTorch does. Inference counts it before opset 22."""
    if node.opset >= DROPS_LAST_WINDOW and node.y._graph.opset >= DROPS_LAST_WINDOW:
        return None
    differs = any(size and window.count(size) != window.count_all(size) for window, size in _windows(node))
    return drop_the_last_window(node) if differs else None


@workaround("Slice")
def _backward_to_the_largest_int(node: Node) -> Rewritten:
    ends, steps = (None if x is None else x._type.contents for x in (node.input(2), node.input(4)))
    pairs = zip(ends or (), steps or (), strict=False)
    disputed = [end in _LARGEST_INTS and isinstance(step, int) and step < 0 for end, step in pairs]
    if not any(disputed):
        return None
    _refuse_unless_imported(
        node,
        "A backward slice ends at the largest int, which gives nothing in the spec, and reaches the front in "
        f"onnxruntime. End at {-(2**31)} to reach the front.",
    )
    data, starts, given, *rest = node.inputs
    assert given is not None
    lowest = np.iinfo(given.dtype).min
    mended = [lowest if changed else end for changed, end in zip(disputed, given._type.numbers or given, strict=True)]
    return emit_again(node, [data, starts, mended, *rest])


@workaround("Squeeze")
def _no_axes(node: Node) -> Rewritten:
    """onnxruntime reads empty `axes` as all of size 1."""
    axes = node.input(1)
    if (node.attr("axes") if axes is None else axes._type.numbers) != ():
        return None
    return [op("Identity", node.x)] if node.origin.line else emit_again(node, [node.x], axes=None)


@workaround("SplitToSequence")
def _dropped_axis_beside_a_split(node: Node) -> None:
    split = node.input(1)
    if split is not None and split.shape == () and not node.attr("keepdims"):
        _refuse_unless_imported(
            node,
            "The spec ignores keepdims=0 beside a scalar split, but onnxruntime drops the axis. Leave out split to "
            "drop the axis, or keepdims to keep it.",
        )


@workaround("Loop")
def _ignored_condition(node: Node) -> None:
    if node.body and node.body.proceed is not None and node.input(1) is None:
        _refuse_unless_imported(
            node,
            "Without cond the spec ignores the body's condition, and onnxruntime obeys it. Pass a true cond to obey "
            "it, or keep the body's condition true.",
        )


@workaround("Einsum")
def _implicit_capitals(node: Node) -> Rewritten:
    equation = node.attr("equation")
    if "->" in equation or equation == equation.lower():
        return None
    once = sorted(letter for letter, count in Counter(filter(str.isalpha, equation)).items() if count == 1)
    return emit_again(node, node.inputs, equation=f"{equation}->{'...' * ('...' in equation)}{''.join(once)}")


@workaround("Resize")
def _negative_axes(node: Node) -> Rewritten:
    """onnxruntime ignores negative axes when it keeps the aspect ratio."""
    axes = node.attr("axes")
    if not axes or min(axes) >= 0 or node.attr("keep_aspect_ratio_policy") == "stretch":
        return None
    return emit_again(node, node.inputs, axes=[axis % node.x.ndim for axis in axes])


@workaround("Resize")
def _rounded_size(node: Node) -> Rewritten:
    """The kernel makes 7 of 10 * 0.7, as PyTorch does, and inference 6. Such axes are resized to stated sizes."""
    x, given = node.x, node.input(2)
    scales = None if given is None else given._type.numbers
    if not scales or x.shape is None or node.attr("coordinate_transformation_mode") == "tf_crop_and_resize":
        return None
    by_axis = dict(zip((axis % x.ndim for axis in node.attr("axes") or range(x.ndim)), scales, strict=True))
    stated = {
        axis: rounded
        for axis, scale in by_axis.items()
        if isinstance(size := x.shape[axis], int)
        and (rounded := int(np.float32(size) * np.float32(scale))) != int(size * Fraction(scale))
    }
    if not stated:
        return None
    others = [1.0 if axis in stated else scale for axis, scale in by_axis.items()]
    if set(others) != {1}:
        (x,) = emit_again(node, [x, node.input(1), others])
        if core.same_shape(x, node.x):  # onnxruntime would skip that node
            raise Unsupported("Implementations round these scales to different sizes. Give sizes instead.")
    no_scales = np.zeros(0, "float32") if node.opset < 13 else None
    sizes = [stated.get(axis, size) for axis, size in enumerate(core.dims(x))]
    return emit_again(node, [x, node.input(1), no_scales, sizes], axes=None)
