"""Which positions a rank takes at each step."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

import numpy as np

from oncemap.frames import warn
from oncemap.loading.feed import Feed, Request
from oncemap.loading.permuting import hashed, salt_of
from oncemap.refs import Indices

_MAX_POSITIONS = 1 << 18  # of all ranks, that are looked at together
_MIN_MIXED_LANES = 16


class Place(NamedTuple):
    epoch: int
    position: int  # So many rows of the epoch are behind all ranks together.


class Portion(NamedTuple):
    """Some steps of one rank."""

    request: Request
    bounds: list[int]  # of each batch, within the request
    reached: list[int]  # the position after each step


@dataclass(frozen=True)
class Schedule:
    feed: Feed
    batch_size: int
    rank: int
    world_size: int
    drop_remainder: bool

    @property
    def global_size(self) -> int:
        return self.batch_size * self.world_size

    def steps_in(self, epoch: int) -> int | None:
        if (rows := self.feed.length(epoch)) is None:
            return None
        return rows // self.global_size if self.drop_remainder else -(-rows // self.global_size)

    def portions(self, start: Place, stop_epoch: int | None, wanted_rows: Callable[[], int]) -> Iterator[Portion]:
        size = self.global_size
        for epoch in count(start.epoch) if stop_epoch is None else range(start.epoch, stop_epoch):
            position, end = start.position * (epoch == start.epoch), self.feed.length(epoch)
            if self.steps_in(epoch) == 0 and (end or stop_epoch is None):
                problem = f"An epoch has {end} rows, which give no global batch of {size}"
                if stop_epoch is None:
                    raise ValueError(f"{problem}, so none ever comes.")
                warn(f"{problem}.")
            if end is not None and self.drop_remainder:
                end -= (end - position) % size
            while end is None or position < end:
                stop = position + size * max(1, min(wanted_rows() // self.batch_size, _MAX_POSITIONS // size))
                yield self._portion(epoch, position, stop := stop if end is None else min(stop, end))
                position = stop

    def _portion(self, epoch: int, start: int, stop: int) -> Portion:
        size, own = self.global_size, self.batch_size
        steps, rest = divmod(stop - start, size)
        positions = self._by_lane(Request(epoch, np.arange(start, stop)))
        whole = positions[: steps * size].reshape(steps, self.world_size, own)[:, self.rank].ravel()
        last = np.array_split(positions[steps * size :], self.world_size)[self.rank]
        if rest and not len(last):
            # Every rank has to take the step, and an empty batch would break it.
            last = positions[steps * size + self.rank % rest, np.newaxis]
        bounds = [*range(0, len(whole) + len(last), own), len(whole) + len(last)]
        return Portion(Request(epoch, np.concatenate([whole, last])), bounds, [*range(start + size, stop, size), stop])

    def _by_lane(self, request: Request) -> Indices:
        """Each global batch, sorted."""
        lanes, num_lanes = lanes_of(self.feed, request)
        if num_lanes == 1:
            return request.positions
        steps = np.arange(len(lanes)) // self.global_size
        return request.positions[np.argsort(steps * num_lanes + lanes, kind="stable")]


def lanes_of(feed: Feed, request: Request) -> tuple[Indices, int]:
    """And how many there are. A source that has fewer than another spreads each of its own over several."""
    orders = [source.order for source in feed.sources(request.epoch)]
    num_lanes = max(order.num_lanes for order in orders)
    if len(orders) > 1 and orders[0].is_random:
        # In the mix's own pattern, a rank with small batches might always get the same dataset.
        num_lanes = max(num_lanes, _MIN_MIXED_LANES)
    lanes = np.zeros_like(request.positions)
    for source, positions, slots in feed.locate(request) if num_lanes > 1 else ():
        width = num_lanes // source.order.num_lanes
        lanes[slots] = source.order.lanes(positions) * width
        if width > 1:
            lanes[slots] += (hashed(request.positions[slots], salt_of(request.epoch)) % width).view(np.int64)
    return lanes, num_lanes
