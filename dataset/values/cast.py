"""Casts that a user asks for. They may round a float, but never drop a digit, a field or a label."""

from contextlib import suppress
from typing import Any

import pyarrow as pa

from oncemap.values.convert import conform, null_mask, rebuild_list, to_values, uuids_as_text
from oncemap.values.encode import to_array
from oncemap.values.features import ArrayND, ClassLabel, List, Value, arrow_type
from oncemap.values.media import Audio, Encoded, Image
from oncemap.values.types import (
    NUMBERS,
    UUID,
    exported_type,
    is_json,
    is_list,
    is_stored_file,
    is_struct,
    is_text,
    mark_of,
    public_type,
)


def cast(array: pa.Array, feature: Any) -> pa.Array:
    """Raises ValueError for a value that does not fit."""
    target = arrow_type(feature)
    if is_json(target) or array.null_count == len(array):
        return conform(array, target) if is_json(target) else pa.nulls(len(array), target)
    if isinstance(feature, Image | Audio):
        return conform(array, target) if is_stored_file(array.type) else _cast_media(to_values(array), feature)
    if array.type != target:
        array = conform(array, exported_type(array.type))
    if is_json(array.type) or (mark_of(array.type) and array.type not in (NUMBERS, target)):
        return _cast_mixed(to_values(array), feature)
    array = conform(array, public_type(array.type))
    if isinstance(feature, ClassLabel):
        return _cast_labels(array, feature)
    if isinstance(feature, ArrayND):
        sized: Any = Value(feature.dtype)
        for length in reversed(feature.shape):
            sized = List(sized, -1 if length is None else length)
        return cast(array, sized).cast(target)
    if isinstance(feature, List) and is_list(array.type):
        return rebuild_list(array, target, lambda items, _: cast(items, feature.feature))
    if isinstance(feature, dict) and is_struct(array.type):
        members = dict(zip(array.type.names, array.flatten(), strict=True))
        return _struct(members, feature, len(array), null_mask(array))
    if is_struct(array.type) and is_struct(target) and (lost := set(array.type.names) - set(target.names)):
        raise ValueError(f"it has the fields {sorted(lost)}, which the features do not declare")
    try:
        return (uuids_as_text(array) if array.type == UUID and is_text(target) else array).cast(target)
    except pa.ArrowNotImplementedError:
        raise ValueError(f"{array.type} cannot become {target}") from None


def _struct(members: dict[str, pa.Array], feature: dict[str, Any], length: int, nulls: Any) -> pa.Array:
    if undeclared := [name for name in members if name not in feature]:
        raise ValueError(f"it has the fields {undeclared}, which the features do not declare")
    children = [cast(members.get(name, pa.nulls(length)), member) for name, member in feature.items()]
    return pa.StructArray.from_arrays(children, list(feature), mask=nulls)


def _cast_mixed(values: list[Any], feature: Any) -> pa.Array:
    if isinstance(feature, dict) and all(value is None or isinstance(value, dict) for value in values):
        names = dict.fromkeys(name for value in values for name in value or ())
        members = {name: to_array([(value or {}).get(name) for value in values]) for name in names}
        return _struct(members, feature, len(values), to_array([value is None for value in values]))
    if arrow_type(feature) == pa.uint64() and all(
        value is None or (type(value) is int and 0 <= value < 2**64) for value in values
    ):
        return pa.array(values, pa.uint64())
    arrays = [to_array([value]) for value in values]
    if stubborn := next((array for array in arrays if is_json(array.type) or mark_of(array.type)), None):
        raise ValueError(f"{to_values(stubborn)[0]!r:.60} cannot become {arrow_type(feature)}")
    return pa.concat_arrays([cast(array, feature) for array in arrays])


def _cast_media(values: list[Any], feature: Image | Audio) -> pa.Array:
    def as_file(value: Any) -> Encoded:
        if isinstance(value, str):
            return Encoded(feature, None, value)
        if isinstance(value, dict) and "array" not in value and value.keys() <= {"bytes", "path"}:
            return Encoded(feature, value.get("bytes"), value.get("path"))
        try:
            return Encoded(feature, value if isinstance(value, bytes) else feature.encoded(value), None)
        except (TypeError, KeyError, IndexError):
            raise ValueError(f"{value!r:.60} is no path, file content or array") from None

    return to_array([None if value is None else as_file(value) for value in values])


def _cast_labels(array: pa.Array, labels: ClassLabel) -> pa.Array:
    import pyarrow.compute as pc

    if is_text(array.type):
        numbers = pc.index_in(array, pa.array(labels.names, array.type))
        if numbers.null_count > array.null_count and not any(name.lstrip("-").isdigit() for name in labels.names):
            # As in `datasets`, text may also be the labels' numbers.
            with suppress(pa.ArrowInvalid):
                others = pc.if_else(numbers.is_null(), array, pa.nulls(len(array), array.type))
                numbers = pc.coalesce(numbers, others.cast(numbers.type))
        if numbers.null_count > array.null_count:
            labels.str2int(array.drop_null().to_pylist())  # raises, naming the value
        array = numbers
    array = array.cast(pa.int64())
    for number in pc.min_max(array).as_py().values():
        if number != -1:
            labels.int2str(number)
    return array
