"""Judges the tensors of which a file says nothing, by their uses, their elements and their names."""

import math
import re
from collections import defaultdict
from collections.abc import Container, Mapping

import numpy as np

from builder._models.importing import views
from builder._models.importing.plan import Plan, Tensor
from builder._models.importing.roles import Role
from builder._util.origin import dotted, layer_of
from verify._exports import Array

_MAX_INSPECTED = 4096  # elements of a weight, which may be on disk
_USES = {
    Role.SETTING: "only configures an op",
    Role.NO_GRADIENT: "is read only where no gradient passes",
    Role.STATISTIC: "a running statistic",
    Role.WEIGHT: "is used as a weight",
}
_PRODUCTS = ("MatMul", "Gemm", "Conv", "ConvTranspose", "LSTM", "GRU", "RNN", "PRelu")
_FOLDED = re.compile(r"onnx::\w+")  # what PyTorch's old exporter computed from the module's tensors
_COMPUTED = re.compile(r"onnx::\w+|val_\d+")  # by either exporter
_LIFTED = re.compile(r"/Constant(OfShape)?(_\d+)?_output_0$")  # simplifiers make initializers of such nodes
_ATTRIBUTE = re.compile(r"(?!val_|scalar_tensor|convert_element|ortshared|_v_|.*Constant)(\w+\.)*[A-Za-z_]\w*")
_PARAMETER = re.compile(
    r"weight|bias|gamma|beta|alpha|lambda|token|emb|kernel|proj|query|layer_?scale|original\d|^[wb]\d*$", re.IGNORECASE
)
STATE_IT = "Name it in params= or in constants= of from_onnx."


def guess(array: Array, use: Role, has_cosine: bool = False) -> tuple[Role, str]:
    """The role of a tensor that is read as `use`, and the reason for it."""
    if array.ndim == 0:
        return Role.SETTING, "a scalar"
    with np.errstate(all="ignore"):
        start = array.flat[:_MAX_INSPECTED]
        if not np.isfinite(start + start).all():
            return Role.SETTING, "a mask, with infinities or the lowest float"
    if use is Role.WEIGHT and _is_sine_table(array):
        return Role.SETTING, "a table of sines and cosines"
    if use is Role.WEIGHT and has_cosine and _is_frequencies(array):
        return Role.SETTING, "rotary frequencies"
    return use, _USES[use]


def weigh_evidence(
    plan: Plan, copies: Mapping[str, str], modules: Mapping[str, str], apart: Container[str], from_pytorch: bool
) -> None:
    """Decides the rest of the plan. `copies` are the file's Identities of tensors, and `apart` must not be tied."""
    has_cosine = any(node.op_type == "Cos" for readers in plan.readers.values() for node, _ in readers)
    for name, array in plan.arrays.items():
        if not plan.is_decided(name):
            role, reason = guess(array, plan.uses.get(name, Role.WEIGHT), has_cosine)
            if role is Role.WEIGHT and _is_triangle(array) and not _reads_as(plan, name, _PRODUCTS):
                role, reason = Role.SETTING, "a triangular mask"
            elif role is Role.WEIGHT and _LIFTED.search(name):
                role, reason = Role.SETTING, "was a Constant node"
            plan.tensors[name] = Tensor(array, role, reason, name, guessed=True)
    evidence = _Evidence(plan, copies, modules)
    evidence.tie_copies(apart)
    evidence.tie_transposes(apart)
    evidence.doubt_merged(from_pytorch)
    if from_pytorch:
        evidence.doubt_buffers()


class _Evidence:
    def __init__(self, plan: Plan, copies: Mapping[str, str], modules: Mapping[str, str]) -> None:
        self._plan, self._copies, self._modules = plan, copies, modules
        self._readers = {
            name: [node for node, _ in plan.readers[name] if copies.keys().isdisjoint(node.output)]
            for name in plan.arrays
        }

    def _weights(self) -> dict[str, Array]:
        tensors = self._plan.tensors.items()
        return {name: t.array for name, t in tensors if t.guessed and t.role is Role.WEIGHT and self._readers[name]}

    def _modules_of(self, name: str) -> list[str]:
        layers = (layer_of(node) for node in self._readers[name])
        return list(dict.fromkeys(self._modules.get(layer) or dotted(layer) for layer in layers))

    def tie_copies(self, apart: Container[str]) -> None:
        """The old exporter gives a shared parameter one name, but folds it again for each call."""
        plan, weights = self._plan, self._weights()
        equal: dict[str, list[str]] = defaultdict(list)
        for name in weights:
            equal[self._copies.get(name, name)].append(name)
        named = [names for names in equal.values() if not views.is_uniform(weights[names[0]])]
        named = [[name for name in names if "." in name and not _FOLDED.fullmatch(name)] for names in named]
        clones = {_differing(name, names[0]) for names in named for name in names[1:]}
        for first, *others in equal.values():
            home, is_uniform = self._modules_of(first)[0], views.is_uniform(weights[first])
            firsts = {home: first}
            for name in others:
                module = self._modules_of(name)[0]
                if name in apart or ("." in name and not _FOLDED.fullmatch(name)):
                    continue
                twin = firsts.setdefault(module, name)
                again = layer_of(self._readers[name][0]) != layer_of(self._readers[twin][0])
                if twin != name and _FOLDED.fullmatch(name) and (again or not is_uniform):
                    plan.tie(name, twin, views.same)
                elif not is_uniform and _differing(module, home) not in clones:
                    self._doubt_tie(first, name, "equal")

    def tie_transposes(self, apart: Container[str]) -> None:
        """An output layer that is tied to an embedding is stored as its transpose."""
        matrices = {
            n: a for n, a in self._weights().items() if a.ndim == 2 and min(a.shape) > 1 and not views.is_uniform(a)
        }
        by_corner: dict[tuple[object, ...], list[str]] = defaultdict(list)
        for name, array in matrices.items():
            by_corner[array.shape, array[:4, :4].tobytes()].append(name)
        for name, array in matrices.items():
            if (
                name in apart
                or not _reads_as(self._plan, name, ["MatMul"])
                or np.array_equal(array[:4, :4], array[:4, :4].T)
            ):
                continue
            found = by_corner.get((array.shape[::-1], array[:4, :4].T.tobytes()), [])
            found = [
                other for other in found if other in self._plan.tensors and views.is_transpose(array, matrices[other])
            ]
            certain = [
                o
                for o in found
                if _reads_as(self._plan, o, ["Gather"]) or (_FOLDED.fullmatch(name) and not _FOLDED.fullmatch(o))
            ]
            if len(found) == len(certain) == 1:
                self._plan.tie(name, found[0], views.transposed)
            elif found and not any(name in doubt.names for doubt in self._plan.doubts):
                self._doubt_tie(found[0], name, "each other's transpose")

    def _doubt_tie(self, first: str, second: str, relation: str) -> None:
        problem = f"{first!r} and {second!r} are {relation}, and may be one tied weight or two."
        fix = f"Give from_onnx tied=[({first!r}, {second!r})], or params={second!r} to train them apart."
        self._plan.doubt([first, second], problem, fix)

    def doubt_merged(self, from_pytorch: bool) -> None:
        """Simplifiers store equal tensors once, and leave no Identity to tell. So does PyTorch's default exporter."""
        for name, array in self._weights().items():
            modules = [module for module in self._modules_of(name) if module]
            unplaced = [node.name for node in self._readers[name] if from_pytorch and node.name.startswith("node_")]
            if len(readers := modules or unplaced) > 1 and views.is_uniform(array):
                problem = f"{name!r} is read by {readers[0]!r} and {readers[1]!r}, and may be two equal weights merged."
                self._plan.doubt([name], problem, "Import the model as it was exported. " + STATE_IT)

    def doubt_buffers(self) -> None:
        """The old exporter stores parameters and buffers alike, and Python's numbers as Constant nodes."""
        plan, weights = self._plan, self._weights()
        normalized = {layer_of(node) for node in plan.graph.node if node.op_type == "InstanceNormalization"}
        products = {name for node in plan.graph.node if node.op_type == "MatMul" for name in node.output}
        for name, tensor in plan.tensors.items():
            if not (tensor.guessed and (readers := self._readers[name])):
                continue
            node, array = readers[0], tensor.array
            if not _COMPUTED.fullmatch(name):
                unclear = name in weights and not _PARAMETER.search(name.rpartition(".")[2])
                scalar = array.ndim == 0 and plan.uses.get(name) is Role.WEIGHT
                if _ATTRIBUTE.fullmatch(name) and (unclear or scalar or node.op_type == "Pow"):
                    plan.doubt([name], f"{name!r} may be a parameter or a buffer.", STATE_IT)
            elif name not in weights:
                continue
            elif node.op_type == "Conv" and len(node.input) == 3 and all(map(_FOLDED.fullmatch, node.input[1:])):
                problem = f"{name!r} has a batch norm folded into it, and would not train as the two layers do."
                plan.doubt([name], problem, "Export the module with do_constant_folding=False.")
            elif not (
                node.op_type.endswith(_PRODUCTS)
                or layer_of(node) in normalized
                or (node.op_type == "Add" and array.ndim == 1 and not products.isdisjoint(node.input))
            ):
                plan.doubt([name], f"{name!r} was computed from a parameter or from a buffer.", STATE_IT)


def _reads_as(plan: Plan, name: str, ops: Container[str]) -> bool:
    return any(node.op_type in ops for node, _ in plan.readers[name])


def _differing(path: str, other: str) -> frozenset[str]:
    """Two dotted paths without their common end: the modules of which one may be a deep copy of the other."""
    first, second = path.split("."), other.split(".")
    while first and second and first[-1] == second[-1]:
        del first[-1], second[-1]
    return frozenset([".".join(first), ".".join(second)])


def _is_triangle(array: Array) -> bool:
    """Whether an array is a causal mask, as factors of 1 and 0 or as terms of 0 and a large negative number."""
    if array.ndim < 2 or min(array.shape[-2:]) < 3:
        return False
    corner = array[(0,) * (array.ndim - 2)][:64, :64].astype(np.float64)
    low, high = sorted([corner[-1, 0], corner[0, -1]])
    if not ((low, high) == (0, 1) or (low <= -1e3 and high == 0)):
        return False
    return any(((corner == corner[-1, 0]) == np.tril(np.ones_like(corner, bool), k)).all() for k in (0, -1))


def _is_sine_table(array: Array) -> bool:
    """Whether the rows are sines and cosines of the positions 0, 1 and so on, at a first frequency of 1."""
    if array.ndim < 2 or array.size < 2 * array.shape[-1] or array.shape[-1] < 2:
        return False
    width = array.shape[-1]
    first, second = array.flat[: 2 * width].astype(np.float64).reshape(2, width)
    expected = math.cos(1) if first[0] else math.sin(1)
    return bool(np.isin(first, (0, 1)).all() and abs(second[0] - expected) < 4e-3 and abs(second).max() <= 1)


def _is_frequencies(array: Array) -> bool:
    if array.size != max(array.shape) or not 2 <= array.size <= _MAX_INSPECTED:
        return False
    values = array.ravel().astype(np.float64)
    return bool(values[0] == 1 and (np.diff(values) < 0).all() and 0 <= values[-1] <= 0.1)
