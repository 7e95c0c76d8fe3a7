"""Datasets from Python values and Arrow tables."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from operator import itemgetter
from typing import Any

import pyarrow as pa

from oncemap.blocks import Block, BlockList
from oncemap.cache.storage import FileVersion
from oncemap.cache.storage.requests import overlapping
from oncemap.cache.store import Cache
from oncemap.combine import common_schema, with_columns
from oncemap.elements import ELEMENT, as_columns
from oncemap.reader import Reader, store
from oncemap.refs import InMemory, Nulls
from oncemap.settings import allows_pickle
from oncemap.sources.format import Found, Parsed
from oncemap.steps.change import unstorable
from oncemap.values.buffers import as_array
from oncemap.values.convert import conform, join
from oncemap.values.encode import is_column, to_array
from oncemap.values.features import own_schema
from oncemap.values.narrow import Extent
from oncemap.values.packing import UnstorableError, pickles_allowed
from oncemap.values.types import public_type

_MAX_BLOCK_ROWS = 128_000
_MAX_BLOCK_BYTES = 32 << 20


def from_table(table: pa.Table) -> BlockList:
    # Halving keeps the bounds where they were when rows are added, and mostly on a multiple of 1,000.
    rows = _MAX_BLOCK_ROWS
    while rows > 1 and min(rows, len(table)) * table.nbytes > _MAX_BLOCK_BYTES * len(table):
        rows //= 2
    parts = [table.slice(start, rows) for start in range(0, len(table), rows)]
    blocks = [
        Block(len(part), dict(zip(part.column_names, map(InMemory, part.columns), strict=True)), Nulls(len(part)))
        for part in parts
    ]
    return BlockList(own_schema(table.schema), blocks)


def to_arrays(columns: Mapping[str, Any], exact: bool = False) -> dict[str, pa.Array]:
    arrays = {}
    for name, values in columns.items():
        if not isinstance(name, str) or not is_column(values):
            raise TypeError(f"Each column needs a string as its name and a list or an array; {name!r} has not.")
        try:
            with pickles_allowed(allows_pickle()):
                arrays[name] = to_array(values, exact)
        except UnstorableError as error:
            raise unstorable(name, error) from None
    lengths = {name: len(array) for name, array in arrays.items()}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"The columns must be equally long, but got {lengths}.")
    return arrays


def columns_to_table(columns: Mapping[str, Any], exact: bool = False) -> pa.Table:
    arrays = to_arrays(columns, exact)
    for name, array in arrays.items():
        if public_type(array.type) != array.type:
            arrays[name] = conform(array, public_type(array.type, Extent.of(array).has_huge_integers))
    return pa.Table.from_arrays(list(arrays.values()), list(arrays))


def from_elements(elements: list[Any]) -> BlockList:
    table = columns_to_table({ELEMENT: elements}, exact=True)
    return from_table(table) if table.column(0).null_count else as_columns(from_table(table))


def store_block(runs: Sequence[tuple[int, Mapping[str, pa.Array]]], cache: Cache | None) -> Parsed:
    return store_columns(join_runs(runs), sum(count for count, _ in runs), cache)


def join_runs(runs: Sequence[tuple[int, Mapping[str, pa.Array]]]) -> dict[str, pa.Array]:
    """Each run of rows is a count and its columns."""
    return {
        name: join([arrays[name] if name in arrays else pa.nulls(count) for count, arrays in runs])
        for name in dict.fromkeys(name for _, arrays in runs for name in arrays)
    }


def store_columns(arrays: Mapping[str, pa.Array], num_rows: int, cache: Cache | None) -> Parsed:
    # Columns without rows are only a type, which is not worth a request.
    with overlapping():
        columns = {name: (store(each, cache if num_rows else None), Extent.of(each)) for name, each in arrays.items()}
    return Parsed(num_rows, num_rows, columns, None)


def store_table(cache: Cache, table: Any) -> list[Parsed]:
    """Takes an Arrow table or a pandas frame."""
    table = pa.Table.from_pandas(table, preserve_index=False) if hasattr(table, "iloc") else table
    content, reader = from_table(table), Reader(())
    parts = [reader.columns(block.columns, content.kinds) for block in content.blocks]
    empty = [{name: pa.chunked_array([], kind) for name, kind in content.kinds.items()}]
    arrays = [{name: as_array(column) for name, column in part.items()} for part in parts or empty]
    return [store_block([(len(next(iter(each.values()), ())), each)], cache) for each in arrays]


def from_parsed(blocks: Sequence[Parsed], cache: Cache) -> BlockList:
    return from_found([("the rows", block.found(Nulls(block.num_rows))) for block in blocks], cache)


def from_found(found: Sequence[tuple[str, Found]], cache: Cache, files: Sequence[FileVersion] = ()) -> BlockList:
    """Each block comes with the name of its place, for errors."""
    huge = {name for _, each in found for name in each.has_huge_integers}
    schema = common_schema(((place, each.schema) for place, each in found), huge)
    names = schema.names
    blocks = [with_columns(each.block, names) for _, each in found if each.block and each.block.num_rows]
    return BlockList(schema, blocks, (cache,), files)


def rows_to_columns(rows: Iterable[Mapping[str, Any]]) -> dict[str, list[Any]]:
    """A row that lacks a column has None there."""
    rows = list(rows)
    if set(map(type, rows)) == {dict} and len(set(map(len, rows))) == 1:
        with suppress(KeyError):
            return {name: list(map(itemgetter(name), rows)) for name in rows[0]}
    for position, row in enumerate(rows):
        if type(row) is not dict and not isinstance(row, Mapping):
            raise TypeError(f"Each row must be a dict, but row {position:,} is of type {type(row).__name__}.")
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: [row.get(name) for row in rows] for name in names}
