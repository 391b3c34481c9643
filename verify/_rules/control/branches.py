"""If. From opset 11 its branches may give different shapes."""

from attrs import evolve

from verify._catalogue import error
from verify._rules.control.common import (
    Bodies,
    Types,
    check_aliases,
    check_ports,
    check_single,
    shapeless,
)
from verify._site import Site
from verify._sizes import shapes_differ, unknown
from verify._types import Type

error("if.cond", ["If"], "cond has one element.")
error("if.dtypes", ["If"], "Both branches give the same dtypes.")
error("if.shapes", ["If"], "Both branches give the same shapes.", until=10)


def check_if(site: Site, bodies: Bodies) -> Types:
    check_single(site, "if.cond", "cond", site.input(0))
    names, taken = ("then_branch", "else_branch"), bodies.computed(0)
    for name in names:
        check_ports(site, name, 0, "", site.outputs, "one for each output of the If")
        check_aliases(site, name)
    then, otherwise = (bodies.walk(name, [], reached=taken != (name == "else_branch")) for name in names)
    failed = [bodies.has_error(name) for name in names]
    types: Types = []
    for index, (a, b) in enumerate(zip(then, otherwise, strict=True)):
        if a and b and (a.kind != b.kind or (site.opset < 11 and shapes_differ(a.shape, b.shape))):
            problem = f"Output {index} is {a} in then_branch, but {b} in else_branch."
            if a.kind != b.kind:
                site.fail("if.dtypes", problem, "Cast one of them.")
            site.fail("if.shapes", problem, "Give them one shape, or use opset 11 or later.")
        if taken is not None:
            types.append(a if taken else b)
        elif a and b and failed[0] != failed[1] and (a if failed[0] else b).shape is None:
            types.append(b if failed[0] else a)  # a branch that fails gives nothing
        else:
            types.append(_either(a, b))
    return types


def _either(a: Type | None, b: Type | None) -> Type | None:
    if not a or not b or a.shape is None or b.shape is None or len(a.shape) != len(b.shape):
        return shapeless(a or b)
    return evolve(a, shape=tuple(x if x == y else unknown() for x, y in zip(a.shape, b.shape, strict=True)))
