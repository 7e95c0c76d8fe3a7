"""A whole dataset in another form: in memory, in a database, or in Ray's object store."""

from functools import partial
from importlib import import_module
from typing import Any

import pyarrow as pa

from oncemap.api.reading import Reading
from oncemap.blocks import Block
from oncemap.cache.store import Cache
from oncemap.formats import Format, to_pandas
from oncemap.reader import Reader
from oncemap.values.buffers import empty_table
from oncemap.values.convert import conform_all
from oncemap.writers.encoders import exported_schema


class Exporting(Reading):
    """These ignore the format. A lazy dataset is run to its end first."""

    def to_list(self) -> list[Any]:
        rows: list[Any] = []
        for window in self._with(format=Format())._row_lists():
            rows += window
        return rows

    def to_dict(self, batch_size: int | None = None, batched: bool = False) -> Any:
        """A dict of lists; with `batched`, an iterator over several."""
        plain = self._with(format=Format())
        return plain.iter(batch_size or 1000) if batched else plain.materialize()[:]

    def to_arrow(self) -> pa.Table:
        """All rows as one table. Columns in the cache are memory-mapped, not copied."""
        return self._table(exported_schema(self._content.exported().schema))

    def _table(self, schema: pa.Schema) -> pa.Table:
        columns = self._read(lambda rows: rows.span(schema.names, 0, rows.content.num_rows))
        return pa.table([conform_all(columns[field.name].chunks, field.type) for field in schema], schema=schema)

    @property
    def data(self) -> pa.Table:
        """`to_arrow()`."""
        return self.to_arrow()

    def to_pandas(self, batch_size: int | None = None, batched: bool = False) -> Any:
        """A frame; with `batched`, an iterator over several."""
        if batched:
            return self.with_format("pandas").iter(batch_size or 1000)
        return to_pandas(self._table(self._content.exported().schema))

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
