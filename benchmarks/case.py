"""What a benchmark case is."""

import hashlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa


class Place(NamedTuple):
    files: list[str]  # the input
    scratch: Path  # empty, or as the case's earlier run left it
    cache: str  # oncemap's


# It is timed, and returns a function that is not, which gives a digest of the result.
Run = Callable[[], Callable[[], str]]
# It imports, starts Ray and loads models, none of which is timed.
Contender = Callable[[Place], Run]


@dataclass(frozen=True)
class Case:
    name: str
    input: str
    goal: float  # times the best peer
    contenders: Mapping[str, Contender] = field(repr=False)  # "library" or "library: its settings"
    # Before the timed process, another runs on this share of the files and leaves its cache.
    earlier: slice | None = None
    judged_by_process: bool = False
    in_bucket: bool = False  # The input is in MinIO, behind a proxy that adds 30 ms to each request.
    shares_cache: bool = False  # So is oncemap's cache.


def digest_of(table: pa.Table, columns: Iterable[str], ordered_by: str | None = "id") -> str:
    """Of the values, whatever their Arrow types. Some peers do not keep the order of rows."""
    table = table.select(list(dict.fromkeys([*columns, *filter(None, [ordered_by])])))
    table = table.sort_by(ordered_by) if ordered_by else table
    return digest_values(column.to_pylist() for column in table.columns)


def digest_values(columns: Iterable[Any]) -> str:
    hasher = hashlib.sha256()
    for values in columns:
        hasher.update(repr(values).encode())
    return hasher.hexdigest()[:12]
