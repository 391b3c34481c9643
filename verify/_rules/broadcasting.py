"""Elementwise ops with several operands."""

from verify._catalogue import error, warning
from verify._rules.common import (
    OpCheck,
    Shapes,
    broadcast_shapes,
    check_broadcasts_to,
    check_choice,
    check_shape,
    described,
    read_scalar,
    same_shape,
)
from verify._rules.settings import check_choices
from verify._site import Site
from verify._sizes import differ, shapes_differ
from verify._types import is_float

_BINARY = ["Add", "Sub", "Mul", "Div", "Pow", "And", "Or", "Xor", "Equal", "Greater", "Less"]  # as NumPy from opset 7
_VARIADIC = ["Sum", "Mean", "Max", "Min"]  # as NumPy from opset 8
_LATER = ["Mod", "Where", "GreaterOrEqual", "LessOrEqual", "BitShift", "BitwiseAnd", "BitwiseOr", "BitwiseXor"]
_LATER.append("StringConcat")

error("broadcast.shapes", [*_BINARY, *_VARIADIC, *_LATER], "Paired from the right, sizes are equal or 1.", since=7)


def _broadcast(site: Site) -> Shapes:
    shapes = [site.shape(index) for index in range(len(site.inputs))]
    if shapes.count(shapes[0]) == len(shapes):
        return shapes[:1]
    known = [(site.name(index), shape) for index, shape in enumerate(shapes) if shape is not None]
    result = broadcast_shapes(site, "broadcast.shapes", known)
    return [result if len(known) == len(shapes) else None]


error(
    "broadcast.unavailable",
    [*_BINARY, *_VARIADIC, "Gemm"],
    "Operands have equal shapes: before opset 7 unless `broadcast` is 1, and before 8 in Sum, Mean, Max and Min.",
    until=7,
)


def _check_equal(site: Site, fix: str) -> None:
    known = [index for index in range(len(site.inputs)) if site.shape(index) is not None]
    for index in known[1:]:
        if shapes_differ(site.shape(known[0]), site.shape(index)):
            problem = f"{described(site, known[0])} and {described(site, index)} must have the same shape."
            site.fail("broadcast.unavailable", problem, fix)


def _variadic(site: Site) -> Shapes:
    if site.opset >= 8:
        return _broadcast(site)
    _check_equal(site, "Use opset 8 or later, which broadcasts.")
    return same_shape(site)


def _binary(site: Site) -> Shapes:
    if site.op == "Div":
        _check_divisor(site)
    if site.opset >= 7:
        return _broadcast(site)
    if site.attr("broadcast"):
        _check_run_of_axes(site)
    else:
        _check_equal(site, "Set broadcast=1, or use opset 7 or later.")
    return same_shape(site)


error(
    "broadcast.axis",
    _BINARY,
    "With `broadcast`, the second operand has one element, or the first one's sizes from `axis` on (its last ones by "
    "default).",
    until=6,
)
warning("broadcast.ones", _BINARY, "With `broadcast`, no single axis of size 1 is stretched.", until=6)


def _check_run_of_axes(site: Site) -> None:
    a, b = site.shape(0), site.shape(1)
    if a is None or b is None or (len(b) <= len(a) and not any(differ(size, 1) for size in b)):
        return
    start = site.attr("axis", len(a) - len(b))
    run = a[start:][: len(b)]
    unequal = [own for own, full in zip(b, run, strict=False) if differ(own, full)]
    place = f"from axis {start} on" if "axis" in site.attrs else "at its end"
    problem = f"{described(site, 1)} does not match the sizes of {described(site, 0)} {place}."
    if len(run) < len(b) or start < -len(a) or set(unequal) - {1}:
        site.fail("broadcast.axis", problem, "Set axis to where the sizes match, or use opset 7 or later.")
    if unequal:
        # The spec says that this "doesn't work yet", but ONNX's own tests of version 6 do it.
        site.warn("broadcast.ones", f"{problem} Only some runtimes stretch a size of 1.", "Use opset 7 or later.")


warning("divide.zero", ["Div", "Mod"], "A constant integer divisor has no 0.")


def _check_divisor(site: Site) -> None:
    divisor = site.input(1)
    if divisor and divisor.dtype.kind in "iu" and 0 in (divisor.contents or ()):
        problem = "B holds a 0. onnxruntime refuses to divide integers by it."
        site.warn("divide.zero", problem, "Divide by another number, or cast A and B to floats.")


error("mod.fmod", ["Mod"], "`fmod` is 0 or 1. Before opset 28 it is 1 for floats.", since=10)


def _mod(site: Site) -> Shapes:
    check_choice(site, "mod.fmod", "fmod", [0, 1])
    a = site.input(0)
    if a and is_float(a.dtype) and not site.attr("fmod") and site.opset < 28:
        problem = f"A is {a.label}, but fmod is 0, which opset {site.opset} has only for integers."
        site.fail("mod.fmod", problem, "Set fmod=1 for the sign of A, or use opset 28 or later for the sign of B.")
    _check_divisor(site)
    return _broadcast(site)


def _bit_shift(site: Site) -> Shapes:
    check_choices(site)
    return _broadcast(site)


error("prelu.slope", ["PRelu"], "`slope` broadcasts to `X` without widening it.", since=7)


def _prelu(site: Site) -> Shapes:
    if site.opset >= 7:
        check_broadcasts_to(site, "prelu.slope", 1, site.shape(0), "X")
    return same_shape(site)


error("clip.scalar", ["Clip"], "`min` and `max` are scalars.", since=11)


def _clip(site: Site) -> Shapes:
    for index in (1, 2):
        read_scalar(site, "clip.scalar", index)
    return same_shape(site)


error("glu.shapes", ["SwiGLU", "GeGLU"], "`A` and `B` have the same shape.", since=28)


def _gated(site: Site) -> Shapes:
    check_choices(site)
    if (gate := site.shape(0)) is not None:
        check_shape(site, "glu.shapes", 1, gate, f"A has {list(gate)} and {site.op} does not broadcast")
    return same_shape(site)


CHECKS: dict[str, OpCheck] = {
    **dict.fromkeys(_BINARY, _binary),
    **dict.fromkeys(_VARIADIC, _variadic),
    **dict.fromkeys(_LATER, _broadcast),
    "Mod": _mod,
    "BitShift": _bit_shift,
    "PRelu": _prelu,
    "Clip": _clip,
    "SwiGLU": _gated,
    "GeGLU": _gated,
}
