"""`interleave_datasets`: rows from several datasets in turn, or by lot."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import repeat

import numpy as np

from oncemap.blocks import BlockList
from oncemap.combine import concatenate
from oncemap.plan.index import gather
from oncemap.plan.node import Node, Op, Stream
from oncemap.refs import Indices

STRATEGIES = ("first_exhausted", "all_exhausted", "all_exhausted_without_replacement")
_DRAWS = 1000  # at a time, as in `datasets`, so that a seed gives the same order
_ROUNDS_PER_BLOCK = 16


class Cursor:
    """Hands out a dataset's rows in order, and from the start again after the last."""

    def __init__(self, node: Node, later: Iterator[Node] | None = None) -> None:
        """`later` gives what to read after `node`, where that differs from pass to pass."""
        self._later, self._stream = later or repeat(node), node.stream()
        self.ahead = next(self._stream)
        self._has_ended = False
        self.rows_left = 0  # of the first pass; valid as far as `look_ahead` has looked

    def look_ahead(self, rows: int) -> int | None:
        """How many rows the first pass has left, if that is no more than `rows`."""
        while not self._has_ended and self.ahead.num_rows <= rows:
            if (part := next(self._stream, None)) is None:
                self._has_ended, self.rows_left = True, self.ahead.num_rows
            else:
                self.ahead = concatenate([self.ahead, part])
        return self.rows_left if self._has_ended and self.rows_left <= rows else None

    def take(self, rows: int) -> BlockList:
        while self.ahead.num_rows < rows:
            if (part := next(self._stream, None)) is None:
                self._stream = next(self._later).stream()
            else:
                self.ahead = concatenate([self.ahead, part])
        taken, self.ahead = self.ahead.slice(0, rows), self.ahead.slice(rows, self.ahead.num_rows)
        self.rows_left = max(self.rows_left - rows, 0)
        return taken


def interleaved(cursors: Sequence[Cursor], draws: Indices) -> BlockList:
    """For each draw, the next row of that cursor."""
    parts = concatenate([cursor.take(int((draws == at).sum())) for at, cursor in enumerate(cursors)])
    return parts.with_blocks([gather(parts, np.argsort(np.argsort(draws, kind="stable")))])


@dataclass(frozen=True)
class Mix(Op):
    probabilities: Sequence[float] | None
    seed: int | None
    strategy: str

    def is_endless(self, parents: Sequence[Node]) -> bool:
        return (all if self.strategy == "first_exhausted" else any)(parent.is_endless for parent in parents)

    def stream(self, parents: Sequence[Node], in_pieces: bool) -> Stream:
        cursors = list(map(Cursor, parents))
        yield concatenate([cursor.ahead.with_blocks([]) for cursor in cursors])
        weights = self.probabilities or [1] * len(cursors)
        is_empty = [cursor.look_ahead(0) == 0 for cursor in cursors]
        if self.strategy == "first_exhausted" and any(empty and w for empty, w in zip(is_empty, weights, strict=True)):
            return
        active = [at for at in range(len(cursors)) if weights[at] and not is_empty[at]]
        for draws in self._draws(len(cursors)) if active else ():
            draws, is_last = self._usable(draws, cursors, active)
            if len(draws):
                yield interleaved(cursors, draws)
            if is_last:
                return

    def _draws(self, sources: int) -> Iterator[Indices]:
        rng = np.random.default_rng(self.seed)
        while True:
            if self.probabilities is None:
                yield np.tile(np.arange(sources), _DRAWS * _ROUNDS_PER_BLOCK // sources + 1)
            else:
                yield np.concatenate(
                    [rng.choice(sources, _DRAWS, p=self.probabilities) for _ in range(_ROUNDS_PER_BLOCK)]
                )

    def _usable(self, draws: Indices, cursors: Sequence[Cursor], active: Sequence[int]) -> tuple[Indices, bool]:
        """The draws that give a row, and whether they are the last."""
        is_usable, ends = np.isin(draws, active), []
        for source in active:
            turns = np.flatnonzero(draws == source)
            if (left := cursors[source].look_ahead(len(turns))) is not None:
                ends.append(int(turns[left - 1]) + 1 if left else 0)
                is_usable[turns[left:]] = self.strategy != "all_exhausted_without_replacement"
        is_last = bool(ends) if self.strategy == "first_exhausted" else len(ends) == len(active)
        stop = len(draws) if not is_last else min(ends) if self.strategy == "first_exhausted" else max(ends)
        if self.probabilities is None:
            stop += -stop % len(cursors)  # Rounds are finished.
        return draws[:stop][is_usable[:stop]], is_last
