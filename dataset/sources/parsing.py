"""What formats share whose files are parsed once, into the cache."""

import io
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby
from typing import Any, ClassVar

import pyarrow as pa

from oncemap.cache.digest import digest_bytes, digest_stream, key_of
from oncemap.cache.store import Cache
from oncemap.origin import Places, Positions
from oncemap.refs import Ref, Stored
from oncemap.skipped import SkippedRecords, check_on_error
from oncemap.sources import chunks, streams
from oncemap.sources.chunks import Chunk, LineError, Placed, store_chunks
from oncemap.sources.format import (
    FileFormat,
    Found,
    MalformedFileError,
    Parsed,
    Portion,
    Reading,
    Scan,
    Source,
    is_intact,
)

_DOWNLOAD_BYTES = 16 << 20
MAX_GROUP_BYTES = 64 << 20  # once parsed; small files can expand a lot


@dataclass(frozen=True, kw_only=True)
class Parser(FileFormat):
    on_error: str = "raise"
    compression: str | None = "infer"

    unit: ClassVar[str] = "line"
    first_number: ClassVar[int] = 1
    reading: ClassVar[Callable[[Any, pa.Array], Reading] | None] = None  # for columns whose type is settled later

    def __post_init__(self) -> None:
        check_on_error(self.on_error)
        if self.compression not in (None, "infer", *streams.COMPRESSIONS.values()):
            known = sorted(set(streams.COMPRESSIONS.values()))
            raise ValueError(f"compression must be 'infer', None or one of {known}, got {self.compression!r}.")

    @property
    def skips(self) -> bool:
        return self.on_error == "skip"

    def chunks(self, stream: Any, source: Source) -> Iterator[Chunk]:
        """A whole file. The lines of a chunk, and of an error, are counted from the end of the chunk before."""
        raise NotImplementedError

    def codec(self, source: Source) -> str | None:
        return streams.compression_of(source.file.url) if self.compression == "infer" else self.compression

    def scan(self, portion: Portion, cache: Cache) -> tuple[Scan, bool]:
        sources, source = portion.sources, portion.sources[0]
        if len(sources) > 1:
            contents = fetch(sources)
            # Names have a say through their extensions.
            kinds = [(streams.extension_of(each.file.url), self.codec(each)) for each in sources]
            key = key_of(kinds, list(map(digest_bytes, contents)))
            return self.once(key, cache, lambda: self._parse_group(sources, contents, cache))
        if source.file.size <= chunks.BLOCK_BYTES:
            (content,) = fetch(sources)
            return self.once(
                self.content_key(content, source), cache, lambda: self._parse_file(io.BytesIO(content), source, cache)
            )
        digest = None
        if not source.storage.is_remote:
            with source.storage.open(source.file) as file:
                digest = self.content_key(file, source)
        with source.storage.open(source.file) as file:
            stream = streams.stream_of(streams.pieces_of(file, _DOWNLOAD_BYTES))
            return self.once(digest, cache, lambda: self._parse_file(stream, source, cache))

    def content_key(self, content: Any, source: Source) -> str:
        digest = digest_bytes(content) if isinstance(content, bytes) else digest_stream(content)
        told = [*self.told_by_name(source), *filter(None, [self.codec(source)])]
        return key_of(digest, *told) if told else digest

    def told_by_name(self, source: Source) -> list[str]:
        """What a file's name says of how to parse its text."""
        return []

    def once(self, content_key: str | None, cache: Cache, parse: Callable[[], Iterable[Parsed]]) -> tuple[Scan, bool]:
        """A copy of the same bytes is not parsed again."""
        key = content_key and key_of(self.key, content_key)
        scan = cache.get_record("blocks", key, Scan) if key else None
        if scan is not None and is_intact(scan, cache):
            return scan, True
        scan = Scan(parsed=tuple(parse()))
        if key:
            cache.put_record("blocks", key, scan)
        return scan, False

    def stored(self, parts: Sequence[Placed], cache: Cache, is_group: bool = False) -> Parsed:
        return store_chunks(parts, cache, self.reading, is_group)

    def _parse_file(self, file: Any, source: Source, cache: Cache) -> Iterator[Parsed]:
        return (self.stored([Placed(chunk)], cache) for chunk, _ in self.numbered_chunks(file, source))

    def _parse_group(self, sources: Sequence[Source], contents: Sequence[bytes], cache: Cache) -> Iterator[Parsed]:
        parts, nbytes = [], 0
        for part in self.small_files(sources, contents):
            parts.append(part)
            nbytes += sum(array.get_total_buffer_size() for _, run in part.chunk.runs for array in run.values())
            if nbytes >= MAX_GROUP_BYTES:
                yield self.stored(parts, cache, is_group=True)
                parts, nbytes = [], 0
        if parts:
            yield self.stored(parts, cache, is_group=True)

    def small_files(self, sources: Sequence[Source], contents: Sequence[bytes]) -> Iterator[Placed]:
        for position, (source, content) in enumerate(zip(sources, contents, strict=True)):
            yield from self.small_file(position, source, content)

    def small_file(self, position: int, source: Source, content: bytes) -> Iterator[Placed]:
        for chunk, line in self.numbered_chunks(io.BytesIO(content), source):
            yield Placed(chunk, (position,), (0,), (line,))

    def numbered_chunks(self, file: Any, source: Source) -> Iterator[tuple[Chunk, int]]:
        """Each with the number of lines before it."""
        line, codec = 0, self.codec(source)
        if codec and source.file.size:
            file = streams.stream_of(streams.decompressed(file, codec, source.file.size, source.url))
        with self.naming(source, lambda: line):
            try:
                for chunk in self.chunks(file, source):
                    yield chunk, line
                    line += chunk.num_lines
            except streams.DamagedError as error:
                if not self.skips:
                    raise
                problem = f"{error}".replace(source.url, "the file") + ". The rest of it was not read."
                yield Chunk(True, skipped=[LineError(0, problem)]), line

    @contextmanager
    def naming(self, source: Source, lines_before: Callable[[], int]) -> Iterator[None]:
        try:
            yield
        except LineError as error:
            number = self.first_number + lines_before() + error.line
            raise MalformedFileError(f"{source.url}, {self.unit} {number:,}: {error.problem}") from None

    def blocks(self, sources: tuple[Source, ...], scans: Iterable[Scan]) -> Iterator[Found]:
        line, urls = self.first_number, [source.url for source in sources]
        for parsed in (parsed for scan in scans for parsed in scan.parsed):
            gaps = Stored(parsed.line_of_row) if parsed.line_of_row else None
            first, files = line + parsed.first_line, parsed.files or ((0, parsed.num_rows),)
            origin: Ref = Positions(urls[0], self.unit, first, parsed.num_rows, gaps)
            if parsed.files:
                origin = Places([(urls[at], count) for at, count in files], self.unit, first, gaps)
            yield parsed.found(origin)._replace(
                files=tuple((sources[at], count) for at, count in files),
                skipped=parsed.skipped and SkippedRecords(parsed.skipped, urls, self.unit, line),
                notes=tuple(f"{urls[at]}: {note}" for at, note in parsed.notes),
            )
            line += 0 if parsed.files else parsed.num_lines


def fetch(sources: Sequence[Source]) -> list[bytes]:
    runs = groupby(sources, lambda source: source.storage)
    return [content for storage, run in runs for content in storage.fetch([source.file for source in run])]
