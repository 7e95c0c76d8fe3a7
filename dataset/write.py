"""Writing a dataset out, on the workers."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import pyarrow as pa

from oncemap.blocks import Block, BlockList
from oncemap.cache.digest import key_of
from oncemap.cache.storage import Storage, locate, public_url
from oncemap.cache.store import Cache
from oncemap.cluster.choose import Placement
from oncemap.cluster.progress import Progress
from oncemap.cluster.simple import SimpleJob, run_all
from oncemap.reader import Reader
from oncemap.settings import PathLike, Settings
from oncemap.values.buffers import empty_table
from oncemap.values.features import Features

_FILE_BYTES = 64 << 20
_ROW_GROUP_BYTES = 32 << 20


class _File(NamedTuple):
    url: str
    blocks: Sequence[Block]

    @property
    def weight(self) -> int:
        return sum(block.num_rows for block in self.blocks)

    @property
    def nbytes(self) -> int:
        return 2 * sum(block.nbytes for block in self.blocks)


def _write_file(storage: Storage, schema: pa.Schema, caches: tuple[Cache, ...], compression: str, file: _File) -> None:
    import pyarrow.parquet as pq

    reader, sink = Reader(caches), pa.BufferOutputStream()
    tables = [reader.table(block.columns, schema) for block in file.blocks]
    table = pa.concat_tables(tables) if tables else empty_table(schema)
    group_rows = max(1, len(table) * _ROW_GROUP_BYTES // max(table.nbytes, _ROW_GROUP_BYTES))
    pq.write_table(table, sink, group_rows, compression=compression, write_page_checksum=True)
    storage.write(file.url, sink.getvalue())


def exported_schema(schema: pa.Schema) -> pa.Schema:
    """With the features where `datasets` looks for them."""
    return pa.schema(
        [field.remove_metadata() for field in schema], Features.from_arrow_schema(schema).arrow_schema.metadata
    )


def write_parquet(
    content: BlockList,
    folder: PathLike,
    overwrite: bool,
    compression: str,
    num_proc: int | None,
    options: Mapping[str, Any] | None,
    settings: Settings,
) -> list[str]:
    if not content.schema.names:
        raise ValueError("A dataset without columns cannot be written as Parquet.")
    storage, root = locate(folder, settings.storage_options if options is None else options)
    groups = list(_in_files(content.blocks)) or [[]]
    # A file's name says what it holds, so that a repeated or resumed write knows its own files.
    mark, digits = key_of(content.identity, compression)[:12], max(5, len(str(len(groups))))
    files = [
        _File(f"{root}/part-{number:0{digits}}-of-{len(groups):0{digits}}-{mark}.parquet", blocks)
        for number, blocks in enumerate(groups)
    ]
    existing = {file.url for file in storage.find(root) if file.url.startswith(root)}
    if root in existing:
        raise FileExistsError(f"{public_url(root)} is a file, but write_parquet needs a folder.")
    others = sorted(url for url in existing - {file.url for file in files} if url.lower().endswith(".parquet"))
    if nested := [url for url in others if "/" in url.removeprefix(f"{root}/")]:
        raise FileExistsError(f"{public_url(nested[0])} is in the way. Choose a folder without Parquet below it.")
    if others and not overwrite:
        raise FileExistsError(
            f"{public_url(root)} already holds other data, such as {public_url(others[0])}. "
            "Choose another folder, or pass overwrite=True to replace its Parquet files."
        )
    missing = [file for file in files if file.url not in existing]
    if missing:
        write = partial(_write_file, storage, exported_schema(content.schema), content.caches, compression)
        run_all(
            SimpleJob(write, storage.is_remote or content.is_remote),
            missing,
            Placement(settings.executor, settings.address, num_proc),
            Progress("write_parquet", sum(file.weight for file in missing), " rows", settings.progress),
        )
        if not storage.exists(missing[0].url):
            raise OSError(
                f"The workers wrote to {public_url(root)} on their own machines. Use a bucket or a shared mount."
            )
    # Only now, since they may be the dataset's own source.
    for url in others:
        storage.remove(url)
    return [public_url(file.url) for file in files]


def _in_files(blocks: Sequence[Block]) -> Iterator[list[Block]]:
    group: list[Block] = []
    size = 0
    for block in blocks:
        rows = max(1, block.num_rows * 4 * _FILE_BYTES // max(block.nbytes, 4 * _FILE_BYTES))
        for start in range(0, block.num_rows, rows):
            group.append(block.slice(start, min(start + rows, block.num_rows)))
            size += group[-1].nbytes
            if size >= _FILE_BYTES:
                yield group
                group, size = [], 0
    if group:
        yield group


def write_arrow_file(table: pa.Table, place: PathLike, settings: Settings) -> str:
    storage, url = locate(place, settings.storage_options)
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    storage.write(url, sink.getvalue())
    return public_url(url)
