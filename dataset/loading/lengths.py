"""Moves rows of similar length into the same batches."""

from functools import lru_cache

import numpy as np
import pyarrow as pa

from oncemap.loading.feed import Feed, Request
from oncemap.loading.permuting import hashed, salt_of
from oncemap.loading.schedule import lanes_of
from oncemap.refs import Indices
from oncemap.values.buffers import as_array, to_numpy
from oncemap.values.convert import list_lengths
from oncemap.values.types import TENSOR, is_list, is_text, mark_of

_BATCHES_PER_POOL = 64
_ROWS_PER_READ = 4096


class LengthGroups:
    """Within a pool of batches, each lane's rows are sorted by length and dealt to the batches in a random order.

    No row leaves its lane, so a rank reads only the lengths of rows that are its own.
    """

    def __init__(self, feed: Feed, column: str, batch_rows: int, seed: int) -> None:
        self._feed, self._column, self._batch_rows, self._seed = feed, column, batch_rows, seed
        self._pool_rows = batch_rows * _BATCHES_PER_POOL
        self._pool = lru_cache(2)(self._new_pool)

    def regrouped(self, request: Request) -> Request:
        numbers, within = np.divmod(request.positions, self._pool_rows)
        moved = np.empty_like(within)
        for number in np.unique(numbers).tolist():
            (lanes, targets), wanted = self._pool(request.epoch, number), within[numbers == number]
            if len(unsorted := np.unique(lanes[wanted[targets[wanted] < 0]])):
                slots = np.flatnonzero(np.isin(lanes, unsorted))
                self._deal(Request(request.epoch, slots + number * self._pool_rows), lanes[slots], targets)
            moved[numbers == number] = targets[wanted]
        return Request(request.epoch, moved)

    def _new_pool(self, epoch: int, number: int) -> tuple[Indices, Indices]:
        """Each position's lane, and the position whose row it gets, or -1 until that is known."""
        start, stop = number * self._pool_rows, (number + 1) * self._pool_rows
        positions = np.arange(start, min(stop, self._feed.length(epoch) or stop))
        return lanes_of(self._feed, Request(epoch, positions))[0], np.full(len(positions), -1)

    def _deal(self, request: Request, lanes: Indices, targets: Indices) -> None:
        epoch, positions = request
        turns = hashed(positions // self._batch_rows, salt_of("lengths", self._seed, epoch))
        by_length = positions[np.lexsort((self._lengths(request), lanes))]
        targets[positions[np.lexsort((turns, lanes))] % self._pool_rows] = by_length

    def _lengths(self, request: Request) -> Indices:
        lengths, name = np.empty_like(request.positions), self._column
        for epoch, positions, slots in self._feed.locate(request):
            epoch.source.content.require([name], "group_by_length needs a column from before the lazy steps")
            rows = epoch.order.rows(positions)
            for at in range(0, len(rows), _ROWS_PER_READ):
                column = epoch.source.take([name], rows[at : at + _ROWS_PER_READ])[name]
                lengths[slots[at : at + _ROWS_PER_READ]] = _lengths_in(as_array(column), name)
        return lengths


def _lengths_in(array: pa.Array, name: str) -> Indices:
    import pyarrow.compute as pc

    if mark_of(array.type).startswith(TENSOR):
        array = array.flatten()[0]
    if is_list(array.type):
        return list_lengths(array)
    if not (is_text(array.type) or pa.types.is_integer(array.type)):
        raise TypeError(f"group_by_length needs lists, text or whole numbers, but {name!r} holds {array.type}.")
    numbers = pc.utf8_length(array) if is_text(array.type) else array
    return to_numpy(numbers.fill_null(0) if numbers.null_count else numbers)
