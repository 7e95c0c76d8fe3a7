"""A long list, stored in parts, so that neither its writer nor its readers hold all of it."""

import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, Generic, TypeVar

import msgspec
from msgspec import Raw, Struct

from oncemap.cache.store import Cache

T = TypeVar("T")

_PREFIX = "page:"
# In MessagePack. Whoever asks which objects a record needs has to look into its pages too.
PAGE_NAME = re.compile(rb"\xd9\x2dpage:([0-9a-f]{40})")
_OPEN_PAGES = 256


class Page(Struct, frozen=True, array_like=True):
    """An object that holds a list in MessagePack."""

    name: str
    length: int

    @classmethod
    def store(cls, items: Sequence[Any], cache: Cache) -> "Page":
        return cls(_PREFIX + cache.put_object(msgspec.msgpack.encode(items)), len(items))

    @property
    def digest(self) -> str:
        return self.name.removeprefix(_PREFIX)


class Paged(Generic[T]):
    def __init__(self, pages: Sequence[Page], kind: Any, cache: Cache) -> None:
        self._starts, self._decode = [0], msgspec.msgpack.Decoder(kind).decode
        for page in pages:
            self._starts.append(self._starts[-1] + page.length)
        self._open = lru_cache(_OPEN_PAGES)(
            lambda number: msgspec.msgpack.decode(cache.get_object(pages[number].digest), type=list[Raw])
        )

    def between(self, start: int, stop: int) -> Iterator[T]:
        while start < stop:
            number = bisect_right(self._starts, start) - 1
            items = self._open(number)[start - self._starts[number] : stop - self._starts[number]]
            yield from map(self._decode, items)
            start += len(items)

    def __getitem__(self, at: int) -> T:
        return next(self.between(at, at + 1))

    def __iter__(self) -> Iterator[T]:
        return self.between(0, self._starts[-1])
