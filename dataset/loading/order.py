"""The order of one epoch's rows. It follows from the seed and the blocks' row counts alone.

The blocks are dealt to lanes, which take turns. A global batch is sorted by lane before it is divided among the
ranks, so each rank keeps to its own lanes, and so to its own blocks, whatever the number of ranks.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from oncemap.loading.permuting import hashed, permuted, reversed_bits, salt_of, scrambled, spread
from oncemap.refs import Indices

STRANDS_PER_LANE = 4
_BLOCKS_AHEAD = 4  # without a shuffle


class Order(Protocol):
    is_random: bool

    @property
    def num_lanes(self) -> int:
        """A power of two."""

    def lanes(self, positions: Indices) -> Indices: ...

    def rows(self, positions: Indices) -> Indices: ...

    def rows_ahead(self, positions: Indices) -> Indices:
        """Rows of the blocks that whoever reads these positions will need next."""


@dataclass(frozen=True)
class Shuffling:
    seed: int
    open_blocks: int

    def for_source(self, number: int) -> "Shuffling":
        return Shuffling(int(salt_of(self.seed, "source", number)), self.open_blocks) if number else self


def order_of(offsets: Sequence[int], shuffling: Shuffling | None, epoch: int) -> Order:
    return _Shuffled(np.array(offsets), shuffling, epoch) if shuffling and offsets[-1] else _AsStored(np.array(offsets))


class _AsStored:
    is_random, num_lanes = False, 1

    def __init__(self, offsets: Indices) -> None:
        self._offsets = offsets

    def lanes(self, positions: Indices) -> Indices:
        return np.zeros_like(positions)

    def rows(self, positions: Indices) -> Indices:
        return positions

    def rows_ahead(self, positions: Indices) -> Indices:
        return self._offsets[np.searchsorted(self._offsets, positions.max(), "right") : -1][:_BLOCKS_AHEAD]


class _Shuffled:
    """The blocks are lined up lane by lane, and the line is cut into strands of equal length, which take turns.

    A strand is read window by window, each in random order. Where all blocks may be open at once, it is one window.
    Otherwise its windows are its blocks, and the strands begin at places that are evenly spread over the dataset, so
    that a sorted one is mixed too.
    """

    is_random = True

    def __init__(self, offsets: Indices, shuffling: Shuffling, epoch: int) -> None:
        sizes, self._num_rows = np.diff(offsets), int(offsets[-1])
        self._salt, is_all_open = salt_of(shuffling.seed, epoch), len(sizes) <= shuffling.open_blocks
        lane_bits = max(min(len(sizes) // 2, shuffling.open_blocks // STRANDS_PER_LANE), 1).bit_length() - 1
        self.num_lanes = 1 << lane_bits
        self._per_lane = 1 if is_all_open else STRANDS_PER_LANE
        self._strands = self.num_lanes * self._per_lane
        self._rounds, extra = divmod(self._num_rows, self._strands)
        self._rounds_ahead = 0 if is_all_open else self._num_rows // len(sizes) // 2 + 1

        turns = np.arange(self._strands)
        self._strand_of_turn = reversed_bits(lane_bits)[turns % self.num_lanes] * self._per_lane + (turns >> lane_bits)
        lengths = self._rounds + (np.argsort(self._strand_of_turn) < extra)
        self._strand_starts = np.concatenate([[0], np.cumsum(lengths)])

        # The same in each epoch, so that a host keeps its share.
        line = _lined_up(len(sizes), self.num_lanes, salt_of(shuffling.seed))
        self._line_starts, self._first_rows = np.cumsum(sizes[line]) - sizes[line], offsets[line]

        cuts = self._strand_starts if is_all_open else np.union1d(self._strand_starts, self._line_starts)
        visited = self._visiting_order(cuts)
        self._window_sizes, self._window_starts = np.diff(cuts)[visited], cuts[visited]
        self._reached_at = np.cumsum(self._window_sizes) - self._window_sizes
        self._window_salts = hashed(visited, self._salt)

    def _visiting_order(self, cuts: Indices) -> Indices:
        strands = np.searchsorted(self._strand_starts, cuts[:-1], "right") - 1
        # Each strand of a lane covers its own part of the dataset. This is how far into such a part a window lies.
        middles = self._rows_in_line((cuts[:-1] + cuts[1:]) // 2) / self._num_rows * self._per_lane
        draw = hashed(np.zeros(1, np.int64), salt_of(self._salt))
        beginnings = (spread(np.arange(self.num_lanes), self.num_lanes, draw) + draw % 1024 / 1024) / self.num_lanes
        return np.lexsort(((middles - beginnings[strands // self._per_lane]) % 1, strands))

    def _strands_and_rounds(self, positions: Indices) -> tuple[Indices, Indices]:
        bits = self._strands.bit_length() - 1
        rounds, turns = positions >> bits, positions & (self._strands - 1)
        if bits:
            # Small batches then draw on other strands each time. The last round, which is not full, stays.
            turns = np.where(rounds < self._rounds, scrambled(turns, bits, hashed(rounds, ~self._salt)), turns)
        return self._strand_of_turn[turns], rounds

    def lanes(self, positions: Indices) -> Indices:
        return self._strands_and_rounds(positions)[0] // self._per_lane

    def rows(self, positions: Indices) -> Indices:
        return self._rows_at(*self._strands_and_rounds(positions))

    def rows_ahead(self, positions: Indices) -> Indices:
        strands, rounds = self._strands_and_rounds(positions)
        strands, later = np.unique(strands), int(rounds.max()) + self._rounds_ahead
        is_wanted = self._rounds_ahead and later < self._rounds
        return self._rows_at(strands, np.full(len(strands), later)) if is_wanted else positions[:0]

    def _rows_at(self, strands: Indices, rounds: Indices) -> Indices:
        reached = self._strand_starts[strands] + rounds
        is_whole = len(self._reached_at) == self._strands
        windows = strands if is_whole else np.searchsorted(self._reached_at, reached, "right") - 1
        within = permuted(reached - self._reached_at[windows], self._window_sizes[windows], self._window_salts[windows])
        return self._rows_in_line(self._window_starts[windows] + within)

    def _rows_in_line(self, in_line: Indices) -> Indices:
        blocks = np.searchsorted(self._line_starts, in_line, "right") - 1
        rows: Indices = self._first_rows[blocks] + in_line - self._line_starts[blocks]
        return rows


def _lined_up(num_blocks: int, num_lanes: int, salt: np.uint64) -> Indices:
    """Each lane gets one block, by lot, of each run of neighbours."""
    blocks = np.arange(num_blocks)
    lanes = spread(blocks % num_lanes, num_lanes, hashed(blocks // num_lanes, salt))
    return np.argsort(lanes, kind="stable")
