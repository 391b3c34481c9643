"""Einsum. Its equation never reaches onnx's inference, which hangs on some malformed ones."""

import re
from collections import Counter
from typing import NoReturn

from verify._bounds import joint_size
from verify._catalogue import error, warning
from verify._rules.common import OpCheck, Shapes, broadcast_shapes, described
from verify._site import Site
from verify._sizes import Shape, Size, differ, unknown

_TERM = re.compile(r"[A-Za-z]*(\.\.\.[A-Za-z]*)?")

error(
    "einsum.equation",
    ["Einsum"],
    "`equation` has a term for each input, of letters and at most one `...`. Its output names letters of those, each "
    "once.",
    since=12,
)
error(
    "einsum.rank", ["Einsum"], "A term has a letter for each axis, and every `...` stands for as many axes.", since=12
)
error("einsum.sizes", ["Einsum"], "Axes with one letter have one size. Between inputs a size of 1 stretches.", since=12)
warning(
    "einsum.runtime",
    ["Einsum"],
    "The output keeps the axes of `...`, and is written out if it has capital letters.",
    since=12,
)


def _einsum(site: Site) -> Shapes:
    terms, output = _parse(site)
    sizes: dict[str, Size] = {}
    batches: list[tuple[str, Shape]] = []
    for index, term in enumerate(terms):
        own, batch = _read_axes(site, index, term)
        if batch is not None:
            batches.append((f"the '...' of {site.name(index)}", batch))
        for letter, size in own.items():
            joint = joint_size(sizes.get(letter, 1), size)
            if joint is None:
                problem = f"{letter} is {size} in {described(site, index)}, but {sizes[letter]} in earlier Inputs"
                _fail(site, "einsum.sizes", problem, "Make the sizes equal, or use another letter.")
            sizes[letter] = joint
    ranks = sorted({len(batch) for _, batch in batches})
    if len(ranks) > 1:
        problem = f"'...' stands for {ranks[0]} axes in one of the Inputs and for {ranks[-1]} in another"
        _fail(site, "einsum.rank", problem, "Add leading axes of size 1 with Unsqueeze.")
    batch = broadcast_shapes(site, "einsum.sizes", batches)
    before, dots, after = output.partition("...")
    if batch and not dots:
        problem = f"The output of equation {site.attr('equation')!r:.80} drops '...', which onnxruntime refuses."
        site.warn("einsum.runtime", problem, "Keep '...' in the output, and sum with ReduceSum.")
    if dots and len(batches) < sum("..." in term for term in terms):
        return [None]
    return [(*(sizes[letter] for letter in before), *(batch if dots else ()), *(sizes[letter] for letter in after))]


def _parse(site: Site) -> tuple[list[str], str]:
    """The terms of the inputs, and that of the output."""
    left, arrow, output = site.attr("equation").replace(" ", "").partition("->")
    terms = left.split(",")
    for term in (*terms, output):
        if not _TERM.fullmatch(term):
            _fail(site, "einsum.equation", f"{term!r:.40} is not a term", "Use letters, and at most one '...'.")
    if len(terms) != len(site.inputs):
        problem = f"there are {len(terms)} terms for {len(site.inputs)} Inputs"
        _fail(site, "einsum.equation", problem, "Write one term for each, with commas between them.")
    counts = Counter(filter(str.isalpha, left))
    if not arrow:
        letters = "".join(sorted(letter for letter, count in counts.items() if count == 1))
        output = "..." * ("..." in left) + letters
        if letters != letters.lower():
            problem = f"onnxruntime misreads the capitals in the implicit output of equation {left!r:.80}."
            site.warn("einsum.runtime", problem, f"End the equation with '->{output}'.")
    for letter, count in Counter(filter(str.isalpha, output)).items():
        if count > 1 or letter not in counts:
            problem = f"the output has {letter}" + (" twice" if count > 1 else ", which no input has")
            _fail(site, "einsum.equation", problem, "Name each output axis once, with a letter of an input.")
    return terms, output


def _read_axes(site: Site, index: int, term: str) -> tuple[dict[str, Size], Shape | None]:
    """The size of each letter in one input, and the sizes of its `...` if it has one and they are known."""
    shape = site.shape(index)
    before, dots, after = term.partition("...")
    letters = before + after
    if shape is None:
        return {letter: unknown() for letter in letters}, None
    if len(letters) > len(shape) or (len(letters) < len(shape) and not dots):
        problem = f"{term!r:.40} names {len(letters)} axes, but {described(site, index)} has {len(shape)}"
        _fail(site, "einsum.rank", problem, "Write a letter for each axis, or '...' for several.")
    end = len(shape) - len(after)
    sizes: dict[str, Size] = {}
    for letter, size in zip(letters, shape[: len(before)] + shape[end:], strict=True):
        if differ(sizes.setdefault(letter, size), size):
            problem = f"{letter} is both {sizes[letter]} and {size} in {described(site, index)}"
            _fail(site, "einsum.sizes", problem, "A diagonal needs equal sizes.")
    return sizes, shape[len(before) : end] if dots else None


def _fail(site: Site, rule: str, problem: str, fix: str) -> NoReturn:
    site.fail(rule, f"In equation {site.attr('equation')!r:.80}, {problem}.", fix)


CHECKS: dict[str, OpCheck] = {"Einsum": _einsum}
