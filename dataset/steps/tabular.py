"""Steps that work on Arrow data and run no code of the user's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pyarrow as pa

from oncemap.blocks import BlockList
from oncemap.combine import with_columns
from oncemap.steps.assemble import Edits, MapAssembly, Shapes
from oncemap.steps.calls import Applied, Context
from oncemap.steps.change import Change, Edit, NewColumn
from oncemap.steps.function import StudiedFunction
from oncemap.steps.step import RunOptions, Step
from oncemap.values.buffers import as_array
from oncemap.values.cast import cast
from oncemap.values.convert import conform, rebuild_list, to_values
from oncemap.values.encode import to_array
from oncemap.values.features import feature_of
from oncemap.values.types import exported_type, is_list

_RUN_ROWS = 16_384
OPTIONS = RunOptions(min_run_rows=_RUN_ROWS, max_run_rows=_RUN_ROWS)


class Tabular:
    """Subclasses are their step's plan, transform and assembly at once."""

    kind: str
    batch_size = None

    def __call__(self, function: StudiedFunction | None = None) -> Step:
        return Step(self.kind, self, self, self.parameters(), self.reads(), keeps_rows=True, options=OPTIONS)

    def parameters(self) -> dict[str, Any]:
        return {}

    def reads(self) -> frozenset[str] | None:
        return None

    def columns(self, arrays: Mapping[str, pa.ChunkedArray]) -> dict[str, pa.Array]:
        """May raise ValueError for a row."""
        raise NotImplementedError

    def apply(self, function: Any, arrays: Mapping[str, pa.ChunkedArray], count: int, context: Context) -> Applied:
        try:
            columns = self.columns(arrays)
        except ValueError as error:
            if count == 1:
                return Applied([], error)
            # The caller goes on from the middle, and so closes in on the row.
            return self.apply(
                function, {n: array.slice(0, count // 2) for n, array in arrays.items()}, count // 2, context
            )
        return Applied([Change(count, count, {name: NewColumn(array, True) for name, array in columns.items()})])

    def check(self, schema: pa.Schema, edit: Edit) -> None:
        pass

    def assemble(self, source: BlockList, edits: Edits, shapes: Shapes = None) -> BlockList:
        return MapAssembly().assemble(source, edits, shapes)


class Storing(Tabular):
    """Writes every column, so that the blocks stand by themselves."""

    kind = "flatten_indices"

    def columns(self, arrays: Mapping[str, pa.ChunkedArray]) -> dict[str, pa.Array]:
        return {name: as_array(array) for name, array in arrays.items()}

    def assemble(self, source: BlockList, edits: Edits, shapes: Shapes = None) -> BlockList:
        return source.with_blocks(super().assemble(source, edits, shapes).blocks)


@dataclass(frozen=True)
class Casting(Tabular):
    target: pa.Schema
    changing: frozenset[str]  # the columns that may have another feature
    is_complete: bool  # Other columns are an error, those that are absent are null, and the order is the target's.
    kind = "cast"

    def parameters(self) -> dict[str, Any]:
        fields = [field for field in self.target if field.name in self.changing]
        return {"features": pa.schema(fields).serialize().to_pybytes()}

    def reads(self) -> frozenset[str]:
        return self.changing

    def columns(self, arrays: Mapping[str, pa.ChunkedArray]) -> dict[str, pa.Array]:
        columns = {}
        for name, array in arrays.items():
            feature = feature_of(self.target.field(name))
            try:
                columns[name] = cast(as_array(array), feature)
            except ValueError as error:
                raise ValueError(f"Cannot cast the column {name!r} to {feature}: {error}") from None
        return columns

    def arrange(self, source: BlockList) -> BlockList:
        """Gives the columns their declared features, once their values fit."""
        if not self.is_complete:
            fields = [self.target.field(old.name) if old.name in self.target.names else old for old in source.schema]
            return source.with_blocks(source.blocks, pa.schema(fields))
        if undeclared := [name for name in source.schema.names if name not in self.target.names]:
            raise KeyError(f"The columns {undeclared} are not among the features, which are {self.target.names}.")
        return source.with_blocks([with_columns(block, self.target.names) for block in source.blocks], self.target)

    def assemble(self, source: BlockList, edits: Edits, shapes: Shapes = None) -> BlockList:
        return self.arrange(super().assemble(source, edits, shapes))


@dataclass(frozen=True)
class Relabelling(Casting):
    """Replaces each value, also within lists, by its number."""

    numbers: Sequence[tuple[Any, int]]  # Not a dict, in which 0.0 and -0.0 would be one.
    kind = "encode"

    def parameters(self) -> dict[str, Any]:
        pairs = ", ".join(f"{value!r}: {number}" for value, number in self.numbers)
        return {**super().parameters(), "numbers": f"{{{pairs}}}"}

    @cached_property
    def _by_text(self) -> dict[str | None, int]:
        return {_text_of(value): number for value, number in self.numbers}

    def columns(self, arrays: Mapping[str, pa.ChunkedArray]) -> dict[str, pa.Array]:
        return {name: self._numbered(as_array(array), self.target.field(name).type) for name, array in arrays.items()}

    def _numbered(self, array: pa.Array, target: pa.DataType) -> pa.Array:
        array = conform(array, exported_type(array.type))
        if is_list(array.type):
            return rebuild_list(array, target, self._numbered)
        encoded = getattr(array, "storage", array).dictionary_encode("encode")
        distinct = array.type.wrap_array(encoded.dictionary) if hasattr(array, "storage") else encoded.dictionary
        numbers = [self._by_text.get(_text_of(value)) for value in to_values(distinct)]
        return conform(to_array(numbers), target).take(encoded.indices)


def _text_of(value: Any) -> str | None:
    return None if value is None else str(value)
