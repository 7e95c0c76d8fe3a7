"""A feed of rows that are there already: in the cache, in files or in memory."""

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from functools import lru_cache
from itertools import chain

import numpy as np

from oncemap.blocks import BlockList
from oncemap.cache.store import MissingObjectError
from oncemap.cluster.machine import usable_cpus
from oncemap.copies import InTier
from oncemap.loading.feed import Located, Parts, Request, in_memory
from oncemap.loading.fetching import Fetcher
from oncemap.loading.order import Shuffling, order_of
from oncemap.origin import Numbered
from oncemap.plan.node import Node, require_same_rows
from oncemap.reader import MAX_UNCOPIED_BYTES
from oncemap.refs import Indices
from oncemap.rows import Columns, Rows
from oncemap.steps.op import first_index_of

_READS_AHEAD = 2
_FETCHING_THREADS = 8


class Source:
    """A node's rows, read by position. Only `take` repairs, and it belongs to the loop's own thread."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self.rows = self._opened()

    def _opened(self) -> Rows:
        content = self._node.content
        needs_disk = bool(content.caches) and (content.is_remote or content.nbytes > MAX_UNCOPIED_BYTES)
        return Rows(content, copy=InTier if needs_disk else None)

    @property
    def content(self) -> BlockList:
        return self.rows.content

    def take(self, names: Sequence[str], rows: Indices) -> Columns:
        def attempt() -> Columns:
            if self._node.content is not self.content:
                require_same_rows(self.content, self._node.content)
                self.rows = self._opened()
            return self.rows.take(names, rows)

        return self._node.repairing(attempt)


class Epoch:
    """A source in the order of one epoch."""

    def __init__(self, source: Source, number: int, shuffling: Shuffling | None) -> None:
        self.source, self.number = source, number
        self.order = order_of(source.content.offsets, shuffling, number)
        self._fetchers: dict[Executor, Fetcher] = {}

    def read(self, positions: Indices, rows: Indices, pool: Executor) -> Columns:
        """In a thread of its own."""
        reading, names = self.source.rows, self.source.content.schema.names
        if reading.makes_copies:
            if pool not in self._fetchers:
                self._fetchers = {pool: Fetcher(reading, names, pool)}
            self._fetchers[pool].fetch(rows, self.order.rows_ahead(positions))
        return reading.take(names, rows)


class Cached:
    """A lazy node is run to its end first; once for each epoch, if it draws or shuffles anew in each."""

    has_steps = False

    def __init__(self, node: Node, shuffling: Shuffling | None) -> None:
        self.has_one_length = node.at_epoch(1, keeps_eager=True) is node
        sources = lru_cache(3)(lambda epoch: Source(node.at_epoch(epoch, keeps_eager=True)))
        self._source = (lambda epoch: sources(0)) if self.has_one_length else sources
        self._epoch = lru_cache(3)(lambda epoch: Epoch(self._source(epoch), epoch, shuffling))

    def length(self, epoch: int) -> int:
        return self._source(epoch).content.num_rows

    def sources(self, epoch: int) -> Sequence[Epoch]:
        return [self._epoch(epoch)]

    def arrangement(self) -> object:
        return None

    def locate(self, request: Request) -> Iterator[Located]:
        yield Located(self._epoch(request.epoch), request.positions, np.arange(len(request.positions)))

    def stream(self, requests: Iterator[Request]) -> Parts:
        if (first := next(requests, None)) is None:
            return
        # Each thread holds a block twice over, and only downloads gain from more of them than cores.
        is_remote = self._source(first.epoch).content.is_remote
        threads = _FETCHING_THREADS if is_remote else min(_FETCHING_THREADS, usable_cpus())
        reading, fetching = ThreadPoolExecutor(1, "oncemap-loader"), ThreadPoolExecutor(threads, "oncemap-fetch")
        ahead: deque[tuple[Epoch, Indices, Future[Columns]]] = deque()
        try:
            for number, positions in chain([first], requests):
                epoch = self._epoch(number)
                rows = epoch.order.rows(positions)
                ahead.append((epoch, rows, reading.submit(epoch.read, positions, rows, fetching)))
                if len(ahead) > _READS_AHEAD:
                    yield _part(*ahead.popleft())
            while ahead:
                yield _part(*ahead.popleft())
        finally:
            for pool in (reading, fetching):
                pool.shutdown(wait=False, cancel_futures=True)


def _part(epoch: Epoch, rows: Indices, read: Future[Columns]) -> BlockList:
    source = epoch.source
    try:
        columns = read.result()
    except MissingObjectError:
        columns = source.take(source.content.schema.names, rows)
    content = source.content
    origin = Numbered(rows, epoch.number, first_index_of(epoch.number, content.num_rows), content.origin_of)
    return in_memory(columns, content.schema, origin)
