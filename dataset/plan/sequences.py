"""Orders that are decided row by row. The driver handles positions and keys, never the rows themselves."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, count, groupby, islice
from operator import itemgetter
from typing import Any

import numpy as np

from oncemap.blocks import BlockList
from oncemap.combine import concatenate
from oncemap.plan.index import gather, select
from oncemap.plan.node import Node, Op, Stream
from oncemap.refs import Indices

BLOCK_ROWS = 4000
_DRAWS = 1000


class Shelf:
    """Numbers a stream's rows as they are asked for, and keeps its blocks until their rows have been taken."""

    def __init__(self, stream: Stream) -> None:
        first = next(stream)
        self.empty = first.with_blocks([])
        self._blocks = (part.with_blocks([block]) for part in chain([first], stream) for block in part.blocks)
        self._held: dict[int, BlockList] = {}  # by first position
        self._untaken: dict[int, int] = {}
        self.num_rows = 0

    def blocks(self) -> Iterator[tuple[range, BlockList]]:
        for part in self._blocks:
            first, self.num_rows = self.num_rows, self.num_rows + part.num_rows
            self._held[first], self._untaken[first] = part, part.num_rows
            yield range(first, self.num_rows), part

    def positions(self) -> Iterator[int]:
        return chain.from_iterable(positions for positions, _ in self.blocks())

    def take(self, positions: Sequence[int] | Indices, only_once: bool = True) -> BlockList:
        """Unless each row is taken `only_once`, no later call may ask for a row before all of these."""
        wanted, firsts = np.asarray(positions, np.int64), np.array(list(self._held))
        homes, home_of, counts = np.unique(
            firsts[np.searchsorted(firsts, wanted, "right") - 1], return_inverse=True, return_counts=True
        )
        content = concatenate([self._held[first] for first in homes.tolist()])
        for first, taken in zip(homes.tolist(), counts.tolist(), strict=True):
            self._untaken[first] -= taken * only_once
        for first in [at for at in self._held if not self._untaken[at] or (at < homes[0] and not only_once)]:
            del self._held[first], self._untaken[first]
        return content.with_blocks([gather(content, wanted - homes[home_of] + np.array(content.offsets)[home_of])])

    def in_blocks(self, positions: Iterator[int]) -> Stream:
        yield self.empty
        while chosen := list(islice(positions, BLOCK_ROWS)):
            yield self.take(chosen)


@dataclass(frozen=True)
class BufferedShuffle(Op):
    size: int
    seed: int
    differs_by_epoch: bool
    epoch: int = 0

    def stream(self, parents: Sequence[Node], in_pieces: bool) -> Stream:
        shelf = Shelf(parents[0].stream())
        yield from shelf.in_blocks(self._shuffled(shelf.positions()))

    def _shuffled(self, positions: Iterator[int]) -> Iterator[int]:
        rng = np.random.default_rng([self.seed, self.epoch])
        buffer = list(islice(positions, self.size))
        slots = chain.from_iterable(rng.integers(self.size, size=_DRAWS).tolist() for _ in count())
        for position, slot in zip(positions, slots, strict=False):
            yield buffer[slot]
            buffer[slot] = position
        yield from rng.permutation(np.array(buffer, np.int64)).tolist()

    def for_epoch(self, epoch: int, parents: Sequence[Node]) -> Op:
        return replace(self, epoch=epoch) if self.differs_by_epoch else self


def strided(first: int, step: int, stream: Stream) -> Stream:
    for part in stream:
        yield select(part, range(first, part.num_rows, step)) if first < part.num_rows else part.with_blocks([])
        first = (first - part.num_rows) % step if first < part.num_rows else first - part.num_rows


def sliding_windows(positions: Iterator[int], size: int, shift: int, stride: int, whole_only: bool) -> Iterator[range]:
    reach, seen = (size - 1) * stride + 1, 0
    for start in count(0, shift):
        seen += sum(1 for _ in islice(positions, max(start + reach - seen, 0)))
        window = range(start, min(start + reach, seen), stride)
        if not window or (whole_only and len(window) < size):
            return
        yield window


def keyed_windows(keys: Iterable[tuple[int, Any]], size_of: Callable[[Any], int]) -> Iterator[list[int]]:
    """Each window as soon as it is full; at the end those that are not, by key."""
    filling: dict[Any, list[int]] = {}
    sizes: dict[Any, int] = {}
    for position, key in keys:
        if key not in filling:
            filling[key], sizes[key] = [], size_of(key)
            if sizes[key] < 1:
                raise ValueError(f"The window size must be at least 1, but is {sizes[key]} for the key {key!r}.")
        filling[key].append(position)
        if len(filling[key]) == sizes[key]:
            yield filling.pop(key)
    yield from (filling[key] for key in sorted(filling))


def runs(keys: Iterable[tuple[int, Any]]) -> Iterator[list[int]]:
    """Neighbours with equal keys."""
    return ([position for position, _ in run] for _, run in groupby(keys, itemgetter(1)))


def in_portions(groups: Iterator[Sequence[int]]) -> Iterator[tuple[list[int], Indices]]:
    """About a block's worth of groups at a time: their positions, and their lengths."""
    positions: list[int] = []
    lengths: list[int] = []
    for group in groups:
        positions += group
        lengths.append(len(group))
        if len(positions) >= BLOCK_ROWS:
            yield positions, np.array(lengths)
            positions, lengths = [], []
    if lengths:
        yield positions, np.array(lengths)


def cycled(inputs: Iterator[range], cycle_length: int, block_length: int) -> Iterator[int]:
    """tf.data's interleave. A slot that is found empty loses its turn, and is refilled at its next."""
    slots: deque[Iterator[int] | None] = deque([None] * cycle_length)
    while slots:
        slot = slots.popleft()
        if slot is None:
            if (opened := next(inputs, None)) is None:
                continue
            slot = iter(opened)
        taken = list(islice(slot, block_length))
        yield from taken
        slots.append(slot if len(taken) == block_length else None)
