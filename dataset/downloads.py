"""Downloads what is about to be read, in threads. One that fails is tried again, and reported, by its read."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

from oncemap.cache.store import Cache
from oncemap.reader import Reader, under_way
from oncemap.refs import Ref

if TYPE_CHECKING:
    from concurrent.futures import Executor, Future

T = TypeVar("T")

_THREADS = 16
_MAX_ITEMS_AHEAD = 64
_MAX_BYTES_AHEAD = 64 << 20
_MAX_ITEM_BYTES = 256 << 20  # An item that needs more is left to fetch that bit by bit.


class Needs(NamedTuple):
    """The references that have to be downloaded for an item."""

    refs: Sequence[Ref]
    caches: Sequence[Cache]

    @classmethod
    def of(cls, refs: Iterable[Ref], reader: Reader) -> "Needs":
        return cls([part for ref in refs for part in ref.remote_parts(reader)], reader.caches)


class _Started(NamedTuple, Generic[T]):
    item: T
    downloads: list["Future[Any]"]  # They are found for as long as they are held here.
    nbytes: int


def with_downloads(items: Iterable[T], needs_of: Callable[[T], Needs], is_read_whole: bool = True) -> Iterator[T]:
    """The items, each while the following ones are fetched. If its reader may stop early, it looks ahead gradually."""
    ahead: deque[_Started[T]] = deque()
    failure, delivered, nbytes, is_remote = None, 0, 0, False
    items = iter(items)
    try:
        while True:
            depth = min(_MAX_ITEMS_AHEAD if is_read_whole else delivered, _MAX_ITEMS_AHEAD) * is_remote
            has_room = not ahead or (len(ahead) <= depth and nbytes - ahead[0].nbytes < _MAX_BYTES_AHEAD)
            if has_room and failure is None:
                try:
                    item = next(items)
                except Exception as error:
                    # The items before it come first.
                    failure = error
                    continue
                ahead.append(started := _start(item, needs_of(item)))
                nbytes, is_remote = nbytes + started.nbytes, is_remote or bool(started.downloads)
            elif ahead:
                yield ahead[0].item
                nbytes, delivered = nbytes - ahead.popleft().nbytes, delivered + is_remote
            elif isinstance(failure, StopIteration):
                return
            else:
                assert failure is not None
                raise failure
    finally:
        for download in (download for each in ahead for download in each.downloads):
            download.cancel()


def _start(item: T, needs: Needs) -> _Started[T]:
    if not needs.refs:
        return _Started(item, [], 0)
    coming = under_way(os.getpid())
    known = {ref.identity: download for ref in needs.refs if (download := coming.get(ref.identity))}
    new = {ref.identity: ref for ref in needs.refs if ref.identity not in known}
    if (nbytes := sum(ref.nbytes for ref in new.values())) > _MAX_ITEM_BYTES:
        return _Started(item, [], 0)
    groups: dict[object, list[Ref]] = {}
    for ref in new.values():
        groups.setdefault(ref.download_group, []).append(ref)
    for group in groups.values():
        download = _pool(os.getpid()).submit(group[0].download, group, Reader(needs.caches))
        known |= dict.fromkeys((ref.identity for ref in group), download)
    coming.update(known)
    return _Started(item, list(known.values()), nbytes)


@cache
def _pool(process_id: int) -> "Executor":
    from concurrent.futures import ThreadPoolExecutor

    return ThreadPoolExecutor(_THREADS, "oncemap-download")
