"""Ops that sample an image at given coordinates."""

from verify._catalogue import error, warning
from verify._rules.common import (
    OpCheck,
    Shapes,
    check_positive,
    check_rank,
    check_shape,
    check_within,
    described,
    read_shape,
)
from verify._rules.settings import check_choices, read_sizes
from verify._site import Site
from verify._sizes import unknowns

error(
    "gridsample.shapes",
    ["GridSample"],
    "`X` is [N, C, ...] and `grid` is [N, ..., r], with r spatial axes each. Before opset 20, r is 2.",
    since=16,
)
warning(
    "gridsample.runtime",
    ["GridSample"],
    "There are 2 spatial axes, or 3 if `mode` is not `cubic`. None is empty.",
    since=16,
)


def _grid_sample(site: Site) -> Shapes:
    check_choices(site)
    for index, layout in enumerate(["[N, C, H, W]", "[N, H_out, W_out, 2]"]):
        check_rank(site, "gridsample.shapes", index, layout, *((4, 4) if site.opset < 20 else (3, None)))
    rank = len(site.shape(0) or site.shape(1) or ())
    if not rank:
        return [None]
    x, grid = site.shape(0) or unknowns(rank), site.shape(1) or ()
    places = grid[1:-1] if len(grid) == rank else unknowns(rank - 2)
    reason = f"{described(site, 0)} has a batch of {x[0]} and {rank - 2} spatial axes"
    check_shape(site, "gridsample.shapes", 1, (x[0], *places, rank - 2), reason)
    if rank != 4 and (rank != 5 or site.attr("mode") == "cubic"):
        problem = f"onnxruntime has no mode {site.attr('mode')!r} for the {rank - 2} spatial axes of X."
        site.warn("gridsample.runtime", problem, "Give X 2 spatial axes, or 3 with mode 'linear' or 'nearest'.")
    if 0 in x[2:]:
        site.warn("gridsample.runtime", f"X {list(x)} has nothing to sample.", "Give X spatial sizes above 0.")
    return [(*x[:2], *places)]


error(
    "affinegrid.shapes",
    ["AffineGrid"],
    "`size` is [N, C, H, W] and `theta` is [N, 2, 3], or they are [N, C, D, H, W] and [N, 3, 4].",
    since=20,
)
warning("affinegrid.runtime", ["AffineGrid"], "No spatial size is 0.", since=20)


def _affine_grid(site: Site) -> Shapes:
    size = read_sizes(site, 1)
    check_rank(site, "affinegrid.shapes", 0, "[N, 2, 3] or [N, 3, 4]", 3, 3)
    if size is None:
        return [None]
    if len(size) not in (4, 5):
        site.fail("affinegrid.shapes", f"size has {len(size)} values.", "Give [N, C, H, W] or [N, C, D, H, W].")
    spatial = len(size) - 2
    check_shape(site, "affinegrid.shapes", 0, (size[0], spatial, spatial + 1), f"size is {list(size)}")
    if 0 in size[2:]:
        site.warn("affinegrid.runtime", f"onnxruntime refuses the size {list(size)}.", "Give spatial sizes above 0.")
    return [((site.shape(0) or size)[0], *size[2:], spatial)]


error(
    "roialign.shapes",
    ["RoiAlign"],
    "`X` is [N, C, H, W], `rois` is [R, 4] and `batch_indices` is [R]. The output's height and width are positive.",
    since=10,
)
error("roialign.batch", ["RoiAlign"], "Constant `batch_indices` are images of `X`.", since=10)
warning("roialign.runtime", ["RoiAlign"], "`sampling_ratio` is not negative.", since=10)


def _roi_align(site: Site) -> Shapes:
    check_choices(site)
    check_positive(site, "roialign.shapes", "output_height", "output_width")
    if (ratio := site.attr("sampling_ratio")) < 0:
        site.warn("roialign.runtime", f"onnxruntime refuses the sampling_ratio {ratio}.", "Give 0 for an adaptive one.")
    batch, channels, _, _ = read_shape(site, "roialign.shapes", 0, "N", "C", "H", "W")
    count, _ = read_shape(site, "roialign.shapes", 1, "num_rois", "4")
    check_shape(site, "roialign.shapes", 1, [count, 4], "a region has 4 coordinates")
    check_shape(site, "roialign.shapes", 2, [count], f"rois has {count} regions")
    check_within(site, "roialign.batch", 2, batch - 1, f"X has {batch} images")
    return [(count, channels, site.attr("output_height"), site.attr("output_width"))]


CHECKS: dict[str, OpCheck] = {"GridSample": _grid_sample, "AffineGrid": _affine_grid, "RoiAlign": _roi_align}
