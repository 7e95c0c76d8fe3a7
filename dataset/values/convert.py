"""Arrow arrays to Python values, and to wider Arrow types."""

import json
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from oncemap.values.buffers import Numbers, bytes_array, from_numpy, list_array, to_numpy, with_validity
from oncemap.values.media import decode, media_feature
from oncemap.values.packing import numpy_to_tensor, pack, unpack
from oncemap.values.types import (
    JSON,
    NUMBERS,
    PACKED,
    SCALAR,
    STORED_FILE,
    TENSOR,
    TUPLE,
    WINDOW,
    have_same_fields,
    is_json,
    is_list,
    is_media,
    is_stored_file,
    mark_of,
    needs_decoding,
    public_type,
    unify_all,
)
from oncemap.values.window import Window

_encode_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), check_circular=False).encode


def to_values(array: pa.Array | pa.ChunkedArray) -> list[Any]:
    if not needs_decoding(array.type):
        values: list[Any] = array.to_pylist()
        return values
    if isinstance(array, pa.ChunkedArray):
        return [value for chunk in array.chunks for value in to_values(chunk)]
    if array.null_count:
        present = iter(to_values(array.filter(array.is_valid())))
        return [next(present) if is_valid else None for is_valid in array.is_valid().to_pylist()]
    if is_json(array.type):
        return list(map(json.loads, array.storage.to_pylist()))
    if is_list(array.type):
        items = to_values(array.flatten())
        return [items[start:stop] for start, stop in pairwise(_bounds(array))]
    mark, children = mark_of(array.type), array.flatten()
    if mark.startswith(TENSOR):
        return _tensors(children[0], children[1], mark.removeprefix(TENSOR))
    if mark == SCALAR:
        return list(to_numpy(children[0]))
    members = list(map(to_values, children))
    if array.type == NUMBERS:
        return [real if whole is None else whole for whole, real in zip(*members, strict=True)]
    if is_media(array.type):
        return list(map(partial(decode, media_feature(array.type)), *members))
    if mark == TUPLE:
        return list(zip(*members, strict=True))
    if mark:
        return list(map(Window if mark == WINDOW else unpack, members[0]))
    return as_dicts(dict(zip(array.type.names, members, strict=True)), len(array))


def as_dicts(columns: Mapping[str, list[Any]], num_rows: int) -> list[dict[str, Any]]:
    """Columns to rows. Filling them a column at a time is twice as fast as `dict(zip(...))`."""
    items = iter(columns.items())
    name, values = next(items, ("", None))
    if values is None:
        return [{} for _ in range(num_rows)]
    rows = [{name: value} for value in values]
    for name, values in items:
        for row, value in zip(rows, values, strict=True):
            row[name] = value
    return rows


def list_lengths(array: pa.Array) -> Numbers:
    """0 for a null."""
    import pyarrow.compute as pc

    return to_numpy(pc.coalesce(pc.list_value_length(array), from_numpy(np.zeros(len(array), np.int32))))


def _bounds(array: pa.Array) -> list[int]:
    return [0, *np.cumsum(list_lengths(array)).tolist()]


def _tensors(items: pa.Array, shapes: pa.Array, torch_dtype: str) -> list[Any]:
    # One copy for all, since the function may write to them.
    flat = to_numpy(items.flatten()).copy()
    bounds = pairwise(_bounds(items))
    arrays = [flat[start:stop].reshape(shape) for (start, stop), shape in zip(bounds, shapes.to_pylist(), strict=True)]
    return [numpy_to_tensor(array, torch_dtype.lstrip(":")) for array in arrays] if torch_dtype else arrays


def packed_array(values: Sequence[Any]) -> pa.Array:
    data = bytes_array(list(map(pack, values))).cast(pa.large_binary())
    nulls = from_numpy(np.array([value is None for value in values], bool))
    return pa.StructArray.from_arrays([data], fields=list(PACKED), mask=nulls)


def json_array(values: Sequence[Any]) -> pa.Array:
    """`values` hold only what JSON can."""
    texts = ["" if value is None else _encode_json(value) for value in values]
    # Half a surrogate pair has no UTF-8, but it has an escape.
    storage = bytes_array([text.encode(errors="backslashreplace") for text in texts]).view(pa.string())
    return pa.ExtensionArray.from_storage(JSON, with_validity(storage, np.array(list(map(bool, texts)), bool)))


def uuids_as_text(array: pa.Array | pa.ChunkedArray) -> pa.Array:
    return pa.array([value and str(value) for value in array.to_pylist()], pa.large_string())


def conform(array: pa.Array, target: pa.DataType) -> pa.Array:
    """Converts to a type that holds the same values, as `unify` or `narrowed` gave it."""
    kind = array.type
    if kind == target:
        return array
    if pa.types.is_null(kind):
        return pa.nulls(len(array), target)
    if pa.types.is_dictionary(kind):
        # Arrow cannot take from views.
        return conform(conform(array.dictionary, public_type(kind)).take(array.indices), target)
    if is_json(target):
        return json_array(to_values(array))
    if target == PACKED:
        return packed_array(to_values(array))
    if isinstance(kind, pa.BaseExtensionType):
        return conform(array.storage, target)
    if (is_media(kind) or is_media(target)) and is_stored_file(kind) and is_stored_file(target):
        parts = array.flatten() if is_media(kind) else [array.flatten()[kind.names.index(n)] for n in STORED_FILE.names]
        children = [conform(part, field.type) for part, field in zip(parts, STORED_FILE, strict=True)]
        return pa.StructArray.from_arrays(children, fields=list(target), mask=null_mask(array))
    if mark_of(kind) not in ("", mark_of(NUMBERS)) and not mark_of(target):
        return _exported(array, target)
    if is_list(kind) and is_list(target):
        return rebuild_list(array, target, conform)
    if have_same_fields(kind, target):
        members = dict(zip(kind.names, array.flatten(), strict=True))
        children = [conform(members[field.name], field.type) for field in target]
        return pa.StructArray.from_arrays(children, fields=list(target), mask=null_mask(array))
    if target == NUMBERS:
        return _as_numbers(array)
    if kind == NUMBERS:
        import pyarrow.compute as pc

        return pc.coalesce(*(child.cast(target) for child in array.flatten()))
    return array.cast(target)


def _exported(array: pa.Array, target: pa.DataType) -> pa.Array:
    children, mark = array.flatten(), mark_of(array.type)
    if mark == TUPLE:
        members = [conform(child, field.type) for child, field in zip(children, target, strict=True)]
        return pa.StructArray.from_arrays(members, fields=list(target), mask=null_mask(array))
    if mark.startswith(TENSOR):
        return pa.array([None if value is None else value.tolist() for value in to_values(array)], target)
    return conform(children[0], target)


def null_mask(array: pa.Array) -> pa.Array | None:
    return array.is_null() if array.null_count else None


def rebuild_list(
    array: pa.Array, target: pa.DataType, convert: Callable[[pa.Array, pa.DataType], pa.Array]
) -> pa.Array:
    return list_array(list_lengths(array), convert(array.flatten(), target.value_type), null_mask(array), target)


def _as_numbers(array: pa.Array) -> pa.Array:
    is_float = pa.types.is_floating(array.type)
    children = [
        array.cast(field.type) if position == is_float else pa.nulls(len(array), field.type)
        for position, field in enumerate(NUMBERS)
    ]
    return pa.StructArray.from_arrays(children, fields=list(NUMBERS), mask=null_mask(array))


def conform_all(arrays: Sequence[pa.Array], target: pa.DataType) -> pa.ChunkedArray:
    return pa.chunked_array([conform(array, target) for array in arrays if len(array)], target)


def join(arrays: Sequence[pa.Array]) -> pa.Array:
    """One array with the values of all, in the type that holds them all."""
    target = unify_all(array.type for array in arrays)
    return pa.concat_arrays([conform(array, target) for array in arrays])
