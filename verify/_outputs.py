"""The verification of a node without subgraphs: its schema, then its op's check, then onnx's inference."""

from typing import NoReturn

from attrs import evolve

from verify._attributes import suggestion
from verify._catalogue import error
from verify._contents import track_contents
from verify._inference import describe, infer
from verify._rules import CHECKS
from verify._schemas import Schema, find_schema, op_names
from verify._signature import check_dtypes, check_output, output_dtype
from verify._site import Site, opsets_where, refuse
from verify._types import Type

error("op.unknown", [], "An op of the standard domain is one that ONNX defines.")
error("op.unavailable", [], "The opset has the op.")
error("op.inference", [], "onnx's own inference accepts the node, and settles the dtypes of its outputs.")
error("op.negative_size", [], "No output has a negative size.")
error("op.size_overflow", [], "Each size of an output fits in an int64.")


def require_schema(op: str, opset: int, path: str) -> Schema:
    return find_schema(op, opset) or _refuse_op(op, opset, path)


def output_types(site: Site) -> list[Type]:
    """Checks a node whose attributes and arity are right, and gives the types of its outputs."""
    types = _bare_types(site, check_dtypes(site))
    if site.outputs == 1 and (contents := track_contents(site, types[0])) is not None:
        types = [evolve(types[0], contents=contents)]
    return types


def _bare_types(site: Site, bound: dict[str, Type]) -> list[Type]:
    """The types of the outputs, without their contents."""
    check = CHECKS.get(site.op)
    shapes = check(site) if check else None
    dtypes = [output_dtype(site.schema.output(index), bound) for index in range(site.outputs)]
    inferred = infer(site) if shapes is None or any(d is None for d in dtypes) else [None] * site.outputs
    types = []
    for index, (dtype, found) in enumerate(zip(dtypes, inferred, strict=True)):
        type_ = found or (None if dtype is None else Type(dtype, None))
        name = site.schema.output(index).name
        if type_ is None:
            site.fail("op.inference", f"The dtype of {name} is not settled.", f"Check {describe(site)}.")
        type_ = type_ if shapes is None else evolve(type_, shape=shapes[index])
        for size in type_.shape or ():
            if isinstance(size, int) and not 0 <= size < 2**63:
                broken = "op.negative_size" if size < 0 else "op.size_overflow"
                site.fail(broken, f"{name} would be {type_}.", f"Check {describe(site)}.")
        check_output(site, index, type_)
        types.append(type_)
    return types


def _refuse_op(op: str, opset: int, path: str) -> NoReturn:
    if opsets := opsets_where(op, lambda _: True):
        refuse(path, "op.unavailable", f"Opset {opset} does not have {op}.", f"Use {opsets}.")
    fix = suggestion(op[:100], op_names()) or "Use the op's name in the ONNX spec, such as MatMul."
    refuse(path, "op.unknown", f"ONNX has no op {op!r:.100}.", fix)
