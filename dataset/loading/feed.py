"""What a loader reads from: something that gives any rows of any epoch by position."""

from collections.abc import Generator, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

import pyarrow as pa

from oncemap.blocks import Block, BlockList
from oncemap.origin import Numbered
from oncemap.refs import Indices, InMemory
from oncemap.rows import Columns

if TYPE_CHECKING:
    from oncemap.loading.cached import Epoch

Parts = Generator[BlockList, None, None]


class Request(NamedTuple):
    epoch: int
    positions: Indices  # There is at least one.


class Located(NamedTuple):
    """Some of a request's positions, as positions in cached rows."""

    source: "Epoch"
    positions: Indices
    slots: Indices


class Feed(Protocol):
    @property
    def has_steps(self) -> bool:
        """Whether it runs functions, whose time and results cannot be known beforehand."""

    @property
    def has_one_length(self) -> bool:
        """Whether all its epochs are known to be equally long."""

    def length(self, epoch: int) -> int | None:
        """None if it is endless."""

    def sources(self, epoch: int) -> Sequence["Epoch"]: ...

    def arrangement(self) -> object:
        """How it draws on its sources, in plain values."""

    def locate(self, request: Request) -> Iterator[Located]: ...

    def stream(self, requests: Iterator[Request]) -> Parts:
        """One part of one block for each request, which is asked for some time ahead. Its origin is Numbered."""


def in_memory(columns: Columns, schema: pa.Schema, origin: Numbered) -> BlockList:
    refs = {name: InMemory(column) for name, column in columns.items()}
    return BlockList(schema, [Block(origin.num_rows, refs, origin)])
