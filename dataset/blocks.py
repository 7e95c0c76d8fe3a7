"""What a dataset is made of: a schema and an ordered list of blocks."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate

import numpy as np
import pyarrow as pa

from oncemap.cache.digest import key_of
from oncemap.cache.storage import FileVersion
from oncemap.cache.store import Cache
from oncemap.paging import PagedBlocks, made_of
from oncemap.refs import Indices, Ref, Stored, concat
from oncemap.values.features import exported_field


@dataclass(frozen=True, slots=True)
class Block:
    num_rows: int
    columns: Mapping[str, Ref]
    origin: Ref

    def with_each(self, num_rows: int, change: Callable[[Ref], Ref]) -> "Block":
        return Block(num_rows, {name: change(ref) for name, ref in self.columns.items()}, change(self.origin))

    def slice(self, start: int, stop: int) -> "Block":
        return self.with_each(stop - start, lambda ref: ref.slice(start, stop))

    @property
    def nbytes(self) -> int:
        return sum(ref.nbytes for ref in self.columns.values())


def join_blocks(blocks: Sequence[Block]) -> Block:
    columns = {name: concat([block.columns[name] for block in blocks]) for name in blocks[0].columns}
    # The result is one run of rows, without seams.
    origins = [block.origin.children[0] if block.origin.seams else block.origin for block in blocks]
    return Block(sum(block.num_rows for block in blocks), columns, concat(origins))


@dataclass(frozen=True)
class BlockList:
    schema: pa.Schema
    blocks: Sequence[Block]  # None is empty.
    caches: tuple[Cache, ...] = ()  # where its objects are
    files: Sequence[FileVersion] = field(default=(), repr=False)  # what it was loaded from

    @cached_property
    def offsets(self) -> list[int]:
        """The first row of each block, and then the number of rows."""
        if isinstance(self.blocks, PagedBlocks):
            return [0, *np.cumsum(self.blocks.rows).tolist()]
        return [0, *accumulate(block.num_rows for block in self.blocks)]

    @cached_property
    def offset_array(self) -> Indices:
        return np.array(self.offsets)

    @property
    def num_rows(self) -> int:
        return self.offsets[-1]

    @cached_property
    def nbytes(self) -> int:
        """Roughly."""
        if isinstance(self.blocks, PagedBlocks) and self.blocks:
            return int(self.blocks[0].nbytes) * self.num_rows // self.offsets[1]
        return sum(block.nbytes for block in self.blocks)

    @cached_property
    def identity(self) -> str:
        if isinstance(self.blocks, PagedBlocks) and self.blocks.identity:
            return key_of(self.schema.serialize().to_pybytes(), self.blocks.identity)
        columns = [self.column_identity(name) for name in self.schema.names]
        seams = [[block.origin.seams for block in self.blocks]] if self.has_seams else []
        return key_of(self.schema.serialize().to_pybytes(), self.offsets, columns, *seams)

    @cached_property
    def has_seams(self) -> bool:
        if isinstance(self.blocks, PagedBlocks) and (self.blocks.identity or not self.blocks.may_have_seams):
            return self.blocks.may_have_seams
        return any(block.origin.seams for block in self.blocks)

    @cached_property
    def kinds(self) -> dict[str, pa.DataType]:
        return dict(zip(self.schema.names, self.schema.types, strict=True))

    def with_blocks(self, blocks: Sequence[Block], schema: pa.Schema | None = None) -> "BlockList":
        return BlockList(self.schema if schema is None else schema, blocks, self.caches, self.files)

    def exported(self) -> "BlockList":
        """The same rows, read in the types that other tools expect."""
        schema = pa.schema(map(exported_field, self.schema))
        return self if schema == self.schema else self.with_blocks(self.blocks, schema)

    def slice(self, start: int, stop: int) -> "BlockList":
        """Blocks that lie within the bounds stay as they are, and so keep their cached results."""
        offsets = self.offsets
        first, last = max(bisect_right(offsets, start) - 1, 0), min(bisect_left(offsets, stop), len(self.blocks))

        def make(low: int, high: int) -> list[Block]:
            return [
                block.slice(max(start - offsets[at], 0), min(stop, offsets[at + 1]) - offsets[at])
                for at, block in enumerate(self.blocks[first + low : first + high], first + low)
            ]

        def rows() -> Indices:
            return np.diff(self.offset_array[first : last + 1].clip(start, min(stop, self.num_rows)))

        return self.with_blocks(made_of([self.blocks], max(last - first, 0) if start < stop else 0, make, rows))

    def origin_of(self, row: int) -> Ref:
        return self.slice(row, row + 1).blocks[0].origin

    def whole(self, name: str) -> Ref:
        """A column across all blocks."""
        return concat([part for block in self.blocks for part in block.columns[name].segments()])

    def column_identity(self, name: str) -> str:
        if isinstance(self.blocks, PagedBlocks):
            return key_of(self.blocks.identity, name) if self.blocks.identity else self.blocks.column_identities[name]
        return key_of([block.columns[name].identity for block in self.blocks])

    @cached_property
    def is_remote(self) -> bool:
        return any(cache.is_remote for cache in self.caches) or any("://" in file.url for file in self.files)

    def caches_with(self, cache: Cache) -> tuple[Cache, ...]:
        return (cache, *(other for other in self.caches if other != cache))

    def object_urls(self) -> list[str]:
        refs = [ref for block in reversed(self.blocks) for ref in reversed(list(block.columns.values()))]
        seen: set[int] = set()
        digests: dict[str, None] = {}
        while refs:
            ref = refs.pop()
            if isinstance(ref, Stored) and ref.object.data is None:
                digests[ref.object.digest] = None
            refs += [child for child in reversed(ref.children) if id(child) not in seen]
            seen.update(map(id, ref.children))
        return [self._home_of(digest).object_url(digest) for digest in digests]

    def _home_of(self, digest: str) -> Cache:
        return next((cache for cache in self.caches[:-1] if cache.has_object(digest)), self.caches[-1])

    def require(self, names: Iterable[str], argument: str) -> None:
        if unknown := [name for name in names if name not in self.kinds]:
            listed = ", ".join(map(repr, unknown))
            raise ValueError(f"{argument}: there is no column {listed}. The columns are {self.schema.names}.")
