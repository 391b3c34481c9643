"""Writes a group of nodes as C. All names in it are numbered here, so no text of a model enters the source."""

from collections.abc import Container, Iterable, Iterator, Sequence
from importlib.resources import files

from attrs import frozen

from builder._cpu.native import views
from builder._cpu.native.expressions import (
    C_TYPES,
    RESHAPING,
    SUMS,
    data_of,
    expression,
    literal,
    scalar,
    shape_of,
    summed_axes,
)
from builder._cpu.native.groups import is_row_sum
from builder._ir.node import Node
from builder._ir.value import Value
from verify._exports import BOOL, Shape, Size, elem_type, named

DOMAIN = "onnxwright.native"
_VARIABLES = C_TYPES | {BOOL: "int32_t"}  # as wide as a float, so that their vectors line up
_SHORT = 64  # a row up to this length is a constant in the source, so that its loop has no remainder to test for


@frozen(eq=False)
class _Operand:
    """As `Operand` in runtime.h, with a stride for each axis of the group's shape."""

    value: Value
    tensor: int
    role: str
    offset: Size
    strides: Shape
    is_written: bool = False


class Kernel:
    """The loops that compute the `outputs` of `nodes` from `inputs`. The values in `absorbed` are read in place."""

    def __init__(self, nodes: Sequence[Node], shape: Shape, outputs: Sequence[Value], absorbed: Container[Value]):
        self.outputs, self._nodes, self._shape = outputs, [node for node in nodes if node.op != "Concat"], shape
        made = {node.y for node in nodes}
        read = dict.fromkeys(x for node in nodes for x in data_of(node) if x not in made and scalar(x) is None)
        self.inputs = list(dict.fromkeys(views.source_of(x, absorbed) for x in read))
        # Each symbolic size is read from an input that has it.
        sizes = [size for x in self.inputs for size in shape_of(x)]
        self._symbols = {size: named(f"d[{k}]") for k, size in enumerate(sizes) if not isinstance(size, int)}
        self._operands = [self._read(x, absorbed) for x in read]
        self._operands += [x for tensor, y in enumerate(outputs, len(self.inputs)) for x in self._written(y, tensor)]
        self._has_rows = any(is_row_sum(n) or (n.op not in RESHAPING and shape_of(n.y) != shape) for n in nodes)
        self._extents, self._axes = self._merged_axes()

    def _sizes(self, shape: Shape) -> Shape:
        return tuple(size if isinstance(size, int) else self._symbols[size] for size in shape)

    def _read(self, value: Value, absorbed: Container[Value]) -> _Operand:
        found = views.access(value, absorbed, lambda source: self._sizes(shape_of(source)))
        strides = [0 if size == 1 else stride for size, stride in zip(shape_of(value), found.strides, strict=True)]
        tensor = next(k for k, x in enumerate(self.inputs) if x is found.source)
        return _Operand(value, tensor, "PLAIN", found.offset, (*[0] * (len(self._shape) - len(strides)), *strides))

    def _written(self, value: Value, tensor: int) -> list[_Operand]:
        node, role, shape = value._node, "PLAIN", shape_of(value)
        if node and node.op == "Concat":
            axis, strides = node.attr("axis"), views.contiguous(self._sizes(shape))
            step = self._sizes(self._shape)[axis] * strides[axis]
            return [_Operand(x, tensor, role, step * k, strides, True) for k, x in enumerate(node.operands)]
        if node and node.op in SUMS and not is_row_sum(node):
            role = "MEAN" if node.op == "ReduceMean" else "SUM"
            shape = tuple(1 if axis in summed_axes(node) else size for axis, size in enumerate(self._shape))
        return [_Operand(value, tensor, role, 0, views.contiguous(self._sizes(shape)), True)]

    def _merged_axes(self) -> tuple[list[Size], list[int]]:
        """Returns the extent of each loop, and its last axis. Axes that all operands cross in step share a loop."""
        extents, axes = list[Size](), list[int]()
        for axis, size in enumerate(self._sizes(self._shape)):
            if size == 1:
                continue
            stays_apart = not axes or (self._has_rows and axis == len(self._shape) - 1)
            if not stays_apart and all(x.strides[axes[-1]] == x.strides[axis] * size for x in self._operands):
                size *= extents.pop()
                axes.pop()
            extents.append(size)
            axes.append(axis)
        return extents, axes

    def _strides(self, operand: _Operand) -> list[Size]:
        return [*[0] * (2 - len(self._axes)), *(operand.strides[axis] for axis in self._axes)]

    def body(self) -> str:
        """The statements of a `Body` of runtime.h. Kernels that differ only in their sizes have the same."""
        steps = [self._strides(operand)[-1] for operand in self._operands]
        lines = _Body(self._nodes, self._operands, steps, self._shape if self._has_rows else None).lines()
        columns = self._extents[-1] if len(self._extents) > 1 else None
        fixed = [f"columns = {columns};"] if isinstance(columns, int) and columns <= _SHORT else []
        return "\n".join([*fixed, "for (int64_t row = 0; row < rows; row++) {", *lines, "}"])

    def launch(self, body: str) -> str:
        """The call that runs the function `body`, given the inputs' sizes in `d`."""
        sizes = [size for value in (*self.inputs, *self.outputs) for size in self._sizes(shape_of(value))]
        extents = [*[1] * (2 - len(self._extents)), *self._extents]
        operands = [
            _braces([x.tensor, x.value.dtype.itemsize if x.role == "PLAIN" else 8, x.role, x.offset, _braces(strides)])
            for x, strides in zip(self._operands, map(self._strides, self._operands), strict=True)
        ]
        splits_columns = int(len(self._extents) == 1)
        fields = [body, _array("int64_t", [*sizes, 0]), splits_columns, len(extents), _array("int64_t", extents)]
        return f"launch(call, (Loops){_braces([*fields, len(operands), _array('Operand', operands)])})"


class _Body:
    """The statements for one row. A sum along the row ends a loop over it, and a later loop computes what it needs."""

    def __init__(self, nodes: Sequence[Node], operands: Sequence[_Operand], steps: Sequence[Size], shape: Shape | None):
        self._nodes, self._operands = nodes, operands
        self._names = {value: f"v{k}" for k, value in enumerate([*(x.value for x in operands), *(n.y for n in nodes)])}
        self._elements: dict[Value, str] = {}  # where each value in memory is read
        self._targets: dict[Value, list[str]] = {}  # and written
        for k, (x, step) in enumerate(zip(operands, steps, strict=True)):
            stride = step if isinstance(step, int) else f"o[{k}].strides[rank - 1]"
            element = f"p{k}[i * {stride}]" if step else f"*p{k}"
            self._elements.setdefault(x.value, element)
            if x.is_written:
                self._targets.setdefault(x.value, []).append(element)
        self._stages: dict[Value, int] = {}  # the number of loops that must end before a value can be computed
        for node in nodes:
            self._stages[node.y] = max(self._stages.get(x, 0) for x in data_of(node)) + is_row_sum(node)
        self._in_memory = {x.value for x in operands if x.value not in self._stages}
        self._moving = {x.value for x, step in zip(operands, steps, strict=True) if step}  # along the row
        self._per_row = self._in_memory - self._moving
        self._per_row |= {n.y for n in nodes if shape and n.op not in SUMS and shape_of(n.y) != shape}

    def lines(self) -> Iterator[str]:
        for k, x in enumerate(self._operands):
            kind = C_TYPES[x.value.dtype] if x.role == "PLAIN" else "double"
            yield f"{kind} *p{k} = ({kind} *)pointers[{k}] + row * o[{k}].strides[rank - 2];"
        yield from (self._load(x.value) for x in self._operands if x.value in self._per_row & self._in_memory)
        for stage in range(1 + max(self._stages.values(), default=0)):
            for node in self._nodes:
                if node.y in self._per_row and self._stages[node.y] == stage and node.op not in SUMS:
                    yield from (self._define(node), *self._store(node.y))
            yield from self._loop(stage)

    def _loop(self, stage: int) -> Iterator[str]:
        due = [n for n in self._nodes if self._stages[n.y] - is_row_sum(n) == stage and n.y not in self._per_row]
        sums = [node for node in due if node.op in SUMS]
        stored = [node.y for node in due if node.op not in SUMS and node.y in self._targets]
        stored += [x for x in self._targets if x not in self._stages and not stage]  # a Concat only copies these
        if not (sums or stored):
            return
        # The sums along the row are kept in variables. The others add to their partial sums in memory.
        totals = {n.y: f"{self._names[n.y]}_sum" for n in sums if n.y not in self._moving}
        yield from (f"double {total} = 0;" for total in totals.values())
        yield "#pragma omp simd" + "".join(f" reduction(+:{total})" for total in totals.values())
        yield "for (int64_t i = 0; i < columns; i++) {"
        yield from self._compute([*stored, *(node.x for node in sums)])
        yield from (line for y in stored for line in self._store(y))
        for node in sums:
            x = self._name(node.x)
            term = f"{x} * {x}" if node.op == "ReduceSumSquare" else x
            yield f"{totals.get(node.y) or self._elements[node.y]} += {term};"
        yield "}"
        self._in_memory.update(stored)
        for node in sums:
            if is_row_sum(node):
                self._per_row.add(node.y)
                yield f"float {self._names[node.y]} = {totals[node.y]}{' / columns' * (node.op == 'ReduceMean')};"
                yield from self._store(node.y)
            elif node.y in totals:
                yield f"{self._elements[node.y]} += {totals[node.y]};"

    def _compute(self, values: Iterable[Value]) -> Iterator[str]:
        """Defines the elements of `values`, and of those that they need."""
        needed = set(values)
        for node in reversed(self._nodes):
            if node.y in needed and node.y not in self._in_memory and node.y not in self._per_row:
                needed.update(data_of(node))
        needed -= self._per_row
        yield from (self._load(x) for x in self._elements if x in needed and x in self._in_memory)
        yield from (self._define(node) for node in self._nodes if node.y in needed and node.y not in self._in_memory)

    def _name(self, value: Value) -> str:
        return self._names.get(value) or literal(scalar(value), value.dtype)

    def _load(self, value: Value) -> str:
        return f"{_VARIABLES[value.dtype]} {self._names[value]} = {self._elements[value]};"

    def _define(self, node: Node) -> str:
        operands = [self._name(x) for x in node.operands]
        return f"{_VARIABLES[node.y.dtype]} {self._names[node.y]} = {expression(node, operands)};"

    def _store(self, value: Value) -> list[str]:
        return [f"{target} = {self._names[value]};" for target in self._targets.get(value, ())]


class Library:
    """The source of a shared library, with a custom op for each distinct kernel."""

    def __init__(self) -> None:
        self._bodies: dict[str, str] = {}
        self._ops: dict[tuple[str, str], str] = {}

    def __bool__(self) -> bool:
        return bool(self._ops)

    def add(self, kernel: Kernel) -> str:
        """Returns the name of the kernel's op."""
        body = self._bodies.setdefault(kernel.body(), f"body{len(self._bodies)}")
        tensors = [*kernel.inputs, *kernel.outputs]
        types, ranks = [elem_type(x.dtype) for x in tensors], [len(shape_of(x)) for x in tensors]
        ports = f"{len(kernel.inputs)}, {len(kernel.outputs)}, {_array('int', types)}, {_array('int', ranks)}"
        return self._ops.setdefault((kernel.launch(body), ports), f"Fused{len(self._ops)}")

    def source(self) -> str:
        parts = [files(__package__).joinpath(name).read_text() for name in ("functions.h", "runtime.h")]
        parameters = "char *const *pointers, const Operand *restrict o, int rank, int64_t rows, int64_t columns"
        parts += [f"static void {name}({parameters}) {{\n{body}\n}}" for body, name in self._bodies.items()]
        for (launch, _), name in self._ops.items():
            parts.append(f"static Status run{name}(Call *call, const int64_t *d) {{ return {launch}; }}")
        kernels = ",\n".join(f'{{OP, "{name}", {ports}, run{name}}}' for (_, ports), name in self._ops.items())
        parts.append(f"static const Kernel kernels[] = {{\n{kernels}\n}};")
        add = f'add_kernels(options, base, "{DOMAIN}", kernels, {len(self._ops)})'
        return "\n".join([*parts, f"Status RegisterCustomOps(void *options, void *base) {{ return {add}; }}\n"])


def _braces(items: Iterable[object]) -> str:
    return f"{{{', '.join(map(str, items))}}}"


def _array(kind: str, items: Iterable[object]) -> str:
    return f"(const {kind}[]){_braces(items)}"
