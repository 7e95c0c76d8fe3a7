"""Arrow arrays to Python values, and to wider Arrow types."""

import json
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from oncemap.values.buffers import bytes_array, from_numpy, list_array, to_numpy, with_validity
from oncemap.values.types import JSON, NUMBERS, is_json, is_list, is_struct, needs_decoding, unify_all

_encode_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), check_circular=False).encode


def to_values(array: pa.Array | pa.ChunkedArray) -> list[Any]:
    values: list[Any] = array.to_pylist()
    if not needs_decoding(array.type):
        return values
    return list(map(_decoder(array.type), values))


def _decoder(kind: pa.DataType) -> Callable[[Any], Any]:
    if is_json(kind):
        return lambda text: None if text is None else json.loads(text)
    if kind == NUMBERS:
        return lambda pair: pair and next((number for number in pair.values() if number is not None), None)
    if is_list(kind):
        decode_item = _decoder(kind.value_type)
        return lambda items: items and list(map(decode_item, items))
    decoders = {field.name: _decoder(field.type) for field in kind if needs_decoding(field.type)}
    return lambda row: row and row | {name: decode(row[name]) for name, decode in decoders.items()}


def json_array(values: Sequence[Any]) -> pa.Array:
    """`values` hold only what JSON can."""
    texts = ["" if value is None else _encode_json(value) for value in values]
    # Half a surrogate pair has no UTF-8, but it has an escape.
    storage = bytes_array([text.encode(errors="backslashreplace") for text in texts]).view(pa.string())
    return pa.ExtensionArray.from_storage(JSON, with_validity(storage, np.array(list(map(bool, texts)), bool)))


def conform(array: pa.Array, target: pa.DataType) -> pa.Array:
    """Converts to a type that holds the same values, as `unify` or `narrowed` gave it."""
    kind = array.type
    if kind == target:
        return array
    if pa.types.is_null(kind):
        return pa.nulls(len(array), target)
    if pa.types.is_dictionary(kind):
        return conform(array.dictionary_decode(), target)
    if is_json(target):
        return json_array(to_values(array))
    if isinstance(kind, pa.BaseExtensionType):
        return conform(array.storage, target)
    if is_list(kind) and is_list(target):
        return rebuild_list(array, target, conform)
    if is_struct(kind) and is_struct(target):
        members = dict(zip(kind.names, array.flatten(), strict=True))
        children = [conform(members[field.name], field.type) for field in target]
        return pa.StructArray.from_arrays(children, fields=list(target), mask=null_mask(array))
    if target == NUMBERS:
        return _as_numbers(array)
    if kind == NUMBERS:
        import pyarrow.compute as pc

        return pc.coalesce(*(child.cast(target) for child in array.flatten()))
    return array.cast(target)


def null_mask(array: pa.Array) -> pa.Array | None:
    return array.is_null() if array.null_count else None


def rebuild_list(
    array: pa.Array, target: pa.DataType, convert: Callable[[pa.Array, pa.DataType], pa.Array]
) -> pa.Array:
    import pyarrow.compute as pc

    lengths = pc.coalesce(pc.list_value_length(array), from_numpy(np.zeros(len(array), np.int32)))
    items = convert(array.flatten(), target.value_type)
    return list_array(to_numpy(lengths), items, null_mask(array), target)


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
