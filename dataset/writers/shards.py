"""Which rows go into which file of an output, and writing one on a worker."""

import io
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from oncemap.blocks import Block, BlockList
from oncemap.cache.storage import Storage
from oncemap.cache.store import Cache
from oncemap.prefetch import Needs, prefetched
from oncemap.reader import Reader
from oncemap.sources.partitions import folder_name
from oncemap.values.buffers import as_array, from_numpy, to_numpy
from oncemap.values.types import is_mutable
from oncemap.writers.encoders import ROW_GROUP_BYTES, Encoder

DEFAULT_BYTES = 64 << 20  # of rows in memory, for a file
_MAX_PARTITIONS = 10_000  # among the rows of one shard
_SAMPLE_BYTES = 4 << 20


@dataclass(frozen=True)
class Shard:
    name: str
    content: BlockList
    start: int
    stop: int

    @property
    def blocks(self) -> Sequence[Block]:
        """They are not kept, since all of a very large dataset's would fill the driver."""
        return self.content.slice(self.start, self.stop).blocks

    @property
    def weight(self) -> int:
        return self.stop - self.start

    @cached_property
    def nbytes(self) -> int:
        """A block as it is read and as it is cut, and a row group that is being encoded."""
        sizes = [block.nbytes for block in self.blocks]
        return 2 * max(sizes, default=0) + min(sum(sizes), ROW_GROUP_BYTES)

    def __reduce__(self) -> tuple[Any, ...]:
        return Shard, (self.name, BlockList(self.content.schema, list(self.blocks)), 0, self.weight)


def bounds_of_blocks(content: BlockList) -> list[int]:
    """No block is read twice, unless it is very large."""
    bounds, size = [0], 0
    for block, offset in zip(content.blocks, content.offsets, strict=False):
        rows = max(1, block.num_rows * 4 * DEFAULT_BYTES // max(block.nbytes, 4 * DEFAULT_BYTES))
        for start in range(0, block.num_rows, rows):
            stop = min(start + rows, block.num_rows)
            size += block.slice(start, stop).nbytes
            if size >= DEFAULT_BYTES and offset + stop < content.num_rows:
                bounds.append(offset + stop)
                size = 0
    return [*bounds, content.num_rows]


def even_bounds(content: BlockList, count: int) -> list[int]:
    """Of about equally many bytes each."""
    sizes = np.cumsum([0, *(block.nbytes + block.num_rows for block in content.blocks)])
    rows = np.interp(np.linspace(0, sizes[-1], count + 1), sizes, content.offsets)
    return [int(row) for row in np.round(rows)]


@dataclass(frozen=True)
class ShardWriter:
    storage: Storage
    root: str
    schema: pa.Schema  # as it is exported
    caches: tuple[Cache, ...]
    encode: Encoder
    partition_by: tuple[str, ...]
    reads_remotely: bool

    def __post_init__(self) -> None:
        for name in self.partition_by:
            if is_mutable(self.schema.field(name).type):
                raise ValueError(f"partition_by needs plain values, but {name!r} is {self.schema.field(name).type}.")
        if len(set(self.partition_by)) == len(self.schema):
            raise ValueError("There is no column to write" + " beside those in partition_by." * bool(self.partition_by))

    def file_bytes(self, content: BlockList) -> float:
        """Of all rows, going by a sample from the middle."""
        if not content.blocks:
            return 0
        block = content.blocks[len(content.blocks) // 2]
        sample = block.slice(0, max(1, block.num_rows * _SAMPLE_BYTES // max(block.nbytes, _SAMPLE_BYTES)))
        self.encode(self.schema, self._tables([sample]), file := io.BytesIO())
        return file.tell() * sum(each.nbytes + 1 for each in content.blocks) / (sample.nbytes + 1)

    def __call__(self, shard: Shard) -> dict[str, int]:
        """Returns the names and sizes of its files: one, or one in each partition."""
        tables = self._tables(shard.blocks)
        if not self.partition_by or not shard.weight:
            return dict([self._write(shard.name, self.schema, tables)])
        parts: dict[str, list[pa.Table]] = {}
        for table in tables:
            for folder, rows in _partitions(table, self.partition_by):
                parts.setdefault(folder, []).append(rows)
        schema = pa.schema([f for f in self.schema if f.name not in self.partition_by], self.schema.metadata)
        return dict(self._write(f"{folder}/{shard.name}", schema, rows) for folder, rows in parts.items())

    def _write(self, name: str, schema: pa.Schema, tables: Iterator[pa.Table] | list[pa.Table]) -> tuple[str, int]:
        with self.storage.create(f"{self.root}/{name}") as file:
            self.encode(schema, tables, file)
            return name, file.tell()

    def _tables(self, blocks: Iterable[Block]) -> Iterator[pa.Table]:
        if self.reads_remotely:
            reader = Reader(self.caches)
            blocks = prefetched(blocks, lambda block: Needs.of(block.columns.values(), reader))
        return (Reader(self.caches).table(block.columns, self.schema) for block in blocks)


def _partitions(table: pa.Table, names: Sequence[str]) -> Iterator[tuple[str, pa.Table]]:
    texts = [as_array(table[name]).cast(pa.string()).dictionary_encode("encode") for name in names]
    codes = np.stack([to_numpy(each.indices) for each in texts], axis=1)
    distinct, numbers, counts = np.unique(codes, axis=0, return_inverse=True, return_counts=True)
    if len(distinct) > _MAX_PARTITIONS:
        raise ValueError(
            f"partition_by={list(names)} gives over {_MAX_PARTITIONS:,} partitions for one block, the limit."
        )
    rows = table.drop_columns(list(names)).take(from_numpy(np.argsort(numbers.ravel(), kind="stable")))
    values = [each.dictionary.to_pylist() for each in texts]
    for key, stop, count in zip(distinct.tolist(), np.cumsum(counts).tolist(), counts.tolist(), strict=True):
        folders = (folder_name(name, known[code]) for name, known, code in zip(names, values, key, strict=True))
        yield "/".join(folders), rows.slice(stop - count, count)
