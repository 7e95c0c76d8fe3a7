"""Puts streams side by side, row for row."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import pyarrow as pa

from oncemap.blocks import Block, BlockList
from oncemap.combine import with_sources_of
from oncemap.elements import ELEMENT, as_columns, as_elements
from oncemap.plan.node import Stream
from oncemap.values.features import repeated_names
from oncemap.values.types import tuple_type
from oncemap.views import Members


def aligned(streams: Sequence[Stream], same_length: bool = False) -> Iterator[list[BlockList]]:
    """Equally many rows of each stream at a time, in one block or none, until the shortest ends."""
    firsts = [next(stream) for stream in streams]
    yield [first.with_blocks([]) for first in firsts]
    sources = [
        (part.with_blocks([block]) for part in chain([first], stream) for block in part.blocks)
        for first, stream in zip(firsts, streams, strict=True)
    ]
    heads: list[Any] = [None] * len(sources)
    while True:
        heads = [
            head if head and head.blocks else next(source, None) for head, source in zip(heads, sources, strict=True)
        ]
        if not all(heads):
            if same_length and any(heads):
                raise ValueError("The datasets must have the same number of rows.")
            return
        rows = min(head.num_rows for head in heads)
        yield [head.slice(0, rows) for head in heads]
        heads = [head.slice(rows, head.num_rows) for head in heads]


def zipped(names: Sequence[str] | None, *streams: Stream) -> Stream:
    """Tuples of elements, or dicts with these names."""
    for parts in aligned([map(as_elements, stream) for stream in streams]):
        members = [part.kinds[ELEMENT] for part in parts]
        kind = tuple_type(members) if names is None else pa.struct(zip(names, members, strict=True))
        blocks = [
            Block(
                each[0].num_rows,
                {ELEMENT: Members([b.columns[ELEMENT] for b in each], kind, each[0].num_rows)},
                each[-1].origin,
            )
            for each in zip(*(part.blocks for part in parts), strict=True)
        ]
        yield as_columns(with_sources_of(parts, pa.schema([(ELEMENT, kind)]), blocks))


def side_by_side(*streams: Stream) -> Stream:
    for parts in aligned(streams, same_length=True):
        fields = [field for part in parts for field in part.schema]
        if repeated := repeated_names(field.name for field in fields):
            raise ValueError(f"The columns {repeated} are in more than one of the datasets.")
        blocks = [
            Block(each[0].num_rows, _merged([block.columns for block in each]), each[0].origin)
            for each in zip(*(part.blocks for part in parts), strict=True)
        ]
        yield with_sources_of(parts, pa.schema(fields), blocks)


def _merged(mappings: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    return {name: value for mapping in mappings for name, value in mapping.items()}
