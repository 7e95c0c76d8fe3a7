"""Python values to an Arrow array. Arrow's own inference looks at too little, and changes values silently."""

import datetime
import marshal
import struct
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from itertools import chain
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from oncemap.values.buffers import Numbers, as_array, bytes_array, from_numpy, list_array, text_array, with_gaps
from oncemap.values.convert import conform, join, json_array, packed_array, to_values
from oncemap.values.media import Encoded, Image, is_image
from oncemap.values.packing import UnstorableError, is_tensor, tensor_to_numpy, unstorable_type
from oncemap.values.types import SCALAR, TENSOR, UUID, WINDOW, tuple_type
from oncemap.values.window import Window

MAX_NESTING = 32  # Arrow's readers stop at 64 levels, and Parquet spends two on each list.

_FEW = 64
_NoneType = type(None)
_JSON_SCALARS = (_NoneType, str, int, float, bool)


class _Level(NamedTuple):
    depth: int
    is_exact: bool

    def below(self) -> "_Level":
        if self.depth >= MAX_NESTING:
            raise UnstorableError(f"a value is nested more than {MAX_NESTING} levels deep")
        return _Level(self.depth + 1, self.is_exact)


# It never gets a None, nor an empty sequence.
Builder = Callable[[Sequence[Any], _Level], pa.Array]


def to_array(values: Any, exact: bool = False) -> pa.Array:
    """Takes a sequence of values, or an array of NumPy, pandas, Polars, torch or Arrow.

    Tuples, sets and arrays among the values become lists, as in `datasets`. With `exact` they stay what they are.
    """
    return _build(values, _Level(0, exact))


def is_column(values: object) -> bool:
    """Whether `to_array` takes it."""
    is_array = hasattr(values, "__array__") or isinstance(values, pa.Array | pa.ChunkedArray | Sequence)
    return is_array and not isinstance(values, str | bytes | bytearray) and getattr(values, "ndim", 1) > 0


def _build(values: Any, level: _Level) -> pa.Array:
    if not isinstance(values, list | tuple):
        return _from_container(values, level)
    if len(values) > _FEW and type(values[0]) is int and (integers := _small_integers(values)) is not None:
        return integers
    kinds = set(map(type, values))
    builder_of = {kind: _builder_for(kind, level.is_exact) for kind in kinds - {_NoneType}}
    builders = set(builder_of.values())
    if len(builders) > 1:
        return _by_groups(values, level, lambda value: builder_of[type(value)])
    if not builders:
        return pa.nulls(len(values))
    if _NoneType not in kinds:
        return builders.pop()(values, level)
    is_present = np.array([value is not None for value in values])
    dense = builders.pop()([value for value in values if value is not None], level)
    return with_gaps(dense, is_present)


def _from_container(values: Any, level: _Level) -> pa.Array:
    if hasattr(values, "to_arrow"):
        values = values.to_arrow()
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return as_array(values) if isinstance(values, pa.ChunkedArray) else values
    if hasattr(values, "iloc"):
        # pandas has types of its own, and marks what is missing with NaN.
        if values.dtype != object:
            return _from_container(pa.Array.from_pandas(values), level)
        return _build([None if gone else value for value, gone in zip(values, values.isna(), strict=True)], level)
    if isinstance(values, Sequence) or not hasattr(values, "__array__"):
        return _build(list(values), level)
    array = _as_ndarray(values)
    if array.ndim > 1:
        items = _build(array.reshape(array.shape[0] * array.shape[1], *array.shape[2:]), level.below())
        return list_array(np.full(len(array), array.shape[1]), items, None)
    if array.dtype.kind in "mM":
        return pa.array(array)
    # A copy, since the function may use its array again.
    return (
        from_numpy(array.astype(array.dtype.newbyteorder("="))) if _is_numeric(array) else _build(array.tolist(), level)
    )


def _is_numeric(array: Any) -> bool:
    return array.dtype.kind in "biuf" and array.dtype.itemsize <= 8 and not isinstance(array, np.ma.MaskedArray)


def _as_ndarray(value: Any) -> Numbers:
    if is_tensor(value):
        return tensor_to_numpy(value)
    return value if isinstance(value, np.ma.MaskedArray) else np.asarray(value)


def _by_groups(values: Sequence[Any], level: _Level, group_of: Callable[[Any], object]) -> pa.Array:
    """Builds each kind apart and joins them, just as if they had come in different blocks."""
    groups: dict[object, list[int]] = {}
    for position, value in enumerate(values):
        groups.setdefault(None if value is None else group_of(value), []).append(position)
    joined = join([_build([values[at] for at in positions], level) for positions in groups.values()])
    return joined.take(from_numpy(np.argsort(list(chain.from_iterable(groups.values())))))


def _builder_for(kind: type, is_exact: bool) -> Builder:
    if kind is Encoded or is_image(kind):
        return _media
    if is_exact:
        if kind in _EXACT_BUILDERS:
            return _EXACT_BUILDERS[kind]
        if issubclass(kind, np.number | np.bool_):
            return _exact_scalars
        if kind.__module__ == "torch" or issubclass(kind, np.ndarray):
            return _tensors
        if issubclass(kind, tuple | set | frozenset):
            return _packed
    for bases, builder in _BUILDERS:
        if issubclass(kind, bases):
            return builder
    if kind is object:
        # Callers mark gaps with such objects, and rely on the error.
        raise unstorable_type(kind)
    return _arrays if hasattr(kind, "__array__") and not is_exact else _packed


def _media(values: Sequence[Any], level: _Level) -> pa.Array:
    files = [value if type(value) is Encoded else Encoded(Image(), Image().encoded(value), None) for value in values]
    if len({file.feature for file in files}) > 1:
        return _by_groups(files, level, lambda file: file.feature)
    kind = files[0].feature.pa_type
    members = [_build([file.data for file in files], level), _build([file.path for file in files], level)]
    return pa.StructArray.from_arrays(list(map(conform, members, (field.type for field in kind))), fields=list(kind))


def _packed(values: Sequence[Any], level: _Level) -> pa.Array:
    return packed_array(values)


# The common types are packed here because `pa.array` imports pandas, which takes longer than a small job.
def _numbers(code: str) -> Builder:
    def build(values: Sequence[Any], level: _Level) -> pa.Array:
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


def _strings(values: Sequence[Any], level: _Level) -> pa.Array:
    try:
        return text_array(values)
    except UnicodeEncodeError:
        # Half a surrogate pair.
        return json_array(values)


def _bytes(values: Sequence[Any], level: _Level) -> pa.Array:
    return bytes_array(list(map(bytes, values)))


def _inferred(values: Sequence[Any], level: _Level) -> pa.Array:
    try:
        return pa.array(values)
    except (pa.ArrowException, OverflowError):
        return packed_array(values)


def _datetimes(values: Sequence[Any], level: _Level) -> pa.Array:
    def zone_and_unit(value: Any) -> object:
        return value.tzinfo, bool(getattr(value, "nanosecond", 0))

    # pandas' NaT is a datetime that differs from itself.
    if any(value != value for value in values):
        return _build([value if value == value else None for value in values], level)
    if len(set(map(zone_and_unit, values))) > 1:
        return _by_groups(values, level, zone_and_unit)
    array = _inferred(values, level)
    return pa.array(values, pa.timestamp("ns", array.type.tz)) if getattr(values[0], "nanosecond", 0) else array


def _durations(values: Sequence[Any], level: _Level) -> pa.Array:
    is_fine = any(getattr(value, "nanoseconds", 0) for value in values)
    return pa.array(values, pa.duration("ns")) if is_fine else _inferred(values, level)


def _uuids(values: Sequence[Any], level: _Level) -> pa.Array:
    return pa.ExtensionArray.from_storage(UUID, bytes_array([value.bytes for value in values]).cast(UUID.storage_type))


def _decimals(values: Sequence[Any], level: _Level) -> pa.Array:
    return _inferred(values, level) if all(value.is_finite() for value in values) else packed_array(values)


def _times(values: Sequence[Any], level: _Level) -> pa.Array:
    return packed_array(values) if any(value.tzinfo for value in values) else _inferred(values, level)


def _lists(values: Sequence[Any], level: _Level) -> pa.Array:
    items: list[Any] = []
    for value in values:
        items += value
    return list_array(list(map(len, values)), _build(items, level.below()), None)


def _sets(values: Sequence[Any], level: _Level) -> pa.Array:
    # A set's own order changes with the hash seed.
    try:
        ordered = list(map(sorted, values))
    except TypeError:
        raise UnstorableError("a set whose items cannot be sorted has no stable order. Use a list") from None
    return _lists(ordered, level)


def _arrays(values: Sequence[Any], level: _Level) -> pa.Array:
    def layout(array: Any) -> object:
        return array.dtype, array.shape[1:], array.ndim, type(array)

    arrays = list(map(_as_ndarray, values))
    if len(set(map(layout, arrays))) > 1:
        return _by_groups(arrays, level, layout)
    if not arrays[0].ndim:
        return _build([array[()] for array in arrays], level)
    joined = (np.ma if isinstance(arrays[0], np.ma.MaskedArray) else np).concatenate(arrays)
    return list_array(list(map(len, arrays)), _build(joined, level.below()), None)


def _numpy_scalars(values: Sequence[Any], level: _Level) -> pa.Array:
    if len({value.dtype for value in values}) > 1:
        return _by_groups(values, level, lambda value: value.dtype)
    if values[0].dtype.kind in "fc" and not _is_numeric(values[0]):
        return packed_array(values)
    return _build(np.array(values), level)


def _arrow_scalars(values: Sequence[Any], level: _Level) -> pa.Array:
    return _build([value.as_py() for value in values], level)


def _dicts(values: Sequence[Any], level: _Level) -> pa.Array:
    keys = list(values[0])
    # Other mappings may make up a value for a missing key.
    rows = values if set(map(type, values)) == {dict} else list(map(dict, values))
    if keys and all(isinstance(key, str) for key in keys) and len(set(map(len, rows))) == 1:
        try:
            members = [list(map(itemgetter(key), rows)) for key in keys]
        except KeyError:
            pass
        else:
            return pa.StructArray.from_arrays([_build(member, level.below()) for member in members], keys)
    # A struct would give every row every key.
    plain = [_as_read_back(value, level) for value in values]
    return json_array(plain) if all(map(_is_json, plain)) else packed_array(plain)


def _as_read_back(value: Any, level: _Level) -> Any:
    if type(value) in _JSON_SCALARS:
        return value
    if isinstance(value, Mapping):
        return {key: _as_read_back(item, level.below()) for key, item in value.items()}
    if type(value) is list:
        return [_as_read_back(item, level.below()) for item in value]
    return value if level.is_exact else to_values(_build([value], level))[0]


def _is_json(value: Any) -> bool:
    if type(value) is dict:
        return all(type(key) is str and _is_json(item) for key, item in value.items())
    return all(map(_is_json, value)) if type(value) is list else type(value) in _JSON_SCALARS


def _tuples(values: Sequence[Any], level: _Level) -> pa.Array:
    if len(set(map(len, values))) > 1 or not values[0]:
        return packed_array(values)
    members = [_build(member, level.below()) for member in zip(*values, strict=True)]
    return pa.StructArray.from_arrays(members, fields=list(tuple_type([member.type for member in members])))


def _windows(values: Sequence[Any], level: _Level) -> pa.Array:
    return pa.StructArray.from_arrays([_lists(values, level)], [WINDOW])


def _exact_scalars(values: Sequence[Any], level: _Level) -> pa.Array:
    if len(set(map(type, values))) > 1 or not _is_numeric(values[0]):
        return packed_array(values)
    return pa.StructArray.from_arrays([from_numpy(np.array(values))], [SCALAR])


def _tensors(values: Sequence[Any], level: _Level) -> pa.Array:
    """Flat, with their shapes beside them, so that they may be ragged."""
    if len({(is_tensor(value), getattr(value, "dtype", None), getattr(value, "ndim", None)) for value in values}) > 1:
        return packed_array(values)
    arrays = list(map(_as_ndarray, values))
    if not all(map(_is_numeric, arrays)):
        return packed_array(values)
    flat = np.concatenate(arrays, axis=None, dtype=arrays[0].dtype.newbyteorder("="))
    items = list_array([array.size for array in arrays], from_numpy(flat), None, pa.large_list(pa.null()))
    sizes = from_numpy(np.fromiter(chain.from_iterable(array.shape for array in arrays), np.int64))
    name = f"{TENSOR}:{values[0].dtype}" if is_tensor(values[0]) else TENSOR
    return pa.StructArray.from_arrays(
        [items, list_array([a.ndim for a in arrays], sizes, None)], [name, f"shape{arrays[0].ndim}"]
    )


_EXACT_BUILDERS: dict[type, Builder] = {tuple: _tuples, Window: _windows}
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
    (datetime.timedelta, _durations),
    (uuid.UUID, _uuids),
    (Decimal, _decimals),
    ((set, frozenset), _sets),
    (pa.Scalar, _arrow_scalars),
]
