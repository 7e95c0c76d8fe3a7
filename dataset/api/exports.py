"""A whole dataset in another form: in memory, in files, or in Ray's object store."""

from functools import partial
from importlib import import_module
from typing import Any

import pyarrow as pa

from oncemap.api.reading import Reading
from oncemap.blocks import Block
from oncemap.cache.store import Cache
from oncemap.formats import Format, to_pandas
from oncemap.reader import Reader
from oncemap.settings import PathLike
from oncemap.single_file import write_csv, write_json, write_one_file, write_one_parquet
from oncemap.values.buffers import empty_table
from oncemap.values.convert import conform_all
from oncemap.write import exported_schema, write_parquet


class Exporting(Reading):
    """These ignore the format. A lazy dataset is run to its end first."""

    def to_list(self) -> list[Any]:
        rows: list[Any] = []
        for window in self._with(format=Format())._in_windows(None, None, Format.rows):
            rows += window
        return rows

    def to_dict(self, batch_size: int | None = None, batched: bool = False) -> Any:
        """A dict of lists; with `batched`, an iterator over several."""
        plain = self._with(format=Format())
        return plain.iter(batch_size or 1000) if batched else plain.materialize()[:]

    def to_arrow(self) -> pa.Table:
        """All rows as one table. Columns in the cache are memory-mapped, not copied."""
        columns = self._read(lambda rows: rows.span(rows.content.schema.names, 0, rows.content.num_rows))
        schema = exported_schema(self._content.exported().schema)
        return pa.table([conform_all(columns[field.name].chunks, field.type) for field in schema], schema=schema)

    @property
    def data(self) -> pa.Table:
        """`to_arrow()`."""
        return self.to_arrow()

    def to_pandas(self, batch_size: int | None = None, batched: bool = False) -> Any:
        """A frame; with `batched`, an iterator over several."""
        return self.with_format("pandas").iter(batch_size or 1000) if batched else to_pandas(self.to_arrow())

    def to_polars(self, batch_size: int | None = None, batched: bool = False, **options: Any) -> Any:
        """A frame; with `batched`, an iterator over several. `options` go to `polars.from_arrow`."""
        convert = partial(import_module("polars").from_arrow, **options)
        return map(convert, self.with_format("arrow").iter(batch_size or 1000)) if batched else convert(self.to_arrow())

    def to_sql(
        self, name: str, con: Any, batch_size: int | None = None, num_proc: int | None = None, **options: Any
    ) -> int:
        """Writes to a database table through pandas, whose options it takes. Returns the number of rows."""
        rows = 0
        for frame in self.to_pandas(batch_size, batched=True):
            frame.to_sql(name, con, **{"index": False, **options, **({"if_exists": "append"} if rows else {})})
            rows += len(frame)
        return rows

    def to_parquet(
        self, path_or_buf: Any, batch_size: int | None = None, storage_options: Any = None, **options: Any
    ) -> int:
        """Writes one file from this process, and returns its size. `options` go to Arrow's ParquetWriter."""
        return self._to_file(path_or_buf, storage_options, partial(write_one_parquet, **options), batch_size)

    def to_json(
        self,
        path_or_buf: Any,
        batch_size: int | None = None,
        num_proc: int | None = None,
        storage_options: Any = None,
        *,
        lines: bool = True,
        force_ascii: bool = False,
    ) -> int:
        """Writes one file of JSON Lines, or with `lines=False` one array, and returns its size."""
        return self._to_file(
            path_or_buf, storage_options, partial(write_json, lines=lines, force_ascii=force_ascii), batch_size
        )

    def to_csv(
        self,
        path_or_buf: Any,
        batch_size: int | None = None,
        num_proc: int | None = None,
        storage_options: Any = None,
        *,
        sep: str = ",",
        header: bool = True,
        index: bool = False,
    ) -> int:
        """Writes one CSV file, and returns its size. Nested values are written as JSON."""
        if index:
            raise ValueError("A dataset has no index to write. Add one with map(..., with_indices=True).")
        return self._to_file(path_or_buf, storage_options, partial(write_csv, sep=sep, header=header), batch_size)

    def _to_file(self, place: Any, storage_options: Any, write: Any, batch_size: int | None) -> int:
        whole = self.materialize().with_format("arrow")
        # By default about 8 MB at a time.
        rows = batch_size or max(
            1, (8 << 20) * whole.num_rows // (1 + sum(block.nbytes for block in whole._content.blocks))
        )
        tables = whole._in_windows(whole.column_names, rows, lambda chosen, columns, count: pa.table(columns))
        options = self._settings.storage_options if storage_options is None else storage_options
        return write_one_file(place, options, partial(write, exported_schema(whole._content.exported().schema), tables))

    def write_parquet(
        self,
        path: PathLike,
        *,
        overwrite: bool = False,
        compression: str = "zstd",
        num_proc: int | None = None,
        storage_options: Any = None,
    ) -> list[str]:
        """Has the workers write the rows to a folder or a bucket, and returns the files in order.

        Files that an earlier write of the same rows finished are kept. Other Parquet files there are an error, or
        with `overwrite` are removed at the end.
        """
        settings = self._settings
        return self._node.repairing(
            lambda: write_parquet(
                self._content.exported(), path, overwrite, compression, num_proc, storage_options, settings
            )
        )

    def to_arrow_refs(self) -> list[Any]:
        """Has Ray's workers put each block into the object store as an Arrow table."""
        from oncemap.cluster.objects import ObjectStore

        content, store = self._content.exported(), ObjectStore(self._settings.address)
        read = partial(_read_block, exported_schema(content.schema), content.caches)
        return [store.submit(read, block) for block in content.blocks] or [store.submit(read, None)]

    def to_ray(self) -> Any:
        """A Ray Data dataset, for joins and aggregations. No row passes through this process."""
        from oncemap.cluster.objects import ObjectStore

        return ObjectStore(self._settings.address).as_ray_dataset(self.to_arrow_refs())


def _read_block(schema: pa.Schema, caches: tuple[Cache, ...], block: Block | None) -> pa.Table:
    return empty_table(schema) if block is None else Reader(caches).table(block.columns, schema)
