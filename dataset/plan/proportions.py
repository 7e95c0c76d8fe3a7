"""`Dataset.mix`: rows of several datasets in fixed proportions. Whose turn it is follows from the position alone."""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count

import numpy as np

from oncemap.blocks import BlockList
from oncemap.combine import concatenate
from oncemap.plan.mixing import Cursor, interleaved
from oncemap.plan.node import Node, Op, Stream
from oncemap.refs import Indices

# Everyday fractions of it are whole.
_WHOLE = 3_603_600
_BLOCK_ROWS = 16_000


def shares_of(weights: Sequence[float]) -> list[int]:
    total = sum(weights)
    if not all(math.isfinite(weight) and weight > 0 and weight * 10**6 >= total for weight in weights):
        raise ValueError(f"Each weight must be above 0, and at least a millionth of their sum; got {list(weights)}.")
    shares = [round(weight / total * _WHOLE) for weight in weights]
    return [share // math.gcd(*shares) for share in shares]


def turns(positions: Indices, shares: Sequence[int]) -> tuple[Indices, Indices]:
    """For each position, its dataset, and how many rows that has given before. The pattern is Grain's."""
    chosen, counts = np.full(len(positions), -1), np.zeros_like(positions)
    for number, share in enumerate(shares):
        left = sum(shares[number:])
        others, others_after = (_scaled(positions + step, left - share, left) for step in (0, 1))
        is_its = (others == others_after) & (chosen < 0)
        chosen[is_its], counts[is_its] = number, (positions - others)[is_its]
        positions = others
    return chosen, counts


def _scaled(numbers: Indices, numerator: int, denominator: int) -> Indices:
    whole, rest = np.divmod(numbers, denominator)
    scaled: Indices = whole * numerator + rest * numerator // denominator
    return scaled


def _given_by(position: int, shares: Sequence[int]) -> Iterator[int]:
    """How many rows each dataset has given before a position."""
    for number, share in enumerate(shares):
        others = position * (sum(shares[number:]) - share) // sum(shares[number:])
        yield position - others
        position = others


def mixed_length(lengths: Sequence[int | None], shares: Sequence[int]) -> int | None:
    """It ends where one dataset has given its share of rows. None is an endless one."""
    ends = [length * sum(shares) // share for length, share in zip(lengths, shares, strict=True) if length is not None]
    if not ends:
        return None

    def overdraws(total: int) -> bool:
        return any(
            length is not None and given > length
            for given, length in zip(_given_by(total, shares), lengths, strict=True)
        )

    return bisect_right(range(min(ends) + 1), False, key=overdraws) - 1


def _without_rows(cursors: Sequence[Cursor]) -> BlockList:
    return concatenate([cursor.ahead.with_blocks([]) for cursor in cursors])


@dataclass(frozen=True)
class Proportional(Op):
    shares: Sequence[int]
    epoch: int = 0
    originals: Sequence[Node] = ()  # Each counts epochs of its own, as it is used up.
    _opened: list[Node] = field(default_factory=list)

    def for_epoch(self, epoch: int, parents: Sequence[Node]) -> Op:
        return self if self.is_endless(parents) else Proportional(self.shares, epoch, self.originals or parents)

    def is_endless(self, parents: Sequence[Node]) -> bool:
        return all(parent.is_endless for parent in parents)

    def stream(self, parents: Sequence[Node], in_pieces: bool) -> Stream:
        return self._later_epoch(self.originals) if self.epoch else self._first_epoch(list(map(Cursor, parents)))

    def derived_nodes(self) -> Sequence[Node]:
        return self._opened

    def _passes(self, node: Node, first: int) -> Iterator[Node]:
        for epoch in count(first):
            self._opened.append(later := node.at_epoch(epoch))
            yield later

    def _later_epoch(self, parents: Sequence[Node]) -> Stream:
        """Each dataset goes on where it was."""
        lengths = [None if parent.is_endless else parent.content.num_rows for parent in parents]
        length = mixed_length(lengths, self.shares) or 0
        positions = range(self.epoch * length, (self.epoch + 1) * length)
        cursors = []
        for parent, given, rows in zip(parents, _given_by(positions.start, self.shares), lengths, strict=True):
            finished, used = divmod(given, rows) if rows else (0, given)
            passes = self._passes(parent, finished)
            cursors.append(Cursor(next(passes), passes))
            cursors[-1].take(used)
        yield _without_rows(cursors)
        for start in positions[::_BLOCK_ROWS]:
            yield interleaved(
                cursors, turns(np.arange(start, min(start + _BLOCK_ROWS, positions.stop)), self.shares)[0]
            )

    def _first_epoch(self, cursors: Sequence[Cursor]) -> Stream:
        """The datasets' lengths show only as they end."""
        yield _without_rows(cursors)
        given = [0] * len(cursors)
        for start in count(0, _BLOCK_ROWS):
            draws = turns(np.arange(start, start + _BLOCK_ROWS), self.shares)[0]
            wanted = np.bincount(draws, minlength=len(cursors)).tolist()
            # A little further, since a dataset's share may run out before its last row.
            left = [cursor.look_ahead(rows + len(cursors)) for cursor, rows in zip(cursors, wanted, strict=True)]
            end = mixed_length(
                [rows if rows is None else rows + done for rows, done in zip(left, given, strict=True)], self.shares
            )
            if end is None or end > start:
                yield interleaved(cursors, draws[: None if end is None else end - start])
            if end is not None and end <= start + _BLOCK_ROWS:
                return
            given = [done + rows for done, rows in zip(given, wanted, strict=True)]
