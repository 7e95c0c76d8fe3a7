"""Moves the bounds of a stream's blocks, and groups their rows into batches."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from oncemap.blocks import Block, BlockList, join_blocks
from oncemap.combine import concatenate
from oncemap.origin import Derived
from oncemap.plan.node import Stream
from oncemap.refs import Indices
from oncemap.values.features import List, feature_of, field_for
from oncemap.views import Grouped


def without_seams(stream: Stream) -> Stream:
    """Batches then run on over the ends of a group's files."""
    for part in stream:
        yield part.with_blocks([join_blocks([block]) if block.origin.seams else block for block in part.blocks])


def as_one_block(stream: Stream) -> Stream:
    whole = concatenate(list(stream))
    yield whole.with_blocks([join_blocks(whole.blocks)] if whole.blocks else [])


def in_whole_batches(size: int, drop_remainder: bool, stream: Stream) -> Stream:
    """Moves each block's end back to a multiple of `size`."""
    waiting: list[BlockList] = []
    rows = 0
    for part in stream:
        yield part.with_blocks([])
        for block in part.blocks:
            waiting.append(part.with_blocks([block]))
            rows += block.num_rows
            if rows >= size:
                whole, cut, rows = concatenate(waiting), rows - rows % size, rows % size
                yield whole.with_blocks([join_blocks(whole.slice(0, cut).blocks)])
                waiting = [whole.slice(cut, cut + rows)] if rows else []
    if waiting and not drop_remainder:
        yield from as_one_block(iter(waiting))


def grouped(part: BlockList, lengths: Sequence[Indices]) -> BlockList:
    """Each column's values as lists, with these lengths in each block."""
    schema = pa.schema([field_for(field.name, List(feature_of(field))) for field in part.schema])
    blocks = [
        Block(
            len(sizes),
            {name: Grouped(ref, part.kinds[name], sizes) for name, ref in block.columns.items()},
            Derived(block.origin, len(sizes)),
        )
        for block, sizes in zip(part.blocks, lengths, strict=True)
    ]
    return part.with_blocks(blocks, schema)


def batched(size: int, drop_remainder: bool, stream: Stream) -> Stream:
    for part in in_whole_batches(size, drop_remainder, stream):
        starts = [np.arange(0, block.num_rows, size) for block in part.blocks]
        yield grouped(part, [np.minimum(b.num_rows - each, size) for b, each in zip(part.blocks, starts, strict=True)])
