"""Parquet, read in place: only the footer at first, and later only the columns that are needed."""

from collections import OrderedDict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import pyarrow as pa

from oncemap.cache.storage.ranges import RangedFile
from oncemap.cache.store import Cache
from oncemap.reader import Reader
from oncemap.refs import Ref
from oncemap.sources.chunks import Chunk, Placed
from oncemap.sources.format import Portion, RowGroups, Scan, Source
from oncemap.sources.parsing import MAX_GROUP_BYTES
from oncemap.sources.tables import (
    ColumnInPlace,
    TableFormat,
    UnreadableError,
    add_table,
    joined,
    readable_as,
    schema_of,
)
from oncemap.values.buffers import as_array

_MAX_FOOTERS = 32
_LARGE_BYTES, _BATCH_BYTES = 32 << 20, 1 << 20

_footers: OrderedDict[str, Any] = OrderedDict()


@contextmanager
def _opened(source: Source) -> Iterator[tuple[Any, Any]]:
    import pyarrow.parquet as pq

    key = source.file.identity
    with source.storage.open(source.file) as file, readable_as("Parquet", source):
        parquet = pq.ParquetFile(
            file, metadata=_footers.pop(key, None), pre_buffer=False, page_checksum_verification=True
        )
        _footers[key] = parquet.metadata
        if len(_footers) > _MAX_FOOTERS:
            _footers.popitem(last=False)
        yield parquet, file


def _byte_ranges(parquet: Any, groups: range, names: Collection[str]) -> Iterator[tuple[int, int]]:
    leaves = [leaf for leaf, path in enumerate(parquet.reader.column_paths) if path[0] in names]
    for group in map(parquet.metadata.row_group, groups):
        for column in map(group.column, leaves):
            start = min(column.data_page_offset, column.dictionary_page_offset or column.data_page_offset)
            yield start, start + column.total_compressed_size


class ParquetColumn(ColumnInPlace):
    def fetch(self, group: Sequence[Any], reader: Reader) -> dict[str, pa.ChunkedArray]:
        wanted = {ref._name: ref for ref in group}
        with _opened(self._source) as (parquet, file):
            groups = range(*self._place[1:])
            if isinstance(file, RangedFile):
                # Arrow would read a Python file's ranges one after another.
                file.prefetch(_byte_ranges(parquet, groups, wanted))
            large = [name for name, ref in wanted.items() if ref.nbytes > _LARGE_BYTES and _is_text(parquet, name)]
            others = [name for name in wanted if name not in large]
            table = parquet.read_row_groups(groups, others, use_threads=len(others) > 1)
            return {
                ref.identity: _in_batches(parquet, groups, name, ref) if name in large else table.column(name)
                for name, ref in wanted.items()
            }


def _is_text(parquet: Any, name: str) -> bool:
    return parquet.schema_arrow.field(name).type in (pa.string(), pa.binary())


def _in_batches(parquet: Any, groups: range, name: str, ref: Ref) -> pa.ChunkedArray:
    """Arrow would grow one buffer by doubling, and touch three times the memory."""
    rows = max(1, ref.num_rows * _BATCH_BYTES // ref.nbytes)
    column = pa.chunked_array(batch[0] for batch in parquet.iter_batches(rows, groups, [name], use_threads=False))
    # The chunks decide the digest of a very large column.
    return pa.chunked_array([as_array(column)]) if column.nbytes < 1 << 31 else column


@dataclass(frozen=True, kw_only=True)
class Parquet(TableFormat):
    name = "parquet"
    extensions = (".parquet", ".parq", ".pq")
    releases_gil = True
    in_place = ParquetColumn

    def codec(self, source: Source) -> None:
        """Spark's .gz.parquet and pandas' .parquet.gzip are compressed inside."""

    def portions(self, source: Source) -> list[Portion]:
        return [Portion((source,), 0, 0)]

    def scan(self, portion: Portion, cache: Cache) -> tuple[Scan, bool]:
        if len(portion.sources) > 1:
            return super().scan(portion, cache)
        (source,) = portion.sources
        try:
            with _opened(source) as (parquet, _):
                schema = schema_of(source, parquet.schema_arrow)
                owners = {name: position for position, name in enumerate(schema.names)}
                groups = _row_groups(parquet.metadata, [owners[path[0]] for path in parquet.reader.column_paths])
                return Scan(packed_schema=schema.serialize().to_pybytes(), row_groups=tuple(joined(groups))), False
        except UnreadableError as error:
            return Scan((self.stored([Placed(self.set_aside(error, source, Chunk(True)))], cache),)), False

    def tables(self, stream: Any, source: Source) -> Iterator[pa.Table]:
        yield _whole(stream.getvalue(), source)

    def small_files(self, sources: Sequence[Source], contents: Sequence[bytes]) -> Iterator[Placed]:
        """Files of one schema are converted as one table, which spares a third of the cost of each."""
        # An error is met again below, at its own file.
        with suppress(UnreadableError):
            if tables := _if_alike(map(_whole, contents, sources)):
                add_table(chunk := Chunk(self.skips), pa.concat_tables(tables), sources[0])
                starts = [0, *accumulate(map(len, tables[:-1]))]
                return iter([Placed(chunk, range(len(tables)), starts, [0] * len(tables))])
        return super().small_files(sources, contents)


def _whole(content: bytes, source: Source) -> pa.Table:
    from pyarrow.parquet import ParquetReader

    with readable_as("Parquet", source):
        # ParquetFile takes as long to set up as a small file takes to read.
        reader = ParquetReader()
        reader.open(pa.BufferReader(content), page_checksum_verification=True, arrow_extensions_enabled=True)
        return reader.read_all(use_threads=False)


def _if_alike(tables: Iterator[pa.Table]) -> list[pa.Table] | None:
    """All of them, if they have one schema and fit one block."""
    kept = [next(tables)]
    schema, nbytes = kept[0].schema, kept[0].get_total_buffer_size()
    for table in tables:
        nbytes += table.get_total_buffer_size()
        if nbytes >= MAX_GROUP_BYTES // 2 or not schema.equals(table.schema, check_metadata=True):
            return None
        kept.append(table)
    return kept


def _row_groups(footer: Any, owner_of_leaf: list[int]) -> Iterator[RowGroups]:
    for number in range(footer.num_row_groups):
        group, sizes = footer.row_group(number), [0] * (max(owner_of_leaf, default=-1) + 1)
        for leaf, owner in enumerate(owner_of_leaf):
            sizes[owner] += group.column(leaf).total_uncompressed_size
        yield RowGroups(number, number + 1, group.num_rows, sizes)
