"""A feed that takes another's rows through lazy steps, as they are needed. It stores nothing."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import groupby

from oncemap.loading.cached import Cached, Epoch
from oncemap.loading.feed import Feed, Located, Parts, Request
from oncemap.origin import Numbered
from oncemap.plan.node import Node, Op, Stream


@dataclass(frozen=True)
class _Fed(Op):
    parts: Stream

    def stream(self, parents: Sequence[Node], in_pieces: bool) -> Stream:
        return self.parts


class Computed:
    has_steps = True

    def __init__(self, below: Feed, ops: Sequence[Op], stored_epoch: Cached | None) -> None:
        """Where the steps are eager, `stored_epoch` has what they gave."""
        self._below, self._ops, self._stored_epoch = below, ops, stored_epoch
        self.has_one_length = below.has_one_length

    def length(self, epoch: int) -> int | None:
        return self._below.length(epoch)

    def sources(self, epoch: int) -> Sequence[Epoch]:
        return self._below.sources(epoch)

    def arrangement(self) -> object:
        return self._below.arrangement()

    def locate(self, request: Request) -> Iterator[Located]:
        return self._below.locate(request)

    def stream(self, requests: Iterator[Request]) -> Parts:
        for stored, some in groupby(requests, lambda request: None if request.epoch else self._stored_epoch):
            yield from (stored.stream if stored else self._computed)(some)

    def _computed(self, requests: Iterator[Request]) -> Parts:
        with closing(self._below.stream(requests)) as parts:
            node = Node(_Fed(parts))
            for op in self._ops:
                node = Node(op, [node])
            for part in node.stream():
                if len(part.blocks) != 1 or not isinstance(part.blocks[0].origin, Numbered):
                    raise ValueError(
                        "A lazy map gave other than one row for each, so the loader cannot tell where rows are. "
                        "Call materialize() after it."
                    )
                yield part
