"""What becomes of a file's float tensors: the params, states and constants, and how each node reads them."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import partial
from typing import Self

import onnx
from attrs import Factory, define, frozen

from builder._ir.metadata import Doubt
from builder._models.importing import views
from builder._models.importing.roles import Role, Roles
from builder._onnx.header import all_nodes
from builder._util.errors import BuildError
from verify._exports import Array, suggestion

Slot = tuple[tuple[str, ...], int]  # a node, by its outputs, and the index of one of its inputs
Reading = tuple[onnx.NodeProto, int]
ROUNDING = ("QuantizeLinear", "DequantizeLinear", "Cast")


@define(eq=False)
class Tensor:
    """A param, a state or a constant. `extract` gives its array from that of the file's tensor `stored`."""

    array: Array
    role: Role
    reason: str
    stored: str | None
    extract: Callable[[Array], Array] = views.same
    module: str | None = None  # if its name and its readers do not tell
    guessed: bool = False  # whether the role comes from the graph alone


@frozen(eq=False)
class Form:
    """The file's tensor `stored`, as a view of the plan's tensors `pieces`."""

    stored: str
    pieces: tuple[str, ...]
    view: views.View = views.same


@frozen
class Stated:
    """What the user says about the tensors."""

    params: Sequence[str] = ()
    constants: Sequence[str] = ()
    tied: Sequence[Sequence[str]] = ()
    accept_guesses: bool = False

    @classmethod
    def of(cls, params: object, constants: object, tied: Iterable[object], accept_guesses: bool) -> Self:
        """Checks the arguments of `from_onnx`."""
        groups = [_strings("tied", group) for group in tied] if isinstance(tied, list | tuple) else [[]]
        if any(len(group) < 2 for group in groups):
            raise BuildError(
                f'tied is {tied!r:.80}. Give a list of groups of names, such as [("a.weight", "b.weight")].'
            )
        return cls(_strings("params", params), _strings("constants", constants), groups, bool(accept_guesses))


@define(eq=False)
class Plan:
    """Starts with the file's `arrays`, and ends with a tensor or a form for each of them."""

    graph: onnx.GraphProto
    arrays: Mapping[str, Array]
    roles: Roles
    uses: Mapping[str, Role]
    taken: frozenset[str]  # the names of the main graph
    tensors: dict[str, Tensor] = Factory(dict)
    forms: dict[str, Form] = Factory(dict)  # what a stored name stands for, unless it is a tensor's name
    reads: dict[Slot, Form] = Factory(dict)  # what it stands for at one input
    doubts: list[Doubt] = Factory(list)
    used_globs: set[str] = Factory(set)  # those of the user's that have matched
    aliases: dict[str, str] = Factory(dict)  # the other names of tied parameters
    remains: dict[str, list[str]] = Factory(dict)  # what is left of the module's tensors that are no weights here
    readers: dict[str, list[Reading]] = Factory(lambda: defaultdict(list))
    _originals: set[str] = Factory(set)  # the tensors that others are tied to

    def __attrs_post_init__(self) -> None:
        for node in all_nodes(self.graph.node):
            for index, name in enumerate(node.input):
                self.readers[name].append((node, index))

    def consumers(self, name: str) -> list[Reading]:
        """The readers of a tensor, with those behind casts and fake quantization in the place of these."""
        found, readings = [], list(self.readers[name])
        for node, index in readings:
            if node.op_type in ROUNDING and not index and self.readers[node.output[0]]:
                readings.extend(self.readers[node.output[0]])
            else:
                found.append((node, index))
        return found

    def is_decided(self, stored: str) -> bool:
        return stored in self.tensors or stored in self.forms

    def free_name(self, stem: str) -> str:
        name, count = stem, 0
        while name in self.tensors or name in self.taken:
            count += 1
            name = f"{stem}_{count}"
        return name

    def doubt(self, names: Iterable[str], problem: str, fix: str) -> None:
        self.doubts.append(Doubt(tuple(dict.fromkeys(names)), problem, fix))

    def tie(self, copy: str, name: str, view: views.View) -> None:
        """Replaces the tensor `copy` by a view of the tensor `name`."""
        is_alone = self.tensors.pop(copy).guessed and copy not in self._originals
        self._originals.add(name)
        if is_alone:  # no form has it yet, so a loop that was unrolled into many copies takes linear time
            self.forms[copy] = Form(copy, (name,), view)
            return
        if copy in self.arrays:
            self.forms.setdefault(copy, Form(copy, (copy,)))

        def moved(form: Form) -> Form:
            if copy not in form.pieces:
                return form
            pieces = tuple(name if piece == copy else piece for piece in form.pieces)
            inner = [view if piece == copy else views.same for piece in form.pieces]
            return Form(form.stored, pieces, view if form.view is views.same else partial(_nested, form.view, inner))

        self.forms = {stored: moved(form) for stored, form in self.forms.items()}
        self.reads = {slot: moved(form) for slot, form in self.reads.items()}

    def apply(self, stated: Stated) -> None:
        """Gives the user the last word. A doubt is settled once one of its tensors is named."""
        named = {name for group in stated.tied for name in group}
        for globs, role, argument in (
            (stated.params, Role.WEIGHT, "params"),
            (stated.constants, Role.SETTING, "constants"),
        ):
            for name in self._matches(globs):
                named.add(name)
                if tensor := self.tensors.get(name):
                    tensor.role, tensor.reason, tensor.guessed = role, f"named in {argument}=", False
        for first, *copies in stated.tied:
            for copy in copies:
                self._tie_as_stated(copy, first)
        self.doubts = [doubt for doubt in self.doubts if named.isdisjoint(doubt.names) and not stated.accept_guesses]

    def _matches(self, globs: Sequence[str]) -> list[str]:
        """The tensors that match, also by the name of a view of them, and the parameters that the file has lost."""
        meanings = {name: form.pieces for name, form in self.forms.items()}
        meanings |= {name: (name,) for name in (*self.tensors, *(n for doubt in self.doubts for n in doubt.names))}
        meanings |= {alias: (name,) for alias, name in self.aliases.items()}
        found = {glob: [name for name in meanings if matches(name, [glob])] for glob in globs}
        self.used_globs.update(glob for glob, names in found.items() if names)
        return [piece for names in found.values() for name in names for piece in meanings[name]]

    def _tie_as_stated(self, copy: str, first: str) -> None:
        (copy, turned), (name, first_turned) = self._resolve(copy), self._resolve(first)
        if copy == name:
            return
        view = views.relate(self.tensors[copy].array, self.tensors[name].array, permuted=turned != first_turned)
        if view is None:
            raise BuildError(
                f"{copy!r} cannot be tied to {name!r}: it is no copy, transpose or reshape of it, and no choice of "
                "its rows. Check the names in tied=."
            )
        self.tie(copy, name, view)

    def _resolve(self, name: str) -> tuple[str, bool]:
        """The tensor behind a name, and whether the name is that of its transpose."""
        if self.aliases.get(name, name) in self.tensors:
            return self.aliases.get(name, name), False
        if name in self.forms and len(self.forms[name].pieces) == 1:
            return self.forms[name].pieces[0], self.forms[name].view is views.transposed
        hint = suggestion(str(name), self.tensors) or "`onnxwright weights FILE` lists them."
        raise BuildError(f"{name!r} in tied= is no float initializer of the model. {hint}")


def _strings(argument: str, given: object) -> list[str]:
    items = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not all(isinstance(item, str) for item in items):
        raise BuildError(f"{argument} has {given!r:.80}. Give the names of tensors, as strings.")
    return list(map(str, items))


def matches(name: str, globs: Iterable[str]) -> bool:
    return any(name == glob or fnmatchcase(name, glob) for glob in globs)


def slot_of(node: onnx.NodeProto, index: int) -> Slot:
    return tuple(node.output), index


def _nested(outer: views.View, inner: Sequence[views.View], *pieces: object) -> object:
    return outer(*(view(piece) for view, piece in zip(inner, pieces, strict=True)))
