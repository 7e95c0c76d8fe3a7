"""Folders in which each file is a row: images, audio, or any files. They are read in place, when they are needed."""

import posixpath
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from oncemap.blocks import Block, BlockList
from oncemap.cache.store import Cache
from oncemap.frames import warn
from oncemap.origin import Places, seamed
from oncemap.plan.node import Made, Node, Op
from oncemap.reader import Reader
from oncemap.refs import Indices, InMemory, Ref, Seams
from oncemap.rows import read_columns
from oncemap.sources import streams
from oncemap.sources.format import FileFormat, MalformedFileError, Source
from oncemap.sources.groups import in_groups
from oncemap.sources.parsing import fetch
from oncemap.values.cast import cast
from oncemap.values.convert import conform_all, to_values
from oncemap.values.encode import to_array
from oncemap.values.features import ClassLabel, Value, field_for
from oncemap.values.media import AUDIO_EXTENSIONS, IMAGE_EXTENSIONS, Audio, Encoded, Image
from oncemap.views import Gather

_FILE_NAME = "file_name"

METADATA_EXTENSIONS = (".csv", ".jsonl", ".parquet")


@dataclass(frozen=True, kw_only=True)
class FileFolder(FileFormat):
    drop_labels: bool | None = None
    drop_metadata: bool | None = None

    name = "filefolder"
    extensions = ()  # any
    column: ClassVar[str] = "file"
    feature: ClassVar[Any] = {"bytes": Value("binary"), "path": Value("string")}


@dataclass(frozen=True, kw_only=True)
class ImageFolder(FileFolder):
    name = "imagefolder"
    extensions = IMAGE_EXTENSIONS  # type: ignore[assignment]
    column = "image"
    feature = Image()


@dataclass(frozen=True, kw_only=True)
class AudioFolder(FileFolder):
    name = "audiofolder"
    extensions = AUDIO_EXTENSIONS  # type: ignore[assignment]
    column = "audio"
    feature = Audio()


def is_metadata(source: Source) -> bool:
    return source.path.rpartition("/")[2].lower() in [f"metadata{each}" for each in METADATA_EXTENSIONS]


def labels_of(format: FileFolder, splits: Mapping[str, Sequence[Source]]) -> ClassLabel | None:
    """The names of the files' folders, if there are several at one depth and no metadata. All splits share them."""
    sources = [source for each in splits.values() for source in each]
    files = [source for source in sources if not is_metadata(source)]
    names = sorted({_folder_of(source) for source in files})
    differ_in_a_split = any(len({_folder_of(s) for s in each if not is_metadata(s)}) > 1 for each in splits.values())
    are_labels = differ_in_a_split and len({source.path.count("/") for source in files}) == 1
    has_metadata = len(files) < len(sources) and not format.drop_metadata
    is_wanted = are_labels and not has_metadata if format.drop_labels is None else not format.drop_labels
    return ClassLabel(names=names) if is_wanted else None


def _folder_of(source: Source) -> str:
    return source.url.rsplit("/", 2)[-2].removesuffix(".zip")


class Files(Ref):
    """Reads no more files than are asked for."""

    is_direct = True

    def __init__(self, sources: Sequence[Source | None]) -> None:
        self._sources, self.num_rows = sources, len(sources)
        self.nbytes = sum(source.file.size for source in sources if source)

    def _details(self) -> object:
        return [source and source.file.identity for source in self._sources]

    def read(self, reader: Reader, kind: pa.DataType) -> pa.ChunkedArray:
        contents, as_stored = iter(fetch(list(filter(None, self._sources)))), Image(decode=False)
        files = [source and Encoded(as_stored, next(contents), source.url) for source in self._sources]
        return conform_all([to_array(files)], kind)

    def _slice(self, start: int, stop: int) -> Ref:
        return Files(self._sources[start:stop])

    def view_rows(self, reader: Reader, kind: pa.DataType, start: int, stop: int) -> pa.ChunkedArray:
        return self.slice(start, stop).read(reader, kind)

    def holding(self, reader: Reader, kind: pa.DataType, positions: Indices) -> tuple[pa.ChunkedArray, Indices]:
        return Files([self._sources[at] for at in positions.tolist()]).read(reader, kind), np.arange(len(positions))


@dataclass(frozen=True)
class FolderOp(Op):
    """Its parent, if it has one, is the rows of the metadata files."""

    format: FileFolder
    files: Sequence[Source]
    metadata_files: Sequence[Source]
    labels: Any  # the feature of the folders' names, if they are a column
    others: Sequence[Source]  # that were listed with them
    cache: Cache

    def run(self, parents: Sequence[Node], repairing: bool) -> Made:
        if large := [source for source in self.files if source.file.size > streams.MAX_RECORD_BYTES]:
            raise MalformedFileError(streams.past_the_limit(large[0].url))
        metadata = parents[0].content if parents else BlockList(pa.schema([]), [])
        named: Mapping[str, Sequence[Source | None]]
        named, rows = self._named_in(metadata) if parents else ({self.format.column: self.files}, np.empty(0, np.int64))
        others = [field for field in metadata.schema if not _column_of(field.name, self.format)]
        fields = [*(field_for(name, self.format.feature) for name in named), *others]
        has_labels = self.labels is not None and "label" not in metadata.kinds
        wholes, blocks, start = {field.name: metadata.whole(field.name) for field in others if metadata.blocks}, [], 0
        if len(rows) < metadata.num_rows:
            wholes = {
                name: Gather(whole, metadata.kinds[name], rows, metadata.caches) for name, whole in wholes.items()
            }
        leading = [source or self.files[0] for source in next(iter(named.values()))]
        for group in in_groups(leading, small_bytes=float("inf")):
            stop = start + len(group)
            columns: dict[str, Ref] = {name: Files(sources[start:stop]) for name, sources in named.items()}
            columns |= {name: whole.slice(start, stop) for name, whole in wholes.items()}
            if self.labels is not None and has_labels:
                columns["label"] = InMemory(
                    pa.chunked_array([cast(to_array(list(map(_folder_of, group))), self.labels)])
                )
            origin = Places([(source.url, 1) for source in group], "", 0)
            blocks.append(Block(len(group), columns, seamed(origin, Seams(tuple(range(len(group))), False))))
            start = stop
        schema = pa.schema([*fields, field_for("label", self.labels)] if has_labels else fields)
        return Made(BlockList(schema, blocks, metadata.caches_with(self.cache), [each.file for each in self.files]))

    def _named_in(self, metadata: BlockList) -> tuple[dict[str, list[Source | None]], Indices]:
        """The files of each row, for each column that names some; and which rows are of this split."""
        names = [name for name in metadata.kinds if _column_of(name, self.format)]
        if not names:
            raise MalformedFileError(
                f"{self.metadata_files[0].url} needs a column {_FILE_NAME!r}, but has {metadata.schema.names}."
            )
        origins = metadata.with_blocks(
            [Block(block.num_rows, {"": block.origin}, block.origin) for block in metadata.blocks],
            pa.schema([("", pa.large_string())]),
        )
        places = read_columns(origins, [""])[""].to_pylist() if metadata.blocks else []
        by_url = {posixpath.normpath(source.url): source for source in (*self.others, *self.files)}

        def named(name: Any, place: str) -> Source | None:
            # A place reads "<url>, line <n>".
            folder = place.rpartition(", ")[0].rpartition("/")[0]
            found = by_url.get(posixpath.normpath(f"{folder}/{name}".replace("\\", "/")))
            if found is None and name is not None:
                raise MalformedFileError(f"{place}: there is no file {name!r} beside it.")
            return found

        columns = read_columns(metadata, names) if metadata.blocks else dict.fromkeys(names, pa.nulls(0))
        found = {_column_of(name, self.format): list(map(named, to_values(columns[name]), places)) for name in names}
        own, leading = {source.file for source in self.files}, next(iter(found.values()))
        rows = [at for at, source in enumerate(leading) if source is None or source.file in own]
        found = {name: [sources[at] for at in rows] for name, sources in found.items()}
        used = {source.file for sources in found.values() for source in sources if source}
        if unused := [source for source in self.files if source.file not in used]:
            warn(f"{len(unused):,} files are not in the metadata and are left out, such as {unused[0].url}.")
        return found, np.array(rows, np.int64)


def _column_of(name: str, format: FileFolder) -> str:
    """Which a column of the metadata gives the files of, or nothing."""
    return (
        format.column if name == _FILE_NAME else name.removesuffix(f"_{_FILE_NAME}") * name.endswith(f"_{_FILE_NAME}")
    )
