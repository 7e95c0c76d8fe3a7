"""Turns the columns of some rows into the batches that the loop gets."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from oncemap import nests
from oncemap.arrays import Arrays, dense_values
from oncemap.elements import ELEMENT
from oncemap.formats import Format, sliced
from oncemap.rows import Columns
from oncemap.values.buffers import as_array
from oncemap.values.convert import conform, list_lengths, to_values
from oncemap.values.packing import is_tensor
from oncemap.values.padding import matrix_of
from oncemap.values.types import TENSOR, is_list, is_number, mark_of


@dataclass(frozen=True)
class Padding:
    values: Mapping[str, Any]  # by column; the others get 0
    multiple: int

    def width(self, longest: int) -> int:
        return longest + -longest % self.multiple


@dataclass(frozen=True)
class Batcher:
    format: Format
    stacks_elements: bool  # as Grain does
    is_single: bool  # Each row is a batch already.
    padding: Padding | None
    collate: Callable[[list[Any]], Any] | None

    def __post_init__(self) -> None:
        if self.padding and (self.collate or self.is_single or not self.format.gives_dicts):
            raise ValueError("pad needs a batch_size, and does not go with collate_fn, a transform or a table format.")

    def batches(self, columns: Columns, schema: pa.Schema, bounds: Sequence[int]) -> Iterator[Any]:
        chosen = self.format.for_schema(schema)
        columns = columns if ELEMENT in columns else {name: columns[name] for name in chosen.shown(list(columns))}
        if self.padding and (unknown := [name for name in self.padding.values if name not in columns]):
            raise ValueError(f"pad: there is no column {unknown[0]!r}. The columns are {list(columns)}.")
        if self.collate or self.is_single:
            make = partial(self._collated, chosen)
        elif self.stacks_elements and chosen.type in (None, "numpy", "torch") and chosen.transform is None:
            make = partial(self._stacked, chosen)
        elif self.padding:
            make = partial(self._padded, chosen)
        else:
            return chosen.batches(columns, bounds, is_disposable=True)
        return (make(sliced(columns, start, stop), stop - start) for start, stop in pairwise(bounds))

    def _collated(self, chosen: Format, columns: Columns, count: int) -> Any:
        if self.stacks_elements and chosen.type in ("numpy", "torch"):
            finished = partial(_finished, chosen)
            rows = [nests.for_leaves(row, finished) for row in Format().rows(columns, count)]
        else:
            rows = chosen.rows_of_batch(columns, count)
        batch = rows[0] if self.is_single else rows
        return self.collate(batch) if self.collate else batch

    def _padded(self, chosen: Format, columns: Columns, count: int) -> Any:
        ragged = {
            name: column
            for name, column in columns.items()
            if self._fill(name) is not None and _holds_numbers(column.type)
        }
        batch = chosen.batch({name: column for name, column in columns.items() if name not in ragged})
        for name, column in ragged.items():
            matrix, is_formatted = self._stacked_column(name, column), chosen.columns is None or name in chosen.columns
            batch[name] = chosen.arrays_for(name).finished(matrix) if chosen.type and is_formatted else matrix.tolist()
        return {name: batch[name] for name in columns}

    def _stacked(self, chosen: Format, columns: Columns, count: int) -> Any:
        batch = {name: self._stacked_column(name, column) for name, column in columns.items()}
        batch = nests.for_leaves(batch, partial(_finished, chosen)) if chosen.type else batch
        return batch.get(ELEMENT, batch)

    def _fill(self, name: str) -> Any:
        return self.padding.values.get(name, 0) if self.padding else None

    def _stacked_column(self, name: str, column: pa.ChunkedArray) -> Any:
        array, fill = as_array(column), self._fill(name)
        if is_list(array.type) and array.type.value_type == pa.null() and not len(array.flatten()):
            array = conform(array, pa.list_(pa.int64()))  # NumPy would take empty lists for floats.
        if self.padding and fill is not None and is_list(array.type) and is_number(array.type.value_type):
            lengths, items = list_lengths(array), dense_values(array.flatten())
            if items is not None:
                return matrix_of(items, lengths, self.padding.width(int(lengths.max())), fill)
        elif fill is None and not array.null_count and (dense := dense_values(array)) is not None:
            return dense.copy()
        return nests.across_leaves(to_values(array), partial(self._stacked_leaves, name, fill))

    def _stacked_leaves(self, name: str, fill: Any, leaves: Sequence[Any]) -> Any:
        first = leaves[0]
        while isinstance(first, list) and first:
            first = first[0]
        # NumPy would cut the zeros off the end of bytes, and tokenizers want lists.
        if isinstance(first, str | bytes | dict) or any(leaf is None for leaf in leaves):
            return list(leaves)
        if self.padding and fill is not None and (dimensions := max(map(np.ndim, leaves))):
            shape = [self.padding.width(max(map(len, leaves))), *[None] * (dimensions - 1)]
            return nests.pad_and_stack(leaves, shape, fill)
        where = "" if name == ELEMENT else f" in {name!r}"
        return nests.stack_leaves(leaves, f"Pass pad=True or a collate_fn for the values{where}.")


def _holds_numbers(kind: pa.DataType) -> bool:
    """In lists or arrays."""
    if not is_list(kind):
        return mark_of(kind).startswith(TENSOR)
    return is_number(kind.value_type) or kind.value_type in (pa.bool_(), pa.null()) or _holds_numbers(kind.value_type)


def _finished(chosen: Format, leaf: Any) -> Any:
    """Of an element. Arrays keep their type, except that doubles become floats, as in the formats."""
    if is_tensor(leaf):
        return import_module("torch").as_tensor(leaf, **chosen.options) if chosen.type == "torch" else leaf.numpy()
    if not isinstance(leaf, np.ndarray) or leaf.dtype.kind not in "biuf":
        return leaf
    arrays = Arrays(chosen.type == "torch", leaf.dtype != np.float64, chosen.options)
    return replace(arrays, is_disposable=True).finished(leaf)
