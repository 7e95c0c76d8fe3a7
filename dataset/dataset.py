"""The Dataset class: a thin face over blocks, steps, readers and writers."""

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, TypeVar

import numpy as np
import pyarrow as pa

from oncemap.blocks import BlockList
from oncemap.cache.storage import public_url
from oncemap.column import Column
from oncemap.frames import hide_own_frames
from oncemap.lineage import Lineage
from oncemap.rows import Indices, Rows, as_dicts
from oncemap.settings import PathLike, Settings
from oncemap.sources.memory import columns_to_table, from_table, rows_to_columns
from oncemap.stats import Explanation, Stats
from oncemap.steps.assemble import MapAssembly
from oncemap.steps.cast import cast_recipe
from oncemap.steps.map import FunctionRecipe, Request
from oncemap.steps.runner import RunOptions
from oncemap.values.convert import to_values
from oncemap.values.features import Features, schema_for
from oncemap.write import exported_schema, write_arrow_file, write_parquet

T = TypeVar("T")
Names = str | Sequence[str] | None


class Dataset:
    """An immutable, ordered table of rows. Make one with `load_dataset` or a `from_*` method."""

    def __init__(self, lineage: Lineage, cache_dir: PathLike | None = None) -> None:
        self._lineage, self._cache_dir = lineage, cache_dir
        self._rows: Rows | None = None
        self._exported_to: str | None = None

    @classmethod
    def from_arrow(cls, table: pa.Table | pa.RecordBatch, features: Any = None) -> "Dataset":
        """Uses the table's memory without a copy."""
        return cls(Lineage.of(from_table(pa.table(table))))._with_features(features, RunOptions(keep_in_memory=True))

    @classmethod
    def from_dict(cls, mapping: Mapping[str, Any], features: Any = None) -> "Dataset":
        """From a list or an array for each column."""
        return cls.from_arrow(columns_to_table(mapping), features)

    @classmethod
    def from_list(cls, mapping: Iterable[Mapping[str, Any]], features: Any = None) -> "Dataset":
        """From a dict for each row. Every key of any row becomes a column."""
        return cls.from_dict(rows_to_columns(mapping), features)

    def map(
        self,
        function: Callable[..., Any] | None = None,
        with_indices: bool = False,
        with_rank: bool = False,
        input_columns: Names = None,
        batched: bool = False,
        batch_size: int | None = 1000,
        drop_last_batch: bool = False,
        remove_columns: Names = None,
        keep_in_memory: bool = False,
        load_from_cache_file: bool | None = None,
        cache_file_name: PathLike | None = None,
        writer_batch_size: int | None = 1000,
        features: Any = None,
        disable_nullable: bool = False,
        fn_kwargs: Mapping[str, Any] | None = None,
        num_proc: int | None = None,
        suffix_template: str = "_{rank:05d}_of_{num_proc:05d}",
        new_fingerprint: str | None = None,
        desc: str | None = None,
        try_original_type: bool | None = True,
        on_mixed_types: Literal["use_json"] | None = "use_json",
        *,
        version: str | None = None,
        depends_on: Any = None,
        stateful: bool | None = None,
    ) -> "Dataset":
        """Applies `function` to each row or batch, and lays the dict that it returns over the input.

        Rows for which this code has already run on this data, anywhere, come from the cache.

        Args:
            function: Takes a row, or with `batched` a dict of lists. It runs on a copy of what it captures.
            with_indices: Also passes the row's position, or the batch's positions.
            with_rank: Also passes a number below `num_proc` that no other running task has; else None.
            input_columns: Passes these columns as separate arguments, in the place of the row.
            batched: Calls the function on batches, which may change the number of rows.
            batch_size: The most rows in a batch; one that ends a block may be short. None is all rows at once.
            drop_last_batch: Makes every batch full, and drops the rows that are left over.
            remove_columns: Left out of the result unless returned in a new dict. The function still sees them.
            keep_in_memory: Keeps the result in memory, and writes nothing to the cache.
            load_from_cache_file: False recomputes, and replaces the cached result.
            cache_file_name: Also writes the result to this Arrow file. It is never read back.
            writer_batch_size: The most rows whose results are held as Python values at once.
            features: The result's columns and types, to cast to.
            disable_nullable: Marks the columns as not nullable.
            fn_kwargs: Keyword arguments for the function.
            num_proc: The most tasks that run at once. It never changes the result.
            suffix_template: Has no effect, since `cache_file_name` is one file.
            new_fingerprint: Another name for `version`.
            desc: The progress bar's label.
            try_original_type: Lets a rewritten column keep its old type, if that changes no value.
            on_mixed_types: "use_json" stores mixed types as JSON; None refuses them.
            version: Stands for the function and all that it captures, so that edits do not recompute.
            depends_on: Paths, URLs or values that decide the result but that the function's code does not show.
            stateful: Whether a row's result depends on earlier rows. By default this is read from the code.
        """
        if on_mixed_types not in ("use_json", None):
            raise ValueError(f"on_mixed_types must be 'use_json' or None, got {on_mixed_types!r}.")
        assembly = MapAssembly(
            _names(remove_columns) or (), bool(try_original_type), on_mixed_types is not None, disable_nullable
        )
        options = RunOptions(
            num_proc, desc, keep_in_memory, load_from_cache_file is not False, writer_batch_size or 1000
        )
        request = Request(
            "map",
            _change_nothing if function is None else function,
            with_indices,
            with_rank,
            _names(input_columns),
            batched,
            batch_size,
            drop_last_batch,
            dict(fn_kwargs or {}),
            new_fingerprint if version is None else version,
            depends_on,
            stateful,
            assembly,
            options,
        )
        return self._run(request, features, cache_file_name)

    def filter(
        self,
        function: Callable[..., Any] | None = None,
        with_indices: bool = False,
        with_rank: bool = False,
        input_columns: Names = None,
        batched: bool = False,
        batch_size: int | None = 1000,
        keep_in_memory: bool = False,
        load_from_cache_file: bool | None = None,
        cache_file_name: PathLike | None = None,
        writer_batch_size: int | None = 1000,
        fn_kwargs: Mapping[str, Any] | None = None,
        num_proc: int | None = None,
        suffix_template: str = "_{rank:05d}_of_{num_proc:05d}",
        new_fingerprint: str | None = None,
        desc: str | None = None,
        *,
        version: str | None = None,
        depends_on: Any = None,
        stateful: bool | None = None,
    ) -> "Dataset":
        """Keeps the rows for which `function` is truthy, and stores only which they are.

        With `batched` it returns one truth value for each row. The arguments are those of `map`.
        """
        if function is None:
            return self
        request = Request(
            "filter",
            function,
            with_indices,
            with_rank,
            _names(input_columns),
            batched,
            batch_size,
            fn_kwargs=dict(fn_kwargs or {}),
            version=new_fingerprint if version is None else version,
            depends_on=depends_on,
            stateful=stateful,
            options=RunOptions(
                num_proc, desc, keep_in_memory, load_from_cache_file is not False, writer_batch_size or 1000
            ),
        )
        return self._run(request, None, cache_file_name)

    def _run(self, request: Request, features: Any, export_to: PathLike | None) -> "Dataset":
        if export_to is not None and request.options.keep_in_memory:
            raise ValueError("Pass keep_in_memory or cache_file_name, not both.")
        target = None if features is None else schema_for(features)
        try:
            lineage = Lineage(FunctionRecipe(request, self._cache_dir), [self._lineage])
        except Exception as error:
            hide_own_frames(error)
            raise
        result = Dataset(lineage, self._cache_dir)._with_features(target, request.options)
        if export_to is not None:
            result._exported_to = write_arrow_file(result.to_arrow(), export_to, Settings.current(self._cache_dir))
        return result

    def _with_features(self, features: Any, options: RunOptions | None = None) -> "Dataset":
        if features is None:
            return self
        recipe = cast_recipe(schema_for(features), Settings.current(self._cache_dir), options or RunOptions())
        return Dataset(Lineage(recipe, [self._lineage]), self._cache_dir)

    @property
    def _content(self) -> BlockList:
        return self._lineage.content

    @property
    def features(self) -> Features:
        return Features.from_arrow_schema(self._content.schema)

    @property
    def column_names(self) -> list[str]:
        return list(self._content.schema.names)

    @property
    def num_rows(self) -> int:
        return self._content.num_rows

    @property
    def num_columns(self) -> int:
        return len(self._content.schema)

    @property
    def shape(self) -> tuple[int, int]:
        return self.num_rows, self.num_columns

    @property
    def cache_files(self) -> list[dict[str, str]]:
        """The cache objects that hold the columns. Parquet sources and data in memory are not among them."""
        urls = [self._exported_to] if self._exported_to else self._content.object_urls()
        return [{"filename": public_url(url)} for url in urls]

    def stats(self) -> Stats:
        """Rows, reuse, bytes and time for each step that made this dataset."""
        return Stats(self._lineage.history())

    def explain(self) -> Explanation:
        """For each step, whether it was reused, and if not, what differs from the nearest earlier run."""
        return Explanation("\n".join(step.explain() for step in self.stats()))

    def __len__(self) -> int:
        return self.num_rows

    def __repr__(self) -> str:
        return f"Dataset({{\n    features: {self.column_names},\n    num_rows: {self.num_rows}\n}})"

    def __fingerprint__(self) -> str:
        return self._content.identity

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_rows": None}

    def __getitem__(self, key: Any) -> Any:
        """A row by position; a dict of lists by slice, range, list or array; a column by name."""
        if isinstance(key, str):
            self._content.require([key], "Cannot index")
            return Column(self, key)
        return self._get(key, self.column_names)

    def __getitems__(self, positions: Sequence[int]) -> list[dict[str, Any]]:
        return as_dicts(self._get(positions, self.column_names), len(positions))

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for columns, count in self._windows(self.column_names):
            yield from as_dicts(columns, count)

    def to_list(self) -> list[dict[str, Any]]:
        return list(self)

    def to_dict(self) -> dict[str, list[Any]]:
        return self._get(slice(None), self.column_names)

    def to_arrow(self) -> pa.Table:
        """All rows as one table. Columns in the cache are memory-mapped, not copied."""
        columns = self._read(lambda rows: rows.span(self.column_names, 0, self.num_rows))
        return pa.Table.from_arrays(list(columns.values()), schema=exported_schema(self._content.schema))

    def write_parquet(
        self,
        path: PathLike,
        *,
        overwrite: bool = False,
        compression: str = "zstd",
        num_proc: int | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> list[str]:
        """Has the workers write the rows to a folder or a bucket, and returns the files in order.

        Files that an earlier write of the same rows finished are kept. Other Parquet files there are an
        error, or with `overwrite` are removed at the end.
        """
        settings = Settings.current(self._cache_dir)
        return self._lineage.repairing(
            lambda: write_parquet(self._content, path, overwrite, compression, num_proc, storage_options, settings)
        )

    def _read(self, action: Callable[[Rows], T]) -> T:
        def attempt() -> T:
            if self._rows is None or self._rows.content is not self._content:
                self._rows = Rows(self._content)
            return action(self._rows)

        return self._lineage.repairing(attempt)

    def _get(self, key: Any, names: Sequence[str]) -> dict[str, Any]:
        if isinstance(key, slice):
            key = range(*key.indices(self.num_rows))
        if isinstance(key, range) and key.step == 1 and 0 <= key.start <= key.stop <= self.num_rows:
            columns = self._read(lambda rows: rows.span(names, key.start, key.stop))
            return {name: to_values(column) for name, column in columns.items()}
        if isinstance(key, Iterable) and getattr(key, "ndim", None) != 0:
            positions = self._positions(key)
            return self._read(lambda rows: rows.take(names, positions))
        if not hasattr(key, "__index__"):
            raise TypeError(f"Index with a position, slice, list of positions or column name, not {key!r}.")
        position = operator.index(key)
        self._check_position(position)
        return self._read(lambda rows: rows.row(names, position % self.num_rows))

    def _positions(self, key: Iterable[Any]) -> Indices:
        positions = np.asarray(key if hasattr(key, "__array__") else list(key))
        if positions.size and (positions.dtype.kind not in "iu" or positions.ndim != 1):
            raise TypeError(f"Positions must be a flat list of integers, but got values of type {positions.dtype}.")
        if positions.size:
            self._check_position(int(positions.min()))
            self._check_position(int(positions.max()))
        return positions.astype(np.int64) % max(self.num_rows, 1)

    def _check_position(self, position: int) -> None:
        if not -self.num_rows <= position < self.num_rows:
            raise IndexError(f"There is no row {position:,}: the dataset has {self.num_rows:,} rows.")

    def _windows(self, names: Sequence[str]) -> Iterator[tuple[dict[str, list[Any]], int]]:
        start, content = 0, self._content
        while start < self.num_rows:
            stop = self._read(lambda rows: rows.window_end(names, start))  # noqa: B023
            columns = self._get(slice(start, stop), names)
            if self._content is not content and start and self._content.offsets != content.offsets:
                raise RuntimeError("Lost cache objects were made again, and came out with other rows. Start over.")
            count, content = min(stop, self.num_rows) - start, self._content
            yield columns, count
            start += count


def _names(names: Names) -> tuple[str, ...] | None:
    return None if names is None else (names,) if isinstance(names, str) else tuple(names)


def _change_nothing(*args: object, **kwargs: object) -> dict[str, Any]:
    return {}
