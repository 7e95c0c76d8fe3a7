"""JSON Lines, parsed once into cache objects. Each value stays as it was written."""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from oncemap.cache.digest import digest_bytes, digest_stream, key_of
from oncemap.cache.storage import public_url
from oncemap.cache.store import Cache
from oncemap.origin import Positions
from oncemap.reader import store
from oncemap.refs import Stored
from oncemap.sources import lines
from oncemap.sources.format import Found, MalformedFileError, Parsed, Portion, Scan, Source, is_intact
from oncemap.sources.lines import LineError
from oncemap.sources.memory import rows_to_columns, store_block
from oncemap.values.buffers import from_numpy
from oncemap.values.encode import to_array
from oncemap.values.packing import UnstorableError

# Python values of this much text fit the processor's cache, and keep the garbage collector's rounds short.
_RUN_BYTES = 256 << 10
_decode = msgspec.json.Decoder(dict).decode


class JsonLines:
    name = "json"
    unit = "B"
    extensions = (".jsonl", ".json", ".ndjson")

    def portions(self, source: Source) -> list[Portion]:
        return lines.line_portions(source)

    def scan(self, portion: Portion, cache: Cache) -> tuple[Scan, bool]:
        source = portion.source
        texts: Iterable[bytes]
        if lines.compression_of(source.file.url):
            with source.storage.open(source.file) as file:
                digest, texts, start = digest_stream(file), lines.stream_lines(source), 0
        else:
            text, start = lines.read_lines(portion)
            digest, texts = digest_bytes(text), [text]
        key = key_of(self.name, digest)
        scan = cache.get_record("blocks", key, Scan)
        if scan is not None and is_intact(scan, cache):
            return scan, True
        scan = Scan(parsed=_parse_all(texts, source, lambda: lines.lines_before(source, start), cache))
        cache.put_record("blocks", key, scan)
        return scan, False

    def blocks(self, source: Source, scans: Iterable[Scan]) -> Iterator[Found]:
        url, line = public_url(source.file.url), 1
        for parsed in (parsed for scan in scans for parsed in scan.parsed):
            if parsed.num_rows:
                gaps = Stored(parsed.line_of_row) if parsed.line_of_row else None
                yield parsed.found(Positions(url, "line", line, parsed.num_rows, gaps))
            line += parsed.num_lines


def _parse_all(
    texts: Iterable[bytes], source: Source, lines_before: Callable[[], int], cache: Cache
) -> tuple[Parsed, ...]:
    blocks: list[Parsed] = []
    for text in texts:
        try:
            blocks.append(_parse_block(text, cache))
        except LineError as error:
            line = 1 + lines_before() + sum(block.num_lines for block in blocks) + error.line
            raise MalformedFileError(f"{public_url(source.file.url)}, line {line:,}: {error.problem}") from None
    return tuple(blocks)


def _parse_block(text: bytes, cache: Cache) -> Parsed:
    runs: list[tuple[int, dict[str, pa.Array]]] = []
    blank_lines: list[int] = []
    start = num_lines = 0
    while start < len(text):
        stop = text.find(b"\n", start + _RUN_BYTES) + 1 or len(text)
        run = text[start:stop].splitlines()
        rows, blank = _parse_lines(run, num_lines)
        runs.append((len(rows), _to_arrays(rows, run, num_lines)))
        blank_lines += blank
        start, num_lines = stop, num_lines + len(run)
    num_rows = num_lines - len(blank_lines)
    has_gaps = bool(blank_lines) and blank_lines[0] < num_rows
    line_of_row = store(from_numpy(np.delete(np.arange(num_lines), blank_lines)), cache) if has_gaps else None
    return Parsed(num_rows, num_lines, store_block(runs, cache).columns, line_of_row)


def _parse_lines(run: list[bytes], first_line: int) -> tuple[list[dict[str, Any]], list[int]]:
    """The rows, and the numbers of the blank lines."""
    with suppress(ValueError, RecursionError):
        return list(map(_decode, run)), []
    rows, blank = [], []
    for number, line in enumerate(run, first_line):
        # A mark can begin any line, where files were joined with `cat`.
        if content := lines.without_mark(line).strip():
            rows.append(_parse_leniently(content, number))
        else:
            blank.append(number)
    return rows, blank


def _parse_leniently(line: bytes, number: int) -> dict[str, Any]:
    """Python's own parser also takes what its writer gives: NaN, Infinity and half a surrogate pair."""
    with suppress(ValueError, RecursionError):
        return _decode(line)
    if line.startswith(b"["):
        raise LineError(number, "this is a JSON array, but each line must hold one JSON object.")
    try:
        row = json.loads(line.decode())
    except UnicodeDecodeError as error:
        raise LineError(number, f"the text is not UTF-8 ({error.reason}). Save the file as UTF-8.") from None
    except json.JSONDecodeError as error:
        problem = f"{error.msg} at column {error.colno}"
        raise LineError(number, f"not a whole JSON object ({problem}). Each line must hold one.") from None
    except (RecursionError, ValueError) as error:
        raise LineError(number, f"a value is too deep or too long ({error}).") from None
    if not isinstance(row, dict):
        raise LineError(number, f"each line must hold a JSON object, but this is {line[:40].decode(errors='replace')}.")
    return row


def _to_arrays(rows: list[dict[str, Any]], run: list[bytes], first_line: int) -> dict[str, pa.Array]:
    try:
        return {name: to_array(values) for name, values in rows_to_columns(rows).items()}
    except UnstorableError as error:
        if len(run) == 1:
            raise LineError(first_line, f"{error}.") from None
        for number, line in enumerate(run, first_line):
            _to_arrays(_parse_lines([line], number)[0], [line], number)
        raise
