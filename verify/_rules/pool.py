"""MaxPool, AveragePool, LpPool and their global forms. The schema says which attributes each version has."""

from verify._catalogue import error, warning
from verify._rules.common import OpCheck, Shapes, check_choice, check_kernel_exists
from verify._rules.window import (
    GLOBAL_POOLS,
    POOLS,
    check_data_rank,
    check_list,
    check_windows,
    count_windows,
    spatial_rank,
)
from verify._site import Site
from verify._sizes import Shape, Size, unknown, unknowns
from verify._window import Window

DROPS_LAST_WINDOW = 22
_MAX_WINDOWS_TRIED = 1024
_FIRST_IN_RUNTIME = {"AveragePool": 7, "LpPool": 2, "GlobalLpPool": 2}

error("pool.storage_order", ["MaxPool"], "`storage_order` is 0 or 1.", since=8)
warning("pool.flag", POOLS, "`ceil_mode` and `count_include_pad` are 0 or 1.", since=7)


def _pool(site: Site) -> Shapes:
    check_data_rank(site)
    _check_p(site)
    check_choice(site, "pool.storage_order", "storage_order", [0, 1])
    rank = spatial_rank(site, site.shape(0))
    check_list(site, "kernel_shape", rank or 0, 1)
    # Only LpPool-1 may leave kernel_shape out, and it does not say what that means.
    windows = check_windows(site, site.attr("kernel_shape", unknowns(rank or 0)))
    x = None if rank is None else site.shape(0) or unknowns(2 + rank)
    check_runtime(site, x)
    if x is None:
        return [None]
    counts = [_count(site, axis, window, x[axis]) for axis, window in enumerate(windows, 2)]
    for name in ("ceil_mode", "count_include_pad"):
        if site.attr(name, 0) not in (0, 1):
            site.warn("pool.flag", f"Implementations disagree on {name}={site.attr(name)}.", "Give 0 or 1.")
            counts = list(unknowns(len(counts)))
    return [(*x[:2], *counts)] * site.outputs


def _global_pool(site: Site) -> Shapes:
    check_data_rank(site)
    _check_p(site)
    x = site.shape(0)
    check_runtime(site, x)
    return [x and (*x[:2], *[1] * (len(x) - 2))]


error("pool.p", ["LpPool", "GlobalLpPool"], "`p` is positive.")


def _check_p(site: Site) -> None:
    if not (p := site.attr("p", 2)) > 0:
        site.fail("pool.p", f"p is {p}, for which there is no Lp norm.", "Give a positive p, such as 1 or 2.")


warning(
    "pool.runtime",
    (*POOLS, *GLOBAL_POOLS, "MaxUnpool"),
    "onnxruntime has a CPU kernel for this version and dtype. It pools up to 3 axes, and only the batch may be empty.",
)


def check_runtime(site: Site, x: Shape | None) -> None:
    dtypes = ["float32", "float16"]
    if site.op == "MaxPool" and site.schema.version >= 8:
        dtypes += ["float64", "int8", "uint8"]
    check_kernel_exists(site, "pool.runtime", dtypes, since=_FIRST_IN_RUNTIME.get(site.op, 1))
    if site.op == "GlobalLpPool" and site.schema.version >= 22:
        problem = f"onnxruntime has no GlobalLpPool at opset {site.opset}."
        site.warn("pool.runtime", problem, "Use opset 21, or an LpPool whose kernel_shape is the whole of X.")
    if x and len(x) > 5:
        problem = f"X {list(x)} has {len(x) - 2} spatial axes, but onnxruntime pools over at most 3."
        site.warn("pool.runtime", problem, "Pool in two steps, with a reshape between them.")
    if x and 0 in x[1:]:
        problem = f"X {list(x)} is empty, but onnxruntime lets only the batch be."
        site.warn("pool.runtime", problem, "Give X channels and spatial sizes of 1 or more.")


warning("pool.pads", (*POOLS, "MaxUnpool"), "`pads` are less than `kernel_shape`.")


def check_pads(site: Site, axis: int, window: Window) -> bool:
    """Whether onnxruntime takes these pads."""
    if not isinstance(window.kernel, int) or max(window.begin, window.end) < window.kernel:
        return True
    site.warn(
        "pool.pads",
        f"pads of {window.begin} and {window.end} on axis {axis} reach kernel_shape {window.kernel}, "
        "which onnxruntime refuses.",
        "Keep pads below the kernel's size, and do the rest with a Pad node.",
    )
    return False


warning("pool.empty_window", POOLS, "Each dilated window has a tap inside the data.", since=10)
warning("pool.ceil_valid", POOLS, "`ceil_mode` does not go with `auto_pad` VALID and a stride.", since=10)
warning(
    "pool.ceil_mode",
    POOLS,
    "The window that `ceil_mode` adds starts inside the data or its leading pad.",
    since=10,
    until=DROPS_LAST_WINDOW - 1,
)


def _count(site: Site, axis: int, window: Window, size: Size) -> Size:
    count = count_windows(site, axis, window, size, "kernel_shape")
    if not check_pads(site, axis, window):
        return unknown() if window.ceil_mode else count
    if isinstance(size, int) and isinstance(count, int) and size and _has_empty_window(window, size, count):
        problem = f"With dilations {window.dilation}, a window on axis {axis} misses all {size} elements of X."
        site.warn("pool.empty_window", problem, "Implementations disagree on its value. Pad or dilate less.")
    if window.ceil_mode and window.auto_pad == "VALID" and window.stride > 1:
        problem = "Implementations disagree on whether ceil_mode applies with auto_pad='VALID'."
        site.warn("pool.ceil_valid", problem, "Leave auto_pad out.")
        return unknown()
    if site.schema.version < DROPS_LAST_WINDOW and window.count_all(size) != window.count(size):
        if isinstance(size, int):
            site.warn(
                "pool.ceil_mode",
                f"With ceil_mode and these pads, the last window on axis {axis} starts beyond the input. "
                f"This opset's spec and shape inference count {window.count_all(size)} windows; "
                f"onnxruntime gives {count}.",
                f"Set ceil_mode=0, or use opset {DROPS_LAST_WINDOW} or later, which drops that window.",
            )
        return unknown()
    return count


def _has_empty_window(window: Window, size: int, count: int) -> bool:
    starts = range(-window.begin, 0, window.stride)[: min(count, _MAX_WINDOWS_TRIED)]
    return any(start % window.dilation >= size for start in starts)


CHECKS: dict[str, OpCheck] = {**dict.fromkeys(POOLS, _pool), **dict.fromkeys(GLOBAL_POOLS, _global_pool)}
