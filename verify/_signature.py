"""The numbers and dtypes of a node's inputs and outputs, checked against its schema."""

from collections.abc import Sequence

from verify._catalogue import error
from verify._schemas import Port
from verify._site import Site
from verify._types import DType, Type, dtype_name, is_float, tensor_dtypes

MAX_OUTPUTS = 100_000

error("op.input_count", [], "The node has no more inputs than the op takes.")
error("op.input_missing", [], "The node has each required input.")
error("op.output_count", [], "The node has each required output, and no more than the op gives.")
error("op.dtype", [], "Each input and output has a dtype that the op allows at this opset.")
error("op.dtype_mix", [], "Inputs that share a type variable have the same dtype.")


def check_arity(site: Site) -> None:
    source, given = site.schema.source, len(site.inputs)
    if given > source.max_input:
        opsets = site.opsets_where(lambda schema: schema.source.max_input >= given)
        site.fail(
            "op.input_count",
            f"{site.op} takes at most {source.max_input} inputs ({_names(site.schema.inputs)}), not {given}.",
            _further_ports(site, "inputs", given, opsets),
        )
    for index in range(max(given, source.min_input)):
        if site.input(index) is None and not site.schema.input(index).optional:
            site.fail(
                "op.input_missing",
                f"{site.op} needs the input {site.name(index)}.",
                f"Pass it at position {index}. The inputs are: {_names(site.schema.inputs)}.",
            )
    fewest, most = max(source.min_output, 1), min(source.max_output, MAX_OUTPUTS)
    if not fewest <= site.outputs <= most:
        opsets = site.opsets_where(lambda s: site.outputs <= min(s.source.max_output, MAX_OUTPUTS))
        span = str(most) if fewest == most else f"{fewest} to {most}"
        site.fail(
            "op.output_count",
            f"{site.op} gives {span} outputs ({_names(site.schema.outputs)}), not {site.outputs}.",
            f"Ask for outputs={fewest}."
            if site.outputs < fewest
            else _further_ports(site, "outputs", site.outputs, opsets),
        )


def check_dtypes(site: Site) -> dict[str, Type]:
    """Checks the inputs, and gives the type that they bind each of the schema's variables to."""
    bound: dict[str, Type] = {}
    binder: dict[str, int] = {}
    for index, type_ in enumerate(site.inputs):
        if type_ is None:
            continue
        port = site.schema.input(index)
        first = bound.setdefault(port.variable, type_) if port.homogeneous else type_
        first_index = binder.setdefault(port.variable, index)
        if first.kind != type_.kind:
            _refuse_mix(site, (first_index, first), (index, type_))
        if type_.kind not in port.kinds:
            _refuse_dtype(site, index, type_)
    return bound


def output_dtype(port: Port, bound: dict[str, Type]) -> DType | None:
    """The dtype of an output that is a plain tensor, if the schema and the inputs settle it."""
    kinds = {bound[port.variable].kind} if port.variable in bound else port.kinds
    return tensor_dtypes().get(next(iter(kinds))) if len(kinds) == 1 else None


def check_output(site: Site, index: int, type_: Type) -> None:
    port = site.schema.output(index)
    if type_.kind not in port.kinds:
        problem = f"The output {port.name} cannot be {type_.label} at opset {site.opset}."
        site.fail("op.dtype", problem, f"Choose one of: {_allowed(port)}.")


def _refuse_mix(site: Site, *operands: tuple[int, Type]) -> None:
    described = " and ".join(f"{site.name(index)} is {type_.label}" for index, type_ in operands)
    # The advice keeps a float, so that following it cannot truncate.
    (_, kept), (cast, _) = sorted(operands, key=lambda operand: not is_float(operand[1].dtype))
    site.fail(
        "op.dtype_mix",
        f"{described}, but they must have the same dtype.",
        f'Cast {site.name(cast)} with .astype("{dtype_name(kept.dtype)}").',
    )


def _refuse_dtype(site: Site, index: int, type_: Type) -> None:
    port = site.schema.input(index)
    opsets = site.opsets_where(lambda s: any(p.name == port.name and type_.kind in p.kinds for p in s.inputs))
    site.fail(
        "op.dtype",
        f"{site.name(index)} is {type_.label}, but must be one of: {_allowed(port)}.",
        f"Cast {site.name(index)} with .astype(...)" + (f", or use {opsets}." if opsets else "."),
    )


def _further_ports(site: Site, side: str, wanted: int, opsets: str | None) -> str:
    own = len(getattr(site.schema, side))
    names = {port.name: None for schema in site.versions() for port in getattr(schema, side)[own:wanted]}
    if opsets and names:
        return f"Leave out {' and '.join(names)}, or use {opsets}."
    return f"Leave out the extra {side}."


def _names(ports: Sequence[Port]) -> str:
    return ", ".join(port.name for port in ports) or "none"


def _allowed(port: Port) -> str:
    names = [dtype_name(dtype) for kind, dtype in tensor_dtypes().items() if kind in port.kinds]
    return ", ".join(names or sorted(port.kinds))
