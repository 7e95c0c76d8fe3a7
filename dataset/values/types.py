"""Arrow types: the narrowest one that holds the values of several."""

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, reduce

import pyarrow as pa

JSON, UUID = pa.json_(), pa.uuid()
# Integers beside floats. They are stored apart, since a string in a later block makes the column JSON, and 1
# must then still be 1. Users see float64. It is no union, as Arrow aborts on those inside a struct with nulls.
NUMBERS = pa.struct([("oncemap:int", pa.int64()), ("oncemap:float", pa.float64())])

# What Arrow has no type for is a struct whose first field has one of these names.
MARK = "oncemap:"
TUPLE, WINDOW, SCALAR, TENSOR = (MARK + name for name in ("tuple", "window", "scalar", "tensor"))
IMAGE, AUDIO = MARK + "image", MARK + "audio"  # followed by how to decode; see media.py
STORED_FILE = pa.struct([("bytes", pa.binary()), ("path", pa.string())])  # what they are to other tools
PACKED = pa.struct([(MARK + "packed", pa.large_binary())])  # anything else; see packing.py

_MAX_DECIMAL_DIGITS = 76


class MixedTypesError(TypeError):
    """Values differ in a way that was not allowed."""


def is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType) and not pa.types.is_map(kind)


def is_struct(kind: pa.DataType) -> bool:
    """Whether its values are dicts."""
    return isinstance(kind, pa.StructType) and not mark_of(kind)


def mark_of(kind: pa.DataType) -> str:
    name = kind.field(0).name if isinstance(kind, pa.StructType) and kind.num_fields else ""
    return name if name.startswith(MARK) else ""


def is_media(kind: pa.DataType) -> bool:
    return mark_of(kind).startswith((IMAGE, AUDIO))


def is_stored_file(kind: pa.DataType) -> bool:
    return is_media(kind) or (is_struct(kind) and set(kind.names) == set(STORED_FILE.names))


@lru_cache(maxsize=1024)
def holds_media(kind: pa.DataType) -> bool:
    return any(map(is_media, leaves(kind)))


def tuple_type(members: Sequence[pa.DataType]) -> pa.DataType:
    return pa.struct([(str(position) if position else TUPLE, kind) for position, kind in enumerate(members)])


def have_same_fields(first: pa.DataType, second: pa.DataType) -> bool:
    """Whether their values are dicts with the same keys, tuples of one length, or windows."""
    both = isinstance(first, pa.StructType) and isinstance(second, pa.StructType)
    return both and mark_of(first) in ("", TUPLE, WINDOW) and set(first.names) == set(second.names)


def is_json(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.JsonType)


def is_text(kind: pa.DataType) -> bool:
    return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind))


def is_bytes(kind: pa.DataType) -> bool:
    return bool(pa.types.is_binary(kind) or pa.types.is_large_binary(kind) or pa.types.is_fixed_size_binary(kind))


def is_number(kind: pa.DataType) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind) or kind == NUMBERS)


def list_like(kind: pa.DataType, item: pa.DataType) -> pa.DataType:
    if isinstance(kind, pa.FixedSizeListType):
        return pa.list_(item, kind.list_size)
    return pa.large_list(item) if isinstance(kind, pa.LargeListType) else pa.list_(item)


def map_leaves(kind: pa.DataType, change: Callable[[pa.DataType], pa.DataType]) -> pa.DataType:
    if is_list(kind):
        return list_like(kind, map_leaves(kind.value_type, change))
    if is_struct(kind):
        return pa.struct([(field.name, map_leaves(field.type, change)) for field in kind])
    return change(kind)


def leaves(kind: pa.DataType) -> list[pa.DataType]:
    if is_list(kind):
        return leaves(kind.value_type)
    return [leaf for field in kind for leaf in leaves(field.type)] if is_struct(kind) else [kind]


def holds_json(kind: pa.DataType) -> bool:
    return any(map(is_json, leaves(kind)))


@lru_cache(maxsize=1024)
def needs_decoding(kind: pa.DataType) -> bool:
    """Whether Arrow's own Python values are not yet the ones that were stored."""
    return any(is_json(leaf) or mark_of(leaf) for leaf in leaves(kind))


def is_mutable(kind: pa.DataType) -> bool:
    """Whether a function could change one of these values in place."""
    return bool(pa.types.is_nested(kind)) or isinstance(kind, pa.BaseExtensionType)


def public_type(kind: pa.DataType, has_huge_integers: bool = False) -> pa.DataType:
    """The type that users see: no encodings, views or names of list items."""

    def plain(leaf: pa.DataType) -> pa.DataType:
        if leaf == NUMBERS:
            return JSON if has_huge_integers else pa.float64()
        if pa.types.is_dictionary(leaf):
            return public_type(leaf.value_type)
        if isinstance(leaf, pa.BaseExtensionType) and leaf.extension_name.startswith("datasets."):
            return public_type(leaf.storage_type)
        views = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}
        return JSON if is_json(leaf) else views.get(leaf, leaf) if leaf.num_fields == 0 else leaf

    return map_leaves(kind, plain)


@lru_cache(maxsize=1024)
def exported_type(kind: pa.DataType) -> pa.DataType:
    """As other tools expect it: NumPy scalars as numbers, arrays and windows as lists, tuples as structs."""

    def plain(leaf: pa.DataType) -> pa.DataType:
        mark = mark_of(leaf)
        if mark in (SCALAR, WINDOW):
            return exported_type(leaf.field(0).type)
        if is_media(leaf):
            return STORED_FILE
        if mark == TUPLE:
            return pa.struct([(str(position), exported_type(field.type)) for position, field in enumerate(leaf)])
        if mark.startswith(TENSOR):
            dimensions = range(int(leaf.field(1).name.removeprefix("shape")))
            return reduce(lambda item, _: pa.list_(item), dimensions, leaf.field(0).type.value_type)
        return pa.float64() if leaf == NUMBERS else leaf

    return map_leaves(kind, plain)


def unify_all(kinds: Iterable[pa.DataType]) -> pa.DataType:
    return reduce(unify, kinds, pa.null())


def unify(first: pa.DataType, second: pa.DataType) -> pa.DataType:
    """Associative, so that the result does not depend on where blocks begin."""
    if first == second or pa.types.is_null(second):
        return first
    if pa.types.is_null(first):
        return second
    if is_list(first) and is_list(second):
        item = unify(first.value_type, second.value_type)
        if first.id == second.id and getattr(first, "list_size", 0) == getattr(second, "list_size", 0):
            return list_like(first, item)
        is_large = pa.types.is_large_list(first) or pa.types.is_large_list(second)
        return pa.large_list(item) if is_large else pa.list_(item)
    if have_same_fields(first, second):
        return pa.struct([(field.name, unify(field.type, second[field.name].type)) for field in first])
    if (wider := _unify_leaves(first, second)) is not None:
        return wider
    return JSON if all(map(_fits_json, leaves(first) + leaves(second))) else PACKED


def _unify_leaves(first: pa.DataType, second: pa.DataType) -> pa.DataType | None:
    def both(test: Callable[[pa.DataType], bool]) -> bool:
        return test(first) and test(second)

    if both(pa.types.is_integer):
        return _unify_integers(first, second)
    if both(pa.types.is_floating):
        return max(first, second, key=lambda kind: kind.bit_width)
    if both(is_number):
        return None if pa.uint64() in (first, second) else NUMBERS
    if both(is_text):
        return pa.large_string()
    if both(is_bytes):
        return pa.large_binary() if pa.large_binary() in (first, second) else pa.binary()
    if both(pa.types.is_timestamp) and (first.tz is None) == (second.tz is None):
        return pa.timestamp(_finer_unit(first, second), first.tz if first.tz == second.tz else "UTC")
    if both(pa.types.is_duration):
        return pa.duration(_finer_unit(first, second))
    if both(pa.types.is_time):
        return first if first.unit == _finer_unit(first, second) else second
    if both(pa.types.is_date):
        return pa.date64()
    if both(pa.types.is_decimal):
        scale = max(first.scale, second.scale)
        digits = scale + max(first.precision - first.scale, second.precision - second.scale)
        if digits <= _MAX_DECIMAL_DIGITS:
            return (pa.decimal128 if digits <= 38 else pa.decimal256)(digits, scale)
    return None


def _unify_integers(first: pa.DataType, second: pa.DataType) -> pa.DataType | None:
    signed = [kind for kind in (first, second) if pa.types.is_signed_integer(kind)]
    if len(signed) != 1:
        return max(first, second, key=lambda kind: kind.bit_width)
    bits = max(kind.bit_width * (1 if kind in signed else 2) for kind in (first, second))
    return pa.type_for_alias(f"int{bits}") if bits <= 64 else None


def _finer_unit(first: pa.DataType, second: pa.DataType) -> str:
    return str(max(first.unit, second.unit, key=["s", "ms", "us", "ns"].index))


def _fits_json(kind: pa.DataType) -> bool:
    return is_number(kind) or is_text(kind) or is_json(kind) or kind in (pa.null(), pa.bool_())


@lru_cache(maxsize=1024)
def pack_type(kind: pa.DataType) -> bytes:
    # Types that differ only in the names of list items are equal, and so share an entry above.
    return bytes(pa.schema([("", map_leaves(kind, lambda leaf: leaf))]).serialize().to_pybytes())


@lru_cache(maxsize=1024)
def unpack_type(packed: bytes) -> pa.DataType:
    return unpack_schema(packed).field(0).type


@lru_cache(maxsize=1024)
def unpack_schema(packed: bytes) -> pa.Schema:
    return pa.ipc.read_schema(pa.py_buffer(packed))
