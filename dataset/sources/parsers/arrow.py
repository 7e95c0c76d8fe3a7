"""Arrow IPC. A stream on this machine's disk, which is what `save_to_disk` writes, is read in place."""

import io
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from oncemap.cache.storage import LocalStorage
from oncemap.cache.store import Cache
from oncemap.reader import Reader
from oncemap.sources import streams
from oncemap.sources.format import Portion, RowGroups, Scan, Source
from oncemap.sources.tables import ColumnInPlace, TableFormat, UnreadableError, joined, readable_as, schema_of
from oncemap.values.buffers import empty_table
from oncemap.values.types import leaves

_FILE_MAGIC = b"ARROW1"


class ArrowColumn(ColumnInPlace):
    """In the batches between two byte offsets."""

    def fetch(self, group: Sequence[Any], reader: Reader) -> dict[str, pa.ChunkedArray]:
        source, (_, start, stop) = self._source, self._place
        with source.storage.open(source.file), readable_as("Arrow", source), pa.memory_map(source.file.url) as file:
            schema = pa.ipc.open_stream(file).schema
            file.seek(start)
            messages = pa.ipc.MessageReader.open_stream(file.read_buffer(stop - start))
            table = pa.Table.from_batches([pa.ipc.read_record_batch(message, schema) for message in messages], schema)
            return {ref.identity: _copy_of(table[ref._name]) for ref in group}


def _copy_of(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Since the user may write to the file later."""
    return pa.chunked_array([pa.concat_arrays([chunk]) for chunk in column.chunks], column.type)


@dataclass(frozen=True, kw_only=True)
class Arrow(TableFormat):
    name = "arrow"
    extensions = (".arrow", ".arrows", ".feather", ".ipc")
    in_place = ArrowColumn

    def scan(self, portion: Portion, cache: Cache) -> tuple[Scan, bool]:
        source = portion.sources[0]
        if len(portion.sources) == 1 and isinstance(source.storage, LocalStorage) and not self.codec(source):
            # A damaged file is found again below, where its leading rows can be kept.
            with suppress(UnreadableError), source.storage.open(source.file):
                if scan := _scan_in_place(source):
                    return scan, False
        return super().scan(portion, cache)

    def tables(self, stream: Any, source: Source) -> Iterator[pa.Table]:
        head = stream.read(len(_FILE_MAGIC))
        with readable_as("Arrow", source), ExitStack() as stack:
            if head == _FILE_MAGIC:
                reader = pa.ipc.open_file(_seekable(head, stream, stack))
                batches = map(reader.get_batch, range(reader.num_record_batches))
            else:
                batches = reader = pa.ipc.open_stream(streams.with_head(head, stream))
            yield empty_table(reader.schema)
            for batch in batches:
                batch.validate(full=True)
                yield pa.Table.from_batches([batch])


def _seekable(head: bytes, stream: Any, stack: ExitStack) -> Any:
    """The file format has its index at the end."""
    from tempfile import TemporaryFile

    if isinstance(stream, io.BytesIO):
        return pa.BufferReader(stream.getvalue())
    copy = stack.enter_context(TemporaryFile())  # noqa: SIM115
    shutil.copyfileobj(streams.with_head(head, stream), copy)
    return copy


def _scan_in_place(source: Source) -> Scan | None:
    with readable_as("Arrow", source), pa.memory_map(source.file.url) as file:
        if file.read_at(len(_FILE_MAGIC), 0) == _FILE_MAGIC:
            return None
        reader = pa.ipc.open_stream(file)
        # A batch with dictionaries cannot be read without the messages before it.
        if any(
            leaf.num_fields or pa.types.is_dictionary(leaf) for kind in reader.schema.types for leaf in leaves(kind)
        ):
            return None
        start, parts = file.tell(), []
        for batch in reader:
            batch.validate(full=True)
            parts.append(RowGroups(start, start := file.tell(), len(batch), [array.nbytes for array in batch.columns]))
        schema = schema_of(source, reader.schema)
        return Scan(packed_schema=schema.serialize().to_pybytes(), row_groups=tuple(joined(parts)))
