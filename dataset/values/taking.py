"""Rows of several Arrow arrays, by position, as one column.

Arrow's own `take` would first join the arrays, which is slow and can overflow their offsets. It also copies a list's
items one by one.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from oncemap.values.buffers import Numbers, from_numpy, list_array, to_numpy

Indices = np.ndarray[Any, np.dtype[np.int64]]

_MAX_JOINED_BYTES = 1 << 30  # below the reach of 32-bit offsets
_MIN_SLICED_ITEMS = 48  # of a list, from which a slice in Python is quicker than Arrow's loop


class Wanted(NamedTuple):
    array: pa.Array
    positions: Indices
    slots: Indices  # their places in the result


def by_part(offsets: Indices, positions: Indices, slots: Indices) -> Iterator[tuple[int, Indices, Indices]]:
    """For parts that begin at `offsets`: the number of each that has some, the positions within it, and their slots."""
    order = np.argsort(positions)
    ascending, slots = positions[order], slots[order]
    first, last = np.searchsorted(offsets, ascending[[0, -1]], "right").tolist()
    near = offsets[first - 1 : last + 1]
    bounds = np.searchsorted(ascending, near)
    for at in np.flatnonzero(np.diff(bounds)).tolist():
        start, stop = bounds[at : at + 2].tolist()
        yield first - 1 + at, ascending[start:stop] - near[at], slots[start:stop]


def in_chunks(chunks: Sequence[pa.Array], positions: Indices, slots: Indices) -> list[Wanted]:
    if len(chunks) == 1:
        return [Wanted(chunks[0], positions, slots)]
    offsets = np.array([0, *accumulate(map(len, chunks))])
    return [Wanted(chunks[at], *rest) for at, *rest in by_part(offsets, positions, slots)]


def take(chunks: Sequence[pa.Array], positions: Indices) -> list[pa.Array]:
    return gathered(in_chunks(chunks, positions, np.arange(len(positions)))) if len(positions) else []


def in_slots(chunks: Sequence[pa.Array], slots: Indices) -> list[pa.Array]:
    """All their rows, each moved to its slot."""
    return take(chunks, _inverse(slots))


def gathered(wanted: Sequence[Wanted]) -> list[pa.Array]:
    """The slots are those from 0 on, each once. The result shares no memory with the arrays."""
    kind, count = wanted[0].array.type, sum(len(each.slots) for each in wanted)
    if all(_is_numbers(each.array) for each in wanted):
        numbers = np.empty(count, to_numpy(wanted[0].array).dtype)
        for array, positions, slots in wanted:
            numbers[slots] = to_numpy(array).take(positions)
        return [from_numpy(numbers)]
    if type(kind) is pa.ListType and (lists := _sliced_lists(wanted, count)) is not None:
        return [lists.view(kind)]
    if len(wanted) == 1:
        return _take_in_bounds(wanted[0].array, wanted[0].positions[_inverse(wanted[0].slots)])
    taken = [part for array, positions, _ in wanted for part in _take_in_bounds(array, positions)]
    back = _inverse(np.concatenate([each.slots for each in wanted]))
    if sum(array.get_total_buffer_size() for array in taken) <= _MAX_JOINED_BYTES:
        return _take_in_bounds(pa.concat_arrays(taken), back)
    return [array for half in np.array_split(back, 2) for array in take(taken, half)]


def _is_numbers(array: pa.Array) -> bool:
    return isinstance(array, pa.lib.IntegerArray | pa.lib.FloatingPointArray) and not array.null_count


def _sliced_lists(wanted: Sequence[Wanted], count: int) -> pa.Array | None:
    """For long lists of numbers, such as tokens."""
    if any(each.array.null_count or not _is_numbers(each.array.values) for each in wanted):
        return None
    owners, starts, stops = np.empty((3, count), np.int64)
    for number, (array, positions, slots) in enumerate(wanted):
        offsets = to_numpy(array.offsets)
        owners[slots], starts[slots], stops[slots] = number, offsets[positions], offsets[positions + 1]
    lengths, items = stops - starts, [to_numpy(each.array.values) for each in wanted]
    if not _MIN_SLICED_ITEMS * count <= lengths.sum() <= _MAX_JOINED_BYTES:
        return None
    rows: list[Numbers] = [
        items[owner][start:stop]
        for owner, start, stop in zip(owners.tolist(), starts.tolist(), stops.tolist(), strict=True)
    ]
    # Arrow's allocator keeps its pages, where NumPy's asks the system for fresh ones each time.
    joined = np.frombuffer(pa.allocate_buffer(int(lengths.sum()) * items[0].itemsize), items[0].dtype)
    return list_array(lengths, from_numpy(np.concatenate(rows, out=joined)), None)


def _inverse(slots: Indices) -> Indices:
    back = np.empty_like(slots)
    back[slots] = np.arange(len(slots))
    return back


def _take_in_bounds(array: pa.Array, positions: Indices) -> list[pa.Array]:
    try:
        return [array.take(from_numpy(positions))]
    except pa.ArrowInvalid:
        # Rows that are taken many times can outgrow the offsets of the array that they are from.
        if len(positions) == 1:
            raise
        return [part for half in np.array_split(positions, 2) for part in _take_in_bounds(array, half)]
