"""Parquet, read in place: only the footer at first, and later only the columns that are needed."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa

from oncemap.blocks import Block
from oncemap.cache.storage import public_url
from oncemap.cache.store import Cache
from oncemap.origin import Positions
from oncemap.reader import Reader
from oncemap.refs import Ref
from oncemap.sources.format import Found, MalformedFileError, Portion, RowGroups, Scan, Source
from oncemap.values.convert import conform_all
from oncemap.values.features import own_schema
from oncemap.values.types import unpack_schema

# Row groups are joined until a block has this much.
_MIN_BLOCK_ROWS = 16_000
_MIN_BLOCK_BYTES = 32 << 20
_MAX_FOOTERS = 16

_footers: OrderedDict[str, Any] = OrderedDict()


@contextmanager
def _opened(source: Source) -> Iterator[Any]:
    import pyarrow.parquet as pq

    key = source.file.identity
    with source.storage.open(source.file) as file:
        try:
            is_remote = source.storage.is_remote
            parquet = pq.ParquetFile(
                file, metadata=_footers.pop(key, None), pre_buffer=is_remote, page_checksum_verification=True
            )
            _footers[key] = parquet.metadata
            if len(_footers) > _MAX_FOOTERS:
                _footers.popitem(last=False)
            yield parquet
        except (pa.ArrowException, OSError) as error:
            # Arrow reports bad pages as a bare OSError; those of the filesystem have a number or a subclass.
            if isinstance(error, OSError) and (error.errno or type(error) is not OSError):
                raise
            raise MalformedFileError(f"Cannot read {public_url(source.file.url)} as Parquet: {error}") from None


class ParquetColumn(Ref):
    is_encoded = True

    def __init__(self, source: Source, file_identity: str, groups: RowGroups, name: str, nbytes: int) -> None:
        self._source, self._place, self._name = source, (file_identity, groups.first, groups.stop), name
        self.num_rows, self.nbytes = groups.num_rows, nbytes

    def _details(self) -> object:
        return self._place, self._name

    def read(self, reader: Reader, kind: pa.DataType) -> pa.ChunkedArray:
        if self.identity not in reader.fetched:
            self._fetch_with_neighbours(reader)
        try:
            return conform_all(reader.fetched.pop(self.identity).chunks, kind)
        except pa.ArrowInvalid as error:
            raise ValueError(
                f"The column {self._name!r} of {public_url(self._source.file.url)} cannot be read as {kind}, "
                f"which it has to be to fit the other files: {error}"
            ) from None

    def _fetch_with_neighbours(self, reader: Reader) -> None:
        wanted = {self._name: self} | {
            part._name: part
            for ref in reader.wanted
            if not reader.has(ref)
            for part in ref.walk()
            if isinstance(part, ParquetColumn) and part._place == self._place and not reader.has(part)
        }
        with _opened(self._source) as parquet:
            groups = range(*self._place[1:])
            table = parquet.read_row_groups(groups, list(wanted), use_threads=len(wanted) > 1)
        reader.fetched |= {ref.identity: table.column(name) for name, ref in wanted.items()}


class Parquet:
    name = "parquet"
    unit = " files"
    extensions = (".parquet", ".parq", ".pq")

    def portions(self, source: Source) -> list[Portion]:
        return [Portion(source, 0, 0)]

    def scan(self, portion: Portion, cache: Cache) -> tuple[Scan, bool]:
        with _opened(portion.source) as parquet:
            try:
                schema = own_schema(parquet.schema_arrow)
            except ValueError as error:
                raise MalformedFileError(f"{public_url(portion.source.file.url)}: {error}") from None
            owners = {name: position for position, name in enumerate(schema.names)}
            groups = _group(parquet.metadata, [owners[path[0]] for path in parquet.reader.column_paths], len(schema))
        return Scan(packed_schema=schema.serialize().to_pybytes(), row_groups=tuple(groups)), False

    def blocks(self, source: Source, scans: Iterable[Scan]) -> Iterator[Found]:
        (scan,) = scans
        schema = unpack_schema(scan.packed_schema)
        identity, url = source.file.identity, public_url(source.file.url)
        yield Found(schema, None)
        first_row = 0
        for groups in scan.row_groups:
            columns = {
                name: ParquetColumn(source, identity, groups, name, nbytes)
                for name, nbytes in zip(schema.names, groups.column_bytes, strict=True)
            }
            yield Found(schema, Block(groups.num_rows, columns, Positions(url, "row", first_row, groups.num_rows)))
            first_row += groups.num_rows


def _group(footer: Any, owner_of_leaf: list[int], num_columns: int) -> Iterator[RowGroups]:
    first, num_rows, sizes = 0, 0, [0] * num_columns
    for number in range(footer.num_row_groups):
        group = footer.row_group(number)
        num_rows += group.num_rows
        for leaf, owner in enumerate(owner_of_leaf):
            sizes[owner] += group.column(leaf).total_uncompressed_size
        is_last = number + 1 == footer.num_row_groups
        if num_rows and (is_last or num_rows >= _MIN_BLOCK_ROWS or sum(sizes) >= _MIN_BLOCK_BYTES):
            yield RowGroups(first, number + 1, num_rows, sizes)
            first, num_rows, sizes = number + 1, 0, [0] * num_columns
