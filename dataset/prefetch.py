"""Downloads and decodes in threads what is about to be read. What fails is tried again, and reported, by its read."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from functools import cache
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

import pyarrow as pa

from oncemap.cache.store import Cache
from oncemap.reader import Reader, under_way
from oncemap.refs import Ref

if TYPE_CHECKING:
    from concurrent.futures import Executor, Future

T = TypeVar("T")

MAX_ITEMS_AHEAD = 64
_THREADS = 16
_MAX_BYTES_AHEAD = 64 << 20
_MAX_ITEM_BYTES = 256 << 20  # An item that needs more is left to fetch that bit by bit.


class Needs(NamedTuple):
    """The references that an item would wait for."""

    refs: Sequence[Ref]
    caches: Sequence[Cache]

    @classmethod
    def of(cls, refs: Iterable[Ref], reader: Reader) -> "Needs":
        return cls([part for ref in refs for part in ref.slow_parts(reader)], reader.caches)


class _Started(NamedTuple, Generic[T]):
    item: T
    fetches: list["Future[Any]"]  # Readers find them for as long as they are held here.
    nbytes: int


def prefetched(
    items: Iterable[T], needs_of: Callable[[T], Needs], depth_after: Callable[[int], int] = lambda _: MAX_ITEMS_AHEAD
) -> Generator[T, None, None]:
    """The items, each while those after it are fetched. `depth_after` so many items says how far to look ahead."""
    ahead: deque[_Started[T]] = deque()
    coming, end, delivered, nbytes, is_slow = iter(items), None, 0, 0, False
    try:
        while ahead or end is None:
            has_room = is_slow and ahead and nbytes - ahead[0].nbytes < _MAX_BYTES_AHEAD
            if end is None and (not ahead or (has_room and len(ahead) <= depth_after(delivered))):
                try:
                    item = next(coming)
                except Exception as error:
                    end = error  # The items before it come first.
                    continue
                ahead.append(started := _start(item, needs_of(item)))
                nbytes, is_slow = nbytes + started.nbytes, is_slow or bool(started.fetches)
            else:
                yield ahead[0].item
                nbytes, delivered = nbytes - ahead.popleft().nbytes, delivered + is_slow
    finally:
        for fetch in (fetch for each in ahead for fetch in each.fetches):
            fetch.cancel()
    if not isinstance(end, StopIteration):
        raise end


@contextmanager
def side_by_side(refs: Iterable[Ref], reader: Reader) -> Iterator[None]:
    """For reading several columns of one block, each of which may be a download of its own."""
    needs = Needs.of(refs, reader)
    is_several = len({ref.fetch_group for ref in needs.refs}) > 1
    with closing(prefetched([needs], lambda _: needs if is_several else Needs((), ()))) as started:
        next(started)
        yield


def columns_of(refs: Mapping[str, Ref], kinds: Mapping[str, pa.DataType], reader: Reader) -> dict[str, pa.ChunkedArray]:
    """`reader.columns`, with a bucket's objects downloaded side by side."""
    with side_by_side(refs.values() if any(cache.is_remote for cache in reader.caches) else (), reader):
        return reader.columns(refs, kinds)


def _start(item: T, needs: Needs) -> _Started[T]:
    if not needs.refs:
        return _Started(item, [], 0)
    running = under_way(os.getpid())
    fetches = {ref.identity: fetch for ref in needs.refs if (fetch := running.get(ref.identity))}
    new = {ref.identity: ref for ref in needs.refs if ref.identity not in fetches}
    if (nbytes := sum(ref.nbytes for ref in new.values())) > _MAX_ITEM_BYTES:
        return _Started(item, [], 0)
    groups: dict[object, list[Ref]] = {}
    for ref in new.values():
        groups.setdefault(ref.fetch_group, []).append(ref)
    for group in groups.values():
        with suppress(RuntimeError):  # The interpreter is ending.
            fetch = _pool(os.getpid()).submit(group[0].fetch, group, Reader(needs.caches))
            fetches |= dict.fromkeys((ref.identity for ref in group), fetch)
    running.update(fetches)
    return _Started(item, list(fetches.values()), nbytes)


@cache
def _pool(process_id: int) -> "Executor":
    from concurrent.futures import ThreadPoolExecutor

    return ThreadPoolExecutor(_THREADS, "oncemap-prefetch")
