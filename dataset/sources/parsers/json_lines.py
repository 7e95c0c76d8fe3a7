"""JSON Lines, and the choice between that and a JSON document. Each value stays as it was written."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import msgspec

from oncemap.sources.chunks import RUN_BYTES, Chunk, LineError, in_chunks
from oncemap.sources.format import Source
from oncemap.sources.lines import Layout, LineParser, count_lines, not_utf8
from oncemap.sources.parsers.json_document import Document
from oncemap.sources.streams import extension_of, without_mark

_decoder = msgspec.json.Decoder(dict)
_FIRST_LINE = re.compile(rb"(?:\xef\xbb\xbf)?\s*([^\r\n]*)")
_OBJECT_FOLLOWS = re.compile(rb"\s*\{")
_LINES = Layout(None)


@dataclass(frozen=True, kw_only=True)
class Json(LineParser[None]):
    field: str | None = None

    name = "json"
    extensions = (".jsonl", ".json", ".ndjson")

    def layout(self, head: bytes, is_whole: bool, source: Source) -> Layout[None] | None:
        first = _FIRST_LINE.match(head)
        assert first is not None
        line = first[1].rstrip()
        # An array that objects follow is a bad first line, and no document.
        is_array = line.startswith(b"[") and not (line.endswith(b"]") and _OBJECT_FOLLOWS.match(head, first.end()))
        if self.field is not None or is_array or line == b"{":
            return None
        # In a file that is named for lines, such a line is more likely a cut one.
        goes_on = line.startswith(b"{") and line.endswith((b",", b"[", b"{", b":"))
        return None if goes_on and self.told_by_name(source) else _LINES

    def told_by_name(self, source: Source) -> list[str]:
        return ["may be a document"] * (extension_of(source.file.url) == ".json")

    def document(self, stream: Any) -> Iterator[Chunk]:
        return in_chunks(Document(stream).records(self.field), self.skips)

    def parse(self, text: bytes, syntax: None) -> Chunk:
        chunk, start = Chunk(self.skips), 0
        while start < len(text):
            stop = text.find(b"\n", start + RUN_BYTES) + 1 or len(text)
            run = text[start:stop]
            numbers = range(chunk.num_lines, chunk.num_lines + count_lines(run) + (not run.endswith((b"\n", b"\r"))))
            rows = []
            with suppress(ValueError, RecursionError):
                rows = _decoder.decode_lines(run)
            if len(rows) == len(numbers):
                chunk.add_rows(rows, numbers)
            else:
                found = dict(_rows_one_by_one(run.splitlines(), numbers, chunk))
                chunk.add_rows(list(found.values()), list(found))
            start, chunk.num_lines = stop, numbers.stop
        return chunk


def _rows_one_by_one(run: list[bytes], numbers: range, chunk: Chunk) -> Iterator[tuple[int, dict[str, Any]]]:
    for number, line in zip(numbers, run, strict=True):
        # A mark can begin any line, where files were joined with `cat`.
        if content := without_mark(line).strip():
            try:
                yield number, _parse_leniently(content, number)
            except LineError as error:
                chunk.reject(error)


def _parse_leniently(line: bytes, number: int) -> dict[str, Any]:
    """Python's own parser also takes what its writer gives: NaN, Infinity and half a surrogate pair."""
    try:
        return _decoder.decode(line)
    except (ValueError, RecursionError):
        pass
    try:
        row = json.loads(line.decode())
    except UnicodeDecodeError as error:
        raise not_utf8(number, error, line) from None
    except json.JSONDecodeError as error:
        problem = f"{error.msg.removesuffix(' at')} at column {error.colno} of {line[:40].decode(errors='replace')!r}"
        raise LineError(number, f"not a whole JSON object ({problem}). Each line must hold one.", line) from None
    except (RecursionError, ValueError) as error:
        raise LineError(number, f"a value is too deep or too long ({error}).", line) from None
    if not isinstance(row, dict):
        shown = line[:40].decode(errors="replace")
        raise LineError(number, f"each line must hold a JSON object, but this is {shown}.", line)
    return row
