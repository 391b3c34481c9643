"""For each rule, a change to a valid node that breaks it."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from attrs import define
from hypothesis import strategies as st

from verify._catalogue import RULES
from verify._rules.window import POOLS
from verify._schemas import Schema
from verify._strategies.case import NodeCase, schema_of
from verify._strategies.valid import draw_valid
from verify._types import Array


@define
class _Draft:
    """A valid node that is being changed. Its inputs go by their ONNX names."""

    draw: st.DrawFn
    schema: Schema
    arrays: dict[str, Array]
    attrs: dict[str, Any]

    @property
    def data(self) -> str:
        return self.schema.inputs[0].name

    @property
    def weight(self) -> str:
        return "W" if "W" in self.arrays else "w"

    @property
    def rank(self) -> int:
        return len(self.arrays["image_shape"]) if self.schema.op == "Col2Im" else len(self.shape(self.data)) - 2

    @property
    def filters(self) -> int:
        w = self.shape(self.weight)
        return int(w[1] * self.attrs.get("group", 1)) if self.schema.op == "ConvTranspose" else w[0]

    def pick(self, *choices: Any) -> Any:
        return self.draw(st.sampled_from(choices))

    def shape(self, name: str) -> list[int]:
        return list(self.arrays[name].shape)

    def resize(self, name: str, shape: Sequence[int]) -> None:
        self.arrays[name] = np.resize(self.arrays[name], shape)

    def grow(self, name: str, axis: int, by: int = 1) -> None:
        shape = self.shape(name)
        shape[axis] += by
        self.resize(name, shape)

    def with_one(self, values: Sequence[int], value: int) -> list[int]:
        """`values`, with `value` in the place of one of them."""
        position = self.pick(*range(len(values)))
        return [value if index == position else int(old) for index, old in enumerate(values)]

    def drop(self, *names: str) -> None:
        self.attrs = {name: value for name, value in self.attrs.items() if name not in names}

    def set(self, name: str, value: Any) -> None:
        """Sets an attribute, or the int64 input that this version has in its place."""
        if name in self.schema.attributes:
            self.attrs[name] = value
        else:
            self.arrays[name] = np.array(value, np.int64)


_Breaker: TypeAlias = Callable[[_Draft], None]


def rules_for(op: str, opset: int) -> list[str]:
    """The rules that a node of this version can be made to break."""
    known = schema_of(op, opset).attributes
    rules = [RULES[name] for name in BREAKERS if name != "window.dilations" or "dilations" in known]
    return [rule.name for rule in rules if op in rule.ops and rule.since <= opset <= (rule.until or opset)]


def draw_invalid(draw: st.DrawFn, op: str, opset: int, rule: str) -> NodeCase:
    case, schema = draw_valid(draw, op, opset), schema_of(op, opset)
    arrays = {port.name: array for port, array in zip(schema.inputs, case.inputs, strict=False) if array is not None}
    draft = _Draft(draw, schema, arrays, case.attrs)
    BREAKERS[rule](draft)
    count = max(index for index, port in enumerate(schema.inputs, 1) if port.name in arrays)
    inputs = tuple(arrays.get(port.name) for port in schema.inputs[:count])
    return NodeCase(op=op, opset=opset, inputs=inputs, attrs=draft.attrs, outputs=case.outputs, rule=rule)


def _bad_list(name: str, least: int, per_axis: int = 1) -> _Breaker:
    def corrupt(node: _Draft) -> None:
        values = node.attrs.get(name, [least] * per_axis * node.rank)
        node.attrs[name] = (
            [*values, least] if node.pick(True, False) else node.with_one(values, least - node.pick(1, 2))
        )
        if name == "pads":
            node.drop("auto_pad")

    return corrupt


def _bad_value(name: str, *values: Any) -> _Breaker:
    return lambda node: node.set(name, node.pick(*values))


def _auto_pad(node: _Draft) -> None:
    node.drop("pads")
    node.attrs |= node.pick(
        {"auto_pad": "SAME"}, {"auto_pad": "valid"}, {"auto_pad": "VALID", "pads": [0, 0] * node.rank}
    )


def _fit(node: _Draft) -> None:
    node.drop("auto_pad")
    axis, is_col2im = node.pick(*range(node.rank)), node.schema.op == "Col2Im"
    size = node.arrays["image_shape"][axis] if is_col2im else node.shape(node.data)[2 + axis]
    stride = node.attrs.get("strides", [1] * node.rank)[axis]
    excess = int(size) + sum(node.attrs.get("pads", [])[axis :: node.rank]) + 2 * stride
    if is_col2im:
        node.arrays["block_shape"][axis] += excess
        node.resize(node.data, [1, node.arrays["block_shape"].prod(), 1])
    elif node.schema.op in POOLS:
        node.attrs["kernel_shape"][axis] += excess
    else:
        node.grow(node.weight, 2 + axis, excess)
        node.drop("kernel_shape")


def _channels(node: _Draft) -> None:
    node.grow(node.data, 1, node.attrs.get("group", 1) * node.attrs.get("offset_group", 1))


def _bias(node: _Draft) -> None:
    shape = node.pick([node.filters + 1], [1, node.filters], [])
    node.arrays["B"] = np.zeros(shape, "int32" if node.schema.op == "QLinearConv" else "float32")


def _output_padding_bound(node: _Draft) -> None:
    node.set(
        "output_padding",
        node.with_one([0] * node.rank, max(node.attrs.get("strides", []) + node.attrs.get("dilations", []), default=1)),
    )


def _zero_point(name: str) -> _Breaker:
    def corrupt(node: _Draft) -> None:
        node.arrays[f"{name}_zero_point"] = np.zeros(node.filters + 1, node.arrays[name].dtype)

    return corrupt


def _mask(node: _Draft) -> None:
    node.arrays["mask"] = node.arrays["offset"]


def _stray_position(node: _Draft) -> None:
    node.arrays["I"].flat[0] = node.pick(-1, 2**31)


def _unpooled_shape(node: _Draft) -> None:
    batch, channels, *counts = node.shape("X")
    sizes = [4 * count + 3 for count in counts]
    node.set(
        "output_shape", node.pick(sizes, [batch, channels + 1, *sizes], [batch, channels, *node.with_one(sizes, -1)])
    )


def _col2im_channels(node: _Draft) -> None:
    if node.arrays["block_shape"].prod() == 1:  # which divides anything. A wider image keeps the number of blocks.
        node.arrays["block_shape"][0] = 2
        node.arrays["image_shape"][0] += node.attrs.get("dilations", [1])[0]
        node.resize("input", [1, 2, node.shape("input")[2]])
    node.grow("input", 1)


def _set_pads(node: _Draft, begin: int, more: Sequence[int] = ()) -> None:
    node.arrays.pop("axes", None)
    pads = [begin, *[0] * (2 * len(node.shape("data")) - 1), *more]
    node.set("paddings" if node.schema.version == 1 else "pads", pads)


def _pad_mode(node: _Draft) -> None:
    node.set("mode", node.pick("mirror", "wrap" if node.schema.version < 19 else "circular"))


def _pad_axes(node: _Draft) -> None:
    rank = len(node.shape("data"))
    axes = node.pick([rank], [-rank - 1], [0, 0], [0, -rank])
    node.set("axes", axes)
    node.set("pads", [0, 0] * len(axes))


BREAKERS: dict[str, _Breaker] = {
    "window.strides": _bad_list("strides", 1),
    "window.dilations": _bad_list("dilations", 1),
    "window.pads": _bad_list("pads", 0, per_axis=2),
    "window.kernel_shape": _bad_list("kernel_shape", 1),
    "window.output_padding": _bad_list("output_padding", 0),
    "window.output_shape": _bad_list("output_shape", 0),
    "window.auto_pad": _auto_pad,
    "window.fit": _fit,
    "window.rank": lambda node: node.resize(node.data, node.shape(node.data)[: node.pick(2, 1)]),
    "conv.rank": lambda node: node.resize(node.weight, [*node.shape(node.weight), 1]),
    "conv.group": lambda node: node.set("group", node.pick(0, -1, node.shape(node.data)[1] + 1)),
    "conv.channels": _channels,
    "conv.kernel": lambda node: node.set("kernel_shape", [size + 1 for size in node.shape(node.weight)[2:]]),
    "conv.bias": _bias,
    "conv.output_padding_bound": _output_padding_bound,
    "conv.per_tensor": _zero_point("x"),
    "conv.per_filter": _zero_point("w"),
    "conv.offset_group": lambda node: node.set("offset_group", node.pick(0, node.shape("X")[1] + 1)),
    "conv.offset": lambda node: node.grow("offset", node.pick(1, 2, 3, 0)),
    "conv.mask": _mask,
    "pool.storage_order": _bad_value("storage_order", 2, -1),
    "pool.p": lambda node: node.set("p", node.pick(0.0, -1.0) if node.schema.version == 1 else node.pick(0, -1)),
    "unpool.indices": lambda node: node.grow("I", node.pick(*range(2 + node.rank))),
    "unpool.range": _stray_position,
    "unpool.output_shape": _unpooled_shape,
    "col2im.rank": lambda node: node.resize("input", [*node.shape("input"), 1]),
    "col2im.image_shape": lambda node: node.set("image_shape", node.with_one(list(node.arrays["image_shape"]), -1)),
    "col2im.block_shape": lambda node: node.set("block_shape", node.pick([1] * (node.rank + 1), [0] * node.rank)),
    "col2im.blocks": lambda node: node.grow("input", 2),
    "col2im.channels": _col2im_channels,
    "pad.pads": lambda node: _set_pads(node, 0, more=node.pick([0], [0, 0])),
    "pad.paddings": lambda node: _set_pads(node, -1),
    "pad.crop": lambda node: _set_pads(node, -node.shape("data")[0] - 1),
    "pad.mode": _pad_mode,
    "pad.axes": _pad_axes,
    "pad.constant_value": lambda node: node.arrays.update(constant_value=np.zeros(2, np.float32)),
}
