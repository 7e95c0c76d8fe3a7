"""What a dataset is made of: a schema and an ordered list of blocks."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate

import pyarrow as pa

from oncemap.cache.digest import key_of
from oncemap.cache.storage import FileVersion
from oncemap.cache.store import Cache
from oncemap.refs import Ref, Stored, concat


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
    return Block(sum(block.num_rows for block in blocks), columns, concat([block.origin for block in blocks]))


def in_whole_batches(blocks: Iterable[Block], batch_size: int) -> Iterator[Block]:
    """Moves each block's bounds back to a multiple of `batch_size`, and drops the rows after the last."""
    waiting: list[Block] = []
    count = 0
    for block in blocks:
        count += block.num_rows
        if count < batch_size:
            waiting.append(block)
            continue
        count %= batch_size
        cut = block.num_rows - count
        yield join_blocks([*waiting, block.slice(0, cut)])
        waiting = [block.slice(cut, block.num_rows)] if count else []


@dataclass(frozen=True)
class BlockList:
    schema: pa.Schema
    blocks: Sequence[Block]  # None is empty.
    caches: tuple[Cache, ...] = ()  # where its objects are
    files: Sequence[FileVersion] = field(default=(), repr=False)  # what it was loaded from

    @cached_property
    def offsets(self) -> list[int]:
        """The first row of each block, and then the number of rows."""
        return [0, *accumulate(block.num_rows for block in self.blocks)]

    @property
    def num_rows(self) -> int:
        return self.offsets[-1]

    @cached_property
    def identity(self) -> str:
        columns = [self.column_identity(name) for name in self.schema.names]
        return key_of(self.schema.serialize().to_pybytes(), self.offsets, columns)

    def column_identity(self, name: str) -> str:
        return key_of([block.columns[name].identity for block in self.blocks])

    @property
    def is_remote(self) -> bool:
        return any(cache.is_remote for cache in self.caches) or any("://" in file.url for file in self.files)

    def caches_with(self, cache: Cache) -> tuple[Cache, ...]:
        return (cache, *(other for other in self.caches if other != cache))

    def object_urls(self) -> list[str]:
        digests = dict.fromkeys(
            part.object.digest
            for block in self.blocks
            for ref in block.columns.values()
            for part in ref.walk()
            if isinstance(part, Stored) and part.object.data is None
        )
        return [self._home_of(digest).object_url(digest) for digest in digests]

    def _home_of(self, digest: str) -> Cache:
        return next((cache for cache in self.caches[:-1] if cache.has_object(digest)), self.caches[-1])

    def require(self, names: Iterable[str], argument: str) -> None:
        if unknown := [name for name in names if name not in self.schema.names]:
            listed = ", ".join(map(repr, unknown))
            raise ValueError(f"{argument}: there is no column {listed}. The columns are {self.schema.names}.")
