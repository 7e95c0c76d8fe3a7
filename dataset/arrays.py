"""Arrow arrays as NumPy arrays and torch tensors."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any

import numpy as np
import pyarrow as pa

from oncemap.values.buffers import to_numpy
from oncemap.values.convert import as_dicts, list_lengths
from oncemap.values.media import is_image
from oncemap.values.types import is_list, is_struct, is_text, leaves


@dataclass(frozen=True)
class Arrays:
    """As in `datasets`, integers become int64 and floats float32, unless a dtype is given."""

    is_torch: bool
    keeps_dtype: bool
    options: Mapping[str, Any]
    is_disposable: bool = False  # Nothing else uses the Arrow memory, so it may be handed out.

    def decoded(self, value: Any) -> Any:
        """Pixels and samples, with the channels first for torch. A list of them is stacked if they fit."""
        if isinstance(value, dict):
            return {name: self.decoded(member) for name, member in value.items()}
        if isinstance(value, list):
            items = list(map(self.decoded, value))
            layouts = {(getattr(item, "shape", None), getattr(item, "dtype", None)) for item in items}
            stack = import_module("torch").stack if self.is_torch else np.stack
            return stack(items) if len(layouts) == 1 and hasattr(items[0], "shape") else items
        if is_image(type(value)):
            pixels = np.asarray(value)
            return self.finished(np.atleast_3d(pixels).transpose(2, 0, 1) if self.is_torch else pixels)
        return self.finished(value) if isinstance(value, np.ndarray) else value

    def convert(self, array: pa.Array) -> Any:
        if (dense := dense_values(array)) is not None:
            return self._finished_without_loss(dense, array.type)
        if is_list(array.type):
            items, ends = array.flatten(), np.cumsum(list_lengths(array)).tolist()
            # One conversion for all rows where the items allow it.
            dense = dense_values(items)
            flat = None if dense is None else self._finished_without_loss(dense, items.type)
            bounds = zip([0, *ends], ends, strict=False)
            rows = [self.convert(items[start:stop]) if flat is None else flat[start:stop] for start, stop in bounds]
        elif is_struct(array.type):
            members = {
                name: list(self.convert(child)) for name, child in zip(array.type.names, array.flatten(), strict=True)
            }
            rows = as_dicts(members, len(array))
        elif not self.is_torch and not array.null_count and is_text(array.type):
            return np.array(array.to_pylist(), str)
        elif not self.is_torch and pa.types.is_temporal(array.type):
            return array.to_numpy(zero_copy_only=False)
        else:
            rows = array.to_pylist()
        if array.null_count:
            rows = [row if is_valid else None for row, is_valid in zip(rows, array.is_valid().to_pylist(), strict=True)]
        return rows if self.is_torch else np.fromiter(rows, object, len(rows))

    def _finished_without_loss(self, dense: Any, kind: pa.DataType) -> Any:
        """Integers with gaps are floats, and stay float64 where float32 would round them."""
        is_large = dense.dtype.kind == "f" and pa.types.is_integer(leaves(kind)[0]) and (abs(dense) > 2**24).any()
        return (replace(self, keeps_dtype=True) if is_large else self).finished(dense)

    def finished(self, dense: Any) -> Any:
        default = {"i": np.int64, "u": np.int64, "f": np.float32}.get(dense.dtype.kind, dense.dtype)
        is_kept = self.keeps_dtype or "dtype" in self.options or dense.dtype == np.uint64
        is_ours = self.is_disposable and dense.flags.writeable
        dense = dense.astype(dense.dtype if is_kept else default, copy=not is_ours)
        if self.is_torch:
            return import_module("torch").as_tensor(dense, **self.options)
        return np.asarray(dense, **self.options)


def dense_values(array: pa.Array) -> Any:
    """One NumPy array, or None unless the values are numbers in a rectangle. It may be a view of Arrow's memory."""
    kind = array.type
    if pa.types.is_floating(kind) or (pa.types.is_integer(kind) and array.null_count):
        return array.to_numpy(zero_copy_only=False) if array.null_count else to_numpy(array)
    if array.null_count:
        return None
    if pa.types.is_integer(kind) or pa.types.is_boolean(kind):
        return to_numpy(array)
    if is_list(kind) and len(array):
        lengths = list_lengths(array)
        if (lengths == lengths[0]).all() and (items := dense_values(array.flatten())) is not None:
            return items.reshape(len(array), lengths[0], *items.shape[1:])
    return None
