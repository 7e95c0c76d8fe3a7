"""What text formats share: blocks of whole records, by byte range in a large plain file and else in one pass."""

import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import numpy as np
from msgspec.structs import replace

from oncemap.cache.digest import digest_bytes, key_of
from oncemap.cache.storage.ranges import RangedFile
from oncemap.cache.store import Cache
from oncemap.sources import chunks, streams
from oncemap.sources.chunks import Chunk, LineError, Placed
from oncemap.sources.format import MalformedFileError, Portion, Scan, Source
from oncemap.sources.parsing import Parser

Syntax = TypeVar("Syntax")

_HEAD_LINES = 8
_MAX_HEAD_BYTES = 8 << 20
_NO_SPAN = (-1, -1)


class Layout(NamedTuple, Generic[Syntax]):
    """What the beginning of a file tells."""

    syntax: Syntax  # all that parsing its records takes
    start: int = 0  # the bytes before the first record
    lines: int = 0
    note: str = ""


@dataclass(frozen=True, kw_only=True)
class LineParser(Parser, Generic[Syntax]):
    encoding: str | None = None
    encoding_errors: str | None = None

    has_long_records: ClassVar[bool] = False  # Whether a record can span lines.

    def layout(self, head: bytes, is_whole: bool, source: Source) -> Layout[Syntax] | None:
        """None if the file has to be read as a document."""
        raise NotImplementedError

    def parse(self, text: bytes, syntax: Syntax) -> Chunk:
        raise NotImplementedError

    def document(self, stream: Any) -> Iterator[Chunk]:
        raise NotImplementedError

    def rest_of_record(self, text: bytes, stream: Any, syntax: Syntax) -> bytes:
        """Reads the further lines that belong with `text`, which is whole lines."""
        return b""

    def guess_begin(self, text: bytes, syntax: Syntax) -> int:
        """Where in these lines `rest_of_record` stopped for the range before."""
        return 0

    def is_joinable(self, text: bytes, syntax: Syntax) -> bool:
        """Whether another file's records may follow these directly."""
        return True

    def portions(self, source: Source) -> list[Portion]:
        size, step = source.file.size, chunks.BLOCK_BYTES
        if self.codec(source) or not source.is_seekable:
            return super().portions(source)
        return [Portion((source,), start, min(start + step, size)) for start in range(0, size, step)]

    def chunks(self, stream: Any, source: Source) -> Iterator[Chunk]:
        head, is_whole = _read_head(stream)
        if encoding := self._recoding(head):
            errors = self.encoding_errors or "strict"
            stream = streams.stream_of(streams.as_utf8(streams.with_head(head, stream), encoding, errors, source.url))
            head, is_whole = _read_head(stream)
        layout = self.layout(head, is_whole, source)
        stream = streams.with_head(head[layout.start if layout else 0 :], stream)
        if layout is None:
            yield from self.document(stream)
            return
        if layout.lines or layout.note:
            yield self._heading(layout)
        while text := _to_end_of_line(stream.read(chunks.BLOCK_BYTES), stream, source):
            yield self.parse(text + self.rest_of_record(text, stream, layout.syntax), layout.syntax)

    def _heading(self, layout: Layout[Syntax]) -> Chunk:
        """No rows, but the columns."""
        chunk = self.parse(b"", layout.syntax)
        chunk.num_lines, chunk.notes = layout.lines, [layout.note] * bool(layout.note)
        return chunk

    def _recoding(self, head: bytes) -> str | None:
        is_lenient = self.encoding_errors not in (None, "strict")
        return streams.foreign_encoding(head, self.encoding) or ("utf-8" if is_lenient else None)

    def small_files(self, sources: Sequence[Source], contents: Sequence[bytes]) -> Iterator[Placed]:
        """Files of one syntax are parsed as one text, which spares most of the cost of each."""

        def joinable_layout(source: Source, content: bytes) -> Layout[Syntax] | None:
            if self.codec(source) or self._recoding(content) or content.endswith(b"\r"):
                return None
            with self.naming(source, int):
                layout = self.layout(content, True, source)
            return layout if layout and not layout.note and self.is_joinable(content, layout.syntax) else None

        layouts = list(map(joinable_layout, sources, contents))
        for shared, run in groupby(range(len(sources)), lambda at: (each := layouts[at]) and (each.syntax,)):
            files = list(run)
            if shared:
                found = [(contents[at], layout) for at in files if (layout := layouts[at])]
                texts = [_terminated(content[layout.start :]) for content, layout in found]
                try:
                    chunk = self.parse(b"".join(texts), shared[0])
                except LineError:
                    pass  # It is raised again below, with the name of its file.
                else:
                    starts = [0, *accumulate(map(count_lines, texts[:-1]))]
                    yield Placed(chunk, files, starts, [layout.lines for _, layout in found])
                    continue
            for at in files:
                yield from self.small_file(at, sources[at], contents[at])

    def scan(self, portion: Portion, cache: Cache) -> tuple[Scan, bool]:
        source, start, stop = portion.sources[0], portion.start, portion.stop
        if len(portion.sources) > 1 or stop - start == source.file.size:
            return super().scan(portion, cache)
        with source.storage.open(source.file) as file:
            if isinstance(file, RangedFile):
                file.prefetch([(0, streams.BUFFER_BYTES), (max(start - 1, 0), stop + 2 * streams.BUFFER_BYTES)])
            head, is_whole = _read_head(file)
            with self.naming(source, int):
                layout = None if self._recoding(head) else self.layout(head, is_whole, source)
            if layout is not None:
                return self._scan_range(io.BufferedReader(file, streams.BUFFER_BYTES), portion, layout, cache)
        # It turns out that the file cannot be split.
        return (Scan(), True) if start else super().scan(Portion((source,), 0, source.file.size), cache)

    def _scan_range(self, file: Any, portion: Portion, layout: Layout[Syntax], cache: Cache) -> tuple[Scan, bool]:
        source, syntax = portion.sources[0], layout.syntax
        known = layout.start if portion.start <= layout.start else portion.begin
        text, begin = _lines_from(file, portion, known)
        is_guess = known is None and self.has_long_records
        if is_guess:
            skipped = self.guess_begin(text, syntax)
            text, begin = text[skipped:], begin + skipped
        try:
            with self.naming(source, lambda: 0 if is_guess else _lines_before(file, begin)):
                text += self.rest_of_record(text, file, syntax) if text else b""
                digest = digest_bytes(text) if syntax is None else key_of(digest_bytes(text), repr(syntax))
                scan, is_reused = self.once(
                    digest, cache, lambda: [self.stored([Placed(self.parse(text, syntax))], cache)]
                )
        except MalformedFileError:
            if not is_guess:
                raise
            return Scan(span=_NO_SPAN), False
        if not portion.start and (layout.lines or layout.note):
            scan = Scan((self.stored([Placed(self._heading(layout))], cache), *scan.parsed))
        return replace(scan, span=(begin, begin + len(text)) if self.has_long_records else None), is_reused


def _read_head(stream: Any) -> tuple[bytes, bool]:
    """Enough to see a header in, and whether that is the whole file."""
    head, wanted = stream.read(streams.BUFFER_BYTES), streams.BUFFER_BYTES
    if len(head) == wanted and count_lines(head) < _HEAD_LINES:
        head, wanted = head + stream.read(_MAX_HEAD_BYTES - wanted), _MAX_HEAD_BYTES
    return head, len(head) < wanted


def _lines_from(file: Any, portion: Portion, begin: int | None) -> tuple[bytes, int]:
    """The lines that begin within a portion, and where in the file the first does. It stops at their end."""
    if begin is None:
        # The byte before the portion tells whether a line begins right at its start.
        file.seek(portion.start - 1)
        begin = portion.start - 1 + len(file.readline(portion.stop - portion.start + 1))
    if begin >= portion.stop:
        return b"", begin
    file.seek(portion.stop - 1)
    end = portion.stop - 1 + len(_to_end_of_line(file.read(1), file, portion.sources[0]))
    # Past the buffer, which would copy it once more.
    position = file.raw.tell()
    file.raw.seek(begin)
    text = file.raw.read(end - begin) or b""
    file.raw.seek(position)
    return text, begin


def _to_end_of_line(text: bytes, stream: Any, source: Source) -> bytes:
    if not text or text.endswith(b"\n"):
        return text
    rest: bytes = stream.readline(streams.MAX_RECORD_BYTES)
    if len(rest) == streams.MAX_RECORD_BYTES:
        raise MalformedFileError(streams.past_the_limit(f"A line of {source.url}"))
    return text + rest


def _lines_before(file: Any, position: int) -> int:
    file.seek(0)
    count = 0
    while file.tell() < position:
        text = file.read(min(chunks.BLOCK_BYTES, position - file.tell()))
        count += count_lines(text) - (text.endswith(b"\r") and file.peek(1).startswith(b"\n"))
    return count


def _terminated(text: bytes) -> bytes:
    return text if not text or text.endswith(b"\n") else text + b"\n"


def matches(text: bytes, character: str) -> Iterator[tuple[int, Any]]:
    """Which bytes are that one, for stretches that fit the processor's cache; each with where it starts."""
    data, step = np.frombuffer(text, np.uint8), chunks.RUN_BYTES
    return ((start, data[start : start + step] == ord(character)) for start in range(0, len(data), step))


def count_lines(text: bytes) -> int:
    """The line ends, of any system."""
    # NumPy is three times as fast, once it has got going.
    count = (
        text.count(b"\n")
        if len(text) < streams.BUFFER_BYTES
        else sum(int(np.count_nonzero(flags)) for _, flags in matches(text, "\n"))
    )
    return count + (text.count(b"\r") - text.count(b"\r\n") if b"\r" in text else 0)


def not_utf8(line: int, error: UnicodeDecodeError, text: bytes) -> LineError:
    hint = 'Save the file as UTF-8, or pass its encoding, such as encoding="cp1252".'
    return LineError(line, f"the text is not UTF-8 ({error.reason}). {hint}", text)
