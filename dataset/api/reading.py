"""Looking at a dataset: its shape, its rows, and the form that they come in."""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, Self

import pyarrow as pa

from oncemap.api.core import Core, Names, at_least, names_of
from oncemap.cache.storage import public_url
from oncemap.cache.store import MissingObjectError
from oncemap.column import Column
from oncemap.elements import ELEMENT
from oncemap.formats import Format
from oncemap.frames import hide_own_frames
from oncemap.notebook import as_html
from oncemap.plan.orders import check_position, checked_positions
from oncemap.plan.reshape import Reshape, in_whole_batches, one_after_another
from oncemap.plan.sequences import strided
from oncemap.pytorch import as_stream_class, set_shared, stream_worker
from oncemap.reader import SHARED_READER_BYTES, Reader
from oncemap.rows import Columns, Rows
from oncemap.settings import allows_pickle
from oncemap.skipped import Skipped
from oncemap.stats import Explanation, Stats
from oncemap.values.convert import to_values
from oncemap.values.features import Features
from oncemap.values.packing import pickles_allowed

_SHOWN_ROWS = 5
_ROWS_AT_ONCE = 2000  # as Python values
_ITERATION_BYTES = 64 << 20


class Reading(Core):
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

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For `isinstance`: torch may be imported at any time, and takes only its own class for a stream."""
        return as_stream_class(type(self)) if self._traits.is_lazy else type(self)

    def __iter__(self) -> Iterator[Any]:
        """The workers of a DataLoader divide a lazy dataset's rows among themselves."""
        worker, workers = stream_worker() if self._traits.is_lazy and not self._settings.is_nested else (0, 1)
        if self._traits.is_lazy:
            # In a persistent worker, another process may have set it.
            self._node = self._first_epoch.at_epoch(int(self._epoch), keeps_eager=True)
        own = self._then(Reshape(partial(strided, worker, workers))) if workers > 1 else self
        for rows in own._row_lists():
            yield from rows

    def set_epoch(self, epoch: int) -> None:
        """A lazy dataset shuffles and draws as in that epoch of a `repeat`, from now on. Trainer calls it."""
        at_least(0, epoch=epoch)
        if self._traits.is_lazy:
            self._node = self._first_epoch.at_epoch(int(epoch), keeps_eager=True)
            self._epoch = set_shared(self._epoch, int(epoch))

    def _row_lists(self) -> Iterator[list[Any]]:
        return self._in_windows(None, None, Format.row_lists)

    def as_numpy_iterator(self) -> Iterator[Any]:
        """`iter(ds)`, under tf.data's name."""
        return iter(self)

    def iter(self, batch_size: int, drop_last_batch: bool = False) -> Iterator[Any]:
        """Batches, in the dataset's format."""
        at_least(1, batch_size=batch_size)
        if self._node.is_eager and len(self._content.blocks) == 1 and not drop_last_batch:
            return self._in_windows(None, batch_size, Format.batches)
        whole = self._then(Reshape(partial(in_whole_batches, batch_size, drop_last_batch)), is_lazy=True)
        return whole._in_windows(None, batch_size, Format.batches)

    def unique(self, column: str) -> list[Any]:
        """A column's distinct values, in the order in which they first appear."""
        self._content.require([column], "unique")
        values = self._read(lambda rows: rows.span([column], 0, rows.content.num_rows))[column]
        try:
            return to_values(values.unique())
        except pa.ArrowNotImplementedError:
            return self._read(lambda rows: list({repr(value): value for value in to_values(values)}.values()))

    @property
    def format(self) -> dict[str, Any]:
        chosen = self._traits.format
        return {
            "type": "custom" if chosen.transform else chosen.type,
            "format_kwargs": {"transform": chosen.transform} if chosen.transform else dict(chosen.options),
            "columns": self.column_names if chosen.columns is None else list(chosen.columns),
            "output_all_columns": chosen.output_all_columns,
        }

    def with_format(
        self, type: str | None = None, columns: Names | None = None, output_all_columns: bool = False, **options: Any
    ) -> Self:
        """Rows come as "numpy", "torch", "pandas", "polars" or "arrow", when read and when passed to `map`.

        Args:
            type: None for Python values.
            columns: Only these are given.
            output_all_columns: The others are given too, as Python values.
            options: For NumPy and torch: `dtype`, or None to keep the stored one; `device`.
        """
        chosen = Format(Format.canonical(type), self._format_columns(columns), output_all_columns, options)
        return self._with(format=chosen)

    def with_transform(
        self, transform: Callable[..., Any] | None, columns: Names | None = None, output_all_columns: bool = False
    ) -> Self:
        """Applies a function to each batch that is read. It is not cached."""
        return self._with(format=Format(None, self._format_columns(columns), output_all_columns, {}, transform))

    def set_format(self, *args: Any, **options: Any) -> None:
        """`with_format`, in place."""
        self._traits = self.with_format(*args, **options)._traits

    def set_transform(self, transform: Callable[..., Any] | None, *args: Any, **options: Any) -> None:
        """`with_transform`, in place."""
        self._traits = self.with_transform(transform, *args, **options)._traits

    def reset_format(self) -> None:
        self.set_format()

    @contextmanager
    def formatted_as(self, *args: Any, **options: Any) -> Iterator[None]:
        """`set_format`, for a `with` block."""
        before = self._traits
        self.set_format(*args, **options)
        try:
            yield
        finally:
            self._traits = before

    def _format_columns(self, columns: Names | None) -> tuple[str, ...] | None:
        if columns is not None and not self._traits.is_lazy:
            self._content.require(names_of(columns), "columns")
        return None if columns is None else names_of(columns)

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

    def _in_windows(
        self,
        names: Sequence[str] | None,
        size: int | None,
        present: Callable[[Format, Columns, Sequence[int]], Iterator[Any]],
    ) -> Iterator[Any]:
        """Each `size` rows of each block, or by default as many as are quick to convert."""
        done, tried = 0, set()
        following = pickles_allowed(True)(next) if allows_pickle() else next
        # A dataset that fits is worth keeping decoded for the next pass. A larger one would only push others out.
        eager = next((node for node in (self._node, *self._node.parents) if node.is_eager), None)
        is_small = eager is not None and eager.content.nbytes < SHARED_READER_BYTES // 2
        while True:
            try:
                for chosen, columns, bounds in self._windows_from(done, names, size, is_small):
                    presented = present(chosen, columns, bounds)
                    for _ in bounds[1:]:
                        yield following(presented)
                    done += bounds[-1]
                return
            except MissingObjectError as error:
                if error.digest in tried:
                    raise
                tried.add(error.digest)
                self._repair_under(done, error.digest)
            except Exception as error:
                hide_own_frames(error)
                raise

    def _windows_from(
        self, first: int, names: Sequence[str] | None, size: int | None, is_small: bool
    ) -> Iterator[tuple[Format, Columns, Sequence[int]]]:
        for part in self._node.stream(in_pieces=True):
            start, first = first, max(first - part.num_rows, 0)
            if start < part.num_rows:
                part.require(names or (), "Cannot index")
                chosen, rows = self._format_for(part.schema), Rows(part, None if is_small else _ITERATION_BYTES)
                shown = names or ([ELEMENT] if ELEMENT in part.kinds else chosen.shown(part.schema.names))
                while start < part.num_rows:
                    stop = rows.window_end(shown, start, size or 1)
                    yield (
                        chosen,
                        rows.span(shown, start, stop),
                        [*range(0, stop - start, size or _ROWS_AT_ONCE), stop - start],
                    )
                    start = stop

    def _repair_under(self, rows_done: int, digest: str) -> None:
        before = self._content.offsets if self._node.is_eager else None
        self._node.repair(digest)
        if rows_done and before is not None and before != self._content.offsets:
            raise RuntimeError("Lost cache objects were made again, and came out with other rows. Start over.")
