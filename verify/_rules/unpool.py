"""MaxUnpool and Col2Im, which put the contents of windows back into an image."""

from typing import Any

from verify._catalogue import error, warning
from verify._rules.common import OpCheck, Shapes, check_kernel_exists, read_vector
from verify._rules.pool import check_pads, check_runtime
from verify._rules.window import check_cropped, check_data_rank, check_list, check_windows, count_windows, spatial_rank
from verify._site import Site
from verify._sizes import Shape, Size, differ, product, shapes_differ, unknown, unknowns
from verify._window import Window

error("unpool.indices", ["MaxUnpool"], "`I` has the shape of `X`.", since=9)
error("unpool.range", ["MaxUnpool"], "A constant `I` holds positions in the flattened output.", since=9)


def _max_unpool(site: Site) -> Shapes:
    check_data_rank(site)
    x, indices = site.shape(0), site.shape(1)
    rank = spatial_rank(site, x) or 1
    check_list(site, "kernel_shape", rank, 1)
    windows = check_windows(site, site.attr("kernel_shape"))
    x = x or unknowns(2 + rank)
    if indices is not None and shapes_differ(indices, x):
        problem = f"I has the shape {list(indices)}, but X has {list(x)}."
        site.fail("unpool.indices", problem, "Give I one index for each element of X, as MaxPool's Indices has.")
    if site.input(2):
        y = _stated_shape(site, x, windows)
    else:
        y = (*x[:2], *(check_cropped(site, a, w, w.transposed_size(x[a])) for a, w in enumerate(windows, 2)))
    for axis, window in enumerate(windows, 2):
        check_pads(site, axis, window)
    check_runtime(site, x)
    _check_positions(site, y)
    return [y]


def _check_positions(site: Site, y: Shape) -> None:
    room = product(y)
    for index in site.numbers(1) or ():
        if index < 0 or (isinstance(room, int) and index >= room):
            problem = f"I holds {index}, but the output {list(y)} has {room} elements, counted from 0."
            site.fail("unpool.range", problem, "Give the attributes of the MaxPool that made I, or its output_shape.")


error("unpool.output_shape", ["MaxUnpool"], "`output_shape` has the batch, channels and rank of `X`.", since=9)
warning("unpool.output_shape_small", ["MaxUnpool"], "`output_shape` does not make the output smaller.", since=9)


def _stated_shape(site: Site, x: Shape, windows: list[Window]) -> Shape:
    stated = _read_sizes(site, "unpool.output_shape", 2, least=0)
    if stated is None:
        return (*x[:2], *unknowns(len(windows)))
    if len(stated) != len(x) or shapes_differ(stated[:2], x[:2]):
        site.fail(
            "unpool.output_shape",
            f"output_shape is {list(stated)}, but X has the shape {list(x)}.",
            f"Give {len(x)} sizes: the batch and channels of X, then one for each spatial axis.",
        )
    natural = [window.transposed_size(count) for window, count in zip(windows, x[2:], strict=True)]
    room, least = product(stated[2:]), product(natural)
    if any(isinstance(size, int) and size < 1 for size in natural):
        problem = f"pads leave the sizes {natural}, which onnxruntime refuses even with an output_shape."
        site.warn("window.empty", problem, "Leave pads out.")
    elif isinstance(room, int) and isinstance(least, int) and room < least:
        problem = f"output_shape asks for {list(stated[2:])}, but onnxruntime makes no less than {natural}."
        site.warn("unpool.output_shape_small", problem, "Give the pads of the MaxPool too, or ask for more.")
    leading = [given if isinstance(given, int) else own for given, own in zip(stated[:2], x[:2], strict=True)]
    return (*leading, *stated[2:])


def _read_sizes(site: Site, rule: str, index: int, least: int) -> Shape | None:
    """The elements of an input that lists sizes. None if even their number is unknown."""
    elements: tuple[Any, ...] | None = read_vector(site, rule, index)
    if elements is None:
        return None
    sizes = tuple(unknown() if size is None else size for size in elements)
    if any(isinstance(size, int) and size < least for size in sizes):
        site.fail(rule, f"{site.name(index)} is {list(sizes)}.", f"Give sizes of {least} or more.")
    return sizes


error("col2im.rank", ["Col2Im"], "`input` has the layout [batch, channels * block size, blocks].", since=18)
error("col2im.image_shape", ["Col2Im"], "`image_shape` has a size of 0 or more for each spatial axis.", since=18)
error("col2im.block_shape", ["Col2Im"], "`block_shape` has a size of 1 or more for each spatial axis.", since=18)
warning("col2im.runtime", ["Col2Im"], "onnxruntime has a CPU kernel for the dtype, and needs a channel.", since=18)


def _col2im(site: Site) -> Shapes:
    columns = site.shape(0)
    if columns is not None and len(columns) != 3:
        problem = f"input {list(columns)} has rank {len(columns)}."
        site.fail("col2im.rank", problem, "Give input the layout [batch, channels * block size, blocks].")
    batch, rows, blocks = columns or unknowns(3)
    image = _read_sizes(site, "col2im.image_shape", 1, least=0)
    block = _read_sizes(site, "col2im.block_shape", 2, least=1)
    if image == ():
        site.fail("col2im.image_shape", "image_shape is empty.", "Give a size for each spatial axis.")
    if block == () or (image and block and len(image) != len(block)):
        problem = f"block_shape has {len(block)} sizes" + (f", but image_shape has {len(image)}." if image else ".")
        site.fail("col2im.block_shape", problem, "Give both one size for each spatial axis.")
    check_kernel_exists(site, "col2im.runtime", ["float32", "float16"])
    rank = len(image or block or ()) or spatial_rank(site)
    if rank is None:
        return [None]
    image, block = image or unknowns(rank), block or unknowns(rank)
    _check_blocks(site, blocks, image, check_windows(site, block))
    return [(batch, _channels(site, rows, block), *image)]


error("col2im.blocks", ["Col2Im"], "The last axis of `input` is as long as the image has blocks.", since=18)


def _check_blocks(site: Site, blocks: Size, image: Shape, windows: list[Window]) -> None:
    counts = [count_windows(site, a, w, image[a - 2], "block_shape", "image_shape") for a, w in enumerate(windows, 2)]
    if differ(blocks, product(counts)):
        site.fail(
            "col2im.blocks",
            f"input has {blocks} blocks, but image_shape {list(image)} with this block_shape and these strides, "
            f"pads and dilations has {' x '.join(map(str, counts))}.",
            f"Give the last axis of input the size {product(counts)}, or change those settings.",
        )
    if 0 in image:
        site.warn("window.empty", f"image_shape is {list(image)}, which onnxruntime refuses.", "Give sizes above 0.")


error("col2im.channels", ["Col2Im"], "The size of a block divides the second axis of `input`.", since=18)


def _channels(site: Site, rows: Size, block: Shape) -> Size:
    taps = product(block)
    if isinstance(rows, int) and isinstance(taps, int) and rows % taps:
        problem = f"input has {rows} on axis 1, which the {taps} elements of block_shape {list(block)} do not divide."
        site.fail("col2im.channels", problem, f"Give that axis the size channels * {taps}.")
    if rows == 0:
        site.warn("col2im.runtime", "input has no channel, which onnxruntime refuses.", "Leave this node out.")
    return rows // taps


CHECKS: dict[str, OpCheck] = {"MaxUnpool": _max_unpool, "Col2Im": _col2im}
