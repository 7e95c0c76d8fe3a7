"""What a file format has to offer."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple, Protocol

import pyarrow as pa
from msgspec import Struct

from oncemap.blocks import Block
from oncemap.cache.storage import FileVersion, Storage
from oncemap.cache.store import Cache
from oncemap.refs import Object, Ref, Stored
from oncemap.values.narrow import Extent


class MalformedFileError(ValueError):
    """A file is not what its format requires. The message names the place."""


class Source(NamedTuple):
    storage: Storage
    file: FileVersion


class Portion(NamedTuple):
    """Bytes `start` to `stop` of a file: what one worker scans."""

    source: Source
    start: int
    stop: int

    @property
    def weight(self) -> int:
        return self.stop - self.start + 1

    @property
    def nbytes(self) -> int:
        return 4 * (self.stop - self.start)  # the text, its values, and Arrow's copies


class Parsed(Struct, frozen=True, array_like=True):
    """One block of a text file, in the cache."""

    num_rows: int
    num_lines: int
    columns: dict[str, tuple[Object, Extent]]
    line_of_row: Object | None  # unless each line is a row

    def objects(self) -> Iterator[Object]:
        yield from (stored for stored, _ in self.columns.values())
        if self.line_of_row is not None:
            yield self.line_of_row

    def found(self, origin: Ref) -> "Found":
        columns = {name: Stored(stored) for name, (stored, _) in self.columns.items()}
        return Found(
            pa.schema([(name, ref.object.type) for name, ref in columns.items()]),
            Block(self.num_rows, columns, origin),
            frozenset(name for name, (_, extent) in self.columns.items() if extent.has_huge_integers),
        )


class RowGroups(Struct, frozen=True, array_like=True):
    """One block of a Parquet file, in place."""

    first: int
    stop: int
    num_rows: int
    column_bytes: list[int]


class Scan(Struct, frozen=True, omit_defaults=True):
    """What was found in a portion. It does not name the file, so it fits a copy too."""

    parsed: tuple[Parsed, ...] = ()
    packed_schema: bytes = b""
    row_groups: tuple[RowGroups, ...] = ()

    def objects(self) -> Iterator[Object]:
        return (stored for block in self.parsed for stored in block.objects())


class Found(NamedTuple):
    """A block with the types that it has by itself."""

    schema: pa.Schema
    block: Block | None  # None for a file that has columns and no rows
    has_huge_integers: frozenset[str] = frozenset()


class Format(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def extensions(self) -> tuple[str, ...]: ...

    @property
    def unit(self) -> str:
        """What the weight of a portion counts."""

    def portions(self, source: Source) -> list[Portion]: ...

    def scan(self, portion: Portion, cache: Cache) -> tuple[Scan, bool]:
        """On a worker. Also says whether the scan of equal bytes was reused."""

    def blocks(self, source: Source, scans: Iterable[Scan]) -> Iterator[Found]:
        """On the driver, from the scans of the file's portions."""


def is_intact(scan: Scan | None, cache: Cache) -> bool:
    return scan is not None and all(cache.has_object(stored.digest) for stored in scan.objects())
