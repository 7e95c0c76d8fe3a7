"""CSV and TSV. Arrow parses what is plainly regular, and Python's strict reader the rest."""

import csv
import io
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa

from oncemap.sources import streams
from oncemap.sources.chunks import Chunk, LineError
from oncemap.sources.format import Conversion, Reading, Source
from oncemap.sources.lines import Layout, LineParser, count_lines, not_utf8
from oncemap.sources.parsers import cells, quoting
from oncemap.sources.parsers.dialect import SEPARATORS, Dialect, find_layout
from oncemap.values.buffers import as_array, from_numpy, text_array, to_numpy, with_validity
from oncemap.values.types import is_text

_RUN_ROWS = 4096
# A flag of a Reading, beside those in `cells`: the separator is no comma, so numbers may have one.
_NO_COMMA_SEPARATOR = 16


@dataclass(frozen=True, kw_only=True)
class Csv(LineParser[Dialect]):
    """The options have the names that they have in `datasets` and pandas."""

    sep: str | None = None
    delimiter: str | None = None
    header: int | str | None = "infer"
    names: Sequence[str] | None = None
    column_names: Sequence[str] | None = None
    usecols: Sequence[str | int] | None = None
    skiprows: int | None = None
    quotechar: str = '"'
    quoting: int = csv.QUOTE_MINIMAL
    escapechar: str | None = None
    skipinitialspace: bool = False
    skip_blank_lines: bool = True
    pad_short_rows: bool = False
    na_values: Any = None
    keep_default_na: bool = True
    decimal: str | None = None
    thousands: str | None = None
    dtype: Any = None

    name = "csv"
    extensions = (".csv", ".tsv", ".tab")
    releases_gil = True
    has_long_records = settles_types = True

    def __post_init__(self) -> None:
        super().__post_init__()
        for option in ("sep", "delimiter", "quotechar", "escapechar"):
            if (value := getattr(self, option)) is not None and not (len(value) == 1 and value.isascii()):
                raise ValueError(f"{option} must be one ASCII character, got {value!r}.")
        if not (self.header in ("infer", None) or type(self.header) is int) or type(self.skiprows or 0) is not int:
            raise ValueError("header must be a line number or None, and skiprows a number of lines.")
        declared = self.dtype.values() if isinstance(self.dtype, Mapping) else [self.dtype or str]
        if any(kind not in (str, "str", "string", object, "object") for kind in declared):
            raise ValueError("dtype can only keep columns as str. For other types, pass features=.")

    def told_by_name(self, source: Source) -> list[str]:
        return [self._default_separator(source)]

    def _default_separator(self, source: Source) -> str:
        return "\t" if streams.extension_of(source.file.url) in (".tsv", ".tab") else ","

    def layout(self, head: bytes, is_whole: bool, source: Source) -> Layout[Dialect]:
        names = self.names or self.column_names
        has_header = self.header is not None and not (names and self.header == "infer")
        is_told = self.skiprows is not None or isinstance(self.header, int)
        skipped = (self.skiprows or 0) + (self.header if isinstance(self.header, int) else 0) if is_told else None
        quote = None if self.quoting == csv.QUOTE_NONE else self.quotechar
        given = Dialect(self.sep or self.delimiter or "", quote, self.escapechar, self.skipinitialspace)
        options = (given, self._default_separator(source), skipped, has_header)
        if has_header and not is_told and (line := _plain_header(head)):
            layout = _layout_of_line(line, True, *options)
        else:
            layout = find_layout(head, is_whole, *options)
        if not names or not layout.syntax.names:
            return layout
        if len(names) != len(layout.syntax.names):
            raise LineError(0, f"there are {len(layout.syntax.names)} columns, but {len(names)} names were given.")
        return layout._replace(syntax=layout.syntax._replace(names=tuple(names)))

    def is_joinable(self, text: bytes, syntax: Dialect) -> bool:
        return not quoting.ends_inside(text, syntax)

    def rest_of_record(self, text: bytes, stream: Any, syntax: Dialect) -> bytes:
        rest, is_open = bytearray(), quoting.ends_inside(text, syntax)
        while is_open and (line := stream.readline(streams.MAX_RECORD_BYTES)):
            rest += line
            if len(rest) >= streams.MAX_RECORD_BYTES:
                raise LineError(count_lines(text) - 1, streams.past_the_limit("a quote is open here, and its value"))
            is_open = quoting.ends_inside(line, syntax, begins_inside=True)
        return bytes(rest)

    def guess_begin(self, text: bytes, syntax: Dialect) -> int:
        return quoting.first_record(text, syntax)

    def parse(self, text: bytes, syntax: Dialect) -> Chunk:
        chunk = Chunk(self.skips, num_lines=count_lines(text) + (bool(text) and not text.endswith((b"\n", b"\r"))))
        if text and (parsed := _parse_regular(text, syntax, chunk.num_lines)):
            runs: Any = [parsed]
        else:
            runs = _parse_strictly(text, syntax, chunk, self.skip_blank_lines, self.pad_short_rows)
        names = _column_names(syntax.names)
        if unknown := [each for each in self.usecols or () if each not in (*names, *range(len(names)))]:
            raise LineError(-bool(text), f"usecols: there is no column {unknown[0]!r}. The columns are {names}.")
        for arrays, lines in runs:
            if self.skip_blank_lines and all(array.null_count for array in arrays) and arrays:
                has_values = np.logical_or.reduce([to_numpy(array.is_valid()) for array in arrays])
                if not has_values.all():
                    chunk.notes = [
                        "rows of separators without any value are left out. skip_blank_lines=False keeps them."
                    ]
                arrays, lines = [array.filter(from_numpy(has_values)) for array in arrays], lines[has_values]
            columns = {
                name: self._without_marks(name, array)
                for at, (name, array) in enumerate(zip(names, arrays, strict=True))
                # A separator at the end of each line makes no column.
                if (any(syntax.names[at:]) or array.null_count < len(array))
                and (self.usecols is None or name in self.usecols or at in self.usecols)
            }
            chunk.add(columns, lines)
        chunk.flags = _NO_COMMA_SEPARATOR * (syntax.separator != ",")
        return chunk

    def _without_marks(self, name: str, array: pa.Array) -> pa.Array:
        if array.null_count == len(array):
            return pa.nulls(len(array))
        given = self.na_values.get(name) if isinstance(self.na_values, Mapping) else self.na_values
        if given is None:
            return array
        import pyarrow.compute as pc

        marks = list(map(str, given if isinstance(given, list | tuple | set) else [given]))
        whole = [found[1] for mark in marks if (found := re.fullmatch(r"(-?\d+)(\.0*)?", mark))]
        marks += [number + "."[:places] + "0" * places for number in whole for places in range(7)]
        return pc.if_else(
            pc.is_in(pc.utf8_trim_whitespace(array), text_array(marks)), pa.nulls(len(array), array.type), array
        )

    @property
    def _spelling(self) -> cells.Spelling:
        return cells.Spelling(self.decimal or ".", self.thousands, self.keep_default_na)

    def reading(self, array: pa.Array) -> Reading:
        return cells.read_cells(array, self._spelling)

    def conversion(self, name: str, reading: Reading, declared: pa.DataType | None) -> Conversion | None:
        is_kept = name in self.dtype if isinstance(self.dtype, Mapping) else self.dtype is not None
        if is_kept or (declared is not None and not _is_inferred(declared)):
            return None
        may_have_commas = bool(reading.fits & _NO_COMMA_SEPARATOR) and not (self.decimal or self.thousands)
        if declared is not None and pa.types.is_floating(declared) and reading.fits & cells.FLOAT:
            return cells.Cells(pa.float64(), self._spelling)
        return cells.settle(reading, self._spelling, may_have_commas)

    def doubt(self, name: str, reading: Reading, declared: pa.DataType | None) -> bool:
        return declared is None and self.dtype is None and bool(reading.seen & cells.NUMBER)


@dataclass(frozen=True, kw_only=True)
class Tsv(Csv):
    name = "tsv"

    def _default_separator(self, source: Source) -> str:
        return "\t"


def _is_inferred(kind: pa.DataType) -> bool:
    """Other types are cast from the text itself, so that no digit is lost on the way."""
    return not (is_text(kind) or pa.types.is_decimal(kind) or kind == pa.uint64())


def _plain_header(head: bytes) -> bytes | None:
    """The first line, where there is no doubt that it is the header. Then many small files need one look."""
    first, second, *_ = [*head[:4096].split(b"\n", 2), b""]
    found = [each for each in SEPARATORS.encode() if each in first]
    if len(found) != 1 or len(first) + len(second) > 4000 or b'"' in first or b"\r" in first[:-1]:
        return None
    # A blank line may end a title of several lines.
    if b"\n\n" in head[:4096] or b"\n\r\n" in head[:4096]:
        return None
    names = first.split(bytes(found))
    is_plain = all(map(bytes.strip, names))
    return (
        first + b"\n" if is_plain and second.count(found[0]) == len(names) - 1 and second.strip(b" \r,;\t|") else None
    )


_layout_of_line = lru_cache(maxsize=64)(find_layout)


@lru_cache(maxsize=64)
def _column_names(written: tuple[str, ...]) -> list[str]:
    """Empty and repeated names become what they are in pandas."""
    names: dict[str, None] = {}
    for position, name in enumerate(written):
        unique, number = name or f"Unnamed: {position}", 0
        while unique in names or (number and unique in written):
            number += 1
            unique = f"{name}.{number}"
        names[unique] = None
    return list(names)


def _parse_regular(text: bytes, dialect: Dialect, num_lines: int) -> tuple[list[pa.Array], Any] | None:
    from pyarrow import csv as arrow_csv

    (quotes, is_regular), names = quoting.find_quotes(text, dialect), list(map(str, range(len(dialect.names))))
    # Arrow takes stray and open quotes without a word, and drops a leading byte-order mark.
    if len(names) < 2 or len(quotes) % 2 or text[0] == 0xEF or not is_regular[False]:
        return None
    try:
        table = arrow_csv.read_csv(
            pa.BufferReader(text),
            arrow_csv.ReadOptions(use_threads=False, block_size=len(text) + 1, column_names=names),
            arrow_csv.ParseOptions(
                delimiter=dialect.separator, quote_char=dialect.quote or False, newlines_in_values=True
            ),
            arrow_csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.string()), null_values=[""], strings_can_be_null=True
            ),
        )
    except pa.ArrowInvalid:
        return None
    lines = np.arange(num_lines)
    if len(table) != num_lines:
        starts = np.concatenate([[0], quoting.positions(text, "\n") + 1])[:num_lines]
        first_bytes = np.frombuffer(text, np.uint8).take(starts, mode="clip")
        lines = np.flatnonzero((np.searchsorted(quotes, starts) % 2 == 0) & ~np.isin(first_bytes, list(b"\r\n")))
    return ([as_array(column) for column in table.columns], lines) if len(lines) == len(table) else None


def _parse_strictly(
    text: bytes, dialect: Dialect, chunk: Chunk, skips_blank: bool, pads: bool
) -> Iterator[tuple[list[pa.Array], Any]]:
    width, rows, numbers = len(dialect.names), [], []
    lines = list(io.StringIO(text.decode(errors="surrogateescape"), newline=""))
    first = 0
    while first < len(lines):
        reader, offset = dialect.reader(map(lines.__getitem__, range(first, len(lines)))), first
        try:
            for row in reader:
                line, first = first, offset + reader.line_num
                row += [""] * (width - len(row)) * (pads and any(map(str.strip, row)))
                if len(row) == width and (width > 1 or lines[line].strip() or not skips_blank):
                    if problem := _encoding_problem(line, lines[line:first]):
                        chunk.reject(problem)
                        continue
                    rows.append(row)
                    numbers.append(line)
                elif width == 1 and not row and not skips_blank:
                    rows.append([""])
                    numbers.append(line)
                elif any(map(str.strip, row)):
                    chunk.reject(_bad_row(line, lines, _count_problem(len(row), dialect)))
                if len(rows) == _RUN_ROWS:
                    yield _as_arrays(rows, width), np.array(numbers, np.int64)
                    rows, numbers = [], []
        except csv.Error as error:
            is_cut = "end of data" in str(error)
            problem_text = "a quote is never closed" if is_cut else "a quoted value goes on after its closing quote"
            chunk.reject(_bad_row(first, lines, f"{problem_text}. If quotes are plain text here, pass quoting=3."))
            # What the quote swallowed may be good rows.
            first += 1
    yield _as_arrays(rows, width), np.array(numbers, np.int64)


def _count_problem(count: int, dialect: Dialect) -> str:
    width = len(dialect.names)
    cause = (
        f"A {dialect.separator!r} in a value needs quotes"
        if count > width
        else "The row may be cut, or need pad_short_rows=True"
    )
    return (
        f"there {'is 1 field' if count == 1 else f'are {count} fields'}, but the header {list(dialect.names[:8])} has "
        f"{width}. {cause}; if that is not the header, pass sep= or skiprows=."
    )


def _bad_row(line: int, lines: list[str], problem: str) -> LineError:
    return LineError(line, problem, lines[line].rstrip("\r\n").encode(errors="surrogateescape"))


def _encoding_problem(line: int, lines: list[str]) -> LineError | None:
    if not all(map(str.isascii, lines)):
        data = "".join(lines).encode(errors="surrogateescape")
        try:
            data.decode()
        except UnicodeDecodeError as error:
            return not_utf8(line, error, data)
    return None


def _as_arrays(rows: list[list[str]], width: int) -> list[pa.Array]:
    columns = zip(*rows, strict=True) if rows else [()] * width
    return [with_validity(text_array(column), np.fromiter(map(bool, column), bool, len(column))) for column in columns]
