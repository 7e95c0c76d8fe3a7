"""Packs sequences of numbers into rows of one length, with the segment and the position of each number."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import and_, ge
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from oncemap.steps.assemble import MapAssembly
from oncemap.steps.calls import Applied, Context
from oncemap.steps.change import Change, NewColumn
from oncemap.steps.function import StudiedFunction
from oncemap.steps.step import Step
from oncemap.values.buffers import Numbers, as_array, from_numpy, list_array, to_numpy
from oncemap.values.convert import conform, list_lengths
from oncemap.values.padding import matrix_of
from oncemap.values.taking import take
from oncemap.values.types import TENSOR, exported_type, is_list, is_number, mark_of

Strategy = Literal["concatenate", "first_fit"]

_BATCH_ROWS = 64_000  # more than most blocks have


def is_packable(kind: pa.DataType) -> bool:
    kind = exported_type(kind)
    return is_list(kind) and (is_number(kind.value_type) or kind.value_type in (pa.bool_(), pa.null()))


@dataclass(frozen=True)
class Packing:
    """It is its own plan, like the other built-in steps."""

    widths: Mapping[str, int]  # by column
    strategy: Strategy
    num_bins: int
    fills: Mapping[str, Any]
    batch_size = _BATCH_ROWS

    def __call__(self, function: StudiedFunction) -> Step:
        bins = self.num_bins if self.strategy == "first_fit" else None
        parameters = {"length": dict(self.widths), "strategy": self.strategy, "num_bins": bins, "pad": dict(self.fills)}
        assembly = MapAssembly(try_original_type=False)
        return Step("pack", self, assembly, parameters, frozenset(self.widths), {"pack": list(self.widths)})

    def apply(self, function: Any, arrays: Mapping[str, pa.ChunkedArray], count: int, context: Context) -> Applied:
        try:
            columns = self._packed({name: _as_lists(name, as_array(arrays[name])) for name in self.widths}, context)
        except ValueError as error:
            return Applied([], error)
        rows = len(next(iter(columns.values())))
        new = {name: NewColumn(array, True) for name, array in columns.items()}
        return Applied([Change(count, rows, new, is_table=True, is_resized=True)])

    def _packed(self, lists: Mapping[str, pa.Array], context: Context) -> dict[str, pa.Array]:
        sizes = np.stack([list_lengths(array).astype(np.int64) for array in lists.values()])
        widths = np.array(list(self.widths.values()))
        self._check(sizes, widths, context.indices)
        if self.strategy == "first_fit":
            bins = _first_fit(sizes, widths, self.num_bins)
            order = np.argsort(bins, kind="stable")
            lists = {name: pa.concat_arrays(take([array], order)) for name, array in lists.items()}
            bins, sizes = bins[order], sizes[:, order]
        else:
            bins, lengths = _split(sizes[0], int(widths[0]))
            sizes = np.broadcast_to(lengths, (len(lists), len(lengths)))
        segment_ids = np.arange(len(bins)) - np.searchsorted(bins, bins) + 1
        columns = {}
        for (name, array), lengths, width in zip(lists.items(), sizes, self.widths.values(), strict=True):
            filled, starts = np.bincount(bins, lengths).astype(np.int64), np.cumsum(lengths) - lengths
            for suffix, items, fill in (
                ("", to_numpy(array.flatten()), self.fills.get(name, 0)),
                ("_segment_ids", np.repeat(segment_ids.astype(np.int32), lengths), 0),
                ("_positions", (np.arange(lengths.sum()) - np.repeat(starts, lengths)).astype(np.int32), 0),
            ):
                matrix = matrix_of(items, filled, width, fill)
                columns[name + suffix] = list_array(np.full(len(matrix), width), from_numpy(matrix.ravel()), None)
        return columns

    def _check(self, sizes: Numbers, widths: Numbers, indices: Sequence[int]) -> None:
        is_first_fit = self.strategy == "first_fit"
        wrong = np.argwhere((sizes > widths[:, np.newaxis] if is_first_fit else sizes != sizes[0]).T)
        for row, column in wrong[:1].tolist():
            names = list(self.widths)
            raise ValueError(
                f"In row {indices[row]:,}, {names[column]!r} has {sizes[column, row]:,} values, "
                + (
                    f'more than the length {widths[column]:,}. Cut it first, or pass strategy="concatenate".'
                    if is_first_fit
                    else f"but {names[0]!r} has {sizes[0, row]:,}. To be split together, they must be equally long."
                )
            )


def _as_lists(name: str, array: pa.Array) -> pa.Array:
    if not is_packable(array.type):
        raise ValueError(f"Only flat lists or arrays of numbers can be packed, but {name!r} holds {array.type}.")
    array = array.flatten()[0] if mark_of(array.type).startswith(TENSOR) else conform(array, exported_type(array.type))
    if array.flatten().null_count:
        raise ValueError(f"A list in {name!r} holds a None.")
    return conform(array, pa.list_(pa.int32())) if array.type.value_type == pa.null() else array


def _split(lengths: Numbers, width: int) -> tuple[Numbers, Numbers]:
    """The bin and the length of each segment, where the sequences are joined and cut every `width` values."""
    ends = np.cumsum(lengths)
    bounds = np.union1d(ends, np.arange(0, ends[-1], width))
    return bounds[:-1] // width, np.diff(bounds)


def _first_fit(sizes: Numbers, widths: Numbers, num_bins: int) -> Numbers:
    """The bin of each sequence. Once one fits in none of the open bins, all are closed, as in Grain."""
    # Columns of equal lengths, such as ids and their mask, are one condition.
    distinct = list(
        {(int(width), row.tobytes()): (width, row) for width, row in zip(widths, sizes, strict=True)}.values()
    )
    room, closed, bins = [np.full(num_bins, width) for width, _ in distinct], 0, []
    for lengths in zip(*(row.tolist() for _, row in distinct), strict=True):
        fits = reduce(and_, map(ge, room, lengths))
        chosen = int(fits.argmax())
        if not fits[chosen]:
            room, closed = [np.full(num_bins, width) for width, _ in distinct], closed + num_bins
        for free, length in zip(room, lengths, strict=True):
            free[chosen] -= length
        bins.append(closed + chosen)
    return np.array(bins)
