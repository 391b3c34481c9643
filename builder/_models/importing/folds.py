"""Turns a tensor that PyTorch's default exporter computed from a parameter back into that parameter, where it can."""

from collections.abc import Callable, Collection
from functools import partial

import numpy as np
from attrs import Factory, define

from builder._models.importing import patterns, views
from builder._models.importing.plan import Form, Plan, Tensor
from builder._models.importing.record import stem
from builder._models.importing.roles import Role
from verify._exports import Array

REEXPORT = "Export the module with optimize=False."
_PERMUTING = {"permute", "t", "transpose", "numpy_T", "mT"}
_REPEATING = {"embedding", "expand", "repeat", "tile", "index", "index_select", "repeat_interleave"}
# Ops whose result holds elements of their input and no others, and those that only give them indices.
_SELECTING = {
    *_PERMUTING,
    *_REPEATING,
    *("view", "unsafe_view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "slice", "select", "narrow"),
    *("flip", "roll", "getitem", "clone", "contiguous", "alias", "to_copy", "type_as", "arange", "val"),
}


@define(eq=False)
class Parameters:
    """Adds the module's parameters to a plan. Each is added once, so all of its copies are tied."""

    plan: Plan
    parts: dict[str, list[str]] = Factory(dict)  # of each parameter, the tensors that hold it or some of it

    def whole(
        self, name: str, stored: str, view: views.View = views.same, extract: Callable[[Array], Array] = views.same
    ) -> Form:
        """The form of a tensor that holds all of the parameter `name`, which `extract` gives."""
        if name not in self.plan.tensors:
            how = "" if stored == name else f", stored as {stored!r}"
            array = np.asarray(extract(self.plan.arrays[stored]), order="C")
            self.add(name, name, Tensor(array, Role.WEIGHT, f"a parameter of the module{how}", stored, extract))
        return Form(stored, (name,), view)

    def add(self, parameter: str, name: str, tensor: Tensor) -> None:
        tensor.module = parameter.rpartition(".")[0]
        self.plan.tensors[name] = tensor
        self.parts.setdefault(parameter, []).append(name)

    def folded(self, parameter: str, stored: str, sources: Collection[str], is_argument: bool) -> Form:
        """The form of a tensor that was computed from one parameter, by way of the values `sources`.

        `is_argument` says that the reader takes it as it is, or only transposed, even if the exporter has named it.
        """
        array, last, ops = self.plan.arrays[stored], stem(stored), {stem(name) for name in (stored, *sources)}
        if not sources and last == "exp" and (array > 0).all() and np.isfinite(array).all():
            return self.whole(parameter, stored, views.exponential, np.log)
        if not (last == "embedding" or (ops <= _SELECTING and (last != "val" or is_argument))):
            return self.lost([parameter], stored)
        for name in self.parts.get(parameter, ()):
            if view := views.relate(array, self.plan.tensors[name].array, permuted=bool(ops & _PERMUTING)):
                return Form(stored, (name,), view)
        if not sources and last in _PERMUTING and array.ndim == 2 and parameter not in self.parts:
            return self.whole(parameter, stored, views.transposed, views.transposed)
        return self._part(parameter, stored, repeats=bool(ops & _REPEATING) and array.size > 1)

    def joined(self, parameters: Collection[str], stored: str, sources: Collection[str]) -> Form:
        """The form of a tensor that was computed from several parameters. Of a zero state, a layer gives its bias."""
        of_zeros = stem(stored) in ("linear", "addmm") and any(stem(name) in ("zeros", "new_zeros") for name in sources)
        for name in parameters if of_zeros else ():
            bias = self.plan.tensors.get(name)
            is_telling = bias and bias.array.ndim == 1 and not views.is_uniform(bias.array)
            if bias and is_telling and (view := views.relate(self.plan.arrays[stored], bias.array, permuted=False)):
                return Form(stored, (name,), view)
        return self.lost(parameters, stored)

    def lost(self, parameters: Collection[str], stored: str) -> Form:
        """The form of a tensor from which its `parameters` cannot be recovered. It stands in for them."""
        if stored not in self.plan.tensors:
            reason = f"computed from {', '.join(map(repr, parameters))}"
            self.plan.tensors[stored] = Tensor(self.plan.arrays[stored], Role.WEIGHT, reason, stored)
            self.plan.doubt([stored], f"{stored!r} was {reason}, and would not train as the module does.", REEXPORT)
        for parameter in parameters:
            self.parts.setdefault(parameter, [])
        return Form(stored, (stored,))

    def _part(self, parameter: str, stored: str, repeats: bool) -> Form:
        """A selection of a parameter's elements trains as they do, if each element is held once."""
        plan, array = self.plan, self.plan.arrays[stored]
        name, others = plan.free_name(f"{parameter}.part"), self.parts.get(parameter, [])
        tensor = Tensor(array, Role.WEIGHT, f"what the model reads of {parameter!r}, stored as {stored!r}", stored)
        form = Form(stored, (name,))
        if repeats:
            first, rows = views.distinct_rows(array)
            if len(first) < rows.size:
                tensor.extract, form = (
                    partial(views.picked, rows=first),
                    Form(stored, (name,), partial(views.picked, rows=rows)),
                )
                tensor.array = tensor.extract(array)
        unclear = repeats and any(map(views.is_uniform, tensor.array.reshape(-1, array.shape[-1])))
        if repeats and not unclear and patterns.has_repeats(tensor.array):  # as in a table of relative positions
            elements, first, places = np.unique(array, return_index=True, return_inverse=True)
            unclear = array.itemsize < 4 or patterns.has_round_numbers(elements)  # these may be equal by chance
            if not unclear:
                tensor.array, tensor.extract = elements, partial(views.gathered, places=first)
                form = Form(stored, (name,), partial(views.gathered, places=places.reshape(array.shape)))
        if unclear or any(_overlap(tensor.array, plan.tensors[other].array) for other in others):
            problem = f"The file does not tell which elements of {stored!r} are one element of {parameter!r}."
            plan.doubt([name, *others], problem, REEXPORT)
        self.add(parameter, name, tensor)
        return form


def _overlap(array: Array, other: Array) -> bool:
    """Whether two selections share elements. A few equal ones are chance."""
    return bool(np.isin(array, other).sum() > min(array.size, other.size) // 100)
