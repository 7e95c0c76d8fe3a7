"""Writing a dataset as one file, from the calling process."""

import json
import os
from collections.abc import Callable, Iterable, Mapping
from typing import IO, Any

import msgspec
import pyarrow as pa

from oncemap.cache.storage import locate
from oncemap.elements import ELEMENT
from oncemap.values.buffers import text_array
from oncemap.values.convert import as_dicts, conform_all, to_values
from oncemap.values.types import is_mutable

_ROW_GROUP_BYTES = 32 << 20
_encoder = msgspec.json.Encoder(enc_hook=lambda value: value.tolist())


def write_one_file(place: Any, options: Mapping[str, Any], write: Callable[[IO[bytes]], None]) -> int:
    """`place` is a path, a URL or a binary file. Returns the number of bytes."""
    if isinstance(place, str | os.PathLike):
        storage, url = locate(place, options)
        with storage.create(url) as file:
            return write_one_file(file, options, write)
    start = place.tell()
    write(place)
    return int(place.tell() - start)


def write_one_parquet(schema: pa.Schema, tables: Iterable[pa.Table], file: IO[bytes], **options: Any) -> None:
    import pyarrow.parquet as pq

    with pq.ParquetWriter(file, schema, **options) as writer:
        group: list[pa.Table] = []
        nbytes = 0
        for table in tables:
            group.append(
                pa.table([conform_all(table[field.name].chunks, field.type) for field in schema], schema=schema)
            )
            nbytes += table.nbytes
            if nbytes >= _ROW_GROUP_BYTES:
                writer.write_table(pa.concat_tables(group))
                group, nbytes = [], 0
        if group:
            writer.write_table(pa.concat_tables(group))


def write_json(schema: pa.Schema, tables: Iterable[pa.Table], file: IO[bytes], lines: bool, force_ascii: bool) -> None:
    separator = b"["
    for table in tables:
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


def write_csv(schema: pa.Schema, tables: Iterable[pa.Table], file: IO[bytes], sep: str, header: bool) -> None:
    from pyarrow import csv

    flat = pa.schema([(field.name, pa.large_string() if is_mutable(field.type) else field.type) for field in schema])
    with csv.CSVWriter(file, flat, write_options=csv.WriteOptions(include_header=header, delimiter=sep)) as writer:
        for table in tables:
            columns = [
                _as_json(table[f.name]) if is_mutable(f.type) else conform_all(table[f.name].chunks, f.type)
                for f in schema
            ]
            writer.write_table(pa.Table.from_arrays(columns, schema=flat))


def _as_json(column: pa.ChunkedArray) -> pa.Array:
    return text_array(["" if value is None else _encoder.encode(value).decode() for value in to_values(column)])
