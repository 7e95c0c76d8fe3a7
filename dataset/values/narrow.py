"""When a rewritten column may keep its old, narrower type: only if no value changes."""

from collections.abc import Iterable, Iterator
from contextlib import suppress

import numpy as np
import pyarrow as pa
from msgspec import Struct

from oncemap.values.buffers import to_numpy
from oncemap.values.convert import conform
from oncemap.values.types import NUMBERS, is_bytes, is_list, is_struct, is_text, list_like, map_leaves

_MAX_EXACT_IN_FLOAT = 2**53
# As in `datasets`. These columns are most of a tokenized corpus.
_NARROW_BY_NAME = {
    "input_ids": pa.int32(),
    "attention_mask": pa.int8(),
    "token_type_ids": pa.int8(),
    "special_tokens_mask": pa.int8(),
}


class Extent(Struct, frozen=True, array_like=True):
    """What the driver needs to know of a column's values to settle its type without reading them."""

    low: int = 0  # of all integers
    high: int = 0
    needs_doubles: bool = False
    has_nulls: bool = False

    @classmethod
    def of(cls, array: pa.Array) -> "Extent":
        extents = [cls(has_nulls=array.null_count > 0)]
        for leaf in _leaf_arrays(array):
            if pa.types.is_integer(leaf.type) or leaf.type == pa.float64():
                numbers = to_numpy(leaf.drop_null() if leaf.null_count else leaf)
                if len(numbers) and numbers.dtype.kind != "f":
                    extents.append(cls(int(numbers.min()), int(numbers.max())))
                elif len(numbers):
                    with np.errstate(over="ignore"):
                        is_single = np.array_equal(numbers, numbers.astype(np.float32), equal_nan=True)
                    extents.append(cls(needs_doubles=not is_single))
        return cls.union(extents)

    @classmethod
    def union(cls, extents: Iterable["Extent"]) -> "Extent":
        distinct = set(extents) | {cls()}
        return cls(
            min(extent.low for extent in distinct),
            max(extent.high for extent in distinct),
            any(extent.needs_doubles for extent in distinct),
            any(extent.has_nulls for extent in distinct),
        )

    @property
    def has_huge_integers(self) -> bool:
        return max(-self.low, self.high) > _MAX_EXACT_IN_FLOAT


def _leaf_arrays(array: pa.Array) -> Iterator[pa.Array]:
    if is_list(array.type):
        yield from _leaf_arrays(array.flatten())
    elif is_struct(array.type):
        for child in array.flatten():
            yield from _leaf_arrays(child)
    else:
        yield array.flatten()[0] if array.type == NUMBERS else array


def narrow_by_name(name: str, array: pa.Array) -> pa.Array:
    if narrow := _NARROW_BY_NAME.get(name):
        with suppress(pa.ArrowInvalid):
            return conform(array, map_leaves(array.type, lambda leaf: narrow if leaf == pa.int64() else leaf))
    return array


def narrowed(kind: pa.DataType, original: pa.DataType, extent: Extent) -> pa.DataType:
    """`kind`, with each part that fits the original's replaced by that. 1.0 never turns into 1."""
    if pa.types.is_null(kind):
        return original
    if is_list(kind) and is_list(original):
        outer = original if pa.types.is_large_list(original) else kind
        return list_like(outer, narrowed(kind.value_type, original.value_type, extent))
    if is_struct(kind) and is_struct(original):
        old = {field.name: field.type for field in original}
        return pa.struct([(f.name, narrowed(f.type, old.get(f.name, f.type), extent)) for f in kind])
    if pa.types.is_integer(kind) and pa.types.is_integer(original):
        limits = np.iinfo(str(original))
        fits = limits.min <= extent.low and extent.high <= limits.max
    elif pa.types.is_floating(kind):
        fits = original == pa.float64() or (original == pa.float32() and not extent.needs_doubles)
    else:
        fits = (is_text(kind) and original == pa.large_string()) or (is_bytes(kind) and original == pa.large_binary())
    return original if fits else kind
