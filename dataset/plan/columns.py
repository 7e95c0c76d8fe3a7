"""Changes to a dataset's set of columns. They read no rows."""

from collections.abc import Callable, Mapping, Sequence

import pyarrow as pa

from oncemap.blocks import Block, BlockList
from oncemap.refs import Ref
from oncemap.values.features import feature_of, field_for, repeated_names
from oncemap.views import Field

# A field, and how to get its reference from a block.
_Source = tuple[pa.Field, Callable[[Block], Ref]]


def _rebuilt(part: BlockList, sources: Sequence[_Source]) -> BlockList:
    names = [field.name for field, _ in sources]
    if repeated := repeated_names(names):
        raise ValueError(f"More than one column would be named {', '.join(map(repr, repeated))}.")
    blocks = [
        Block(block.num_rows, {name: get(block) for name, (_, get) in zip(names, sources, strict=True)}, block.origin)
        for block in part.blocks
    ]
    return part.with_blocks(blocks if sources else [], pa.schema([field for field, _ in sources]))


def _kept(field: pa.Field) -> _Source:
    name = field.name
    return field, lambda block: block.columns[name]


def select(names: Sequence[str], part: BlockList) -> BlockList:
    part.require(names, "select_columns")
    return _rebuilt(part, [_kept(part.schema.field(name)) for name in names])


def remove(names: Sequence[str], part: BlockList) -> BlockList:
    part.require(names, "remove_columns")
    return _rebuilt(part, [_kept(field) for field in part.schema if field.name not in names])


def rename(new_names: Mapping[str, str], part: BlockList) -> BlockList:
    part.require(new_names, "rename_columns")
    if not all(isinstance(name, str) and name for name in new_names.values()):
        raise ValueError(f"New column names must be strings that are not empty, got {list(new_names.values())}.")
    return _rebuilt(part, [(f.with_name(new_names.get(f.name, f.name)), _kept(f)[1]) for f in part.schema])


def flatten(max_depth: int, part: BlockList) -> BlockList:
    sources = [_kept(field) for field in part.schema]
    for _ in range(1, max_depth):
        sources = [member for source in sources for member in _members(*source)]
    return _rebuilt(part, sources)


def _members(field: pa.Field, get: Callable[[Block], Ref]) -> list[_Source]:
    feature = feature_of(field)
    if not isinstance(feature, dict):
        return [(field, get)]

    def member(position: int) -> Callable[[Block], Ref]:
        return lambda block: Field(get(block), field.type, position)

    return [(field_for(f"{field.name}.{name}", feature[name]), member(at)) for at, name in enumerate(feature)]
