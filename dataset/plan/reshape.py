"""Operations that only rearrange references. Each is a function of streams; an eager dataset is one part."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, count, islice
from typing import Any

import numpy as np
import pyarrow as pa

from oncemap.blocks import Block, BlockList, join_blocks
from oncemap.cache.digest import key_of
from oncemap.combine import concatenate, with_sources_of
from oncemap.elements import ELEMENT, as_columns, as_elements
from oncemap.origin import Derived
from oncemap.paging import PagedBlocks
from oncemap.plan.node import Made, Node, Op, Stream
from oncemap.refs import Indices, Nulls, Ref
from oncemap.values.features import List, feature_of, field_for
from oncemap.values.types import tuple_type
from oncemap.views import Counting, Grouped, Members


@dataclass(frozen=True)
class Reshape(Op):
    function: Callable[..., Stream]  # of the parents' streams
    ends_with: Callable[[Sequence[bool]], bool] = any  # whether it is endless, given whether the parents are

    def stream(self, parents: Sequence[Node], in_pieces: bool) -> Stream:
        return self.function(*(parent.stream() for parent in parents))

    def is_endless(self, parents: Sequence[Node]) -> bool:
        return self.ends_with([parent.is_endless for parent in parents])


@dataclass(frozen=True)
class EachPart(Op):
    """It changes columns, and leaves the rows where they are."""

    function: Callable[[BlockList], BlockList]

    def stream(self, parents: Sequence[Node], in_pieces: bool) -> Stream:
        return map(self._applied, parents[0].stream(in_pieces))

    def _applied(self, part: BlockList) -> BlockList:
        if not isinstance(blocks := part.blocks, PagedBlocks):
            return self.function(part)
        # What it makes of a block whose columns all differ tells what it does to any.
        columns: dict[str, Ref] = {name: Counting(range(at, at + 1)) for at, name in enumerate(part.kinds)}
        probed = self.function(part.with_blocks([Block(1, columns, Nulls(1))]))
        changed = PagedBlocks(
            lambda start, stop: self.function(part.with_blocks(blocks[start:stop])).blocks,
            blocks.rows,
            key_of(blocks.identity, probed.identity),
            blocks.may_have_seams,
        )
        return probed.with_blocks(changed) if probed.blocks else probed

    def on_picked_rows(self) -> Op:
        return self


@dataclass(frozen=True)
class Span(Op):
    start: int
    stop: int = sys.maxsize

    def stream(self, parents: Sequence[Node], in_pieces: bool) -> Stream:
        seen = 0
        for part in parents[0].stream(in_pieces):
            yield part.slice(max(self.start - seen, 0), self.stop - seen)
            seen += part.num_rows
            if seen >= self.stop:
                return

    def is_endless(self, parents: Sequence[Node]) -> bool:
        return parents[0].is_endless and self.stop == sys.maxsize


@dataclass(frozen=True)
class Repeat(Op):
    times: int | None
    first_epoch: int = 0
    varies: bool = True  # Whether random transforms upstream draw anew in each epoch.
    _later_epochs: dict[int, Node] = field(default_factory=dict)

    def run(self, parents: Sequence[Node], repairing: bool) -> Made:
        parts = [node.content for node in self._epochs(parents[0])]
        return Made(concatenate(parts or [parents[0].content.with_blocks([])]))

    def stream(self, parents: Sequence[Node], in_pieces: bool) -> Stream:
        if self.times == 0:
            yield next(parents[0].stream()).with_blocks([])
        for node in self._epochs(parents[0]):
            rows = 0
            for part in node.stream(in_pieces):
                rows += part.num_rows
                yield part
            if not rows and self.times is None:
                return

    def _epochs(self, first: Node) -> Iterator[Node]:
        for epoch in islice(count(self.first_epoch), self.times):
            node = first.at_epoch(epoch if self.varies else 0)
            if node is not first and self.times is not None:
                self._later_epochs[epoch] = node
            yield node

    def is_endless(self, parents: Sequence[Node]) -> bool:
        return self.times is None or (self.times > 0 and parents[0].is_endless)

    def derived_nodes(self) -> Sequence[Node]:
        return list(self._later_epochs.values())

    def for_epoch(self, epoch: int, parents: Sequence[Node]) -> Op:
        return _LaterRepeat(Repeat(self.times, epoch * (self.times or 1), self.varies), parents)


@dataclass(frozen=True)
class _LaterRepeat(Op):
    """A repeat within a repeat goes on counting epochs, from its own first parent."""

    repeat: Repeat
    parents: Sequence[Node]

    def stream(self, parents: Sequence[Node], in_pieces: bool) -> Stream:
        return self.repeat.stream(self.parents, in_pieces)

    def run(self, parents: Sequence[Node], repairing: bool) -> Made:
        return self.repeat.run(self.parents, repairing)

    def derived_nodes(self) -> Sequence[Node]:
        return self.repeat.derived_nodes()

    def is_endless(self, parents: Sequence[Node]) -> bool:
        return self.repeat.is_endless(self.parents)


def one_after_another(*streams: Stream) -> Stream:
    return chain(*streams)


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


def counting(numbers: range, block_rows: int = 32_000) -> Stream:
    schema = pa.schema([(ELEMENT, pa.int64())])
    for start in range(0, len(numbers) or 1, block_rows):
        part = numbers[start : start + block_rows]
        yield BlockList(schema, [Block(len(part), {ELEMENT: Counting(part)}, Nulls(len(part)))] if part else [])


def aligned(streams: Sequence[Stream], same_length: bool = False) -> Iterator[list[BlockList]]:
    """Equally many rows of each stream at a time, in one block or none, until the shortest ends."""
    firsts = [next(stream) for stream in streams]
    yield [first.with_blocks([]) for first in firsts]
    sources = [
        (part.with_blocks([block]) for part in chain([first], stream) for block in part.blocks)
        for first, stream in zip(firsts, streams, strict=True)
    ]
    heads: list[Any] = [None] * len(sources)
    while True:
        heads = [
            head if head and head.blocks else next(source, None) for head, source in zip(heads, sources, strict=True)
        ]
        if not all(heads):
            if same_length and any(heads):
                raise ValueError("The datasets must have the same number of rows.")
            return
        rows = min(head.num_rows for head in heads)
        yield [head.slice(0, rows) for head in heads]
        heads = [head.slice(rows, head.num_rows) for head in heads]


def zipped(names: Sequence[str] | None, *streams: Stream) -> Stream:
    """Tuples of elements, or dicts with these names."""
    for parts in aligned([map(as_elements, stream) for stream in streams]):
        members = [part.kinds[ELEMENT] for part in parts]
        kind = tuple_type(members) if names is None else pa.struct(zip(names, members, strict=True))
        blocks = [
            Block(
                each[0].num_rows,
                {ELEMENT: Members([b.columns[ELEMENT] for b in each], kind, each[0].num_rows)},
                each[-1].origin,
            )
            for each in zip(*(part.blocks for part in parts), strict=True)
        ]
        yield as_columns(with_sources_of(parts, pa.schema([(ELEMENT, kind)]), blocks))


def side_by_side(*streams: Stream) -> Stream:
    for parts in aligned(streams, same_length=True):
        fields = [field for part in parts for field in part.schema]
        names = [field.name for field in fields]
        if repeated := sorted({name for name in names if names.count(name) > 1}):
            raise ValueError(f"The columns {repeated} are in more than one of the datasets.")
        blocks = [
            Block(each[0].num_rows, _merged([block.columns for block in each]), each[0].origin)
            for each in zip(*(part.blocks for part in parts), strict=True)
        ]
        yield with_sources_of(parts, pa.schema(fields), blocks)


def _merged(mappings: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    return {name: value for mapping in mappings for name, value in mapping.items()}
