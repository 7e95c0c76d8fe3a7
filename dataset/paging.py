"""The blocks of a very large dataset, each made when it is asked for."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from oncemap.cache.digest import ListKey
from oncemap.refs import Indices

if TYPE_CHECKING:
    from oncemap.blocks import Block

MANY_BLOCKS = 8192  # More are paged.
PAGE_BLOCKS = 1024
_KEPT_BLOCKS = 2048
_MAX_DEPTH = 16  # A loop of operations must not nest past the recursion limit.

Make = Callable[[int, int], Sequence["Block"]]


def packed_counts(counts: Sequence[int] | Indices) -> bytes:
    return np.asarray(counts, "<i8").tobytes()


def unpacked_counts(packed: bytes) -> Indices:
    return np.frombuffer(packed, "<i8")


class PagedBlocks(Sequence["Block"]):
    def __init__(self, make: Make, rows: Indices, identity: str | None, may_have_seams: bool, depth: int = 0) -> None:
        """`make` gives the blocks between two numbers.

        Equal identities have equal blocks. Without one they are known by their references, as those of a list are.
        """
        self._make, self.rows, self.identity, self.may_have_seams = make, rows, identity, may_have_seams
        self.depth = depth
        self._one = lru_cache(_KEPT_BLOCKS)(lambda number: make(number, number + 1)[0])

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, key: Any) -> Any:
        chosen = range(len(self))[key]
        if isinstance(chosen, int):
            return self._one(chosen)
        if len(chosen) < 2 or chosen.step != 1:
            return list(map(self._one, chosen))
        return self._make(chosen.start, chosen.stop)

    def __iter__(self) -> Iterator["Block"]:
        for start in range(0, len(self), PAGE_BLOCKS):
            yield from self._make(start, min(start + PAGE_BLOCKS, len(self)))

    @cached_property
    def column_identities(self) -> dict[str, str]:
        """In one pass."""
        keys = {name: ListKey(len(self)) for name in self[0].columns}
        for block in self:
            for name, key in keys.items():
                key.add(block.columns[name].identity)
        return {name: key.hex() for name, key in keys.items()}

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


def made_of(
    sources: Sequence[Sequence["Block"]], count: int, make: Make, rows: Callable[[], Indices]
) -> Sequence["Block"]:
    """So many blocks that follow from others. They stay paged if those are, and there are still very many."""
    paged = [blocks for blocks in sources if isinstance(blocks, PagedBlocks)]
    if not paged or count <= MANY_BLOCKS or (depth := 1 + max(each.depth for each in paged)) > _MAX_DEPTH:
        return make(0, count)
    may_have_seams = len(paged) < len(sources) or any(each.may_have_seams for each in paged)
    return PagedBlocks(make, rows(), None, may_have_seams, depth)
