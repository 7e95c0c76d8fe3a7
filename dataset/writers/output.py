"""An output folder: the workers write its files under new names, which count once its marker says so."""

import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Any

from msgspec.structs import replace

from oncemap.cache.digest import key_of
from oncemap.cache.storage import FileVersion, SourceChangedError, locate, public_url, spelt_as
from oncemap.cache.storage.requests import at_once
from oncemap.cache.store import Cache
from oncemap.cluster.progress import Progress
from oncemap.cluster.simple import SimpleJob, has_threads_to_spare, run_all
from oncemap.cluster.work import Placement
from oncemap.marker import Marker, mark_in, read_marker, write_marker
from oncemap.plan.node import Node
from oncemap.settings import PathLike, Settings
from oncemap.sources.streams import extension_of
from oncemap.writers import shards
from oncemap.writers.encoders import Encoder, exported_schema
from oncemap.writers.shards import Shard, ShardWriter

_MAX_UNFINISHED = 64


@dataclass(frozen=True)
class FileKind:
    name: str  # of the method, for messages
    pattern: str  # of a file's name, with a place for its number and mark
    extensions: tuple[str, ...]  # of its format, with that of its own files first
    encode: Encoder
    options: tuple[Any, ...]  # that change the files
    reading: dict[str, Any] = field(default_factory=dict)  # options for whoever loads them
    releases_gil: bool = False


@dataclass(frozen=True)
class WriteOptions:
    overwrite: bool = False
    file_size: int | None = None
    num_files: int | None = None
    partition_by: tuple[str, ...] = ()
    num_proc: int | None = None
    storage_options: Mapping[str, Any] | None = None


class Output:
    """`check`, `write`, `commit` and `clean` in turn. A repeated write does only what is left."""

    def __init__(self, node: Node, folder: PathLike, kind: FileKind, options: WriteOptions, settings: Settings) -> None:
        content = node.content.exported()
        content.require(options.partition_by, "partition_by")
        self._content, self._kind, self._options, self._settings = content, kind, options, settings
        self.storage, self.root = locate(folder, settings.options_for(options.storage_options, folder))
        if node.reads_back(self.root):
            raise FileExistsError(
                f"{public_url(self.root)} lies within this dataset's source, so the earlier output there was loaded as "
                "input too. Write elsewhere and remove it, or name the files to load with data_files."
            )
        self.schema = exported_schema(content.schema)
        self._writer = ShardWriter(
            self.storage, self.root, self.schema, content.caches, kind.encode, options.partition_by, content.is_remote
        )
        layout = (options.file_size, options.num_files, options.partition_by)
        self.request = key_of(content.identity, *kind.options, *[layout] * any(layout))
        self._sources = self._by_name(node.source_files())
        self._look()
        self.files = self._marker.files
        sizes = {name: file.size for name, file in self._existing.items()}
        self._edited = [name for name, size in self.files.items() if sizes.get(name, size) != size]
        self.is_finished = self._marker.request == self.request and sizes.items() >= self.files.items()
        self._shards, self._mark = ([], "") if self.is_finished else self._plan()

    def _by_name(self, files: Iterable[FileVersion]) -> dict[str, FileVersion]:
        prefix = f"{self.root}/"
        return {
            url.removeprefix(prefix): file for file in files if (url := spelt_as(prefix, file.url)).startswith(prefix)
        }

    def _look(self) -> None:
        listed = self.storage.find(self.root)
        if any(file.url == self.root for file in listed):
            raise FileExistsError(f"{public_url(self.root)} is a file, but {self._kind.name} needs a folder.")
        self._existing = self._by_name(listed)
        self._marker = read_marker(self.storage, self.root) or Marker()

    def _plan(self) -> tuple[list[Shard], str]:
        content, options, mark = self._content, self._options, self.request
        if options.num_files or options.file_size:
            count = options.num_files or math.ceil(self._writer.file_bytes(content) / (options.file_size or 1))
            bounds = shards.even_bounds(content, max(1, min(count, content.num_rows)))
            # An estimate may come out differently next time, and files with other bounds must not be mixed.
            mark = key_of(mark, bounds)
        else:
            bounds = shards.bounds_of_blocks(content)
        count, mark = len(bounds) - 1, mark[:12]
        digits = max(5, len(str(count)))
        return [
            Shard(self._kind.pattern.format(f"{number:0{digits}}-of-{count:0{digits}}-{mark}"), content, *rows)
            for number, rows in enumerate(pairwise(bounds))
        ], mark

    def _others(self) -> list[str]:
        """The data in the folder that is no part of this output."""
        own, earlier = set(self.files) if self.is_finished else (), set(self._marker.files)
        return sorted(
            name
            for name in self._existing
            if (
                name in earlier
                or self._marker.hides(name)
                or extension_of(name) in self._kind.extensions[: None if name in self._sources else 1]
            )
            and name not in own
            and (self.is_finished or mark_in(name) != self._mark)
            and not name.rpartition("/")[2].startswith(".")
        )

    def check(self) -> None:
        data = [name for name in self._others() if not self._marker.hides(name)] + self._edited
        read = [name for name in data if name in self._sources]
        if read and (unread := [name for name in data if name not in self._sources]):
            raise FileExistsError(
                f"{public_url(self.root)} holds this dataset's source, and also {unread[0]}, which would be lost. "
                "Choose another folder."
            )
        gone = self._sources.keys() - self._existing.keys()
        if data and gone and self._marker.request != self.request:
            # Another write has replaced it.
            raise SourceChangedError.at(self._sources[min(gone)].url)
        for source, now in ((self._sources[name], self._existing[name]) for name in read):
            # Some filesystems write a time in one way in a listing, and in another for one file.
            if now.stamp != source.stamp and not source.is_unversioned and self.storage.find(source.url) != [source]:
                raise SourceChangedError.at(source.url)
        if nested := [name for name in data if not all("=" in folder for folder in name.split("/")[:-1])]:
            raise FileExistsError(
                f"{public_url(self.root)}/{nested[0]} is in the way. Choose a folder without such files below it."
            )
        if data and not self._options.overwrite:
            raise FileExistsError(
                f"{public_url(self.root)} already holds other data, such as {data[0]}. "
                "Choose another folder, or pass overwrite=True to replace it."
            )

    def write(self) -> None:
        if self.is_finished:
            return
        written = {shard.name: self._files_of(shard) for shard in self._shards}
        if missing := [shard for shard in self._shards if not written[shard.name]]:
            if self._marker.request != self.request:
                marks = tuple(dict.fromkeys([*self._marker.unfinished, self._mark]))
                self._set_marker(replace(self._marker, unfinished=marks))
            settings, is_remote = self._settings, self.storage.is_remote
            receipts = settings.cache if self._options.partition_by else None
            placement = Placement(settings.executor, settings.address, self._options.num_proc)
            in_threads = (
                is_remote or self._content.is_remote or (self._kind.releases_gil and has_threads_to_spare(placement))
            )
            results, _ = run_all(
                SimpleJob(partial(_write_shard, self._writer, receipts), in_threads),
                missing,
                placement,
                Progress(self._kind.name, sum(shard.weight for shard in missing), " rows", settings.progress),
            )
            written |= {shard.name: names for shard, names in zip(missing, results, strict=True)}
        self.files = dict(sorted(file for files in written.values() for file in (files or {}).items()))
        self._confirm()

    def _files_of(self, shard: Shard) -> dict[str, int] | None:
        """If an earlier run has written them all."""
        names: list[str] | None = [shard.name]
        if self._options.partition_by and shard.weight:
            names = (self._existing and self._settings.cache.get_record("blocks", _receipt(shard), list[str])) or None
        is_whole = names and all(name in self._existing and name not in self._edited for name in names)
        return {name: self._existing[name].size for name in names or ()} if is_whole else None

    def _confirm(self) -> None:
        """The folder may have changed meanwhile."""
        earlier, request = self._existing, self._marker.request
        self._look()
        # What another program has put there since is not ours to remove.
        self._existing = {name: file for name, file in self._existing.items() if name in earlier or mark_in(name)}
        if not self._existing.keys() >= self.files.keys():
            where = public_url(self.root)
            raise OSError(
                f"Another write to {where} has finished meanwhile, and removed files of this one."
                if self._marker.request != request or self.storage.is_remote
                else f"The workers wrote to {where} on their own machines. Use a bucket or a shared mount."
            )
        self._edited = []
        self.check()

    def commit(self) -> None:
        others = tuple(self._others())
        if not self.is_finished or others:
            # Those writes may still be adding files.
            marks = tuple(mark for mark in self._marker.unfinished if mark != self._mark)[-_MAX_UNFINISHED:]
            self._set_marker(
                Marker(
                    request=self.request,
                    files=self.files,
                    options=self._kind.reading,
                    schema=self.schema.serialize().to_pybytes(),
                    unfinished=marks,
                    replaced=others,
                )
            )

    def clean(self) -> None:
        """Last, since what is removed may be the dataset's own source."""
        if self._marker.replaced:
            at_once(
                self.storage.remove, [f"{self.root}/{name}" for name in self._marker.replaced if name in self._existing]
            )
            self._set_marker(replace(self._marker, replaced=()))

    def _set_marker(self, marker: Marker) -> None:
        write_marker(self.storage, self.root, marker)
        self._marker = marker


def _receipt(shard: Shard) -> str:
    return key_of("written", shard.name)


def _write_shard(write: Callable[[Shard], dict[str, int]], receipts: Cache | None, shard: Shard) -> dict[str, int]:
    names = write(shard)
    if receipts is not None:
        # The names alone do not tell whether a shard has reached all its partitions.
        with suppress(PermissionError):  # With a read-only cache, a repeated write begins anew.
            receipts.put_record("blocks", _receipt(shard), list(names))
    return names
