"""What Parquet and Arrow files share."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, ClassVar

import pyarrow as pa

from oncemap.blocks import Block
from oncemap.origin import Positions
from oncemap.reader import Reader, seen_earlier
from oncemap.refs import Ref
from oncemap.sources.chunks import Chunk, LineError
from oncemap.sources.format import Found, MalformedFileError, RowGroups, Scan, Source
from oncemap.sources.parsing import Parser
from oncemap.sources.streams import is_from_storage
from oncemap.values.buffers import as_array
from oncemap.values.convert import conform_all
from oncemap.values.features import own_schema
from oncemap.values.types import unpack_schema

# Row groups and batches are joined until a block has this much.
_MIN_BLOCK_ROWS = 16_000
_MIN_BLOCK_BYTES = 32 << 20


class UnreadableError(MalformedFileError):
    pass


@contextmanager
def readable_as(format_name: str, source: Source) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeError) as error:
        if is_from_storage(error):
            raise
        raise UnreadableError(f"Cannot read {source.url} as {format_name}: {error}") from None


def schema_of(source: Source, schema: pa.Schema) -> pa.Schema:
    try:
        return _own_schema(schema.serialize().to_pybytes())
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UnreadableError(f"{source.url} has a schema that cannot be used: {error}") from None


@lru_cache(maxsize=64)
def _own_schema(packed: bytes) -> pa.Schema:
    return own_schema(unpack_schema(packed))


def add_table(chunk: Chunk, table: pa.Table, source: Source) -> None:
    chunk.schema = schema = schema_of(source, table.schema)
    columns = zip(schema.names, table.columns, schema.types, strict=True)
    arrays = {name: as_array(conform_all(column.chunks, kind)) for name, column, kind in columns}
    chunk.add(arrays, range(chunk.num_lines, chunk.num_lines + len(table)))
    chunk.num_lines += len(table)


def is_full(num_rows: int, nbytes: int) -> bool:
    return num_rows >= _MIN_BLOCK_ROWS or nbytes >= _MIN_BLOCK_BYTES


def joined(parts: Iterable[RowGroups]) -> Iterator[RowGroups]:
    whole = None
    for part in parts:
        if whole is not None:
            sizes = list(map(sum, zip(whole.column_bytes, part.column_bytes, strict=True)))
            part = RowGroups(whole.first, part.stop, whole.num_rows + part.num_rows, sizes)
        whole = part
        if whole.num_rows and is_full(whole.num_rows, sum(whole.column_bytes)):
            yield whole
            whole = None
    if whole is not None and whole.num_rows:
        yield whole


class ColumnInPlace(Ref):
    def __init__(self, source: Source, file_identity: str, groups: RowGroups, name: str, nbytes: int) -> None:
        self._source, self._place, self._name = source, (file_identity, groups.first, groups.stop), name
        self.num_rows, self.nbytes = groups.num_rows, nbytes

    def _details(self) -> object:
        return self._place, self._name

    def read(self, reader: Reader, kind: pa.DataType) -> pa.ChunkedArray:
        if not self._source.storage.is_remote and (column := seen_earlier(self, kind)) is not None:
            # Opening it finds out whether it has changed since.
            with self._source.storage.open(self._source.file):
                return column
        if (column := reader.fetched.pop(self.identity, None) or reader.prefetched(self)) is None:
            reader.fetched |= self.fetch([self, *self._neighbours(reader)], reader)
            column = reader.fetched.pop(self.identity)
        try:
            return conform_all(column.chunks, kind)
        except pa.ArrowInvalid as error:
            raise ValueError(
                f"The column {self._name!r} of {self._source.url} cannot be read as {kind}, "
                f"which it has to be to fit the other files: {error}"
            ) from None

    def _neighbours(self, reader: Reader) -> list[Ref]:
        parts = (part for ref in reader.wanted if not reader.has(ref) for part in ref.walk())
        return [p for p in parts if isinstance(p, ColumnInPlace) and p._place == self._place and not reader.has(p)]

    @property
    def fetch_group(self) -> object:
        return self._place

    def slow_parts(self, reader: Reader) -> Iterable[Ref]:
        return () if reader.has(self) else (self,)


@dataclass(frozen=True, kw_only=True)
class TableFormat(Parser):
    """Its files have a schema. They are read in place where that is quick, and otherwise copied."""

    unit = "row"
    first_number = 0
    in_place: ClassVar[type[ColumnInPlace]]

    def tables(self, stream: Any, source: Source) -> Iterator[pa.Table]:
        """At least one, so that the schema is known."""
        raise NotImplementedError

    def chunks(self, stream: Any, source: Source) -> Iterator[Chunk]:
        chunk, nbytes = Chunk(self.skips), 0
        try:
            for table in self.tables(stream, source):
                if is_full(chunk.num_lines, nbytes):
                    yield chunk
                    chunk, nbytes = Chunk(self.skips), 0
                add_table(chunk, table, source)
                nbytes += table.get_total_buffer_size()
        except UnreadableError as error:
            self.set_aside(error, source, chunk)
        yield chunk

    def set_aside(self, error: UnreadableError, source: Source, chunk: Chunk) -> Chunk:
        if not self.skips:
            raise error
        problem = str(error).replace(source.url, "the file")
        chunk.skipped.append(LineError(chunk.num_lines, f"{problem} The rest of the file was not read."))
        return chunk

    def blocks(self, sources: tuple[Source, ...], scans: Iterable[Scan]) -> Iterator[Found]:
        (scan,), source = scans, sources[0]
        yield from super().blocks(sources, [scan])
        if not scan.packed_schema:
            return
        schema, first_row = unpack_schema(scan.packed_schema), 0
        column = partial(self.in_place, source, source.file.identity)
        yield Found(schema, None, files=((source, 0),))
        for groups in scan.row_groups:
            columns = dict(
                zip(schema.names, map(partial(column, groups), schema.names, groups.column_bytes), strict=True)
            )
            block = Block(groups.num_rows, columns, Positions(source.url, "row", first_row, groups.num_rows))
            yield Found(schema, block, files=((source, groups.num_rows),))
            first_row += groups.num_rows
