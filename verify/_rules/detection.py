"""NonMaxSuppression."""

from verify._catalogue import error
from verify._rules.common import OpCheck, Shapes, check_choice, check_shape, described, read_shape
from verify._site import Site
from verify._sizes import unknown

_OPS = ["NonMaxSuppression"]

error("nms.shapes", _OPS, "`boxes` is [batch, boxes, 4], and `scores` is [batch, classes, boxes].", since=10)
error("nms.settings", _OPS, "`center_point_box` is 0 or 1, and `iou_threshold` is from 0 to 1.", since=10)


def _non_max_suppression(site: Site) -> Shapes:
    batch, count, _ = read_shape(site, "nms.shapes", 0, "batch", "boxes", "4")
    check_shape(site, "nms.shapes", 0, (batch, count, 4), "a box has 4 coordinates")
    _, classes, _ = read_shape(site, "nms.shapes", 1, "batch", "classes", "boxes")
    check_shape(site, "nms.shapes", 1, (batch, classes, count), f"must score each of {described(site, 0)}")
    check_choice(site, "nms.settings", "center_point_box", [0, 1])
    for threshold in site.numbers(3) or ():
        if not 0 <= threshold <= 1:
            site.fail("nms.settings", f"iou_threshold is {threshold}.", "Give a share from 0 to 1.")
    return [(unknown(), 3)]


CHECKS: dict[str, OpCheck] = {"NonMaxSuppression": _non_max_suppression}
