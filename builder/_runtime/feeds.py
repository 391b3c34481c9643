"""Users' arrays, checked and brought to the dtypes that the graph declares."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np

from builder._ir.value import Value
from builder._util.errors import FeedError
from verify._exports import Array, DType, Size, dtype_name, is_float, shapes_differ, suggestion

T = TypeVar("T")
# The keys are names or Values. The items are arrays, lists, numbers, tensors or DataFrames, in any mix.
Feeds: TypeAlias = Mapping[Any, Any]


def check_feeds(feeds: Feeds, known: Mapping[str, Value], needed: Sequence[Value]) -> dict[str, Array]:
    """An array for each of the `needed` inputs. Feeds for the other `known` ones are ignored."""
    feeds = check_feed_names(feeds, known, needed)
    arrays = {value.name: convert(value.name, feeds[value.name], value.dtype) for value in needed}
    check_shapes({name: array.shape for name, array in arrays.items()}, needed)
    return arrays


def check_feed_names(feeds: Feeds, known: Mapping[str, Value], needed: Sequence[Value]) -> Mapping[str, Any]:
    """Returns the feeds by name, if each is for a `known` input and all the `needed` ones are there."""
    if not isinstance(feeds, Mapping):
        raise FeedError(f'Give a dict of input names to arrays, such as {{"x": x}}, not a {type(feeds).__name__}.')
    feeds = by_name(feeds, known)
    for name in feeds:
        if name not in known:
            hint = suggestion(str(name), known) or f"The inputs are {list(known)}."
            raise FeedError(f"The feed {name!r} names no input. {hint}")
    for value in needed:
        if value.name not in feeds:
            raise FeedError(f"The input {value.name!r} has no feed. Give it an array of {value._type}.")
    return feeds


def by_name(items: Mapping[Any, T], known: Mapping[str, Value]) -> Mapping[str, T]:
    """Replaces each key that is a Value, which must be one of the `known` inputs, by its name."""
    values = [key for key in items if isinstance(key, Value)]
    for value in values:
        if known.get(value.name) is not value:
            foreign = value._kind == "input" or any(x._graph is not value._graph for x in known.values())
            raise FeedError(
                f"{value.name!r}, made at {value._origin}, is no input of this model. "
                + ("Use the values of its own builder." if foreign else "Only b.run may be fed other values.")
            )
        if value.name in items:
            raise FeedError(f"The input {value.name!r} is given twice, by name and as a Value. Leave out one.")
    return {key.name if isinstance(key, Value) else key: items[key] for key in items} if values else items


def check_shapes(shapes: Mapping[str, tuple[int, ...]], needed: Sequence[Value]) -> dict[Size, int]:
    """Checks the feeds' shapes, and returns the number for each size.

    Sizes with one name must be equal. Gradients need that, and onnxruntime does not check it.
    """
    seen: dict[Size, tuple[int, str]] = {}
    for value in needed:
        name, actual, declared = value.name, shapes[value.name], value._type.shape
        if shapes_differ(actual, declared):
            raise FeedError(
                f"The feed {name!r} has the shape {list(actual)}. Give it the shape {list(declared or ())}."
            )
        for symbol, size in zip(declared or (), actual, strict=False):
            first, source = seen.setdefault(symbol, (size, name))
            if size != first:
                raise FeedError(
                    f"The dim {symbol} is {first} in the feed {source!r}, but {size} in {name!r}. "
                    "Make them equal, or declare the inputs with different names for it."
                )
    return {symbol: size for symbol, (size, _) in seen.items()}


def check_arrays(given: Feeds, current: Mapping[str, Array], strict: bool = True) -> dict[str, Array]:
    """Copies of `given` that can replace the `current` arrays of the same names."""
    if not isinstance(given, Mapping):
        raise FeedError(f"Give a dict of names to arrays, such as a state_dict(), not a {type(given).__name__}.")
    missing = [name for name in current if name not in given]
    # PyTorch's batch norm counts its batches. Ours has no use for that.
    unknown = [name for name in given if name not in current and str(name).split(".")[-1] != "num_batches_tracked"]
    if (given or current) and len(missing) == len(current):
        raise FeedError(
            f"No name matches: the arrays are {listed(list(given))}, and the model's are {listed(missing)}. "
            "Rename the arrays, or give the layers their names with name=. A layer has no weights until its first call."
        )
    if strict and (missing or unknown):
        raise FeedError(
            f"The names do not match: {listed(missing)} are missing, and {listed(unknown)} are unknown. "
            "Give exactly the model's, or pass strict=False."
        )
    arrays = {name: convert(name, given[name], current[name].dtype).copy() for name in given if name in current}
    for name, array in arrays.items():
        if array.shape != current[name].shape:
            raise FeedError(
                f"{name!r} has the shape {list(array.shape)}. Give it the shape {list(current[name].shape)}."
            )
    return arrays


def listed(names: Sequence[str]) -> str:
    """The first few of a list that may hold every weight of a model."""
    return f"{list(names[:8])}" + (f" and {len(names) - 8} more" if len(names) > 8 else "")


def as_array(name: str, data: Any) -> Array:
    """`data` as a NumPy array. It may be a list, a PyTorch tensor, or a pandas Series or DataFrame."""
    if type(data) is np.ndarray and data.dtype.kind != "O":
        return data
    if _is_instance(data, "pandas", "DataFrame"):
        return _from_frame(name, data)
    if getattr(data, "mask", None) is not None and np.ma.is_masked(data):  # np.ma is slow to import
        raise FeedError(f"{name!r} has masked elements, which a graph cannot skip. Give .filled(value) instead.")
    try:
        array = _from_tensor(data) if _is_instance(data, "torch", "Tensor") else np.asarray(data)
        return _from_objects(array) if array.dtype.kind == "O" and array.ndim and array.size else array
    except (TypeError, ValueError, RuntimeError) as error:
        raise FeedError(f"{name!r} is not an array: {error}") from None


def _is_instance(data: object, package: str, class_name: str) -> bool:
    """Imports nothing: a package that is not loaded has made no object."""
    return isinstance(data, getattr(sys.modules.get(package), class_name, ()))


def _from_tensor(tensor: Any) -> Array:
    if tensor.is_floating_point() and tensor.element_size() < 4:  # NumPy lacks bfloat16, and float32 holds it exactly
        tensor = tensor.float()
    return np.asarray(tensor.numpy(force=True))


def _from_frame(name: str, frame: Any) -> Array:
    """Converts column by column, since pandas joins columns of different kinds into an array of objects."""
    if not frame.shape[1] or not len(frame):
        return np.empty(frame.shape)
    dtypes = set(frame.dtypes)
    if len(dtypes) == 1 and isinstance(dtype := dtypes.pop(), np.dtype) and dtype.kind in "biuf":
        return np.asarray(frame)
    columns = [as_array(f"{name}[{label}]", column) for label, column in frame.items()]
    others = [label for label, array in zip(frame, columns, strict=True) if array.dtype.kind not in "biufc"]
    if others and not all(array.dtype.kind == "O" for array in columns):
        raise FeedError(
            f"{name!r} has the columns {listed(others)}, which are not numbers. "
            "Drop them, or encode them, as with pandas.get_dummies."
        )
    if nested := [label for label, array in zip(frame, columns, strict=True) if array.ndim > 1]:
        raise FeedError(f"{name!r} has arrays in the columns {listed(nested)}. Give one number in each cell.")
    return np.stack(columns, axis=1)


def _from_objects(array: Array) -> Array:
    """An array of Python objects as numbers, with NaN for pandas' missing value. Text stays as it is."""
    items = array.ravel().tolist()
    texts = sum(isinstance(item, str | bytes) for item in items)
    if texts == len(items):
        return array
    if texts:
        raise ValueError("it mixes text with numbers or missing values. Give only numbers, or only text.")
    missing = getattr(sys.modules.get("pandas"), "NA", np.nan)
    numbers = np.array([np.nan if item is missing else item for item in items])
    if numbers.dtype.kind == "O":
        odd = next((item for item in numbers.flat if np.asarray(item).dtype.kind == "O"), items[0])
        raise ValueError(f"it holds {odd!r:.80}. Give floats, bools, or integers that fit in 64 bits.")
    return numbers.reshape(array.shape + numbers.shape[1:])


def convert(name: str, data: Any, dtype: DType) -> Array:
    """`data` as a contiguous array of `dtype`. Floats may be rounded; nothing else may change."""
    array = np.asarray(as_array(name, data), order="C")
    if array.dtype == dtype:
        return array
    kinds = (
        "biuf" if is_float(dtype) else {"b": "iu", "i": "biu", "u": "biu", "O": "U", "c": "biufc"}.get(dtype.kind, "")
    )
    kind = "f" if array.dtype.name.startswith(("bfloat", "float")) else array.dtype.kind  # NumPy files those under V
    if array.size and kind not in kinds:
        if kind == "f" and np.isnan(array).any():
            raise FeedError(
                f"{name!r} has missing values or NaNs, which {dtype_name(dtype)} cannot hold. "
                "Fill them, as with .fillna(value), or drop those rows."
            )
        raise FeedError(
            f"{name!r} is {dtype_name(array.dtype)}, but must be {dtype_name(dtype)}. "
            f'If that loses nothing, convert it with .astype("{dtype.name}").'
        )
    with np.errstate(over="ignore"):
        result = array.astype(dtype)
    overflows = is_float(dtype) and np.isinf(result).sum() > np.isinf(array).sum()
    if overflows or (dtype.kind in "biu" and not np.array_equal(result, array)):
        raise FeedError(f"{name!r} has numbers that do not fit in {dtype_name(dtype)}. Declare a wider dtype.")
    return result
