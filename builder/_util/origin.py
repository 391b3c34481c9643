"""Where a node comes from: the line of the user's program, the layer, and the part of a training step."""

import contextlib
import os
import re
import sys
from functools import lru_cache
from types import FrameType
from typing import Literal, NamedTuple

import onnx

import verify
from verify._exports import as_text

_PACKAGES = os.path.dirname(os.path.dirname(__file__)), os.path.dirname(verify.__file__)
_OURS = (*(folder + os.sep for folder in _PACKAGES), contextlib.__file__)
# What onnxruntime's optimizer adds to the name of a node.
_FUSION = re.compile(r"^fused |(/+\w+Fusion)+/*$")
# What its quantizers add to the name of a weight or a node.
_QUANTIZED = re.compile(r"(_Transposed)?_(quantized|quant|Q\d|DQ_Q\d|Bnb4)$")

Phase = Literal["forward", "backward", "update"]


class Origin(NamedTuple):
    file: str  # or, with no line, the place of an imported node
    line: int = 0
    layer: str = ""  # the name of the innermost layer or scope
    phase: Phase = "forward"
    op: str = ""  # of the user's node, if this one is only a part of it or of its gradient

    def part_of(self, op: str) -> "Origin":
        """The origin of the nodes that are derived from a node of `op` with this origin."""
        return self if self.op else self._replace(op=op)

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}" if self.line else self.file


# The nodes of one line share their origin.
_shared = lru_cache(maxsize=1024)(Origin)


def user_line(layer: str = "") -> Origin:
    frame, _ = _user_frame()
    return _shared(frame.f_code.co_filename, frame.f_lineno, layer)


def layer_of(proto: onnx.NodeProto) -> str:
    """The layer of an imported node, as far as its exporter tells."""
    for entry in proto.metadata_props:
        if entry.key == "pkg.torch.onnx.name_scopes":  # such as ['', 'encoder', 'encoder.fc', 'linear']
            return str(["", "", *re.findall("'([^']*)'", as_text(entry.value))][-2])
    name = _FUSION.sub("", as_text(proto.name))  # such as /encoder/fc/Gemm or encoder.fc.Gemm_0
    return name.rpartition("/" if "/" in name else ".")[0].strip("/")


def before_quantization(name: str) -> str:
    """The name that a weight or a node had in the float model."""
    return _QUANTIZED.sub("", name)


def dotted(layer: str) -> str:
    """A layer as a module's path. In "blocks/blocks.0/fc", the item of a Sequential repeats that one's name."""
    parts = layer.split("/")
    return ".".join(part for part, after in zip(parts, [*parts[1:], ""], strict=True) if not _is_item(after, part))


def _is_item(part: str, container: str) -> bool:
    return part.startswith(container + ".") and part[len(container) + 1 :][:1].isdigit()


def user_stacklevel() -> int:
    """The `stacklevel` with which the caller's `warnings.warn` points at the user's line."""
    return _user_frame()[1]


def called_by_user() -> bool:
    """Whether the function that asks was called directly from the user's code."""
    return not sys._getframe(2).f_code.co_filename.startswith(_OURS)


def _user_frame() -> tuple[FrameType, int]:
    frame, level = sys._getframe(2), 1
    while frame.f_back and frame.f_code.co_filename.startswith(_OURS):
        frame, level = frame.f_back, level + 1
    return frame, level
