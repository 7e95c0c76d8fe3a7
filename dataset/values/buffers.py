"""Arrow arrays straight from their buffers, and back. Arrow's own conversions import pandas if it is installed."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

Numbers = np.ndarray[Any, Any]

_MAX_OFFSET = 2**31 - 1


def from_numpy(numbers: Numbers) -> pa.Array:
    """Wraps a one-dimensional array of numbers or booleans."""
    data = _bitmap(numbers) if numbers.dtype == bool else pa.py_buffer(np.ascontiguousarray(numbers))
    return pa.Array.from_buffers(pa.from_numpy_dtype(numbers.dtype), len(numbers), [None, data])


def to_numpy(array: pa.Array) -> Numbers:
    """Views numbers without nulls; copies booleans."""
    if array.type == pa.bool_():
        bits = np.frombuffer(array.buffers()[1] or b"", np.uint8)
        return np.unpackbits(bits, bitorder="little")[array.offset :][: len(array)].view(bool)
    letter = "f" if pa.types.is_floating(array.type) else "i" if pa.types.is_signed_integer(array.type) else "u"
    dtype = np.dtype(f"{letter}{array.type.byte_width}")
    if not len(array):
        return np.empty(0, dtype)
    return np.frombuffer(array.buffers()[1], dtype, len(array), array.offset * dtype.itemsize)


def as_array(column: pa.ChunkedArray) -> pa.Array:
    """Unlike `combine_chunks`, it copies no lone chunk, and can make an empty array with JSON inside."""
    if column.num_chunks == 1:
        return column.chunk(0)
    return pa.concat_arrays(column.chunks) if column.num_chunks else pa.nulls(0, column.type)


def empty_table(schema: pa.Schema) -> pa.Table:
    return pa.Table.from_arrays([pa.nulls(0, kind) for kind in schema.types], schema=schema)


def with_validity(array: pa.Array, is_present: Numbers) -> pa.Array:
    """For a new array of numbers or strings."""
    return pa.Array.from_buffers(array.type, len(array), [_bitmap(is_present), *array.buffers()[1:]])


def with_gaps(dense: pa.Array, is_present: Numbers) -> pa.Array:
    """Its values in the rows that are marked, and nulls in the others."""
    return dense.take(with_validity(from_numpy(np.cumsum(is_present) - 1), is_present))


def text_array(texts: Sequence[str]) -> pa.Array:
    joined = "".join(texts)
    if joined.isascii():
        return _variable_width(texts, joined.encode(), pa.string(), pa.large_string())
    encoded = list(map(str.encode, texts))
    return _variable_width(encoded, b"".join(encoded), pa.string(), pa.large_string())


def bytes_array(items: Sequence[bytes]) -> pa.Array:
    return _variable_width(items, b"".join(items), pa.binary(), pa.large_binary())


def list_array(lengths: Any, items: pa.Array, nulls: pa.Array | None, target: pa.DataType = None) -> pa.Array:
    is_large = len(items) > _MAX_OFFSET or isinstance(target, pa.LargeListType)
    offsets = from_numpy(_offsets(lengths, is_large))
    built = (pa.LargeListArray if is_large else pa.ListArray).from_arrays(offsets, items, mask=nulls)
    return built.cast(target) if isinstance(target, pa.FixedSizeListType) else built


def _variable_width(items: Sequence[Any], data: bytes, kind: pa.DataType, large: pa.DataType) -> pa.Array:
    is_large = len(data) > _MAX_OFFSET
    offsets = _offsets(np.fromiter(map(len, items), np.int64, len(items)), is_large)
    return pa.Array.from_buffers(large if is_large else kind, len(items), [None, *map(pa.py_buffer, (offsets, data))])


def _offsets(lengths: Any, is_large: bool) -> Numbers:
    offsets = np.zeros(len(lengths) + 1, np.int64 if is_large else np.int32)
    np.cumsum(lengths, out=offsets[1:], dtype=offsets.dtype)
    return offsets


def _bitmap(flags: Numbers) -> pa.Buffer:
    return pa.py_buffer(np.packbits(flags, bitorder="little"))
