"""Turns what a map function returned, and what it did to its argument, into a Change."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from operator import is_, itemgetter
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from oncemap.cache.digest import digest_bytes
from oncemap.steps.change import Change, NewColumn, unstorable
from oncemap.values.buffers import as_array
from oncemap.values.convert import conform, join, to_values
from oncemap.values.encode import is_column, to_array
from oncemap.values.media import is_image
from oncemap.values.packing import UnstorableError
from oncemap.values.types import is_mutable, public_type

_ABSENT: Any = object()
_NOTHING: Mapping[str, Any] = {}


class BadOutputError(Exception):
    """Wraps an error in what the function returned for the row at `position`."""

    def __init__(self, error: Exception, position: int = 0) -> None:
        self.error, self.position = error, position


class Inputs:
    """Some rows of the columns that a function reads, as Python values, with a way to see if they changed."""

    def __init__(self, arrays: Mapping[str, pa.ChunkedArray], num_rows: int) -> None:
        self.arrays, self.num_rows = arrays, num_rows
        self.values = {name: to_values(array) for name, array in arrays.items()}
        self.mutable = [name for name, array in arrays.items() if is_mutable(array.type)]
        self._before: dict[str, bytes | None] = {}

    def note_state(self) -> None:
        self._before = {name: _freeze(self.values[name]) for name in self.mutable}

    def keep_first(self, num_rows: int) -> None:
        self.num_rows = num_rows
        self.arrays = {name: array.slice(0, num_rows) for name, array in self.arrays.items()}
        self.values = {name: values[:num_rows] for name, values in self.values.items()}
        self._before = {name: _freeze(to_values(self.arrays[name])) for name in self._before}

    def is_same(self, name: str, values: Any) -> bool:
        original = self.values.get(name)
        if original is None or type(values) is not list or len(values) != len(original):
            return False
        if not all(map(is_, values, original)):
            return False
        return name not in self.mutable or (self._before.get(name) or b"") == _freeze(values)

    def unchanged(self, name: str, is_returned: bool) -> NewColumn:
        return NewColumn(as_array(self.arrays[name]), is_returned, "same")


def _freeze(values: list[Any]) -> bytes | None:
    # Unlike ==, this tells 1 from 1.0 and True.
    with suppress(TypeError, OverflowError, UnicodeError, ValueError, RecursionError):
        return msgspec.msgpack.encode(values, enc_hook=_content)
    return None


def _content(value: Any) -> Any:
    """Of decoded images and audio, which should not be stored again unless they were edited."""
    if is_image(type(value)):
        return value.mode, value.size, digest_bytes(value.tobytes()), value.getpalette()
    if type(value) is np.ndarray and value.dtype.kind in "biuf":
        return value.dtype.str, value.shape, digest_bytes(value.tobytes())
    raise TypeError


def rows_change(inputs: Inputs, rows: Sequence[Any] | None, outputs: Sequence[Any], changes_row: bool) -> Change:
    """For a map that is called once a row. `rows` are the dicts that it was given, if it was given any."""
    count = len(outputs)
    kinds = set(map(type, outputs))
    if kinds != {dict}:
        if kinds == {type(None)}:
            return Change(count, count, is_update=False)
        if any(map(_is_table, outputs)):
            return _table_change(outputs, count)
        for position, output in enumerate(outputs):
            _check_mapping(output, position)
    edited: dict[str, list[Any]] = {}
    if rows is not None:
        if changes_row:
            edited = _gather(rows)
            edited |= {name: [_ABSENT] * count for name in inputs.values if name not in edited}
        else:
            edited = {name: inputs.values[name] for name in inputs.mutable}
        if any(map(is_, outputs, rows)):
            outputs = [_NOTHING if output is row else output for output, row in zip(outputs, rows, strict=True)]
    ignored = [output is None for output in outputs] if type(None) in kinds else None
    returned = _gather([output or _NOTHING for output in outputs] if ignored else outputs)
    columns = {}
    for name in edited | returned:
        values = returned.get(name)
        if name in edited and not inputs.is_same(name, edited[name]):
            if values is None and name in inputs.values and all(value is _ABSENT for value in edited[name]):
                columns[name] = NewColumn(pa.nulls(count), False, "dropped")
                continue
            values = _lay_over(values, edited[name], ignored, was_given=name in inputs.values)
        if values is not None:
            columns[name] = _new_column(name, values, name in returned, inputs)
    return Change(count, count, columns)


def _lay_over(top: list[Any] | None, edited: list[Any], ignored: list[bool] | None, was_given: bool) -> list[Any]:
    if was_given:
        edited = [None if value is _ABSENT else value for value in edited]
    if ignored:
        edited = [_ABSENT if skip else value for value, skip in zip(edited, ignored, strict=True)]
    if top is None:
        return edited
    return [below if value is _ABSENT else value for value, below in zip(top, edited, strict=True)]


def _gather(rows: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    """Rows to columns, with _ABSENT where a row lacks a key."""
    if len(set(map(len, rows))) == 1 and set(map(type, rows)) == {dict}:
        with suppress(KeyError):
            return {name: list(map(itemgetter(name), rows)) for name in rows[0]}
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: [row.get(name, _ABSENT) for row in rows] for name in names}


def batch_change(inputs: Inputs, batch: Mapping[str, Any] | None, output: Any) -> Change:
    """For one call of a batched map. `batch` is the dict that it was given, if it was given one."""
    count = inputs.num_rows
    if output is None:
        return Change(count, count, is_update=False)
    if _is_table(output):
        return _table_change([output], count)
    _check_mapping(output, 0)
    returned = _NOTHING if output is batch else output
    columns = {}
    if batch is not None:
        gone = [name for name in inputs.values if name not in batch and name not in returned]
        columns = {name: NewColumn(pa.nulls(count), False, "dropped") for name in gone}
    for name, values in {**(batch or {}), **returned}.items():
        if not is_column(values):
            found = type(values).__name__
            message = f"With batched=True each value must be a list or an array, but {name!r} is of type {found}."
            raise BadOutputError(TypeError(message))
        # Another batch may come back with fewer rows, and the two are stored together.
        if name in returned or output is batch or not inputs.is_same(name, values):
            columns[name] = _new_column(name, values, name in returned, inputs, is_batch=True)
    lengths = {name: len(new.values) for name, new in columns.items() if new.fate != "dropped"}
    if any(length != count for length in lengths.values()):
        # An input that was edited in place is left behind by the new rows, like one that was not.
        for name in [name for name in inputs.values if name not in returned and lengths.get(name) == count]:
            del columns[name], lengths[name]
    if len(set(lengths.values())) > 1:
        raise BadOutputError(ValueError(f"The columns of a batch must be equally long, but got {lengths}."))
    rows_out = next(iter(lengths.values()), count)
    if rows_out != count:
        columns |= {
            name: new._replace(values=pa.nulls(rows_out)) for name, new in columns.items() if name not in lengths
        }
    return Change(count, rows_out, columns, is_resized=rows_out != count)


def _new_column(name: str, values: Any, is_returned: bool, inputs: Inputs, is_batch: bool = False) -> NewColumn:
    if not isinstance(name, str):
        raise BadOutputError(TypeError(f"Column names must be strings, got {name!r}."))
    if inputs.is_same(name, values):
        return inputs.unchanged(name, is_returned)
    present = None
    try:
        try:
            array = to_array(values)
        except UnstorableError:
            # Looking for gaps only now keeps a pass over the values off the usual path.
            if is_batch or not any(value is _ABSENT for value in values):
                raise
            present = [value is not _ABSENT for value in values]
            array = to_array(values := [None if value is _ABSENT else value for value in values])
    except UnstorableError as error:
        raise BadOutputError(unstorable(name, error), 0 if is_batch else first_unstorable(values)) from None
    if is_batch and not isinstance(values, list):
        array = conform(array, public_type(array.type))
    return NewColumn(array, is_returned, present=present)


def first_unstorable(values: list[Any], exact: bool = False) -> int:
    low, high = 0, len(values) - 1
    while low < high:
        middle = (low + high) // 2
        try:
            to_array(values[: middle + 1], exact)
            low = middle + 1
        except UnstorableError:
            high = middle
    return low


def _check_mapping(output: Any, position: int) -> None:
    if output is not None and not isinstance(output, Mapping):
        found = type(output).__name__
        message = (
            f"A map function must return a dict of columns, a table or None, but returned a value of type {found}."
        )
        raise BadOutputError(TypeError(message), position)


def _is_table(output: object) -> bool:
    return isinstance(output, pa.Table | pa.RecordBatch) or type(output).__name__ == "DataFrame"


def _table_change(outputs: Sequence[Any], count: int) -> Change:
    tables = []
    for position, output in enumerate(outputs):
        if not _is_table(output):
            raise BadOutputError(TypeError("A map function must return a table for all rows or none."), position)
        is_pandas = hasattr(output, "iloc")
        tables.append(pa.Table.from_pandas(output, preserve_index=False) if is_pandas else pa.table(output))
    columns = {}
    for name in dict.fromkeys(name for table in tables for name in table.column_names):
        parts = [as_array(table[name]) if name in table.column_names else pa.nulls(len(table)) for table in tables]
        columns[name] = NewColumn(join([conform(part, public_type(part.type)) for part in parts]), True)
    is_resized = sum(map(len, tables)) != count or (len(tables) > 1 and any(len(table) != 1 for table in tables))
    lengths = list(map(len, tables))
    by_row = lengths if len(tables) == count else None
    return Change(count, sum(lengths), columns, is_table=True, is_resized=is_resized, lengths=by_row)
