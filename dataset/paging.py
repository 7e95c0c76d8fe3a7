"""The blocks of a very large dataset, each made when it is asked for."""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from oncemap.refs import Indices

if TYPE_CHECKING:
    from oncemap.blocks import Block

MANY_BLOCKS = 8192  # More are paged.
PAGE_BLOCKS = 1024
_KEPT_BLOCKS = 2048


def packed_counts(counts: Sequence[int] | Indices) -> bytes:
    return np.asarray(counts, "<i8").tobytes()


def unpacked_counts(packed: bytes) -> Indices:
    return np.frombuffer(packed, "<i8")


class PagedBlocks(Sequence["Block"]):
    def __init__(
        self, make: Callable[[int, int], Sequence["Block"]], rows: Indices, identity: str, may_have_seams: bool
    ) -> None:
        """`make` gives the blocks between two numbers. Equal identities have equal blocks."""
        self._make, self.rows, self.identity, self.may_have_seams = make, rows, identity, may_have_seams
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

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)
