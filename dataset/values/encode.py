"""Python values to an Arrow array. Arrow's own inference looks at too little, and changes values silently."""

import datetime
import json
import marshal
import struct
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from itertools import chain
from operator import itemgetter
from typing import Any

import numpy as np
import pyarrow as pa

from oncemap.values.buffers import bytes_array, from_numpy, list_array, text_array, with_validity
from oncemap.values.convert import join, json_array, to_values
from oncemap.values.types import MixedTypesError, is_list

MAX_NESTING = 32  # Arrow's readers stop at 64 levels, and Parquet spends two on each list.

_FEW = 64
_NoneType = type(None)
Builder = Callable[[Sequence[Any], int], pa.Array]


class UnstorableError(TypeError):
    """A value has no Arrow form."""


def to_array(values: Any, depth: int = 0) -> pa.Array:
    """Takes a sequence of values, or an array of NumPy, pandas, Polars, torch or Arrow."""
    if depth > MAX_NESTING:
        raise UnstorableError(f"a value is nested more than {MAX_NESTING} levels deep")
    if not isinstance(values, list | tuple):
        return _from_container(values, depth)
    if len(values) > _FEW and type(values[0]) is int and (integers := _small_integers(values)) is not None:
        return integers
    kinds = set(map(type, values))
    builders = set(map(_builder_for, kinds - {_NoneType}))
    if len(builders) > 1:
        return _by_groups(values, depth, lambda value: _builder_for(type(value)))
    if not builders:
        return pa.nulls(len(values))
    if _NoneType not in kinds:
        return builders.pop()(values, depth)
    # No builder has to think of None.
    is_present = np.array([value is not None for value in values])
    dense = builders.pop()([value for value in values if value is not None], depth)
    return dense.take(with_validity(from_numpy(np.cumsum(is_present) - 1), is_present))


def is_column(values: object) -> bool:
    """Whether `to_array` takes it."""
    is_array = hasattr(values, "__array__") or isinstance(values, pa.Array | pa.ChunkedArray | Sequence)
    return is_array and not isinstance(values, str | bytes | bytearray) and getattr(values, "ndim", 1) > 0


def _from_container(values: Any, depth: int) -> pa.Array:
    if hasattr(values, "to_arrow"):
        values = values.to_arrow()
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values
    if hasattr(values, "iloc"):
        # pandas has types of its own, and marks what is missing with NaN.
        if values.dtype != object:
            return pa.Array.from_pandas(values)
        return to_array([None if gone else value for value, gone in zip(values, values.isna(), strict=True)], depth)
    if not hasattr(values, "__array__"):
        return to_array(list(values), depth)
    array = _as_ndarray(values)
    if array.ndim > 1:
        items = to_array(array.reshape(array.shape[0] * array.shape[1], *array.shape[2:]), depth + 1)
        return list_array(np.full(len(array), array.shape[1]), items, None)
    if isinstance(array, np.ma.MaskedArray) or array.dtype.kind in "OUSTV":
        return to_array(array.tolist(), depth)
    if array.dtype.kind in "mM":
        return pa.array(array)
    if array.dtype.kind == "c" or array.dtype.itemsize > 8:
        raise UnstorableError(f"Arrow has no type for {array.dtype}")
    # A copy, since the function may use its array again.
    return from_numpy(array.astype(array.dtype.newbyteorder("=")))


def _as_ndarray(value: Any) -> np.ndarray[Any, Any]:
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = value.float() if "bfloat16" in str(value.dtype) else value
        return np.asarray(value.numpy())
    return value if isinstance(value, np.ma.MaskedArray) else np.asarray(value)


def _by_groups(values: Sequence[Any], depth: int, group_of: Callable[[Any], object]) -> pa.Array:
    """Builds each kind apart and joins them, just as if they had come in different blocks."""
    groups: dict[object, list[int]] = {}
    for position, value in enumerate(values):
        groups.setdefault(None if value is None else group_of(value), []).append(position)
    joined = join([to_array([values[at] for at in positions], depth) for positions in groups.values()])
    return joined.take(from_numpy(np.argsort(list(chain.from_iterable(groups.values())))))


def _builder_for(kind: type) -> Builder:
    for bases, builder in _BUILDERS:
        if issubclass(kind, bases):
            return builder
    if hasattr(kind, "__array__"):
        return _arrays
    raise UnstorableError(
        f"a value of type {kind.__module__}.{kind.__qualname__} cannot be stored. Use numbers, strings, bytes, "
        "dates, arrays, and lists or dicts of them"
    )


# The common types are packed here because `pa.array` imports pandas, which takes longer than a small job.
def _numbers(code: str) -> Builder:
    def build(values: Sequence[Any], depth: int) -> pa.Array:
        try:
            return from_numpy(np.frombuffer(struct.pack(f"{len(values)}{code}", *values), code))
        except struct.error:
            # An integer past 64 bits.
            return json_array(values)

    return build


def _small_integers(values: list[Any] | tuple[Any, ...]) -> pa.Array | None:
    """Checks and packs token ids in one pass: marshal writes just such integers as "i" and four bytes."""
    with suppress(ValueError):
        packed = marshal.dumps(values, 2)
        if len(packed) == 5 * (len(values) + 1) and packed[5::5].count(b"i") == len(values):
            return from_numpy(np.ndarray(len(values), "<i4", packed, 6, (5,)).astype(np.int64))
    return None


def _strings(values: Sequence[Any], depth: int) -> pa.Array:
    try:
        return text_array(values)
    except UnicodeEncodeError:
        # Half a surrogate pair.
        return json_array(values)


def _bytes(values: Sequence[Any], depth: int) -> pa.Array:
    return bytes_array(list(map(bytes, values)))


def _inferred(values: Sequence[Any], depth: int) -> pa.Array:
    try:
        return pa.array(values)
    except pa.ArrowException as error:
        raise UnstorableError(str(error)) from None


def _datetimes(values: Sequence[Any], depth: int) -> pa.Array:
    def zone_and_unit(value: Any) -> object:
        return value.tzinfo, bool(getattr(value, "nanosecond", 0))

    # pandas' NaT is a datetime that differs from itself.
    values = [value if value == value else None for value in values]
    groups = {zone_and_unit(value) for value in values if value is not None}
    if len(groups) > 1:
        return _by_groups(values, depth, zone_and_unit)
    array = _inferred(values, depth)
    has_nanoseconds = any(getattr(value, "nanosecond", 0) for value in values)
    return pa.array(values, pa.timestamp("ns", array.type.tz)) if has_nanoseconds else array


def _decimals(values: Sequence[Any], depth: int) -> pa.Array:
    if not all(value.is_finite() for value in values):
        raise UnstorableError("Arrow has no infinite or NaN decimals")
    return _inferred(values, depth)


def _times(values: Sequence[Any], depth: int) -> pa.Array:
    if any(value.tzinfo for value in values):
        raise UnstorableError("Arrow has no type for a time of day with a time zone")
    return _inferred(values, depth)


def _lists(values: Sequence[Any], depth: int) -> pa.Array:
    items: list[Any] = []
    for value in values:
        items += value
    return list_array(list(map(len, values)), to_array(items, depth + 1), None)


def _sets(values: Sequence[Any], depth: int) -> pa.Array:
    # A set's own order changes with the hash seed.
    try:
        ordered = list(map(sorted, values))
    except TypeError:
        raise UnstorableError("a set whose items cannot be sorted has no stable order. Use a list") from None
    return _lists(ordered, depth)


def _arrays(values: Sequence[Any], depth: int) -> pa.Array:
    def layout(array: Any) -> object:
        return array.dtype, array.shape[1:], array.ndim, type(array)

    arrays = list(map(_as_ndarray, values))
    if len(set(map(layout, arrays))) > 1:
        return _by_groups(arrays, depth, layout)
    if not arrays[0].ndim:
        return to_array([array[()] for array in arrays], depth)
    joined = (np.ma if isinstance(arrays[0], np.ma.MaskedArray) else np).concatenate(arrays)
    return list_array(list(map(len, arrays)), to_array(joined, depth + 1), None)


def _numpy_scalars(values: Sequence[Any], depth: int) -> pa.Array:
    if len({value.dtype for value in values}) > 1:
        return _by_groups(values, depth, lambda value: value.dtype)
    return to_array(np.array(values), depth)


def _arrow_scalars(values: Sequence[Any], depth: int) -> pa.Array:
    return to_array([value.as_py() for value in values], depth)


def _dicts(values: Sequence[Any], depth: int) -> pa.Array:
    first_keys = values[0].keys()
    if not first_keys or not all(value.keys() == first_keys for value in values):
        # A struct would give every row every key.
        return json_array([_json_ready(value, depth) for value in values])
    _check_keys(first_keys)
    children = [to_array(list(map(itemgetter(name), values)), depth + 1) for name in first_keys]
    return pa.StructArray.from_arrays(children, list(first_keys))


def _check_keys(keys: Any) -> None:
    for key in keys:
        if not isinstance(key, str):
            raise UnstorableError(f"a dict has the key {key!r}, and only strings can be stored as keys")


def _json_ready(value: Any, depth: int) -> Any:
    if value is None or type(value) in (str, int, float, bool):
        return value
    if depth > MAX_NESTING:
        raise UnstorableError(f"a value is nested more than {MAX_NESTING} levels deep")
    if isinstance(value, Mapping):
        _check_keys(value)
        return {key: _json_ready(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_json_ready(item, depth + 1) for item in value]
    array = to_array([value], depth)
    plain = to_values(array)[0]
    try:
        json.dumps(plain)
    except TypeError:
        kind = array.type.value_type if is_list(array.type) else array.type
        raise MixedTypesError(f"dicts with differing keys are stored as JSON, which cannot hold {kind}") from None
    return plain


_BUILDERS: list[tuple[Any, Builder]] = [
    (str, _strings),
    (bool, _numbers("?")),
    (int, _numbers("q")),
    (float, _numbers("d")),
    ((bytes, bytearray, memoryview), _bytes),
    ((list, tuple, range), _lists),
    (Mapping, _dicts),
    (np.generic, _numpy_scalars),
    (datetime.datetime, _datetimes),
    (datetime.date, _inferred),
    (datetime.time, _times),
    (datetime.timedelta, _inferred),
    (Decimal, _decimals),
    ((set, frozenset), _sets),
    (pa.Scalar, _arrow_scalars),
]
