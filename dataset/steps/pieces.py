"""What passes between a step's driver and its workers, and the records that they keep of it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import pyarrow as pa
from msgspec import Struct

from oncemap.blocks import BlockList
from oncemap.cache.digest import key_of
from oncemap.cache.inputs import Input
from oncemap.cache.store import Cache
from oncemap.origin import Numbered
from oncemap.refs import Ref, Seams, Stored
from oncemap.steps.attempts import FailedRow
from oncemap.steps.change import Edit
from oncemap.steps.step import Step
from oncemap.values.media import decoder_versions
from oncemap.values.types import pack_type


@dataclass(frozen=True)
class Piece:
    """Rows `start` to `stop` of a block."""

    block: int
    offset: int  # of the block in the step's input
    start: int
    stop: int
    columns: Mapping[str, Ref]  # these rows of the columns that the function reads
    kinds: Mapping[str, pa.DataType]
    caches: tuple[Cache, ...]
    seams: Seams | None = None  # of the whole block
    numbered: Numbered | None = None  # likewise, where its rows are no neighbours
    block_key: str | None = None  # known once a worker has looked at the whole block

    @classmethod
    def of_each(cls, step: Step, source: BlockList, offset: int = 0) -> Iterator["Piece"]:
        kinds = {name: source.kinds[name] for name in step.columns_read(source)}
        first = step.first_index + offset
        return (
            cls(
                at,
                first + source.offsets[at],
                0,
                block.num_rows,
                {n: block.columns[n] for n in kinds},
                kinds,
                source.caches,
                block.origin.seams,
                block.origin if isinstance(block.origin, Numbered) else None,
            )
            for at, block in enumerate(source.blocks)
        )

    @property
    def weight(self) -> int:
        return self.stop - self.start

    @property
    def nbytes(self) -> int:
        return sum(ref.nbytes for ref in self.columns.values())

    @cached_property
    def local_copy(self) -> str | None:
        """The largest object that it reads. A node that has one of a block's has the others too, as a rule."""
        stored = [part for ref in self.columns.values() for part in ref.walk() if isinstance(part, Stored)]
        return max(stored, key=lambda part: part.nbytes).identity if stored else None

    @property
    def file_ends(self) -> list[int]:
        """Within these rows, counted from their start. The last is their end."""
        return [*(self.seams.within(self.start, self.stop).ends if self.seams else ()), self.weight]

    def key_by_identity(self, step: Step) -> str:
        """It takes no read, and a copy of the same values has another."""
        identities = [(name, ref.identity, pack_type(self.kinds[name])) for name, ref in self.columns.items()]
        versions = decoder_versions(self.kinds.values())
        return key_of(step.key, identities, self.offset if step.is_positional else None, *versions)

    def indices(self, step: Step) -> Sequence[int]:
        """As the function gets them."""
        if self.numbered is None:
            return range(self.offset + self.start, self.offset + self.stop)
        first = self.numbered.first_index * step.differs_by_epoch
        return [first + position for position in self.numbered.positions[self.start : self.stop].tolist()]

    def part(self, start: int, stop: int, block_key: str) -> "Piece":
        columns = {name: ref.slice(start - self.start, stop - self.start) for name, ref in self.columns.items()}
        return replace(self, start=start, stop=stop, columns=columns, block_key=block_key)


class Split(Struct, tag=1):
    """In the place of a piece's result: the bounds of smaller pieces, each with a record of its own."""

    bounds: list[int]


class Settled(Struct, array_like=True):
    """Rows from `start` of a piece that came out as in a run without failures: rows `first` to `last` of its edit."""

    start: int
    first: int
    last: int
    outputs: tuple[int, int]


class Partial(Struct, tag=2):
    """In the place of a piece's result, where rows were set aside. It is never a hit: those are tried again."""

    edit: Edit
    settled: list[Settled]


Record = Edit | Split | Partial


class Done(NamedTuple):
    edit: Edit  # of the rows that were not set aside
    skipped: Sequence[FailedRow] = ()
    is_settled: bool = True

    @property
    def rows(self) -> int:
        return self.edit.rows_in + len(self.skipped)


class Outcome(NamedTuple):
    block_key: str
    done: Done | None  # the piece's leading rows
    rest: list[tuple[int, int]]
    inputs: list[Input]
    is_reused: bool
    marks: list[str] | None = None  # of a group's files, unless the job's spares have them
    is_taken: bool = False  # by another job


class FailedRows(NamedTuple):
    start: int  # in the block
    stop: int
    shown: str
