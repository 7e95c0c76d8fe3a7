"""Joining datasets whose columns and types differ."""

from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import accumulate

import numpy as np
import pyarrow as pa

from oncemap.blocks import Block, BlockList
from oncemap.elements import ELEMENT, as_elements
from oncemap.paging import made_of
from oncemap.refs import Indices, Nulls, Widened
from oncemap.rows import read_columns
from oncemap.values.narrow import Extent
from oncemap.values.types import holds_media, public_type, unify


def common_schema(schemas: Iterable[tuple[str, pa.Schema]], with_huge_integers: Collection[str] = ()) -> pa.Schema:
    """Every column of any schema, in the type that holds its values in all. Each comes with a name for errors."""
    fields: dict[str, pa.Field] = {}
    previous = None
    for label, schema in schemas:
        for field in () if schema is previous else schema:
            known = fields.setdefault(field.name, field)
            if pa.types.is_null(known.type):
                fields[field.name] = field
            elif not known.equals(field, check_metadata=True) and not pa.types.is_null(field.type):
                if known.metadata and field.metadata and known.metadata != field.metadata:
                    raise ValueError(f"The labels or features of the column {field.name!r} differ in {label}.")
                kind = unify(known.type, field.type)
                if (
                    field.name != ELEMENT
                    and holds_media(known.type)
                    and holds_media(field.type)
                    and not holds_media(kind)
                ):
                    raise ValueError(
                        f"The column {field.name!r} is decoded with other options in {label}. Use cast_column first."
                    )
                metadata = (known.metadata or field.metadata) if kind == known.type == field.type else None
                fields[field.name] = pa.field(field.name, kind, metadata=metadata)
        previous = schema
    return pa.schema(
        [field.with_type(public_type(field.type, name in with_huge_integers)) for name, field in fields.items()]
    )


def with_columns(block: Block, names: Sequence[str], old_types: Mapping[str, pa.DataType] | None = None) -> Block:
    """In this order, with nulls for those that it lacks. `old_types` has those whose type has been widened."""
    if list(block.columns) == names and not old_types:
        return block
    columns = {name: block.columns.get(name) or Nulls(block.num_rows) for name in names}
    columns |= {name: Widened(columns[name], kind) for name, kind in (old_types or {}).items()}
    return Block(block.num_rows, columns, block.origin)


def concatenate(parts: Sequence[BlockList]) -> BlockList:
    if len(parts) == 1:
        return parts[0]
    if len({ELEMENT in part.kinds for part in parts if part.blocks}) > 1:
        parts = list(map(as_elements, parts))
    holds_elements = next((ELEMENT in part.kinds for part in parts if part.blocks), False)
    parts = [part for part in parts if (ELEMENT in part.kinds) == holds_elements] or parts[:1]
    schemas = [(f"dataset {number}", part.schema) for number, part in enumerate(parts)]
    schema = common_schema(schemas)
    # Where integers meet floats, their sizes decide whether they can be floats too.
    if mixed := [
        field.name for field, exact in zip(schema, common_schema(schemas, schema.names), strict=True) if field != exact
    ]:
        schema = common_schema(
            schemas, [name for name in mixed if any(_has_huge_integers(part, name) for part in parts)]
        )
    names, starts = schema.names, [0, *accumulate(len(part.blocks) for part in parts)]

    def make(low: int, high: int) -> list[Block]:
        blocks = []
        for at in range(bisect_right(starts, low) - 1, bisect_left(starts, high)):
            widened = {name: kind for name, kind in parts[at].kinds.items() if kind != schema.field(name).type}
            own = parts[at].blocks[max(low - starts[at], 0) : high - starts[at]]
            blocks += [with_columns(block, names, widened) for block in own]
        return blocks

    def rows() -> Indices:
        return np.concatenate([np.diff(part.offset_array) for part in parts])

    return with_sources_of(parts, schema, made_of([part.blocks for part in parts], starts[-1], make, rows))


def _has_huge_integers(part: BlockList, name: str) -> bool:
    if name not in part.kinds or pa.types.is_floating(part.kinds[name]):
        return False
    return Extent.union(map(Extent.of, read_columns(part, [name])[name].chunks)).has_huge_integers


def with_sources_of(parts: Sequence[BlockList], schema: pa.Schema, blocks: Sequence[Block]) -> BlockList:
    caches = dict.fromkeys(cache for part in parts for cache in part.caches)
    listings = {id(part.files): part.files for part in parts}
    return BlockList(
        schema, blocks, tuple(caches), list(dict.fromkeys(file for each in listings.values() for file in each))
    )
