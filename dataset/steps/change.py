"""What a transform did to some rows: in memory as a Change, and in the cache as an Edit."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa
from msgspec import Struct

from oncemap.cache.store import Cache
from oncemap.reader import store
from oncemap.refs import Object
from oncemap.values.buffers import from_numpy
from oncemap.values.convert import join
from oncemap.values.narrow import Extent, narrow_by_name


class NewColumn(NamedTuple):
    values: pa.Array
    is_returned: bool  # in a new mapping, which saves it from remove_columns
    fate: Literal["written", "same", "dropped"] = "written"
    present: list[bool] | None = None  # which rows have a value, unless all do


@dataclass
class Change:
    rows_in: int
    rows_out: int
    columns: dict[str, NewColumn] = field(default_factory=dict)
    mask: bytes | None = None  # of a filter: 1 for each row that stays, else 0
    is_update: bool = True  # False if the function returned None
    is_table: bool = False  # The columns replace the input's.
    is_resized: bool = False
    lengths: Sequence[int] | None = None  # the rows that each row became, where it is resized and that is known

    def rows_from(self, count: int) -> int | None:
        """How many rows its first `count` became."""
        if count == self.rows_in or self.mask is not None:
            return self.rows_out if self.mask is None else self.mask.count(1, 0, count)
        return count if not self.is_resized else None if self.lengths is None else sum(self.lengths[:count])

    @property
    def nbytes(self) -> int:
        return sum(new.values.get_total_buffer_size() for new in self.columns.values() if new.fate == "written")


class Written(Struct, frozen=True, array_like=True):
    values: Object
    extent: Extent
    present: Object | None


class Edit(Struct, frozen=True, tag=0, omit_defaults=True):
    """It names only what the step made, so it fits any block whose columns that were read are the same."""

    rows_in: int
    rows_out: int
    written: dict[str, Written] = {}
    returned: tuple[str, ...] = ()
    dropped: tuple[str, ...] = ()
    mask: Object | None = None  # only where a filter keeps some rows and not all
    is_update: bool = True
    is_table: bool = False
    is_resized: bool = False
    seams: tuple[tuple[int, int], ...] = ()  # each inside its input, and where in its output, if that is known

    def objects(self) -> Iterator[Object]:
        for column in self.written.values():
            yield from filter(None, (column.values, column.present))
        if self.mask is not None:
            yield self.mask


def to_edit(changes: Sequence[Change], cache: Cache | None, seams: Sequence[int] = ()) -> Edit:
    """Joins the changes to neighbouring rows, and stores their new values."""
    rows_in, rows_out = sum(change.rows_in for change in changes), sum(change.rows_out for change in changes)
    mask = None
    if changes[0].mask is not None and 0 < rows_out < rows_in:
        mask = _store_flags([change.mask or b"" for change in changes], cache)
    written, returned, dropped = {}, [], []
    for name in dict.fromkeys(name for change in changes for name in change.columns):
        parts = [change.columns.get(name) for change in changes]
        fates = {part and part.fate for part in parts}
        if any(part and part.is_returned for part in parts):
            returned.append(name)
        if fates == {"dropped"}:
            dropped.append(name)
        elif fates != {"same"}:
            written[name] = _store_column(name, changes, cache)
    return Edit(
        rows_in,
        rows_out,
        written,
        tuple(returned),
        tuple(dropped),
        mask,
        is_update=any(change.is_update for change in changes),
        is_table=any(change.is_table for change in changes),
        is_resized=any(change.is_resized for change in changes),
        seams=_moved(seams, changes),
    )


def _moved(seams: Sequence[int], changes: Sequence[Change]) -> tuple[tuple[int, int], ...]:
    moved: list[int] = []
    rows_in = rows_out = 0
    for change in changes:
        for seam in seams[len(moved) : bisect_right(seams, rows_in + change.rows_in)]:
            if (rows := change.rows_from(seam - rows_in)) is None:
                return ()
            moved.append(rows_out + rows)
        rows_in, rows_out = rows_in + change.rows_in, rows_out + change.rows_out
    return tuple(zip(seams, moved, strict=True))


def _store_column(name: str, changes: Sequence[Change], cache: Cache | None) -> Written:
    parts = [
        change.columns.get(name) or NewColumn(pa.nulls(change.rows_out), False, present=[False] * change.rows_out)
        for change in changes
    ]
    # Unchanged values keep their type, as they would in a piece of their own.
    values = join([part.values if part.fate == "same" else narrow_by_name(name, part.values) for part in parts])
    present = None
    if any(part.present for part in parts):
        present = _store_flags([part.present or [True] * len(part.values) for part in parts], cache)
    return Written(store(values, cache), Extent.of(values), present)


def _store_flags(runs: Sequence[bytes | list[bool]], cache: Cache | None) -> Object:
    return store(from_numpy(np.frombuffer(b"".join(map(bytes, runs)), bool)), cache)


def unstorable(name: str, error: Exception) -> TypeError:
    return TypeError(f"Cannot store the column {name!r}: {error}.")
