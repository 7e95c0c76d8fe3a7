"""What the batching transforms do to elements. Dicts, tuples and lists are structure; all else is a leaf."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib import import_module
from itertools import islice
from typing import Any

import numpy as np

from oncemap.values.packing import is_tensor
from oncemap.values.window import Window


def _across(elements: Sequence[Any], join: Callable[..., Any], structure: tuple[type, ...], *settings: Any) -> Any:
    """`join(leaves, *settings)` for each leaf. A setting has the elements' structure, or is one value for all."""
    first = elements[0]
    kinds = set(map(type, elements)) if issubclass(type(first), structure) else ()
    if not kinds or type(None) in kinds:
        return join(elements, *settings)
    keys: Any = first.keys() if isinstance(first, dict) else range(len(first))
    if len(kinds) > 1 or len(set(map(len, elements))) > 1:
        raise ValueError("The elements of a batch must have the same structure. For lists, see padded_batch.")

    def member(key: Any) -> Any:
        try:
            inner = [setting[key] if isinstance(setting, dict | tuple) else setting for setting in settings]
        except KeyError:
            raise ValueError(
                f"The padded shapes and values need an entry for {key!r} too, which may be None."
            ) from None
        return _across([element[key] for element in elements], join, structure, *inner)

    return {key: member(key) for key in keys} if isinstance(first, dict) else type(first)(map(member, keys))


def across_leaves(elements: Sequence[Any], join: Callable[[Sequence[Any]], Any]) -> Any:
    """Lists are leaves here."""
    return _across(elements, join, (dict, tuple))


def for_leaves(element: Any, change: Callable[[Any], Any]) -> Any:
    return across_leaves([element], lambda leaves: change(leaves[0]))


def stack(elements: Sequence[Any]) -> Any:
    """Grain's batch: an array for each leaf."""
    return _across(elements, stack_leaves, (dict, tuple, list))


def stack_leaves(leaves: Sequence[Any], advice: str = "See padded_batch.") -> Any:
    try:
        if is_tensor(leaves[0]):
            return import_module("torch").stack(list(leaves))
        stacked = np.array(leaves)
    except (ValueError, RuntimeError):
        shapes = sorted({tuple(np.shape(leaf)) for leaf in leaves})
        raise ValueError(f"Cannot batch values of the shapes {shapes[:4]}. {advice}") from None
    if stacked.dtype.kind == "f" and all(type(leaf) is int for leaf in leaves):
        # NumPy makes floats of small integers beside those from 2**63.
        return np.array(leaves, np.uint64 if min(leaves) >= 0 else object)
    return stacked


def pad_and_stack(elements: Sequence[Any], shapes: Any, fill: Any, default_size: int | None = None) -> Any:
    """tf.data's padded batch. Lists are arrays here."""
    return _across(
        elements, lambda leaves, shape, value: _pad(leaves, shape, value, default_size), (dict, tuple), shapes, fill
    )


def _pad(leaves: Sequence[Any], shape: Any, fill: Any, default_size: int | None) -> Any:
    if is_tensor(leaves[0]) and str(leaves[0].dtype) == "torch.bfloat16":
        # NumPy has no such type.
        return _pad([leaf.float() for leaf in leaves], shape, fill, default_size).bfloat16()
    arrays = list(map(np.asarray, leaves))
    # An empty list has no type and no inner shape of its own.
    filled = [array for array in arrays if array.size] or arrays
    if len({array.ndim for array in filled}) > 1:
        raise ValueError("Cannot pad values that have different numbers of dimensions.")
    longest = np.max([a.shape for a in arrays if a.ndim == filled[0].ndim], axis=0).astype(int).tolist()
    wanted = [None] * len(longest) if shape is None else [shape] if isinstance(shape, int) else list(shape)
    if len(wanted) != len(longest):
        raise ValueError(f"The padded shape {wanted} does not fit values with {len(longest)} dimensions.")
    sizes = [(default_size or most) if size in (None, -1) else size for size, most in zip(wanted, longest, strict=True)]
    if any(most > size for size, most in zip(sizes, longest, strict=True)):
        raise ValueError(f"A value of shape {longest} is larger than the padded shape {sizes}; padding never cuts.")
    dtype = np.result_type(*{array.dtype for array in filled})
    if fill is not None:
        dtype = _with_room_for(fill, dtype, has_values=bool(filled[0].size))
    batch = np.zeros((len(arrays), *sizes), dtype) if fill is None else np.full((len(arrays), *sizes), fill, dtype)
    for position, array in enumerate(arrays):
        if array.size:
            batch[position, ...][tuple(slice(size) for size in array.shape)] = array
    return import_module("torch").from_numpy(batch) if is_tensor(leaves[0]) else batch


def _with_room_for(fill: Any, dtype: np.dtype[Any], has_values: bool) -> np.dtype[Any]:
    if isinstance(fill, str | bytes):
        if has_values and dtype.kind in "biuf":
            raise ValueError(f"Cannot pad numbers with {fill!r}. Give a padding value for each member.")
        return np.result_type(dtype, np.asarray(fill))
    is_outside = type(fill) is int and dtype.kind in "iu" and not np.iinfo(dtype).min <= fill <= np.iinfo(dtype).max
    if is_outside and dtype == np.uint64:
        raise ValueError(f"Cannot pad values of type uint64 with {fill}.")
    return np.result_type(dtype, np.min_scalar_type(fill) if is_outside else fill)


def unstack(element: Any) -> list[Any]:
    """Splits the first axis of every leaf."""
    if not isinstance(element, dict | tuple):
        if isinstance(element, str | bytes) or not isinstance(element, Iterable) or not getattr(element, "ndim", 1):
            raise ValueError(f"Cannot unbatch a value of type {type(element).__name__}, which has no first axis.")
        # Iterating over a frame would give its column names.
        return list(np.asarray(element) if hasattr(element, "columns") else element)
    members = list(map(unstack, element.values() if isinstance(element, dict) else element))
    if len(set(map(len, members))) > 1:
        raise ValueError(f"Cannot unbatch leaves of the lengths {list(map(len, members))}.")
    rows = zip(*members, strict=True)
    return [dict(zip(element, row, strict=True)) for row in rows] if isinstance(element, dict) else list(rows)


def window_per_leaf(elements: Sequence[Any]) -> Any:
    return across_leaves(elements, Window)


def listed(elements: Any, max_fan_out: int | None) -> list[Any]:
    """The elements that a function returned for one."""
    if isinstance(elements, str | bytes | Mapping) or not isinstance(elements, Iterable):
        raise TypeError(f"The function must return a list, a generator or a dataset, not a {type(elements).__name__}.")
    if max_fan_out is None:
        if not isinstance(elements, list) and getattr(elements, "is_endless", False):
            raise ValueError("The function returned an endless dataset. Cut it with take(n), or repeat afterwards.")
        return list(elements)
    found = list(islice(elements, max_fan_out + 1))
    if len(found) > max_fan_out:
        raise ValueError(f"The flat map gave more than max_fan_out={max_fan_out} elements.")
    return found
