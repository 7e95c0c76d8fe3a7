"""Streams whose elements are groups of another's, or the members of another's groups."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import pyarrow as pa

from oncemap.blocks import Block, BlockList
from oncemap.elements import ELEMENT, as_columns, as_elements
from oncemap.origin import Derived
from oncemap.plan import sequences
from oncemap.plan.batching import grouped
from oncemap.plan.node import Stream
from oncemap.plan.sequences import Shelf
from oncemap.plan.zipping import zipped
from oncemap.rows import read_columns
from oncemap.values.convert import to_values
from oncemap.views import Unnested


def values_of(part: BlockList, name: str) -> list[Any]:
    return to_values(read_columns(part, [name])[name])


def _in_groups(shelf: Shelf, groups: Iterator[Sequence[int]], only_once: bool = True) -> Stream:
    yield grouped(shelf.empty, [])
    for positions, lengths in sequences.in_portions(groups):
        yield grouped(shelf.take(positions, only_once), [lengths])


def windows(size: int, shift: int, stride: int, drop_remainder: bool, stream: Stream) -> Stream:
    """Each element is a list of the stream's."""
    shelf = Shelf(map(as_elements, stream))
    yield from _in_groups(
        shelf, sequences.sliding_windows(shelf.positions(), size, shift, stride, drop_remainder), False
    )


def by_column(names: Sequence[str], stream: Stream) -> Stream:
    """Each column as lists, one for each run of rows that agree in these columns."""
    shelf = Shelf(stream)

    def keys_of(part: BlockList) -> Iterator[tuple[Any, ...]]:
        part.require(names, "by_column")
        return zip(*(values_of(part, name) for name in names), strict=True)

    keys = (pair for positions, part in shelf.blocks() for pair in zip(positions, keys_of(part), strict=True))
    yield from _in_groups(shelf, sequences.runs(keys))


def by_key(size_of: Callable[[Any], int], keys: Stream, stream: Stream) -> Stream:
    """Each element is a dict with a list of the stream's under "elements", and their "keys"."""
    shelf = Shelf(zipped(["keys", "elements"], keys, stream))
    pairs = (pair for at, part in shelf.blocks() for pair in zip(at, values_of(part, "keys"), strict=True))
    yield from _in_groups(shelf, sequences.keyed_windows(pairs, size_of))


def interleaved(cycle_length: int, block_length: int, stream: Stream) -> Stream:
    """The stream's elements are those that `collect` gives."""
    counts: deque[int] = deque()

    def members() -> Stream:
        for whole in stream:
            yield BlockList(pa.schema([]), [])
            for part in (whole.with_blocks([block]) for block in whole.blocks):
                sizes = values_of(part, "count")
                counts.extend(sizes)
                yield _unnested(part, sum(sizes), any(values_of(part, "has_none")))

    shelf = Shelf(members())

    def inputs() -> Iterator[range]:
        start, blocks = 0, shelf.blocks()
        while counts or next(blocks, None) is not None:
            start += (size := counts.popleft())
            yield range(start - size, start)

    yield from shelf.in_blocks(sequences.cycled(inputs(), cycle_length, block_length))


def _unnested(part: BlockList, num_rows: int, has_none: bool) -> BlockList:
    kind, (block,) = part.kinds["members"], part.blocks
    columns = {ELEMENT: Unnested(block.columns["members"], kind, num_rows)}
    blocks = [Block(num_rows, columns, Derived(block.origin, num_rows))] if num_rows else []
    members = part.with_blocks(blocks, pa.schema([(ELEMENT, kind.value_type)]))
    return members if has_none else as_columns(members)
