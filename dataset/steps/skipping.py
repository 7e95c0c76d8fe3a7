"""On the driver: takes the rows that were set aside out of a step's input, and lists them."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from oncemap.blocks import Block, BlockList
from oncemap.origin import ORIGIN_TYPE, seamed
from oncemap.picks import read_at
from oncemap.reader import Reader
from oncemap.refs import InMemory, Ref, Seams
from oncemap.skipped import SetAside, Skipped
from oncemap.steps.assemble import Edits, filtered
from oncemap.steps.attempts import FailedRow
from oncemap.steps.pieces import Done
from oncemap.values.buffers import from_numpy


@dataclass(frozen=True)
class SkippedRows:
    rows: Sequence[FailedRow]
    origin: Ref  # of their block
    offset: int | None

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def positions(self) -> object:
        return self.offset, [each.row for each in self.rows]

    def read(self, step: str, reader: Reader) -> Iterator[Skipped]:
        places = [None] * len(self.rows)
        with suppress(OSError):
            places = read_at(self.origin, reader, ORIGIN_TYPE, np.array([each.row for each in self.rows])).to_pylist()
        for each, place in zip(self.rows, places, strict=True):
            index = None if self.offset is None else self.offset + each.row
            yield Skipped(
                step,
                place or ("" if index is None else f"row {index:,}"),
                each.error,
                each.input,
                index,
                each.traceback,
            )


def set_aside(block: Block, pieces: Sequence[Done], offset: int | None) -> list[SetAside]:
    rows = [row for done in pieces for row in done.skipped]
    return [SkippedRows(rows, block.origin, offset)] if rows else []


def without_skipped(source: BlockList, results: Sequence[Sequence[Done]]) -> tuple[BlockList, Edits]:
    """The input that the edits are for."""
    blocks, edits = [], []
    for block, pieces in zip(source.blocks, results, strict=True):
        rows = [each.row for done in pieces for each in done.skipped]
        if len(rows) < block.num_rows:
            blocks.append(_without(block, rows) if rows else block)
            edits.append([done.edit for done in pieces if done.edit.rows_in])
    return (source if blocks == list(source.blocks) else source.with_blocks(blocks)), edits


def _without(block: Block, rows: list[int]) -> Block:
    mask = np.ones(block.num_rows, bool)
    mask[rows] = False
    thinned = filtered(block, InMemory(pa.chunked_array([from_numpy(mask)])), block.num_rows - len(rows))
    if (seams := block.origin.seams) is None:
        return thinned
    moved = Seams(tuple(end - bisect_left(rows, end) for end in seams.ends), seams.stop_batches)
    return replace(thinned, origin=seamed(thinned.origin, moved))
