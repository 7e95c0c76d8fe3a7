"""What a file format has to offer, and the records in which it tells what it found."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar, NamedTuple, Protocol

import pyarrow as pa
from msgspec import Struct

from oncemap.blocks import Block
from oncemap.cache.storage import FileVersion, Storage, public_url
from oncemap.cache.store import Cache
from oncemap.refs import Object, Ref, Stored
from oncemap.values.narrow import Extent
from oncemap.values.types import unpack_schema


class MalformedFileError(ValueError):
    """A file is not what its format requires. The message names the place."""


class Source(NamedTuple):
    storage: Storage
    file: FileVersion
    path: str = ""  # below the folder that it was listed in
    is_seekable: bool = True

    @property
    def url(self) -> str:
        """To show."""
        return public_url(self.file.url)


class Portion(NamedTuple):
    """What one worker scans: bytes `start` to `stop` of a file, or a group of small files."""

    sources: tuple[Source, ...]
    start: int
    stop: int
    begin: int | None = None  # of its first record, once the portion before it has told

    @property
    def weight(self) -> int:
        return self.stop - self.start + 1

    @property
    def nbytes(self) -> int:
        return 4 * (self.stop - self.start)  # the text, its values, and Arrow's copies


class Reading(Struct, frozen=True, array_like=True):
    """What a column's values could be read as, where that is settled only once all blocks are known."""

    fits: int  # flags that hold for every value
    seen: int = 0  # flags that hold for some
    odd: tuple[int, str] | None = None  # a row whose value keeps the others from being numbers

    def __and__(self, other: "Reading") -> "Reading":
        return Reading(self.fits & other.fits, self.seen | other.seen)


class Parsed(Struct, frozen=True, array_like=True):
    """One block of a file, or of a group of them, in the cache."""

    num_rows: int
    num_lines: int
    columns: dict[str, tuple[Object, Extent]]
    line_of_row: Object | None  # unless each file's rows are on one line each, from `first_line` on
    first_line: int = 0
    files: tuple[tuple[int, int], ...] = ()  # in a group: each one's position there, and its rows
    skipped: Object | None = None
    readings: dict[str, Reading] = {}
    packed_schema: bytes = b""  # where the file has features
    notes: tuple[tuple[int, str], ...] = ()  # warnings, each with a file's position

    def objects(self) -> Iterator[Object]:
        yield from (stored for stored, _ in self.columns.values() if stored.data is None)
        yield from filter(None, (self.line_of_row, self.skipped))

    def found(self, origin: Ref) -> "Found":
        columns = {name: Stored(stored) for name, (stored, _) in self.columns.items()}
        fields = [(name, ref.object.type) for name, ref in columns.items()]
        return Found(
            unpack_schema(self.packed_schema) if self.packed_schema else pa.schema(fields),
            Block(self.num_rows, columns, origin),
            frozenset(name for name, (_, extent) in self.columns.items() if extent.has_huge_integers),
            self.readings,
        )


class RowGroups(Struct, frozen=True, array_like=True):
    """One block of a file that is read in place."""

    first: int
    stop: int
    num_rows: int
    column_bytes: list[int]


class Scan(Struct, frozen=True, omit_defaults=True):
    """What was found in a portion. It does not name the file, so it fits a copy too."""

    parsed: tuple[Parsed, ...] = ()
    packed_schema: bytes = b""
    row_groups: tuple[RowGroups, ...] = ()
    span: tuple[int, int] | None = None  # the bytes of its records, where their beginning may be a guess

    @property
    def num_blocks(self) -> int:
        return len(self.parsed) + len(self.row_groups)

    def objects(self) -> Iterator[Object]:
        return (stored for block in self.parsed for stored in block.objects())


class Found(NamedTuple):
    """A block with the types that it has by itself."""

    schema: pa.Schema
    block: Block | None  # None for a file that has columns and no rows
    has_huge_integers: frozenset[str] = frozenset()
    readings: Mapping[str, Reading] = {}
    files: tuple[tuple[Source, int], ...] = ()  # each with its rows
    skipped: Any = None  # gives the records that were set aside
    notes: tuple[str, ...] = ()


class Conversion(Protocol):
    """Picklable, and its repr tells what it does."""

    def __call__(self, array: pa.Array) -> pa.Array: ...

    @property
    def kind(self) -> pa.DataType: ...


class FileFormat:
    """Subclasses are frozen dataclasses, whose fields are the options that users pass to `load_dataset`."""

    name: ClassVar[str]
    extensions: ClassVar[tuple[str, ...]]
    url_column: ClassVar[str | None] = None  # in which each row has its file's name
    has_one_row_a_file: ClassVar[bool] = False
    releases_gil: ClassVar[bool] = False  # for most of a scan
    settles_types: ClassVar[bool] = False  # from the values of all files

    @property
    def key(self) -> str:
        changed = {name: _in_order(value) for name, value in vars(self).items() if value != getattr(type(self), name)}
        return f"{self.name}{changed or ''}"

    def portions(self, source: Source) -> list[Portion]:
        return [Portion((source,), 0, source.file.size)]

    def scan(self, portion: Portion, cache: Cache) -> tuple[Scan, bool]:
        """On a worker. Also says whether the scan of equal bytes was reused."""
        raise NotImplementedError

    def blocks(self, sources: tuple[Source, ...], scans: Iterable[Scan]) -> Iterator[Found]:
        """On the driver, from the scans of a file's portions or of a group."""
        raise NotImplementedError

    def conversion(self, name: str, reading: Reading, declared: pa.DataType | None) -> Conversion | None:
        """From a column as it is stored to its type in the dataset."""
        return None

    def doubt(self, name: str, reading: Reading, declared: pa.DataType | None) -> bool:
        """Whether the user may not expect a column without a conversion to stay as it is."""
        return False


def _in_order(option: object) -> object:
    """A set's own order differs between processes."""
    if type(option) is dict:
        return {name: _in_order(value) for name, value in option.items()}
    return sorted(option, key=repr) if isinstance(option, set | frozenset) else option


def is_intact(scan: Scan | None, cache: Cache) -> bool:
    return scan is not None and cache.has_objects([stored.digest for stored in scan.objects()])
