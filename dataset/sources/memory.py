"""Datasets from Python values and Arrow tables."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from operator import itemgetter
from typing import Any

import pyarrow as pa

from oncemap.blocks import Block, BlockList
from oncemap.elements import ELEMENT, as_columns
from oncemap.refs import InMemory, Nulls
from oncemap.settings import allows_pickle
from oncemap.steps.change import unstorable
from oncemap.values.convert import conform
from oncemap.values.encode import is_column, to_array
from oncemap.values.features import own_schema
from oncemap.values.narrow import Extent
from oncemap.values.packing import UnstorableError, pickles_allowed
from oncemap.values.types import public_type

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


def to_arrays(columns: Mapping[str, Any], exact: bool = False) -> dict[str, pa.Array]:
    arrays = {}
    for name, values in columns.items():
        if not isinstance(name, str) or not is_column(values):
            raise TypeError(f"Each column needs a string as its name and a list or an array; {name!r} has not.")
        try:
            with pickles_allowed(allows_pickle()):
                arrays[name] = to_array(values, exact)
        except UnstorableError as error:
            raise unstorable(name, error) from None
    lengths = {name: len(array) for name, array in arrays.items()}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"The columns must be equally long, but got {lengths}.")
    return arrays


def columns_to_table(columns: Mapping[str, Any], exact: bool = False) -> pa.Table:
    arrays = to_arrays(columns, exact)
    for name, array in arrays.items():
        if public_type(array.type) != array.type:
            arrays[name] = conform(array, public_type(array.type, Extent.of(array).has_huge_integers))
    return pa.Table.from_arrays(list(arrays.values()), list(arrays))


def from_elements(elements: list[Any]) -> BlockList:
    table = columns_to_table({ELEMENT: elements}, exact=True)
    return from_table(table) if table.column(0).null_count else as_columns(from_table(table))


def rows_to_columns(rows: Iterable[Mapping[str, Any]]) -> dict[str, list[Any]]:
    """A row that lacks a column has None there."""
    rows = list(rows)
    if set(map(type, rows)) == {dict} and len(set(map(len, rows))) == 1:
        with suppress(KeyError):
            return {name: list(map(itemgetter(name), rows)) for name in rows[0]}
    for position, row in enumerate(rows):
        if type(row) is not dict and not isinstance(row, Mapping):
            raise TypeError(f"Each row must be a dict, but row {position:,} is of type {type(row).__name__}.")
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: [row.get(name) for row in rows] for name in names}
