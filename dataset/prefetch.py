"""Downloads and decodes in threads what is about to be read. What fails is tried again, and reported, by its read."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

import pyarrow as pa

from oncemap.cache.store import Cache
from oncemap.reader import Reader, under_way
from oncemap.refs import Ref

if TYPE_CHECKING:
    from concurrent.futures import Executor, Future

T = TypeVar("T")

MAX_DEPTH = 64  # in items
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

    def growth(self) -> float:
        """Of its size over the estimate, which for Parquet is that of values still in a dictionary."""
        done = [fetch for fetch in set(self.fetches) if fetch.done() and not fetch.cancelled()]
        results = [fetch.result() for fetch in done if not fetch.exception()]
        columns = [each for result in results for each in result.values() if isinstance(each, pa.ChunkedArray)]
        return max(float(sum(column.get_total_buffer_size() for column in columns)) / (self.nbytes + 1), 1)

    def cancel(self) -> None:
        for fetch in self.fetches:
            fetch.cancel()


def prefetched(
    items: Iterable[T],
    needs_of: Callable[[T], Needs],
    max_depth: int = MAX_DEPTH,
    may_end_early: bool = False,
    max_bytes: int = _MAX_BYTES_AHEAD,
) -> Iterator[T]:
    """The items, each while those after it are fetched. For a loop that may end early, the depth grows with use."""
    ahead: deque[_Started[T]] = deque()
    coming, nbytes, is_slow = iter(items), 0, False
    depth = 0 if may_end_early else max_depth
    has_more, failure, growth = True, None, 1.0
    try:
        while ahead or has_more:
            has_room = is_slow and 0 < len(ahead) <= depth and (nbytes - ahead[0].nbytes) * growth < max_bytes
            if has_more and (has_room or not ahead):
                try:
                    item = next(coming)
                except StopIteration:
                    has_more = False
                except Exception as error:
                    # The items before it come first.
                    has_more, failure = False, error
                else:
                    ahead.append(started := _start(item, _needs_or_none(needs_of, item)))
                    nbytes, is_slow = nbytes + started.nbytes, is_slow or bool(started.fetches)
            else:
                yield ahead[0].item
                growth = ahead[0].growth() if ahead[0].nbytes else growth
                nbytes -= ahead.popleft().nbytes
                if is_slow:
                    depth = min(depth + 1, max_depth)
    finally:
        for started in ahead:
            started.cancel()
    if failure is not None:
        raise failure


def _needs_or_none(needs_of: Callable[[T], Needs], item: T) -> Needs:
    with suppress(OSError):
        return needs_of(item)
    return Needs((), ())


@contextmanager
def fetching(refs: Iterable[Ref], reader: Reader) -> Iterator[None]:
    """For reading several columns of one block, each of which may be a download of its own."""
    needs = Needs.of(refs, reader)
    started = _start(None, needs if len({ref.fetch_group for ref in needs.refs}) > 1 else Needs((), ()))
    try:
        yield
    finally:
        started.cancel()


def columns_of(refs: Mapping[str, Ref], kinds: Mapping[str, pa.DataType], reader: Reader) -> dict[str, pa.ChunkedArray]:
    """`reader.columns`, with a bucket's objects downloaded side by side."""
    with fetching(refs.values() if any(cache.is_remote for cache in reader.caches) else (), reader):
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
