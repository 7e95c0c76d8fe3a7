"""Tables to the bytes of a file, for each format. Each takes the tables one at a time."""

import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import IO, Any

import msgspec
import numpy as np
import pyarrow as pa

from oncemap.cache.storage import locate
from oncemap.elements import ELEMENT
from oncemap.tfrecords import LISTS, example_class, framed
from oncemap.values.buffers import text_array, with_validity
from oncemap.values.convert import as_dicts, conform_all, to_values, uuids_as_text
from oncemap.values.features import Features
from oncemap.values.types import UUID, is_bytes, is_json, is_list, is_mutable, is_text, leaves

Encoder = Callable[[pa.Schema, Iterable[pa.Table], IO[bytes]], None]

ROW_GROUP_BYTES = 32 << 20
_RUN_BYTES = 1 << 20  # as Python values at a time
# Arrow gives times in nanoseconds as objects of pandas.
_encoder = msgspec.json.Encoder(
    enc_hook=lambda value: value.isoformat() if hasattr(value, "isoformat") else value.tolist()
)


def exported_schema(schema: pa.Schema) -> pa.Schema:
    """With the features where `datasets` looks for them."""
    return pa.schema(
        [field.remove_metadata() for field in schema], Features.from_arrow_schema(schema).arrow_schema.metadata
    )


def write_one_file(place: Any, options: Mapping[str, Any], write: Callable[[IO[bytes]], None]) -> int:
    """`place` is a path, a URL or a binary file. Returns the number of bytes."""
    if isinstance(place, str | os.PathLike):
        storage, url = locate(place, options)
        with storage.create(url) as file:
            return write_one_file(file, options, write)
    start = place.tell()
    write(place)
    return int(place.tell() - start)


class _KeptOpen:
    """Arrow's compressing stream closes the file below it."""

    closed = False

    def __init__(self, file: IO[bytes]) -> None:
        self.write, self.flush = file.write, file.flush

    def close(self) -> None:
        pass


@contextmanager
def _compressing(file: IO[bytes], codec: str) -> Iterator[Any]:
    import lzma

    with lzma.open(file, "wb") if codec == "xz" else pa.CompressedOutputStream(_KeptOpen(file), codec) as stream:
        yield stream


def compressed(codec: str, encode: Encoder, schema: pa.Schema, tables: Iterable[pa.Table], file: IO[bytes]) -> None:
    with _compressing(file, codec) as stream:
        encode(schema, tables, stream)


def _conformed(table: pa.Table, schema: pa.Schema) -> pa.Table:
    return pa.table([conform_all(table[field.name].chunks, field.type) for field in schema], schema=schema)


def _in_runs(tables: Iterable[pa.Table], nbytes: int = _RUN_BYTES) -> Iterator[pa.Table]:
    for table in tables:
        rows = max(1, len(table) * nbytes // max(table.nbytes, nbytes))
        yield from (table.slice(start, rows) for start in range(0, len(table), rows))


def write_parquet(schema: pa.Schema, tables: Iterable[pa.Table], file: IO[bytes], **options: Any) -> None:
    import pyarrow.parquet as pq

    with pq.ParquetWriter(file, schema, **options) as writer:
        group: list[pa.Table] = []
        nbytes = 0
        for table in _in_runs(tables, ROW_GROUP_BYTES):
            group.append(_conformed(table, schema))
            _check_fixed_lists(group[-1])
            nbytes += table.nbytes
            if nbytes >= ROW_GROUP_BYTES // 2:
                writer.write_table(pa.concat_tables(group))
                group, nbytes = [], 0
        if group:
            writer.write_table(pa.concat_tables(group))


def _check_fixed_lists(table: pa.Table) -> None:
    for name, column in zip(table.column_names, table.columns, strict=True):
        if "fixed_size_list" in str(column.type) and any(map(_lacks_a_fixed_list, column.chunks)):
            raise ValueError(
                f"The column {name!r} has None for a list of fixed length, which Arrow cannot read back from Parquet. "
                "Cast it to a List without a length, or use save_to_disk."
            )


def _lacks_a_fixed_list(array: pa.Array) -> bool:
    if is_list(array.type):
        is_fixed = pa.types.is_fixed_size_list(array.type)
        return bool(is_fixed and array.null_count) or _lacks_a_fixed_list(array.flatten())
    return pa.types.is_struct(array.type) and any(map(_lacks_a_fixed_list, array.flatten()))


def write_arrow(schema: pa.Schema, tables: Iterable[pa.Table], file: IO[bytes]) -> None:
    with pa.ipc.new_stream(file, schema) as writer:
        for table in _in_runs(tables, ROW_GROUP_BYTES):
            writer.write_table(_conformed(table, schema))


def write_json(
    schema: pa.Schema, tables: Iterable[pa.Table], file: IO[bytes], lines: bool = True, force_ascii: bool = False
) -> None:
    separator = b"["
    for table in _in_runs(tables):
        columns = {name: to_values(table[name]) for name in schema.names}
        rows = columns[ELEMENT] if ELEMENT in columns else as_dicts(columns, len(table))
        text = _encoder.encode_lines(rows) if lines else separator + _encoder.encode(rows)[1:-1]
        file.write(_escaped(text) if force_ascii else text)
        separator = b","
    if not lines:
        file.write(b"[]" if separator == b"[" else b"]")


def _escaped(text: bytes) -> bytes:
    return (
        text if text.isascii() else "".join(c if c.isascii() else json.dumps(c)[1:-1] for c in text.decode()).encode()
    )


def check_finite(table: pa.Table, remedy: str = "Pass nan_as_null=True to write null for them") -> None:
    """JSON has no NaN and no infinity."""
    for field, column in zip(table.schema, table.columns, strict=True):
        if any(pa.types.is_floating(leaf) or is_json(leaf) for leaf in leaves(field.type)):
            try:
                json.dumps(to_values(column), allow_nan=False, default=str)
            except ValueError:
                raise ValueError(
                    f"The column {field.name!r} has NaN or infinity, which JSON cannot hold. "
                    f"{remedy}, or use write_parquet."
                ) from None


def checked(check: Callable[[pa.Table], None], encode: Encoder, schema: pa.Schema, tables: Any, file: Any) -> None:
    encode(schema, (check(table) or table for table in _in_runs(tables)), file)  # type: ignore[func-returns-value]


def write_csv(
    schema: pa.Schema, tables: Iterable[pa.Table], file: IO[bytes], sep: str = ",", header: bool = True
) -> None:
    from pyarrow import csv

    is_flat = [not (is_mutable(kind) or is_bytes(kind)) for kind in schema.types]
    flat = pa.schema([(f.name, f.type if keep else pa.large_string()) for f, keep in zip(schema, is_flat, strict=True)])
    nested = [field.name for field in schema if is_mutable(field.type)]
    with csv.CSVWriter(file, flat, write_options=csv.WriteOptions(include_header=header, delimiter=sep)) as writer:
        for table in tables:
            check_finite(table.select(nested), "Nested values are written as JSON, so replace those")
            columns = [
                conform_all(table[field.name].chunks, field.type) if keep else _as_text(table[field.name])
                for field, keep in zip(schema, is_flat, strict=True)
            ]
            writer.write_table(pa.Table.from_arrays(columns, schema=flat))


def _as_text(column: pa.ChunkedArray) -> pa.Array:
    if is_bytes(column.type):
        return column.cast(pa.large_string())
    if column.type == UUID:
        return uuids_as_text(column)
    values = to_values(column)
    texts = text_array(["" if value is None else _encoder.encode(value).decode() for value in values])
    return with_validity(texts, np.array([value is not None for value in values], bool))


def tfrecord_lists(schema: pa.Schema) -> dict[str, str]:
    """Which of an Example's three kinds of list each column goes into."""
    tests = (
        lambda kind: is_text(kind) or is_bytes(kind) or kind == pa.null(),
        pa.types.is_floating,
        lambda kind: pa.types.is_integer(kind) or kind == pa.bool_(),
    )
    kinds = {}
    for field in schema:
        item = field.type.value_type if is_list(field.type) else field.type
        kinds[field.name] = next((name for name, fits in zip(LISTS, tests, strict=True) if fits(item)), "")
        if not kinds[field.name]:
            raise ValueError(
                f"A tf.train.Example holds text, bytes, numbers and flat lists of them, but {field.name!r} is "
                f"{field.type}. Flatten, cast or remove it."
            )
    return kinds


def write_tfrecord(schema: pa.Schema, tables: Iterable[pa.Table], file: IO[bytes], raw: bool = False) -> None:
    for table in _in_runs(tables):
        file.write(b"".join(map(framed, _raw_records(table) if raw else _examples(schema, table))))


def _raw_records(table: pa.Table) -> list[bytes]:
    if table.num_columns != 1 or not is_bytes(table.column(0).type) or table.column(0).null_count:
        raise ValueError("raw=True needs a dataset with one column, of bytes, without None.")
    return to_values(table.column(0))


def _examples(schema: pa.Schema, table: pa.Table) -> Iterator[bytes]:
    examples = [example_class()() for _ in range(len(table))]
    for name, kind in tfrecord_lists(schema).items():
        for example, values in zip(examples, _feature_values(name, table[name]), strict=True):
            if values is not None:
                feature = getattr(example.features.feature.add(key=name).value, kind)
                feature.SetInParent()
                feature.value.extend(values if type(values) is list else [values])
    return (example.SerializeToString() for example in examples)


def _feature_values(name: str, column: pa.ChunkedArray) -> list[Any]:
    import pyarrow.compute as pc

    items = pc.list_flatten(column) if is_list(column.type) else column
    if items is not column and items.null_count:
        raise ValueError(f"The column {name!r} has a None within a list, which a tf.train.Example cannot hold.")
    kind = pa.large_binary() if is_text(items.type) else pa.int64() if items.type in (pa.bool_(), pa.uint64()) else None
    if items.type == pa.float64():
        doubles = items.drop_null().to_numpy()
        with np.errstate(over="ignore"):
            if not np.array_equal(doubles, doubles.astype(np.float32), equal_nan=True):
                raise ValueError(
                    f"A tf.train.Example has 32-bit floats, which would round the column {name!r}. "
                    "To accept that, cast it to float32 first."
                )
    return to_values(column if kind is None else column.cast(pa.list_(kind) if items is not column else kind))
