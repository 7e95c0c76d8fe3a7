"""Rows of Arrow arrays by position. Arrow's own `take` would first join a column's chunks, which is slow and can
overflow their offsets.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from oncemap.values.buffers import from_numpy

Indices = np.ndarray[Any, np.dtype[np.int64]]

_MAX_JOINED_BYTES = 1 << 30  # below the reach of 32-bit offsets


def by_part(offsets: Indices, positions: Indices) -> Iterator[tuple[int, Indices, Indices]]:
    """For parts that begin at `offsets`: each one's number, the positions within it, and which of all those are."""
    slots = np.argsort(positions)
    ascending = positions[slots]
    parts = np.searchsorted(offsets, ascending, "right") - 1
    within, firsts = ascending - offsets[parts], np.flatnonzero(np.diff(parts, prepend=-1))
    for part, (start, stop) in zip(parts[firsts].tolist(), pairwise([*firsts.tolist(), len(parts)]), strict=True):
        yield part, within[start:stop], slots[start:stop]


def take(chunks: Sequence[pa.Array], positions: Indices) -> list[pa.Array]:
    if len(chunks) == 1 or not len(positions):
        return _take_in_bounds(chunks[0], positions) if len(positions) else []
    parts = list(by_part(np.array([0, *accumulate(map(len, chunks))]), positions))
    taken = [array for part, within, _ in parts for array in _take_in_bounds(chunks[part], within)]
    return in_slots(taken, np.concatenate([slots for _, _, slots in parts]))


def in_slots(arrays: Sequence[pa.Array], slots: Indices) -> list[pa.Array]:
    """The arrays' rows, each moved to its slot."""
    back = np.empty_like(slots)
    back[slots] = np.arange(len(slots))
    if sum(array.get_total_buffer_size() for array in arrays) <= _MAX_JOINED_BYTES or len(slots) == 1:
        return take([pa.concat_arrays(arrays)], back)
    return [array for half in np.array_split(back, 2) for array in take(arrays, half)]


def _take_in_bounds(array: pa.Array, positions: Indices) -> list[pa.Array]:
    try:
        return [array.take(from_numpy(positions))]
    except pa.ArrowInvalid:
        # Rows that are taken many times can outgrow the offsets of the array that they are from.
        if len(positions) == 1:
            raise
        return [part for half in np.array_split(positions, 2) for part in _take_in_bounds(array, half)]
