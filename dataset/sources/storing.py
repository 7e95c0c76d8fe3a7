"""Parsed rows into the cache, and the blocks that were stored or found into a dataset."""

from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa

from oncemap.blocks import BlockList
from oncemap.cache.storage import FileVersion
from oncemap.cache.storage.requests import overlapping
from oncemap.cache.store import Cache
from oncemap.combine import common_schema, with_columns
from oncemap.reader import Reader, store
from oncemap.refs import Nulls
from oncemap.sources.format import Found, Parsed
from oncemap.sources.memory import from_table
from oncemap.values.buffers import as_array
from oncemap.values.convert import join
from oncemap.values.narrow import Extent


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
