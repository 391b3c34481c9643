"""Names the adapter of each product, and chooses the products that the user's globs match."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from difflib import get_close_matches
from fnmatch import fnmatchcase

import numpy as np

from builder._ir import public_nodes
from builder._ir.value import Value
from builder._ir.walk import Live
from builder._util.errors import BuildError
from builder._util.origin import before_quantization
from builder.nn._lora.products import Product

# The names of weights into which PyTorch's old exporter or onnxruntime has folded a batch norm or a factor.
_FOLDED = re.compile(r"onnx::Conv_|Conv(Bn|Mul)Fusion|MatMulBnFusion")
_MAX_LISTED = 8


def adapter_names(products: Sequence[Product], live: Live) -> dict[Product, str]:
    """The path of each product's module, as peft has it. If a module has several weights, each goes by its own name.

    The products of one module by one weight get one name, so the calls of a module share their adapter.
    """
    tables = {node.x for node in live.nodes if node.op == "Gather"}
    members: dict[str, dict[Hashable, list[Product]]] = defaultdict(lambda: defaultdict(list))
    for product in products:
        weight, module = product.weight, _module(product, tables)
        if module and _is_folded(product):  # the adapter then means something else than the module's in peft
            module += ".folded"
        key = (weight.identity, weight.is_transposed != product.is_transposed) if weight else product
        members[module][key].append(product)
    for module, groups in members.items():
        calls = [product for group in groups.values() for product in group]
        if module and len(groups) > 1 and _read_copies(calls):
            members[module] = {module: calls}
    names: dict[Product, str] = {}
    taken = {module for module, groups in members.items() if module and len(groups) == 1}
    for module, groups in members.items():
        for group in groups.values():
            name = module
            if not module or len(groups) > 1:
                name, count = _weight_name(group[0]), 0
                while name in taken:
                    name = f"{_weight_name(group[0])}_{(count := count + 1)}"
                taken.add(name)
            names |= dict.fromkeys(group, name)
    return names


def choose(names: dict[Product, str], targets: Sequence[str], live: Live) -> dict[Product, str]:
    """The products that a glob matches, less those that a glob with a "!" matches."""
    labels = {product: _labels(product, name) for product, name in names.items()}
    wanted: set[Product] = set()
    unwanted: set[Product] = set()
    for target in targets:
        glob = target.removeprefix("!")
        found = [product for product in names if _matches(glob, labels[product])]
        if not found:
            raise BuildError(_no_match(glob, names, live))
        (wanted if glob == target else unwanted).update(found)
    chosen = {product: name for product, name in names.items() if product in wanted and product not in unwanted}
    if not chosen:
        raise BuildError(f'The targets {list(targets)} leave nothing to adapt. Add a glob without a "!", such as "*".')
    if refused := [(product, name) for product, name in chosen.items() if product.problem]:
        lines = [f"{name!r} ({product.node}): {product.problem}" for product, name in refused[:_MAX_LISTED]]
        raise BuildError(
            "\n  ".join([f"LoRA cannot adapt {len(refused)} of the products that its targets match.", *lines])
            + f"\nNarrow the targets, or leave a product out with one such as {'!' + refused[0][1]!r}."
        )
    return chosen


def _read_copies(products: Sequence[Product]) -> bool:
    """Whether a module's products are its calls, each with a copy of one weight, as a quantized export may have.

    The copies are equal, or the exporter has given each call a layer of its own.
    """
    if len({(product.shape, product.is_transposed) for product in products}) > 1:
        return False
    first, *others = [product.weight.source._array if product.weight else None for product in products]
    are_equal = first is not None and all(other is not None and np.array_equal(first, other) for other in others)
    return are_equal or len({product.node.origin.layer for product in products}) == len(products)


def is_module_path(name: str, product: Product) -> bool:
    """Whether an adapter has the name of a module, under which peft could find it."""
    owners = [tensor._graph.metadata.module_of(tensor) for tensor in _tensors(product)]
    return name in (public_nodes.Node(product.node).module, *owners)


def _is_folded(product: Product) -> bool:
    notes = product.node.source.metadata_props if product.node.source else ()
    calls = [note.value for note in notes if note.key == "pkg.torch.onnx.fx_node"]
    return bool(_FOLDED.match(_weight_name(product))) or any(re.search(r"aten\.\w*batch_norm", call) for call in calls)


def _module(product: Product, tables: set[Value]) -> str:
    """The module of the node, or that of its weight, if the node's is unknown or multiplies by a child's weight."""
    module, tensors = public_nodes.Node(product.node).module, _tensors(product)
    if len(tensors) != 1 or tensors[0] in tables:  # an embedding that is tied to it is another layer
        return module
    owner = tensors[0]._graph.metadata.module_of(tensors[0])
    return owner if not module or owner.startswith(f"{module}.") else module


def _tensors(product: Product) -> tuple[Value, ...]:
    return product.weight.tensors if product.weight else ()


def _weight_name(product: Product) -> str:
    tensors = _tensors(product)
    return before_quantization((tensors[0] if len(tensors) == 1 else product.operand).name)


def _labels(product: Product, name: str) -> set[str]:
    node = public_nodes.Node(product.node)
    given = {node.name, product.operand.name, *(tensor.name for tensor in _tensors(product))}
    return {name, node.module, *given, *(before_quantization(label) for label in given)} - {""}


def _matches(glob: str, labels: Iterable[str]) -> bool:
    """As in peft, a target may leave out the start of a dotted path."""
    return any(
        f".{label}".endswith(f".{glob}") or fnmatchcase(f".{label}", "*." + glob.removeprefix("*.")) for label in labels
    )


def _no_match(glob: str, names: dict[Product, str], live: Live) -> str:
    start = f"The target {glob!r} matches no product by a weight"
    if not names:
        return f"{start}: these outputs depend on none. Give LoRA the outputs of the model."
    nodes = map(public_nodes.Node, live.nodes)
    if others := sorted({node.op_type for node in nodes if node.module and _matches(glob, [node.module])}):
        start += f", only a module with the ops {', '.join(others[:_MAX_LISTED])}"
    families = list(dict.fromkeys(re.sub(r"\b\d+(?=\.)", "*", name) for name in names.values()))
    inner = any(_matches(f"{glob}.*", [name]) for name in names.values())
    parts = {name.rpartition(".")[2] for name in families}
    close = [f"{glob}.*"] if inner else get_close_matches(glob.lstrip("*."), sorted({*parts, *families}), 1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    more = ", ..." if len(families) > 2 * _MAX_LISTED else "."
    return f"{start}.{hint} Choose from: {', '.join(map(repr, families[: 2 * _MAX_LISTED]))}{more}"
