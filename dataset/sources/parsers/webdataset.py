"""WebDataset: a tar file in which the neighbouring members with one stem are the fields of a row."""

import io
import json
import re
import tarfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from oncemap.sources import streams
from oncemap.sources.chunks import Chunk, LineError, Record, in_chunks
from oncemap.sources.format import MalformedFileError, Source
from oncemap.sources.parsing import Parser
from oncemap.values.media import AUDIO_EXTENSIONS, IMAGE_EXTENSIONS, Audio, Encoded, Image

_STEM_AND_FIELD = re.compile(r"((?:.*/)?[^./]+)\.([^/]+)", re.DOTALL)
# Pickles stay bytes: loading them would run code.
_DECODERS: dict[str, Callable[[bytes], Any]] = {
    **dict.fromkeys((".txt", ".text", ".transcript"), bytes.decode),
    **dict.fromkeys((".cls", ".cls2", ".index", ".inx", ".id"), int),
    **dict.fromkeys((".json", ".jsn"), json.loads),
    ".npy": lambda data: np.load(io.BytesIO(data), allow_pickle=False),
}


class _StrictInfo(tarfile.TarInfo):
    @classmethod
    def fromtarfile(cls, archive: Any) -> Any:
        """`tarfile` takes a cut or damaged header for the end of the archive."""
        try:
            return super().fromtarfile(archive)
        except tarfile.EOFHeaderError:  # type: ignore[attr-defined]
            raise
        except tarfile.HeaderError as error:
            raise tarfile.ReadError(str(error)) from None


@dataclass(frozen=True, kw_only=True)
class WebDataset(Parser):
    name = "webdataset"
    extensions = (".tar",)
    unit = "sample"
    url_column = "__url__"

    def chunks(self, stream: Any, source: Source) -> Iterator[Chunk]:
        return in_chunks(_samples(stream), self.skips)


def _samples(stream: Any) -> Iterator[Record | LineError]:
    number, key, fields = 0, "", list[tuple[str, bytes]]()
    try:
        with tarfile.open(fileobj=stream, mode="r|", tarinfo=_StrictInfo, bufsize=streams.BUFFER_BYTES) as archive:
            while member := archive.next():
                archive.members.clear()  # type: ignore[attr-defined]
                named = _STEM_AND_FIELD.fullmatch(member.name)
                if named and (member.islnk() or member.issym()):
                    yield LineError(number, f"{member.name!r} is only a link. Pack it with tar -h --hard-dereference.")
                if not (named and member.isfile()):
                    continue
                if fields and named[1] != key:
                    yield _sample(number, key, fields)
                    number, fields = number + 1, []
                key = named[1]
                if member.size + sum(len(data) for _, data in fields) > streams.MAX_RECORD_BYTES:
                    raise LineError(number, streams.past_the_limit(f"the sample {key!r}"))
                fields.append((named[2], archive.extractfile(member).read()))  # type: ignore[union-attr]
    except MalformedFileError:
        raise
    except (tarfile.TarError, ValueError) as error:
        raise LineError(number, f"the tar file is cut or damaged ({error}).") from None
    if fields:
        yield _sample(number, key, fields)


def _sample(number: int, key: str, fields: list[tuple[str, bytes]]) -> Record | LineError:
    row: dict[str, Any] = {}
    for field, data in fields:
        name = f"{key}.{field}"
        if field in row:
            return LineError(number, f"{name!r} is in the archive twice.")
        try:
            row[field] = _decoded(name, data)
        except (ValueError, RecursionError, EOFError, MemoryError, SyntaxError) as error:
            return LineError(number, f"{name!r} cannot be decoded: {error}.", data)
    return Record(number, row | {"__key__": key}, sum(len(data) for _, data in fields) + tarfile.BLOCKSIZE)


def _decoded(name: str, data: bytes) -> Any:
    if codec := streams.compression_of(name):
        data = streams.stream_of(streams.decompressed(io.BytesIO(data), codec, 0, "it")).read()
    extension = streams.extension_of(name)
    if extension in IMAGE_EXTENSIONS or extension in AUDIO_EXTENSIONS:
        return Encoded(Image() if extension in IMAGE_EXTENSIONS else Audio(), data, name)
    return _DECODERS.get(extension, bytes)(data)
