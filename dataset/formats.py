"""The forms in which rows are handed out: Python values, NumPy, torch, pandas, Polars or Arrow."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib import import_module
from itertools import pairwise
from typing import Any

import pyarrow as pa

from oncemap.arrays import Arrays, dense_values
from oncemap.cache.fingerprint import fingerprint
from oncemap.elements import ELEMENT
from oncemap.values.buffers import as_array
from oncemap.values.convert import as_dicts, conform_all, to_values
from oncemap.values.features import ArrayND, feature_of
from oncemap.values.types import exported_type, holds_media, is_list, needs_decoding

Columns = Mapping[str, pa.ChunkedArray]

_ALIASES = {"python": None, "np": "numpy", "pt": "torch", "pytorch": "torch", "pd": "pandas", "pl": "polars"}
_ALIASES |= {"pa": "arrow", "pyarrow": "arrow"}
_TABLES = ("arrow", "pandas", "polars")


@dataclass(frozen=True)
class Format:
    type: str | None = None
    columns: tuple[str, ...] | None = None  # that are formatted; None for all
    output_all_columns: bool = False
    options: Mapping[str, Any] = field(default_factory=dict)  # such as dtype and device
    transform: Callable[[Any], Any] | None = None
    keeping_dtype: frozenset[str] = frozenset()  # the columns that have an array feature

    @staticmethod
    def canonical(name: str | None) -> str | None:
        name = _ALIASES.get(name or "python", name)
        if name not in (None, "numpy", "torch", *_TABLES):
            raise ValueError(f"There is no format {name!r}. Use 'numpy', 'torch', 'pandas', 'polars', 'arrow' or None.")
        return name

    @property
    def is_plain(self) -> bool:
        return self.type is None and self.transform is None and (self.columns is None or self.output_all_columns)

    @property
    def gives_dicts(self) -> bool:
        """Whether each column comes under its own name, made from nothing else."""
        return self.type not in _TABLES and self.transform is None

    @property
    def key(self) -> str:
        return fingerprint((self.type, self.columns, self.output_all_columns, self.options, self.keeping_dtype))

    def shown(self, names: list[str]) -> list[str]:
        return names if self.columns is None or self.output_all_columns else [n for n in names if n in self.columns]

    def for_schema(self, schema: pa.Schema) -> "Format":
        if self.type is None:
            return self
        return replace(self, keeping_dtype=frozenset(f.name for f in schema if isinstance(feature_of(f), ArrayND)))

    def batches(self, columns: Columns, bounds: Sequence[int], is_disposable: bool = False) -> Iterator[Any]:
        """`batch` of each stretch. A column that is one array as a whole is converted once, and cut into views."""
        whole = {}
        for name, column in columns.items() if self.type in ("numpy", "torch") and ELEMENT not in columns else ():
            array, is_formatted = as_array(column), self.columns is None or name in self.columns
            # A null turns integers into floats, but only in its own batch.
            if is_formatted and not _holds_integer_gaps(array) and (dense := dense_values(array)) is not None:
                whole[name] = self.arrays_for(name, is_disposable).finished(dense)
        others = {name: column for name, column in columns.items() if name not in whole}
        for start, stop in pairwise(bounds):
            batch = self.batch(sliced(others, start, stop)) if others or not whole else {}
            yield (
                {name: whole[name][start:stop] if name in whole else batch[name] for name in columns}
                if whole
                else batch
            )

    def batch(self, columns: Columns) -> Any:
        if ELEMENT in columns:
            elements = to_values(columns[ELEMENT])
            return elements if self.transform is None else self.transform(elements)
        if self.is_plain:
            return {name: to_values(column) for name, column in columns.items()}
        if self.type is not None:
            columns = {name: self._exported(column) for name, column in columns.items()}
        chosen = {name: column for name, column in columns.items() if self.columns is None or name in self.columns}
        if self.type in _TABLES:
            return _as_table(columns if self.output_all_columns else chosen, self.type)
        batch = {name: self._column(name, column) for name, column in chosen.items()}
        batch = batch if self.transform is None else self.transform(batch)
        if not self.output_all_columns:
            return batch
        return {**batch, **{name: to_values(column) for name, column in columns.items() if name not in chosen}}

    def rows(self, columns: Columns, count: int) -> list[Any]:
        if ELEMENT in columns or self.is_plain:
            batch = self.batch(columns)
            return list(batch) if ELEMENT in columns else as_dicts(batch, count)
        if self.gives_dicts:
            if self.type == "numpy":
                # A number by itself keeps its precision.
                doubles = {name for name, column in columns.items() if column.type == pa.float64()}
                self = replace(self, keeping_dtype=self.keeping_dtype | doubles)
            return as_dicts({name: self._each(name, columns[name]) for name in self._shown_in_order(columns)}, count)
        # A transform may pad to the longest of its batch, so a row is a batch of its own.
        singles = [self.batch(sliced(columns, at, at + 1)) for at in range(count)]
        return singles if self.type in _TABLES else [{name: each[name][0] for name in each} for each in singles]

    def _shown_in_order(self, columns: Columns) -> list[str]:
        return sorted(self.shown(list(columns)), key=lambda name: self.columns is not None and name not in self.columns)

    def _each(self, name: str, column: pa.ChunkedArray) -> list[Any]:
        """A null turns integers into floats, but only in its own row."""

        def convert(part: pa.ChunkedArray) -> list[Any]:
            return list(self.batch({name: part})[name])

        if self.type is None or len(column) < 2 or not any(map(_holds_integer_gaps, column.chunks)):
            return convert(column)
        if not column.null_count:
            return self._each(name, column[: len(column) // 2]) + self._each(name, column[len(column) // 2 :])
        present, gaps = iter(self._each(name, column.drop_null())), iter(convert(column.filter(column.is_null())))
        return [next(present if is_valid else gaps) for is_valid in column.is_valid().to_pylist()]

    def row_lists(self, columns: Columns, bounds: Sequence[int]) -> Iterator[list[Any]]:
        return (self.rows(sliced(columns, start, stop), stop - start) for start, stop in pairwise(bounds))

    def rows_of_batch(self, columns: Columns, count: int) -> list[Any]:
        """Like `rows`, but a transform is called once for all."""
        if self.transform is None or ELEMENT in columns:
            return self.rows(columns, count)
        batch = self.batch(columns)
        return [{name: batch[name][at] for name in batch} for at in range(count)]

    def _exported(self, column: pa.ChunkedArray) -> pa.ChunkedArray:
        is_decoded = self.type not in _TABLES and holds_media(column.type)
        return column if is_decoded else conform_all(column.chunks, exported_type(column.type))

    def _column(self, name: str, column: pa.ChunkedArray) -> Any:
        if self.type is not None and holds_media(column.type):
            return Arrays(self.type == "torch", True, self.options).decoded(to_values(column))
        if self.type is None or needs_decoding(column.type):
            return to_values(column)
        return self.arrays_for(name).convert(as_array(column))

    def arrays_for(self, name: str, is_disposable: bool = False) -> Arrays:
        return Arrays(self.type == "torch", name in self.keeping_dtype, self.options, is_disposable)


def sliced(columns: Columns, start: int, stop: int) -> dict[str, pa.ChunkedArray]:
    return {name: column.slice(start, stop - start) for name, column in columns.items()}


def _holds_integer_gaps(array: pa.Array) -> bool:
    if is_list(array.type):
        return _holds_integer_gaps(array.flatten())
    if pa.types.is_struct(array.type):
        return any(map(_holds_integer_gaps, array.flatten()))
    return bool(array.null_count and pa.types.is_integer(array.type))


def _as_table(columns: Columns, kind: str) -> Any:
    table = pa.table(dict(columns))
    return (
        table
        if kind == "arrow"
        else to_pandas(table)
        if kind == "pandas"
        else import_module("polars").from_arrow(table)
    )


def to_pandas(table: pa.Table) -> Any:
    """Values that Arrow holds encoded, and integers with gaps, stay what they are."""
    special = [f.name for f in table.schema if needs_decoding(f.type)]
    plain = table.drop_columns(special).replace_schema_metadata()
    frame = plain.to_pandas(integer_object_nulls=any(column.null_count for column in plain.columns))
    for name in special:
        values = import_module("pandas").Series(to_values(table[name]), dtype=object)
        frame.insert(table.column_names.index(name), name, values)
    return frame
