"""Choosing and ordering rows by an index, without a copy."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from oncemap.blocks import Block, BlockList
from oncemap.copies import Mapped
from oncemap.origin import ORIGIN_TYPE
from oncemap.plan.node import Made, Node, Op
from oncemap.reader import MAX_UNCOPIED_BYTES
from oncemap.refs import Indices, InMemory, Ref, Stored, concat
from oncemap.steps.assemble import filtered
from oncemap.values.buffers import from_numpy
from oncemap.views import Counting, Gather

_MAX_BLOCK_ROWS = 64_000
_MIN_BLOCK_ROWS = 1000
# Keeping decoded copies pays only if a fair share of the rows is wanted.
_MIN_DENSITY = 1 / 16


@dataclass(frozen=True)
class Index(Op):
    """It needs its whole input, also in a lazy plan."""

    choose: Callable[..., Indices | range]  # takes the rows, the epoch, and the rows of any further parent
    differs_by_epoch: bool = False
    epoch: int = 0

    def run(self, parents: Sequence[Node], repairing: bool) -> Made:
        content, *others = (parent.content for parent in parents)
        return Made(select(content, self.choose(content, self.epoch, *others)))

    def for_epoch(self, epoch: int, parents: Sequence[Node]) -> Op:
        return replace(self, epoch=epoch) if self.differs_by_epoch else self

    def is_endless(self, parents: Sequence[Node]) -> bool:
        if parents[0].is_endless:
            raise ValueError(
                "This needs all rows, but the dataset is endless. Cut it with take(n), or pass buffer_size= to "
                "shuffle and contiguous=False to shard."
            )
        return False


def select(content: BlockList, indices: Indices | range) -> BlockList:
    if isinstance(indices, range):
        if indices.step == 1:
            return content.slice(indices.start, indices.stop)
        indices = np.arange(indices.start, indices.stop, indices.step)
    # Blocks that stay whole keep their cached results. Looking at the start first spares a shuffle the full pass.
    if (np.diff(indices[:64]) > 0).all() and (np.diff(indices) > 0).all():
        return _thinned(content, indices)
    # Only row counts decide the bounds, since these decide batches.
    rows = _MAX_BLOCK_ROWS
    while rows > np.diff(content.offset_array).max(initial=_MIN_BLOCK_ROWS):
        rows //= 2
    is_large = content.nbytes > MAX_UNCOPIED_BYTES
    whole = gather(content, indices, keeps_decoded=is_large and len(indices) > content.num_rows * _MIN_DENSITY)
    return content.with_blocks([whole.slice(at, min(at + rows, len(indices))) for at in range(0, len(indices), rows)])


def _thinned(content: BlockList, ascending: Indices) -> BlockList:
    blocks, bounds = [], np.searchsorted(ascending, content.offset_array)
    for at in np.flatnonzero(np.diff(bounds)).tolist():
        block, kept = content.blocks[at], ascending[bounds[at] : bounds[at + 1]]
        mask = np.zeros(block.num_rows, bool)
        mask[kept - content.offsets[at]] = True
        blocks.append(filtered(block, InMemory(pa.chunked_array([from_numpy(mask)])), len(kept)))
    return content.with_blocks(blocks)


def gather(content: BlockList, indices: Indices, keeps_decoded: bool = False) -> Block:
    composed: dict[tuple[int, ...], Indices] = {}

    def column(refs: list[Ref], kind: pa.DataType, keeps_decoded: bool) -> Ref:
        first = refs[0]
        earlier = [ref for ref in refs if isinstance(ref, Gather) and ref.children == first.children]
        if isinstance(first, Gather) and len(earlier) == len(refs):
            # An index of an index is one index. Columns that shared the first share this one.
            key = tuple(ref.indices.__array_interface__["data"][0] for ref in earlier)
            if key not in composed:
                composed[key] = np.concatenate([ref.indices for ref in earlier])[indices]
            return first.picking(composed[key])
        parts = [part for ref in refs for part in ref.segments()]
        if keeps_decoded and content.caches:
            parts = [part if isinstance(part, Stored | InMemory | Counting) else Mapped(part, kind) for part in parts]
        return Gather(concat(parts), kind, indices, content.caches)

    blocks = list(content.blocks)
    columns = {n: column([b.columns[n] for b in blocks], kind, keeps_decoded) for n, kind in content.kinds.items()}
    return Block(len(indices), columns, column([block.origin for block in blocks], ORIGIN_TYPE, False))
