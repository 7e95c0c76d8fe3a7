"""Parsed rows in memory, with the lines that they are from, and how they become a block in the cache."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import reduce
from operator import and_
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from oncemap.cache.store import Cache
from oncemap.combine import common_schema
from oncemap.reader import store
from oncemap.refs import Indices
from oncemap.sources.format import Parsed, Reading
from oncemap.sources.memory import rows_to_columns
from oncemap.sources.storing import join_runs, store_columns
from oncemap.values.buffers import from_numpy
from oncemap.values.encode import to_array
from oncemap.values.packing import UnstorableError

BLOCK_BYTES = 16 << 20
# Python values of this much text fit the processor's cache, and keep the garbage collector's rounds short.
RUN_BYTES = 256 << 10
_SHOWN_BYTES = 500

Run = tuple[int, dict[str, pa.Array]]


class LineError(Exception):
    """A problem at a line or record, counted from 0."""

    def __init__(self, line: int, problem: str, text: bytes = b"") -> None:
        self.line, self.problem, self.text = line, problem, text[:_SHOWN_BYTES].decode(errors="backslashreplace")


@dataclass
class Chunk:
    skips: bool  # what is malformed
    runs: list[Run] = field(default_factory=list)
    lines: list[Indices] = field(default_factory=list)  # of each run's rows
    num_lines: int = 0  # 0 where lines are counted from the start of the file
    skipped: list[LineError] = field(default_factory=list)
    schema: pa.Schema | None = None
    notes: list[str] = field(default_factory=list)
    flags: int = 0  # of a Reading, that hold for all its columns

    def reject(self, error: LineError) -> None:
        if not self.skips:
            raise error
        self.skipped.append(error)

    def add(self, columns: dict[str, pa.Array], lines: Sequence[int] | Indices) -> None:
        self.runs.append((len(lines), columns))
        self.lines.append(np.arange(lines.start, lines.stop) if isinstance(lines, range) else np.array(lines, np.int64))

    def add_rows(self, rows: list[dict[str, Any]], lines: Sequence[int]) -> None:
        try:
            self.add({name: to_array(values) for name, values in rows_to_columns(rows).items()}, lines)
        except UnstorableError as error:
            if len(rows) == 1:
                return self.reject(LineError(lines[0], f"{error}."))
            half = len(rows) // 2
            self.add_rows(rows[:half], lines[:half])
            self.add_rows(rows[half:], lines[half:])


class Record(NamedTuple):
    line: int
    row: dict[str, Any]
    nbytes: int


def in_chunks(records: Iterable[Record | LineError], skips: bool) -> Iterator[Chunk]:
    """An error that is yielded concerns one record. One that is raised ends the file."""
    chunk, run, run_bytes, chunk_bytes = Chunk(skips), list[Record](), 0, 0

    def end_run() -> None:
        chunk.add_rows([record.row for record in run], [record.line for record in run])
        run.clear()

    try:
        for record in records:
            if isinstance(record, LineError):
                chunk.reject(record)
                continue
            run.append(record)
            run_bytes += record.nbytes
            if run_bytes >= RUN_BYTES:
                end_run()
                chunk_bytes, run_bytes = chunk_bytes + run_bytes, 0
            if chunk_bytes >= BLOCK_BYTES:
                yield chunk
                chunk, chunk_bytes = Chunk(skips), 0
    except LineError as error:
        error.problem += " The rest of the file was not read." * skips
        chunk.reject(error)
    end_run()
    yield chunk


class Placed(NamedTuple):
    """A chunk within a group. It may be the text of several files, joined."""

    chunk: Chunk
    files: Sequence[int] = (0,)  # their positions in the group
    starts: Sequence[int] = (0,)  # each one's first line in the chunk
    bases: Sequence[int] = (0,)  # which line of its file that is

    def locate(self, lines: Any) -> tuple[Any, Any]:
        """For lines of the chunk, their positions among `files`, and their lines there."""
        at = np.searchsorted(self.starts, lines, "right") - 1
        return at, lines + (np.array(self.bases) - self.starts)[at]


def store_chunks(
    parts: Sequence[Placed], cache: Cache, read: Callable[[pa.Array], Reading] | None, is_group: bool
) -> Parsed:
    arrays = join_runs([run for part in parts for run in part.chunk.runs])
    files: list[tuple[int, int]] = []
    lines, skipped = [np.empty(0, np.int64)], []
    for part in parts:
        at, found = part.locate(np.concatenate([lines[0], *part.chunk.lines]))
        files += zip(part.files, np.bincount(at, minlength=len(part.files)).tolist(), strict=True)
        lines.append(found)
        for error in part.chunk.skipped:
            at, line = part.locate(error.line)
            skipped.append({"file": part.files[at], "line": int(line), "problem": error.problem, "text": error.text})
    line_of_row, counts = np.concatenate(lines), np.array([count for _, count in files])
    first_line = int(line_of_row[0]) if len(line_of_row) else 0
    in_file = np.arange(len(line_of_row)) - np.repeat(np.cumsum(counts) - counts, counts)
    has_gaps = not np.array_equal(line_of_row - first_line, in_file)
    schemas = [("a small file", part.chunk.schema) for part in parts if part.chunk.schema is not None]
    readings = {name: read(array) for name, array in arrays.items()} if read else {}
    flags = reduce(and_, (part.chunk.flags for part in parts))
    stored = store_columns(arrays, len(line_of_row), cache)
    return replace(
        stored,
        num_lines=sum(part.chunk.num_lines for part in parts),
        line_of_row=store(from_numpy(line_of_row), cache) if has_gaps else None,
        first_line=0 if has_gaps else first_line,
        files=tuple(files) * is_group,
        skipped=store(to_array(sorted(skipped, key=lambda row: (row["file"], row["line"]))), cache)
        if skipped
        else None,
        readings={name: replace(each, fits=each.fits | flags) for name, each in readings.items()},
        packed_schema=_with_features(schemas, arrays) if schemas else b"",
        notes=tuple((file, note) for part in parts for note in part.chunk.notes for file in part.files),
    )


def _with_features(schemas: list[tuple[str, pa.Schema]], arrays: dict[str, pa.Array]) -> bytes:
    fields = [
        field if field.type == arrays[field.name].type else pa.field(field.name, arrays[field.name].type)
        for field in common_schema(schemas)
    ]
    return bytes(pa.schema(fields).serialize().to_pybytes())
