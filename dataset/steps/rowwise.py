"""The steps of `map` and `filter` as `datasets` has them: the function's dict is laid over the row."""

import inspect
import sys
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

from oncemap.formats import Format
from oncemap.steps.assemble import FilterAssembly, MapAssembly
from oncemap.steps.calls import Calling
from oncemap.steps.function import StudiedFunction
from oncemap.steps.read_set import RowUse, row_use
from oncemap.steps.step import RunOptions, Step

MAX_CONCURRENT_CALLS = 1000


@dataclass(frozen=True)
class RowwisePlan:
    kind: Literal["map", "filter"]
    with_indices: bool = False
    with_rank: bool = False
    input_columns: tuple[str, ...] | None = None
    batched: bool = False
    batch_size: int | None = 1000
    format: Format = Format()  # noqa: RUF009
    assembly: MapAssembly = MapAssembly()  # noqa: RUF009

    def __post_init__(self) -> None:
        if self.batched and not isinstance(self.batch_size, int | None):
            raise ValueError(f"batch_size must be a whole number, or None for all rows; got {self.batch_size!r}.")

    @property
    def is_one_batch(self) -> bool:
        return self.batched and (self.batch_size or 0) <= 0

    def __call__(self, function: StudiedFunction) -> Step:
        if self.input_columns is not None:
            use = RowUse(set(self.input_columns))
        elif self.format.gives_dicts:
            use = row_use(function.callable, 1 + self.with_indices + self.with_rank, function.state.changed)
        else:
            use = RowUse(None)
        chosen = self.format
        if use.columns and chosen.columns is not None and self.input_columns is None and not chosen.output_all_columns:
            # As in `datasets`, a column that the format hides can still be asked for by name.
            hidden = sorted(use.columns.difference(chosen.columns))
            self = replace(self, format=replace(chosen, columns=(*chosen.columns, *hidden))) if hidden else self
        if use.returns_row and not self.format.is_plain:
            # What it returns is written, formatted as it is.
            use = RowUse(None)
        batch_size = sys.maxsize if self.is_one_batch else self.batch_size if self.batched else None
        calling = Calling(
            self.kind,
            batch_size,
            self.input_columns,
            self.with_indices,
            self.with_rank,
            is_async(getattr(function.callable, "function", None) if self.format.transform else function.callable),
            use.changes_row or use.returns_row,
            reuses_output=bool(function.state.carried),
            format=None if self.format.is_plain else replace(self.format, transform=None),
        )
        parameters: dict[str, Any] = {
            "batch_size": batch_size,
            "input_columns": self.input_columns,
            "with_indices": self.with_indices,
            "with_rank": self.with_rank,
        }
        if not self.format.is_plain:
            parameters["format"] = self.format.key
        return Step(
            self.kind,
            calling,
            self.assembly if self.kind == "map" else FilterAssembly(),
            parameters,
            None if use.columns is None else frozenset(use.columns),
            {"input_columns": self.input_columns or (), "remove_columns": self.assembly.remove_columns},
            keeps_rows=False,  # Even a call for one row may return a table of several.
            # With nothing to read, all blocks of one length would share a result, whatever the function draws on.
            is_positional=self.with_indices or use.columns == set(),
            options=RunOptions(min_run_rows=MAX_CONCURRENT_CALLS if calling.is_async else 1),
        )


def is_async(function: Any) -> bool:
    while isinstance(function, partial):
        function = function.func
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)
