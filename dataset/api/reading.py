"""Looking at a dataset: its shape, its history, and its rows by position."""

import operator
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, Self

import pyarrow as pa

from oncemap.api.iterating import Iterating
from oncemap.cache.storage import public_url
from oncemap.column import Column
from oncemap.formats import Format
from oncemap.notebook import as_html
from oncemap.plan.orders import check_position, checked_positions
from oncemap.plan.reshape import Reshape, one_after_another
from oncemap.reader import Reader
from oncemap.skipped import Skipped
from oncemap.stats import Explanation, Stats
from oncemap.values.convert import to_values
from oncemap.values.features import Features

_SHOWN_ROWS = 5


class Reading(Iterating):
    @property
    def features(self) -> Features:
        return Features.from_arrow_schema(self._schema)

    @property
    def column_names(self) -> list[str]:
        return list(self._schema.names)

    @property
    def num_rows(self) -> int:
        self._require_eager("its length")
        return self._content.num_rows

    @property
    def num_columns(self) -> int:
        return len(self._schema)

    @property
    def shape(self) -> tuple[int, int]:
        return self.num_rows, self.num_columns

    @property
    def is_endless(self) -> bool:
        return self._node.is_endless

    @property
    def cache_files(self) -> list[dict[str, str]]:
        """The cache objects that hold the columns. Parquet sources and data in memory are not among them."""
        urls = [self._exported_to] if self._exported_to else [] if self._traits.is_lazy else self._content.object_urls()
        return [{"filename": public_url(url)} for url in urls]

    @property
    def errors(self) -> list[Skipped]:
        """What `on_error="skip"` has set aside in the steps that made this dataset; if it is lazy, so far."""
        reader = Reader((self._settings.cache,) if self._traits.is_lazy else self._content.caches)
        return self._node.repairing(
            lambda: [each for step, part in self._node.skipped() for each in part.read(step, reader)]
        )

    def stats(self) -> Stats:
        """Rows, reuse, bytes and time for each eager step that made this dataset."""
        return Stats(self._node.history())

    def explain(self) -> Explanation:
        """For each eager step, whether it was reused, and if not, what differs from the nearest earlier run."""
        return Explanation("\n".join(step.explain() for step in self.stats()))

    def lazy(self) -> Self:
        """From here on, transforms build a plan. It runs a few blocks ahead of whoever iterates over it."""
        return self._with(is_lazy=True)

    def materialize(self) -> Self:
        """Runs a lazy plan to its end. What iteration has computed is reused."""
        self._node.evaluate()
        return self._then(Reshape(one_after_another), is_lazy=False) if self._traits.is_lazy else self._with()

    def to_iterable_dataset(self, num_shards: int = 1) -> Self:
        """`lazy()`. Shards are not needed."""
        return self.lazy()

    def __len__(self) -> int:
        return self.num_rows

    def __bool__(self) -> bool:
        return self._traits.is_lazy or self.num_rows > 0

    def __repr__(self) -> str:
        if self._traits.is_lazy:
            return f"Dataset(lazy{', endless' * self.is_endless})"
        return f"Dataset({{\n    features: {self.column_names},\n    num_rows: {self.num_rows}\n}})"

    def _repr_html_(self) -> str | None:
        if self._traits.is_lazy:
            return None
        head = self._read(lambda rows: rows.span(self.column_names, 0, min(self.num_rows, _SHOWN_ROWS)))
        return as_html(self.num_rows, self.features, head, [step.explain() for step in self.stats()])

    def __getitem__(self, key: Any) -> Any:
        """A row by position; a batch by slice, range, list or array; a column by name."""
        chosen = self._traits.format
        if not isinstance(key, str):
            self._require_eager("a row by position")
            return self._get(key, chosen.shown(list(self._content.kinds)))
        if not self._traits.is_lazy:
            self._content.require([key], "Cannot index")
        if chosen.type in ("arrow", "pandas", "polars"):
            return self._with(format=replace(chosen, columns=None))._get(slice(None), [key])[key]
        is_hidden = chosen.columns is not None and key not in chosen.columns
        return Column(self._with(format=Format()) if is_hidden else self, key)

    def __getitems__(self, positions: Sequence[int]) -> list[Any]:
        """What torch's DataLoader asks for."""
        self._require_eager("rows by position")
        names, chosen = self._traits.format.shown(self.column_names), self._format_for(self._schema)
        checked = checked_positions(positions, self.num_rows)
        return self._read(lambda rows: chosen.rows_of_batch(rows.take(names, checked), len(checked)))

    def unique(self, column: str) -> list[Any]:
        """A column's distinct values, in the order in which they first appear."""
        self._content.require([column], "unique")
        values = self._read(lambda rows: rows.span([column], 0, rows.content.num_rows))[column]
        try:
            return to_values(values.unique())
        except pa.ArrowNotImplementedError:
            return self._read(lambda rows: list({repr(value): value for value in to_values(values)}.values()))

    def _require_eager(self, wanted: str) -> None:
        if self._traits.is_lazy:
            raise TypeError(f"A lazy dataset cannot give {wanted}. Iterate over it, or call materialize() first.")

    def _get(self, key: Any, names: Sequence[str]) -> Any:
        content = self._content
        chosen, num_rows = self._format_for(content.schema), content.num_rows
        if isinstance(key, slice):
            key = range(*key.indices(num_rows))
        if isinstance(key, range) and key.step == 1 and 0 <= key.start <= key.stop <= num_rows:
            return self._read(lambda rows: chosen.batch(rows.span(names, key.start, key.stop)))
        if type(key) is not int and isinstance(key, Iterable) and getattr(key, "ndim", None) != 0:
            positions = checked_positions(key, num_rows)
            return self._read(lambda rows: chosen.batch(rows.take(names, positions)))
        if not hasattr(key, "__index__"):
            raise TypeError(f"Index with a position, slice, list of positions or column name, not {key!r}.")
        check_position(position := operator.index(key), num_rows)
        position %= num_rows
        return self._read(lambda rows: chosen.rows(rows.row(names, position), 1)[0])
