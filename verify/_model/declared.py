"""The types and tensors that a model states, checked alone and against what is inferred."""

import math

from attrs import evolve
from onnx import SparseTensorProto, TensorProto, TypeProto, ValueInfoProto, helper

from verify._catalogue import error, warning
from verify._model.scope import KnownValue, Scope
from verify._protos import MAX_AXES, is_external, storage_fault
from verify._sizes import Symbolic, shapes_differ
from verify._sparse import index_fault, layout_fault
from verify._types import ELEM_TYPES, MAX_CONTENTS, Type, dtype_name, type_from_proto

error("graph.tensor", [], "A stored tensor has a dtype, and as much data as its dims need.")
error("graph.declared_dtype", [], "A declared dtype is the one that the value has.")
error("graph.declared_shape", [], "A declared rank or size is the one that the value has.")
error("graph.ir_dtype", [], "The model's IR version has each dtype that the model stores or declares.")
warning("loop.declared_shape", ["Loop"], "A shape that a body declares is the one that the value has.")

# By the highest number among the dtypes that each IR version added.
_IR_VERSIONS = {15: 1, 16: 4, 20: 9, 22: 10, 23: 11, 24: 12, 26: 13, 28: 14}


def stored_type(scope: Scope, path: str, tensor: TensorProto) -> Type | None:
    """A tensor's type. Only a small one is read."""
    if fault := storage_fault(tensor):
        scope.report(path, "graph.tensor", f"The tensor {fault}.", "Export the model again.")
        return None
    _check_ir_version(scope, path, tensor.data_type)
    dtype, file = helper.tensor_dtype_to_np_dtype(tensor.data_type), scope.run.file
    readable = dtype.kind in "biuf" and (file.folder or not is_external(tensor))
    if readable and math.prod(tensor.dims) <= MAX_CONTENTS and not tensor.HasField("segment"):
        return Type.of(file.array(tensor))
    return Type(dtype, tuple(tensor.dims))


def sparse_type(scope: Scope, path: str, tensor: SparseTensorProto) -> Type | None:
    """Nodes read a sparse tensor as a dense one."""
    values = stored_type(scope, path, tensor.values)
    if values is None:
        return None
    indices = None
    if 0 not in tensor.values.dims and (indices := stored_type(scope, path, tensor.indices)) is None:
        return None
    fault = layout_fault(tensor)
    if not fault and indices and (known := indices.array) is not None:
        fault = index_fault(tensor.dims, known)
    if fault:
        fix = "Give it a vector of values, and an int64 index for each."
        scope.report(path, "graph.tensor", f"The sparse tensor {fault}.", fix)
        return None
    return Type(values.dtype, tuple(tensor.dims))


def check_declaration(scope: Scope, path: str, proto: TypeProto) -> None:
    while (field := proto.WhichOneof("value")) in ("sequence_type", "optional_type"):
        proto = getattr(proto, field).elem_type
    number = proto.tensor_type.elem_type
    if number in ELEM_TYPES:
        _check_ir_version(scope, path, number)
    elif number:
        problem = f"It is declared with the elem_type {number}, which is no dtype of ONNX."
        scope.report(path, "graph.declared_dtype", problem, "Correct the declaration.")


def reconcile(scope: Scope, path: str, info: ValueInfoProto, known: KnownValue) -> KnownValue:
    """Compares a value with its declaration, which also fills in what inference left open.

    Declared names of sizes are often loose, so only numbers count.
    """
    check_declaration(scope, path, info.type)
    stated, found = type_from_proto(info.type, {}), known.type
    if stated is None or known.omitted:
        return known
    if found is None:
        # A body's shapes may be those of one iteration only.
        trusted = evolve(stated, shape=None) if scope.loops or "shape" in known.misdeclared else stated
        return known if "dtype" in known.misdeclared else evolve(known, type=bounded(trusted))
    misdeclared = set(known.misdeclared)
    # A value may be passed where an optional one is declared, and back.
    if stated.dtype != found.dtype or ("seq" in stated.containers) != ("seq" in found.containers):
        misdeclared.add("dtype")
    if shapes_differ(stated.shape, found.shape):
        misdeclared.add("shape")
    if new := misdeclared - known.misdeclared:
        shape_rule = "loop.declared_shape" if scope.loops else "graph.declared_shape"
        problem = f"{info.name!r} is declared as {stated}, but is {found}."
        fix = "Correct the declaration, or what computes the value."
        scope.report(path, "graph.declared_dtype" if "dtype" in new else shape_rule, problem, fix)
    if misdeclared or scope.loops or stated.shape is None:
        return evolve(known, misdeclared=frozenset(misdeclared))
    pairs = zip(found.shape or stated.shape, stated.shape, strict=True)
    shape = tuple(b if isinstance(b, int) and not isinstance(a, int) and a.anonymous else a for a, b in pairs)
    return evolve(known, type=bounded(evolve(found, shape=shape)))


def bounded(type_: Type | None) -> Type | None:
    """Forgets a rank, or a product of symbols, that a chain of nodes could double at each step."""
    if type_ is None:
        return None
    if len(type_.shape or ()) > MAX_AXES or any(map(_is_huge, type_.shape or ())):
        return evolve(type_, shape=None, contents=None)
    return evolve(type_, contents=None) if type_.contents and any(map(_is_huge, type_.contents)) else type_


def _is_huge(size: object) -> bool:
    return isinstance(size, Symbolic) and any(len(names) > MAX_AXES or abs(n) >= 2**63 for names, n in size.terms)


def ir_version_with(data_type: int) -> int:
    """The first IR version that has a dtype."""
    return next((version for last, version in _IR_VERSIONS.items() if data_type <= last), 0)


def _check_ir_version(scope: Scope, path: str, number: int) -> None:
    needed = ir_version_with(number)
    if scope.run.ir_version < needed:
        name = dtype_name(helper.tensor_dtype_to_np_dtype(number))
        problem = f"IR version {scope.run.ir_version} does not have {name}."
        scope.report(path, "graph.ir_dtype", problem, f"Set ir_version to {needed} or more.", once=number)
