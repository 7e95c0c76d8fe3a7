"""Elements that are not dicts live in one column. These convert between that and a column for each key."""

import pyarrow as pa

from oncemap.blocks import Block, BlockList
from oncemap.values.types import is_struct
from oncemap.views import Field, Members

ELEMENT = "__element__"


def as_elements(content: BlockList) -> BlockList:
    if ELEMENT in content.kinds:
        return content
    kind = pa.struct(content.kinds.items())
    blocks = [
        Block(block.num_rows, {ELEMENT: Members(list(block.columns.values()), kind, block.num_rows)}, block.origin)
        for block in content.blocks
    ]
    return content.with_blocks(blocks, pa.schema([(ELEMENT, kind)]))


def as_columns(content: BlockList) -> BlockList:
    """If the elements are dicts with the same keys. None of them may be None."""
    kind = content.kinds.get(ELEMENT)
    if kind is None or not is_struct(kind):
        return content
    blocks = [
        Block(
            block.num_rows,
            {name: Field(block.columns[ELEMENT], kind, position) for position, name in enumerate(kind.names)},
            block.origin,
        )
        for block in content.blocks
    ]
    return content.with_blocks(blocks, pa.schema(kind))
