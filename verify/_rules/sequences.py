"""Sequences. A size with no name stands for one that may differ from element to element."""

from verify._catalogue import warning
from verify._rules.common import OpCheck, Shapes
from verify._site import Site
from verify._sizes import unknown


def _element(site: Site) -> Shapes:
    shape = site.shape(0)
    return [shape and tuple(size if isinstance(size, int) or not size.anonymous else unknown() for size in shape)]


warning("sequence.keepdims", ["SplitToSequence"], "`keepdims` is not 0 beside a scalar `split`.", since=11)


def _split(site: Site) -> Shapes:
    if site.shape(1) != () or site.attr("keepdims"):
        return None
    problem = "The spec ignores keepdims=0 beside a scalar split, but onnxruntime drops the axis."
    site.warn("sequence.keepdims", problem, "Leave out split to drop the axis, or keepdims to keep it.")
    return [None]


CHECKS: dict[str, OpCheck] = {"SequenceAt": _element, "SplitToSequence": _split}
