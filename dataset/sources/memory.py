"""Datasets from Python values and Arrow tables."""

from collections.abc import Iterable, Mapping
from typing import Any

import pyarrow as pa

from oncemap.blocks import Block, BlockList
from oncemap.refs import InMemory, Nulls
from oncemap.steps.change import unstorable
from oncemap.values.convert import conform
from oncemap.values.encode import UnstorableError, is_column, to_array
from oncemap.values.features import own_schema
from oncemap.values.narrow import Extent
from oncemap.values.types import MixedTypesError, public_type

_MAX_BLOCK_ROWS = 128_000
_MAX_BLOCK_BYTES = 32 << 20


def from_table(table: pa.Table) -> BlockList:
    # Halving keeps the bounds where they were when rows are added, and mostly on a multiple of 1,000.
    rows = _MAX_BLOCK_ROWS
    while rows > 1 and min(rows, len(table)) * table.nbytes > _MAX_BLOCK_BYTES * len(table):
        rows //= 2
    parts = [table.slice(start, rows) for start in range(0, len(table), rows)]
    blocks = [
        Block(len(part), dict(zip(part.column_names, map(InMemory, part.columns), strict=True)), Nulls(len(part)))
        for part in parts
    ]
    return BlockList(own_schema(table.schema), blocks)


def columns_to_table(columns: Mapping[str, Any]) -> pa.Table:
    arrays = {}
    for name, values in columns.items():
        if not isinstance(name, str) or not is_column(values):
            raise TypeError(f"Each column needs a string as its name and a list or an array; {name!r} has not.")
        try:
            array = to_array(values)
        except (UnstorableError, MixedTypesError) as error:
            raise unstorable(name, error) from None
        kind = public_type(array.type)
        if kind != array.type:
            kind = public_type(array.type, Extent.of(array).has_huge_integers)
        arrays[name] = conform(array, kind)
    lengths = {name: len(array) for name, array in arrays.items()}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"The columns must be equally long, but got {lengths}.")
    return pa.Table.from_arrays(list(arrays.values()), list(arrays))


def rows_to_columns(rows: Iterable[Mapping[str, Any]]) -> dict[str, list[Any]]:
    """A row that lacks a column has None there."""
    rows = list(rows)
    for position, row in enumerate(rows):
        if type(row) is not dict and not isinstance(row, Mapping):
            raise TypeError(f"Each row must be a dict, but row {position:,} is of type {type(row).__name__}.")
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: [row.get(name) for row in rows] for name in names}
