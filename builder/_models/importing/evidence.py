"""Judges the tensors of which a file says nothing, by their uses, their elements and their names."""

import re
from collections import defaultdict
from collections.abc import Container, Mapping

import numpy as np

from builder._models.importing import patterns, views
from builder._models.importing.plan import Plan, Tensor
from builder._models.importing.roles import Role
from builder._util.origin import dotted, layer_of
from verify._exports import Array

_USES = {
    Role.SETTING: "only configures an op",
    Role.NO_GRADIENT: "is read only where no gradient passes",
    Role.STATISTIC: "a running statistic",
    Role.WEIGHT: "is used as a weight",
}
_PRODUCTS = ("MatMul", "Gemm", "Conv", "ConvTranspose", "LSTM", "GRU", "RNN", "PRelu")
_FOLDED = re.compile(r"onnx::\w+")  # what PyTorch's old exporter computed from the module's tensors
_COMPUTED = re.compile(r"onnx::\w+|val_\d+|/.*_output_\d+")  # by either exporter, or by an optimizer
_LIFTED = re.compile(r"/Constant(OfShape)?(_\d+)?_output_0$")  # simplifiers make initializers of such nodes
_ATTRIBUTE = re.compile(r"(?!val_|scalar_tensor|convert_element|ortshared|_v_|.*Constant)(\w+\.)*[A-Za-z_]\w*")
_PARAMETER = re.compile(
    r"weight|bias|gamma|beta|alpha|lambda|token|emb|kernel|proj|query|layer_?scale|original\d|^([wb]\d*|cls|gain)$",
    re.IGNORECASE,
)
_BUFFER = re.compile(
    r"(\w+_)?buffer|(forward|inverse|mel)_basis|window(_sum)?|final_logits_bias|masked_bias|eps(ilon)?"
)
_MAYBE_BUFFER = re.compile(
    r"mean|std|var|^mu$|sigma|min|max|avg|stat|offset|shift|scale|buf|const|fix|froz|rand|noise|gauss|freq|mask|cache|"
    r"table|code|queue|mem|filter|^[uv]$|_[uv]$",
    re.IGNORECASE,
)
_MANY = 64  # elements
STATE_IT = "Name it in params= or in constants= of from_onnx."


def guess(array: Array, use: Role, has_cosine: bool = False) -> tuple[Role, str]:
    """The role of a tensor that is read as `use`, and the reason for it."""
    if array.ndim == 0:
        return Role.SETTING, "a scalar"
    with np.errstate(all="ignore"):
        start = array.flat[: patterns.MAX_INSPECTED]
        if not np.isfinite(start + start).all():
            return Role.SETTING, "a mask, with infinities or the lowest float"
    if use is Role.WEIGHT and patterns.is_sine_table(array):
        return Role.SETTING, "a table of sines and cosines"
    if use is Role.WEIGHT and has_cosine and patterns.is_frequencies(array):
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
            if role is Role.WEIGHT and (sign := _sign_of_a_constant(plan, name, from_pytorch)):
                role, reason = Role.SETTING, sign
            plan.tensors[name] = Tensor(array, role, reason, name, guessed=True)
    evidence = _Evidence(plan, copies, modules)
    evidence.tie_copies(apart)
    evidence.tie_transposes(apart)
    evidence.doubt_merged(from_pytorch)
    if from_pytorch:
        evidence.doubt_buffers()
        evidence.doubt_derived()


def _sign_of_a_constant(plan: Plan, name: str, from_pytorch: bool) -> str | None:
    array, is_factor = plan.arrays[name], _reads_as(plan, name, _PRODUCTS)
    if _LIFTED.search(name):
        return "was a Constant node"
    if not is_factor and patterns.is_triangle(array):
        return "a triangular mask"
    if from_pytorch and _BUFFER.fullmatch(name.rpartition(".")[2]):
        return "has the name of a buffer"
    if from_pytorch and not is_factor and _COMPUTED.fullmatch(name) and patterns.is_grid(array):
        return "a computed grid or mask"
    return None


class _Evidence:
    def __init__(self, plan: Plan, copies: Mapping[str, str], modules: Mapping[str, str]) -> None:
        self._plan, self._copies, self._modules = plan, copies, modules
        self._readers = {
            name: [node for node, _ in plan.consumers(name) if copies.keys().isdisjoint(node.output)]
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
            node, array, leaf = readers[0], tensor.array, name.rpartition(".")[2]
            if not _COMPUTED.fullmatch(name):
                if _BUFFER.fullmatch(leaf):
                    continue
                is_weight = name not in weights or _PARAMETER.search(leaf)
                unclear = not (is_weight or (not _MAYBE_BUFFER.search(leaf) and self._is_learned(name)))
                scalar = array.ndim == 0 and plan.uses.get(name) is Role.WEIGHT
                if _ATTRIBUTE.fullmatch(name) and (unclear or scalar or node.op_type == "Pow"):
                    plan.doubt([name], f"{name!r} may be a parameter or a buffer.", STATE_IT)
            elif name in weights and not (
                node.op_type.endswith(_PRODUCTS)
                or name.removeprefix("onnx::").startswith(_PRODUCTS)  # it is named after its first reader
                or (node.domain and node.op_type.endswith(("Attention", "Normalization", "Gelu")))
                or layer_of(node) in normalized
                or (node.op_type == "Add" and array.ndim == 1 and not products.isdisjoint(node.input))
                or self._is_learned(name)
            ):
                plan.doubt([name], f"{name!r} was computed from a parameter or from a buffer.", STATE_IT)

    def doubt_derived(self) -> None:
        """The old exporter folds arithmetic on a parameter, such as `w / scale`, even if `w` is read elsewhere too."""
        plan = self._plan
        named = {
            (array.shape, patterns.ranking(array)): name
            for name, array in self._weights().items()
            if not _COMPUTED.fullmatch(name)
        }
        for name, tensor in plan.tensors.items():
            if not (tensor.guessed and _FOLDED.fullmatch(name) and (order := patterns.ranking(tensor.array))):
                continue
            source = named.get((tensor.array.shape, order))
            if source and not np.array_equal(plan.arrays[source], tensor.array):
                problem = f"{name!r} seems to be computed from {source!r}, and would not follow it in training."
                plan.doubt([name, source], problem, "Export the module with do_constant_folding=False.")

    def _is_learned(self, name: str) -> bool:
        """Whether the elements vouch for a parameter. Near the top of a model they may be the data's statistics."""
        array, module = self._plan.arrays[name], self._modules_of(name)[0]
        depth = module.count(".") + bool(module)
        return depth >= (1 if array.size >= _MANY else 3) and patterns.looks_learned(array)


def _reads_as(plan: Plan, name: str, ops: Container[str]) -> bool:
    return any(node.op_type in ops for node, _ in plan.consumers(name))


def _differing(path: str, other: str) -> frozenset[str]:
    """Two dotted paths without their common end: the modules of which one may be a deep copy of the other."""
    first, second = path.split("."), other.split(".")
    while first and second and first[-1] == second[-1]:
        del first[-1], second[-1]
    return frozenset([".".join(first), ".".join(second)])
