"""A feed that draws on others in fixed proportions. Each goes through its own epochs, at its own pace."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from oncemap.blocks import BlockList
from oncemap.combine import concatenate
from oncemap.loading.cached import Epoch
from oncemap.loading.feed import Feed, Located, Parts, Request, in_memory
from oncemap.origin import Numbered
from oncemap.plan.proportions import turns
from oncemap.refs import Indices, Ref
from oncemap.rows import read_columns
from oncemap.steps.op import first_index_of
from oncemap.values.taking import in_slots

# A feed that nothing is wanted from for so many requests is stopped, and started again later.
_MAX_ROUTED = 1024


class _Leg(NamedTuple):
    feed: int
    request: Request
    slots: Indices


class Mixture:
    """With one feed, it is a repeat."""

    has_one_length = True

    def __init__(self, feeds: Sequence[Feed], shares: Sequence[int], length: int | None) -> None:
        self._feeds, self._shares, self._length = feeds, shares, length
        self.has_steps = any(feed.has_steps for feed in feeds)

    def length(self, epoch: int) -> int | None:
        return self._length

    def sources(self, epoch: int) -> Sequence[Epoch]:
        return [source for feed in self._feeds for source in feed.sources(0)]

    def arrangement(self) -> object:
        return list(self._shares), self._length, [feed.arrangement() for feed in self._feeds]

    def _legs(self, request: Request) -> Iterator[_Leg]:
        chosen, counts = turns(request.positions + first_index_of(request.epoch, self._length), self._shares)
        for number, feed in enumerate(self._feeds):
            slots, length = np.flatnonzero(chosen == number), feed.length(0)
            epochs, positions = np.divmod(counts[slots], length or np.iinfo(np.int64).max)
            for epoch in np.unique(epochs).tolist():
                yield _Leg(number, Request(epoch, positions[epochs == epoch]), slots[epochs == epoch])

    def locate(self, request: Request) -> Iterator[Located]:
        for leg in self._legs(request):
            for located in self._feeds[leg.feed].locate(leg.request):
                yield located._replace(slots=leg.slots[located.slots])

    def stream(self, requests: Iterator[Request]) -> Parts:
        routed: deque[tuple[Request, list[_Leg]]] = deque()
        waiting: list[deque[Request]] = [deque() for _ in self._feeds]

        def route() -> bool:
            if len(routed) >= _MAX_ROUTED or (request := next(requests, None)) is None:
                return False
            routed.append((request, list(self._legs(request))))
            for leg in routed[-1][1]:
                waiting[leg.feed].append(leg.request)
            return True

        def requests_for(number: int) -> Iterator[Request]:
            while waiting[number] or route():
                if waiting[number]:
                    yield waiting[number].popleft()

        def parts_of(number: int) -> Parts:
            while True:
                yield from self._feeds[number].stream(requests_for(number))

        # So that a batch has a column even if none of its rows is from a feed that has it.
        shapes = {at: feed.sources(0)[0].source.content for at, feed in enumerate(self._feeds) if not feed.has_steps}
        with ExitStack() as stack:
            streams = [stack.enter_context(closing(parts_of(number))) for number in range(len(self._feeds))]
            while routed or route():
                request, legs = routed.popleft()
                parts = [next(streams[leg.feed]) for leg in legs]
                shapes |= {leg.feed: part for leg, part in zip(legs, parts, strict=True)}
                empty = [BlockList(shapes[at].schema, []) for at in sorted(shapes)]
                yield self._merged(request, concatenate([*empty, *parts]), np.concatenate([leg.slots for leg in legs]))

    def _merged(self, request: Request, whole: BlockList, slots: Indices) -> BlockList:
        columns = {
            name: pa.chunked_array(in_slots(column.chunks, slots), column.type)
            for name, column in read_columns(whole, whole.schema.names).items()
        }
        first_index = first_index_of(request.epoch, self._length)
        origin = Numbered(request.positions, request.epoch, first_index, partial(self._origin_of, request.epoch))
        return in_memory(columns, whole.schema, origin)

    def _origin_of(self, epoch: int, position: int) -> Ref:
        found, positions, _ = next(self.locate(Request(epoch, np.array([position]))))
        return found.source.content.origin_of(int(found.order.rows(positions)[0]))
