"""Helpers that the checks of several families share. Each reports under the `rule` that it is given."""

from collections.abc import Callable, Collection, Sequence
from itertools import zip_longest
from typing import Any, TypeAlias

from verify._bounds import is_trackable, joint_size
from verify._site import Site
from verify._sizes import Shape, Size, differ, unknown, unknowns
from verify._types import MAX_CONTENTS

Shapes: TypeAlias = Sequence[Shape | None] | None
# Checks a node against its op's rules, and gives its output shapes, or None to leave them to onnx's inference.
OpCheck: TypeAlias = Callable[[Site], Shapes]


def check_choice(site: Site, rule: str, name: str, choices: Sequence[object]) -> None:
    value = site.attr(name)
    if value is not None and value not in choices:
        site.fail(rule, f"{name} is {value!r}.", f"Choose one of: {', '.join(map(repr, choices))}.")


def check_axes(site: Site, rule: str, name: str, axes: Sequence[int], rank: int) -> list[int]:
    """`axes`, counted from the front."""
    for axis in axes:
        if not -rank <= axis < rank:
            fix = f"Choose from {-rank} to {rank - 1}." if rank else "A scalar has no axes: reshape it first."
            site.fail(rule, f"{name} names axis {axis}, but the rank is {rank}.", fix)
    positive = [axis % rank for axis in axes]
    if len(set(positive)) < len(axes):
        site.fail(rule, f"{name} {list(axes)} names an axis twice.", "Name each axis once.")
    return positive


def check_axis(site: Site, rule: str, index: int = 0) -> int | None:
    """The attribute `axis` of an input, counted from the front. None if the input's rank is unknown."""
    shape, axis = site.shape(index), site.attr("axis", 0)
    if shape is None:
        return None
    if not -len(shape) <= axis < len(shape):
        given = "axis" if "axis" in site.attrs else "The default axis"
        fix = f"Choose from {-len(shape)} to {len(shape) - 1}." if shape else "A scalar has no axes: reshape it first."
        site.fail(rule, f"{given} is {axis}, but {described(site, index)} has rank {len(shape)}.", fix)
    return int(axis % len(shape))


def described(site: Site, index: int) -> str:
    """An input's name, with its shape if that is known."""
    shape = site.shape(index)
    return site.name(index) if shape is None else f"{site.name(index)} {list(shape)}"


def check_rank(site: Site, rule: str, index: int, layout: str, least: int, most: int | None = None) -> None:
    shape = site.shape(index)
    if shape is not None and (len(shape) < least or (most is not None and len(shape) > most)):
        wanted = f"{least} or more" if most is None else str(least) if least == most else f"{least} to {most}"
        problem = f"{described(site, index)} has rank {len(shape)}, but must have rank {wanted}."
        site.fail(rule, problem, f"Give {site.name(index)} the axes {layout}.")


def read_shape(site: Site, rule: str, index: int, *axes: str) -> Shape:
    """The shape of an input that must have just these axes."""
    check_rank(site, rule, index, f"[{', '.join(axes)}]", len(axes), len(axes))
    return site.shape(index) or unknowns(len(axes))


def check_shape(site: Site, rule: str, index: int, expected: Sequence[Size], reason: str) -> None:
    """Refuses an input that is certain not to have the shape `expected`. `reason` says what demands that."""
    shape = site.shape(index)
    if shape is not None and (len(shape) != len(expected) or any(map(differ, shape, expected))):
        name = site.name(index)
        site.fail(
            rule, f"{name} has the shape {list(shape)}, but {reason}.", f"Give {name} the shape {list(expected)}."
        )


def check_broadcasts_to(site: Site, rule: str, index: int, target: Shape | None, whose: str) -> None:
    """Refuses an input that does not broadcast to `target`, or would widen it."""
    shape = site.shape(index)
    if shape is None or target is None:
        return
    pairs = zip(reversed(shape), reversed(target), strict=False)
    if len(shape) > len(target) or any(own != 1 and differ(own, full) for own, full in pairs):
        site.fail(
            rule,
            f"{described(site, index)} does not broadcast to the shape {list(target)} of {whose}.",
            f"Axes pair up from the right. Give {site.name(index)} the size 1 or that of {whose} on each.",
        )


def check_positive(site: Site, rule: str, *names: str) -> None:
    for name in names:
        if (value := site.attr(name)) is not None and not value > 0:
            site.fail(rule, f"{name} is {value}.", f"Give {name} a value above 0.")


def check_within(site: Site, rule: str, index: int, most: Size, reason: str) -> None:
    """Refuses a known element of an input that is negative, or above `most`."""
    for number in site.numbers(index) or ():
        if number < 0 or (isinstance(most, int) and number > most):
            site.fail(rule, f"{site.name(index)} holds {number}, but {reason}.", f"Give values from 0 to {most}.")


def read_scalar(site: Site, rule: str, index: int) -> Any:
    """The element of an input with no axes, or None if it is absent or unknown."""
    if site.shape(index):
        name = site.name(index)
        site.fail(rule, f"{described(site, index)} is not a scalar.", f"Give {name} the shape [], with no axes.")
    return (site.contents(index) or (None,))[0]


def most_specific(*sizes: Size) -> Size:
    """Of sizes that the op demands to be equal, a number if there is one."""
    return next((size for size in sizes if isinstance(size, int)), sizes[0])


def trackable_shape(shape: Sequence[Size]) -> Shape:
    """A computed shape, without the symbolic sizes that are too involved to follow."""
    return tuple(size if isinstance(size, int) or is_trackable(size) else unknown() for size in shape)


def replaced(shape: Shape, axis: int, *sizes: Size) -> Shape:
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def same_shape(site: Site) -> Shapes:
    """The check of an op whose outputs have the shape of its first input."""
    return [site.shape(0)] * site.outputs


def read_vector(site: Site, rule: str, index: int) -> tuple[Any, ...] | None:
    """The elements of an input with one axis: None for each unknown one, or just None if its length is unknown."""
    shape, name = site.shape(index), site.name(index)
    if shape is not None and len(shape) != 1:
        site.fail(rule, f"{name} has the shape {list(shape)}.", f"Give {name} one axis.")
    if (contents := site.contents(index)) is not None:
        return contents
    return (None,) * shape[0] if shape and isinstance(shape[0], int) and shape[0] <= MAX_CONTENTS else None


def check_kernel_exists(site: Site, rule: str, dtypes: Collection[str], since: int = 1) -> None:
    """Warns unless onnxruntime's CPU provider can run this version of the op on its first input."""
    data = site.input(0)
    if site.schema.version < since:
        site.warn(rule, f"onnxruntime has no {site.op} at opset {site.opset}.", f"Use opset {since} or later.")
    elif data and data.label not in dtypes:
        problem = f"{site.name(0)} is {data.label}, for which onnxruntime has no {site.op} on the CPU."
        site.warn(rule, problem, f'Cast {site.name(0)} with .astype("float32").')


def broadcast_shapes(site: Site, rule: str, operands: Sequence[tuple[str, Shape]]) -> Shape:
    result: list[Size] = []
    columns = zip_longest(*(reversed(shape) for _, shape in operands), fillvalue=1)
    for back, sizes in enumerate(columns, 1):
        joint: Size = 1
        for size in sizes:
            wider = joint_size(joint, size)
            if wider is None:
                listed = " and ".join(f"{name} {list(shape)}" for name, shape in operands)
                site.fail(
                    rule,
                    f"{listed} do not broadcast: axis {-back} has the sizes {joint} and {size}.",
                    "Axes pair up from the right, and must be equal or 1. Reshape one operand.",
                )
            joint = wider
        result.append(joint)
    return tuple(reversed(result))
