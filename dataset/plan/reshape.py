"""Operations that only rearrange references. Each is a function of streams; an eager dataset is one part."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain

import pyarrow as pa

from oncemap.blocks import Block, BlockList
from oncemap.cache.digest import key_of
from oncemap.elements import ELEMENT
from oncemap.paging import PagedBlocks, made_of
from oncemap.plan.node import Node, Op, Stream
from oncemap.refs import Nulls, Ref
from oncemap.views import Counting


@dataclass(frozen=True)
class Reshape(Op):
    function: Callable[..., Stream]  # of the parents' streams
    endless_if: Callable[[Sequence[bool]], bool] = any  # given whether the parents are

    def stream(self, parents: Sequence[Node], in_pieces: bool) -> Stream:
        return self.function(*(parent.stream() for parent in parents))

    def is_endless(self, parents: Sequence[Node]) -> bool:
        return self.endless_if([parent.is_endless for parent in parents])


@dataclass(frozen=True)
class EachPart(Op):
    """It changes columns, and leaves the rows where they are."""

    function: Callable[[BlockList], BlockList]

    def stream(self, parents: Sequence[Node], in_pieces: bool) -> Stream:
        return self._each_applied(parents[0].stream(in_pieces))

    def _each_applied(self, parts: Stream) -> Stream:
        has_fitted, misfit = False, None
        for part in parts:
            try:
                applied = self._applied(part)
            except ValueError as error:
                # A part without rows lacks the columns that a map has yet to make.
                if part.blocks:
                    raise
                misfit = error
            else:
                has_fitted = True
                yield applied
        if misfit is not None and not has_fitted:
            raise misfit

    def _applied(self, part: BlockList) -> BlockList:
        if not isinstance(blocks := part.blocks, PagedBlocks):
            return self.function(part)
        # What it makes of a block whose columns all differ tells what it does to any.
        columns: dict[str, Ref] = {name: Counting(range(at, at + 1)) for at, name in enumerate(part.kinds)}
        probed = self.function(part.with_blocks([Block(1, columns, Nulls(1))]))
        if not probed.blocks:
            return probed

        def make(start: int, stop: int) -> Sequence[Block]:
            return self.function(part.with_blocks(blocks[start:stop])).blocks

        if blocks.identity is None:
            return probed.with_blocks(made_of([blocks], len(blocks), make, lambda: blocks.rows))
        identity = key_of(blocks.identity, probed.identity)
        return probed.with_blocks(PagedBlocks(make, blocks.rows, identity, blocks.may_have_seams))

    def on_picked_rows(self) -> Op:
        return self


class Pinned(Op):
    """The rows as they are, at positions that a shuffle upstream does not change in later epochs."""

    pins_rows = True

    def stream(self, parents: Sequence[Node], in_pieces: bool) -> Stream:
        return parents[0].stream(in_pieces)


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


def one_after_another(*streams: Stream) -> Stream:
    return chain(*streams)


def counting(numbers: range, block_rows: int = 32_000) -> Stream:
    schema = pa.schema([(ELEMENT, pa.int64())])
    for start in range(0, len(numbers) or 1, block_rows):
        part = numbers[start : start + block_rows]
        yield BlockList(schema, [Block(len(part), {ELEMENT: Counting(part)}, Nulls(len(part)))] if part else [])
