"""Writing a dataset to files: many from the workers, or one from this process."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import pyarrow as pa

from oncemap.api.core import Names, at_least, names_of
from oncemap.api.exports import Exporting
from oncemap.cache.storage import public_url
from oncemap.formats import Columns, Format, sliced
from oncemap.plan.node import Node
from oncemap.settings import PathLike
from oncemap.sizes import parse_size
from oncemap.sources.folders import Files
from oncemap.sources.streams import compression_of
from oncemap.steps.embedding import Embedding, may_name_files
from oncemap.steps.op import Work
from oncemap.steps.step import RunOptions
from oncemap.values.features import feature_of
from oncemap.writers import encoders
from oncemap.writers.encoders import Encoder, exported_schema, write_one_file
from oncemap.writers.output import FileKind, Output, WriteOptions
from oncemap.writers.saving import Saving, save_one

_EMBEDDED_AT_ONCE = 64
_SUFFIXES = {None: "", "gzip": ".gz", "zstd": ".zst", "bz2": ".bz2", "xz": ".xz"}


class Writing(Exporting):
    """These ignore the format. A lazy dataset is run to its end first."""

    def write_parquet(self, path: PathLike, *, compression: str = "zstd", **options: Any) -> list[str]:
        """Has the workers write the rows to a folder or a bucket, and returns the files in order.

        Our readers see the whole output or none of it. A stopped write resumes, and a repeated one does nothing.

        Args:
            overwrite: Replaces other data in the folder, which is otherwise an error. It may be this dataset's source.
            file_size: About how large each file should be, in bytes or as in "256MB". By default a file has 64 MiB of
                rows, as they are in memory.
            partition_by: Columns whose values become folders named `column=value`.
            num_proc: The most files that are written at once.
            storage_options: For the folder's filesystem.
        """
        encode = partial(encoders.write_parquet, compression=compression, write_page_checksum=True)
        kind = FileKind("write_parquet", "part-{}.parquet", (".parquet", ".parq", ".pq"), encode, (compression,))
        return self._write(path, replace(kind, releases_gil=True), **options)

    def write_json(
        self, path: PathLike, *, compression: str | None = None, nan_as_null: bool = False, **options: Any
    ) -> list[str]:
        """`write_parquet` for JSON Lines. `compression` is "gzip", "zstd", "bz2" or "xz"."""
        encode: Encoder = encoders.write_json
        encode = encode if nan_as_null else partial(encoders.checked, encoders.check_finite, encode)
        return self._write(path, _kind("write_json", (".jsonl", ".json", ".ndjson"), encode, compression), **options)

    def write_csv(self, path: PathLike, *, compression: str | None = None, sep: str = ",", **options: Any) -> list[str]:
        """`write_parquet` for CSV. Each file has the header, and nested values are written as JSON."""
        extensions = (".tsv", ".csv") if sep == "\t" else (".csv", ".tsv")
        kind = _kind("write_csv", extensions, partial(encoders.write_csv, sep=sep), compression, sep)
        return self._write(path, replace(kind, reading={"sep": sep, "skip_blank_lines": False, "header": 0}), **options)

    def write_tfrecord(
        self, path: PathLike, *, compression: str | None = None, raw: bool = False, **options: Any
    ) -> list[str]:
        """`write_parquet` for TFRecord: a tf.train.Example for each row, or with `raw` the bytes of its one column."""
        encoders.tfrecord_lists(self._content.exported().schema)
        encode, extensions = partial(encoders.write_tfrecord, raw=raw), (".tfrecord", ".tfrecords", ".tfrec")
        return self._write(path, _kind("write_tfrecord", extensions, encode, compression, raw), **options)

    def _write(
        self,
        path: PathLike,
        kind: FileKind,
        *,
        overwrite: bool = False,
        file_size: int | str | None = None,
        partition_by: Names = (),
        num_proc: int | None = None,
        storage_options: Any = None,
    ) -> list[str]:
        size = None if file_size is None else parse_size(file_size, "file_size")
        options = WriteOptions(overwrite, size, None, names_of(partition_by or ()), num_proc, storage_options)

        node = self._standalone()

        def attempt() -> list[str]:
            output = Output(node, path, kind, options, self._settings)
            for stage in (output.check, output.write, output.commit, output.clean):
                stage()
            return [public_url(f"{output.root}/{name}") for name in output.files]

        return node.repairing(attempt)

    def _standalone(self) -> Node:
        """With the content of images and audio that are only paths."""
        media = pa.schema([field for field in self._content.schema if may_name_files(feature_of(field))])
        are_files = all(isinstance(b.columns[name], Files) for name in media.names for b in self._content.blocks)
        if are_files:
            return self._node
        work = Work(options=RunOptions(max_run_rows=_EMBEDDED_AT_ONCE), name=", ".join(media.names))
        return self.materialize()._then(self._step(work, Embedding(media)))._node

    def save_to_disk(
        self,
        dataset_path: PathLike,
        max_shard_size: int | str | None = None,
        num_shards: int | None = None,
        num_proc: int | None = None,
        storage_options: Mapping[str, Any] | None = None,
        *,
        overwrite: bool = False,
    ) -> None:
        """Saves the rows, the features and the format, for `load_from_disk` here or in `datasets`.

        It needs neither the cache nor the sources afterwards. Otherwise it is like `write_parquet`.
        """
        options = WriteOptions(overwrite, None, num_shards, (), num_proc, storage_options)
        save_one(self._saving(max_shard_size, options), dataset_path, self._settings)

    def _saving(self, max_shard_size: int | str | None, options: WriteOptions) -> Saving:
        if options.num_files is not None:
            at_least(1, num_shards=options.num_files)
            if max_shard_size is not None:
                raise ValueError("Pass max_shard_size or num_shards, not both.")
        return Saving(
            self._standalone(), self._traits.format, parse_size(max_shard_size or "500MB", "max_shard_size"), options
        )

    def to_parquet(
        self, path_or_buf: Any, batch_size: int | None = None, storage_options: Any = None, **options: Any
    ) -> int:
        """Writes one file from this process, and returns its size. `options` go to Arrow's ParquetWriter."""
        return self._to_file(path_or_buf, storage_options, partial(encoders.write_parquet, **options), batch_size)

    def to_json(
        self,
        path_or_buf: Any,
        batch_size: int | None = None,
        num_proc: int | None = None,
        storage_options: Any = None,
        *,
        lines: bool = True,
        force_ascii: bool = False,
        orient: str = "records",
    ) -> int:
        """Writes one file of JSON Lines, or with `lines=False` one array, and returns its size."""
        if orient != "records":
            raise ValueError(f"orient must be 'records'. For {orient!r}, use to_pandas().to_json(...).")
        return self._to_file(
            path_or_buf, storage_options, partial(encoders.write_json, lines=lines, force_ascii=force_ascii), batch_size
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
        return self._to_file(
            path_or_buf, storage_options, partial(encoders.write_csv, sep=sep, header=header), batch_size
        )

    def _to_file(self, place: Any, storage_options: Any, write: Any, batch_size: int | None) -> int:
        whole = self.materialize().with_format("arrow")
        # By default about 8 MB at a time.
        rows = batch_size or max(1, (8 << 20) * whole.num_rows // (1 + whole._content.nbytes))
        tables = whole._in_windows(whole.column_names, rows, _tables)
        name = os.fspath(place) if isinstance(place, str | os.PathLike) else ""
        codec = None if write.func is encoders.write_parquet else compression_of(name)
        if name.lower().endswith(".zip") or codec not in _SUFFIXES:
            suffixes = list(filter(None, _SUFFIXES.values()))
            raise ValueError(f"Cannot write a {codec or 'zip'} file. End the name in one of {suffixes}.")
        if codec:
            write = partial(encoders.compressed, codec, write)
        options = self._settings.options_for(storage_options, name)
        return write_one_file(place, options, partial(write, exported_schema(whole._content.exported().schema), tables))


def _tables(chosen: Format, columns: Columns, bounds: Sequence[int]) -> Iterator[pa.Table]:
    return (pa.table(sliced(columns, start, stop)) for start, stop in pairwise(bounds))


def _kind(name: str, extensions: tuple[str, ...], encode: Encoder, compression: str | None, *options: Any) -> FileKind:
    if compression not in _SUFFIXES:
        raise ValueError(f"compression must be one of {list(_SUFFIXES)}, got {compression!r}.")
    encode = partial(encoders.compressed, compression, encode) if compression else encode
    pattern = f"part-{{}}{extensions[0]}{_SUFFIXES[compression]}"
    return FileKind(name, pattern, extensions, encode, (name, compression, *options))
